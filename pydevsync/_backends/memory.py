"""The only file that takes a tensor's address, with the checks that make that safe.

An address keeps nothing alive: the caller holds the tensor until the kernel has been queued.
"""

import torch
from torch import Tensor

from pydevsync._errors import describe

# DType in csrc/common/dtypes.h, and kMaxRowDims in csrc/common/views.h.
DTYPE_CODES = {torch.float32: 0, torch.float64: 1, torch.bfloat16: 2, torch.float16: 3}
MAX_ROW_DIMS = 8

View = tuple[int, int, tuple[int, ...]]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is one strided array, with no class of its own to give it a meaning."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def address(tensor: Tensor, device: torch.device) -> int:
    """Where the values are, for a kernel that runs on ``device``."""
    if tensor.device != device or not is_plain(tensor) or tensor.is_neg() or tensor.is_conj():
        raise RuntimeError(f"pydevsync: a kernel on {device} cannot read {describe(tensor)}.")
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"pydevsync: {describe(tensor)} has no memory behind it. It was offloaded or freed, "
            "and must be loaded before it is used."
        )
    return tensor.data_ptr()


def array(tensor: Tensor | None, device: torch.device, dtype: torch.dtype, count: int) -> int:
    """The address of exactly ``count`` adjacent values, or 0 for None."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype or tensor.numel() != count or not tensor.is_contiguous():
        raise RuntimeError(
            f"pydevsync: a kernel needs {count} adjacent values of {dtype}, not {describe(tensor)}."
        )
    return address(tensor, device)


def view(tensor: Tensor, like: Tensor) -> View:
    """The address, dtype and strides of a floating tensor with the shape and device of ``like``."""
    if tensor.shape != like.shape:
        raise RuntimeError(f"pydevsync: {describe(tensor)} does not match {describe(like)}.")
    return address(tensor, like.device), DTYPE_CODES[tensor.dtype], tensor.stride()
