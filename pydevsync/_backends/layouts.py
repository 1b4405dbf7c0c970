"""Reads the layouts of a list of tensors, and allocates others like them, in native code.

Where that cannot serve, the caller asks torch about each tensor.
"""

import ctypes
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private

_native: Any = None  # the Tensors of csrc/cpu/tensors.cpp


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL(_torch_private.library_path())


def use(module: ModuleType) -> None:
    """Start to use the CPU module, which serves tensors on any device."""
    global _native
    library = _torch_library()
    functions = library.aoti_torch_empty_strided, library.aoti_torch_delete_tensor_object
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    table = Tensor.__dlpack_c_exchange_api__
    _native = module.Tensors(table, Tensor, torch.nn.Parameter, *addresses)


def read(values: list[Any]) -> dict[str, Any]:
    """Return facts about a list, by the names of the functions of memory.py that give them.

    There are none unless every value is a strided tensor of a plain type, with memory.
    """
    found = None if _native is None else _native.read(values)
    if found is None:
        return {}
    devices, dtypes, counts, sizes, addresses, shape_key, are_contiguous = found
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
    dtype: int
    device_type: int
    device_index: int


@functools.cache
def _codes(dtype: torch.dtype, device: torch.device) -> _Codes | None:
    """Return the numbers by which torch's C interface knows a dtype and a device."""
    capsule = _torch_private.handle_of(torch.empty(0, dtype=dtype, device=device))
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handle = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    codes = []
    for name in _Codes._fields:
        code = ctypes.c_int32()
        _torch_library()[f"aoti_torch_get_{name}"](ctypes.c_void_p(handle), ctypes.byref(code))
        codes.append(code.value)
    _torch_private.tensors_of([capsule])
    return _Codes(*codes)


def allocate_like(
    models: list[Tensor], dtypes: Sequence[torch.dtype], device: torch.device
) -> list[Tensor] | None:
    """Return a new tensor with the shape and strides of each model, which must have no gaps.

    Each has a storage of its own. Views of one buffer would take fewer allocations, but saving or
    keeping one of them would save or keep all, and resizing one would overwrite the next.
    """
    first = None if _native is None else _codes(dtypes[0], device)
    if first is None:
        return None
    known = {dtype: codes.dtype for dtype in set(dtypes) if (codes := _codes(dtype, device))}
    wanted = list(map(known.__getitem__, dtypes))
    capsules = _native.allocate_like(models, wanted, first.device_type, first.device_index)
    return None if capsules is None else _torch_private.tensors_of(capsules)
