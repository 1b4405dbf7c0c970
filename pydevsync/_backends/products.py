"""The matrix products of the fused head. They are torch's own."""

import torch
from torch import Tensor

from pydevsync import _torch_private

# A widened copy of part of a matrix holds about this many elements.
_SLICE_ELEMENTS = 1 << 22


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Where the CPU only emulates a 16-bit product, float32 is many times faster."""
    if device.type != "cpu" or dtype.itemsize > 2:
        return dtype
    native = dtype == torch.bfloat16 and _torch_private.cpu_multiplies_bfloat16()
    return dtype if native else torch.float32


def add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Add ``a @ b`` to ``total``, which may be wider, or set it if ``first``."""
    beta = 0 if first else 1
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, out=total)
    else:
        rows, b = max(1, _SLICE_ELEMENTS // a.shape[1]), b.to(total.dtype)
        for part, left in zip(total.split(rows), a.split(rows), strict=True):
            part.addmm_(left.to(total.dtype), b, beta=beta)
