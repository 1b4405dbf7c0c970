"""Reads the layouts of a list of tensors, and allocates others like them, in one native call each.

The code is in the CPU module (csrc/cpu/tensors.cpp), but it serves tensors on any device. Where it
cannot, or before that module has been loaded, the caller asks torch about each tensor.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import torch_c_api

if TYPE_CHECKING:
    from pydevsync._cpu import Tensors

_native: "Tensors | None" = None


def enable() -> None:
    """Start to use the native code. The CPU module must be known to load."""
    from pydevsync._cpu import Tensors

    global _native
    _native = Tensors(
        Tensor.__dlpack_c_exchange_api__,
        Tensor,
        torch.nn.Parameter,
        torch_c_api.address_of("aoti_torch_empty_strided"),
        torch_c_api.address_of("aoti_torch_delete_tensor_object"),
    )


def read(tensors: list[Tensor]) -> dict[str, Any]:
    """Return a list's metadata, by the names of the functions of memory.py that would compute it.

    The result is empty unless every item is a strided tensor of no subclass, with memory.
    """
    metadata = None if _native is None else _native.read(tensors)
    if metadata is None:
        return {}
    devices, dtypes, counts, sizes, addresses, shape_key, are_contiguous = metadata
    return {
        "devices": devices,
        "dtypes": dtypes,
        "counts": counts,
        "sizes_in_bytes": sizes,
        "unchecked_addresses": addresses,
        "shape_key": shape_key,
        "are_contiguous": are_contiguous,
        "are_base_tensors": True,
        "are_strided_arrays": True,
    }


class _Codes(NamedTuple):
    """The numbers by which torch's C interface knows a dtype and a device."""

    dtype: int
    device_type: int
    device_index: int


def _call_getter(name: str, handle: int) -> int:
    """Call a function of torch's C interface that reads one number from a tensor's handle."""
    number = ctypes.c_int32()
    torch_c_api.library()[name](ctypes.c_void_p(handle), ctypes.byref(number))
    return number.value


@functools.cache
def _look_up_codes(dtype: torch.dtype, device: torch.device) -> _Codes | None:
    """Read the codes from an empty tensor. Return None if this torch gives out no handles."""
    capsule = _torch_private.handle_of(torch.empty(0, dtype=dtype, device=device))
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    get_pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    handle = get_pointer(capsule, None)
    codes = _Codes(
        dtype=_call_getter("aoti_torch_get_dtype", handle),
        device_type=_call_getter("aoti_torch_get_device_type", handle),
        device_index=_call_getter("aoti_torch_get_device_index", handle),
    )
    # Giving the handle back frees the tensor.
    _torch_private.tensors_of([capsule])
    return codes


def allocate_like(
    templates: list[Tensor], dtypes: Sequence[torch.dtype], device: torch.device
) -> list[Tensor] | None:
    """Return a new tensor with the shape and strides of each template, or None if that fails.

    The templates must have no gaps. Each result has a storage of its own. Views of one buffer would
    take fewer allocations, but saving or keeping one of them would save or keep all, and resizing
    one would overwrite the next.
    """
    if _native is None:
        return None
    code_by_dtype = {}
    for dtype in set(dtypes):
        codes = _look_up_codes(dtype, device)
        if codes is None:
            return None
        code_by_dtype[dtype] = codes.dtype
    assert codes is not None
    dtype_codes = list(map(code_by_dtype.__getitem__, dtypes))
    capsules = _native.allocate_like(templates, dtype_codes, codes.device_type, codes.device_index)
    if capsules is None:
        return None
    return _torch_private.tensors_of(capsules)
