"""The inputs of the checks, and the comparison of their results with float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._backends.interface import compute_dtype_for
from pydevsync._devices import lacked_dtypes

_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def dtypes_on(*devices: torch.device) -> list[torch.dtype]:
    """Return the floating dtypes that all of ``devices`` have."""
    lacked = {dtype for device in devices for dtype in lacked_dtypes(device)}
    return [dtype for dtype in _TOLERANCE if dtype not in lacked]


def near_one(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return random values whose sums and products neither cancel nor overflow."""
    return (torch.rand(shape, dtype=torch.float64) + 0.5).to(dtype).to(device)


def exact(tensor: Tensor) -> Tensor:
    """Return a copy of ``tensor`` in float64 on the CPU, outside the autograd graph."""
    return tensor.detach().to(CPU).to(torch.float64, copy=True)


def compare(actual: Tensor | None, expected: Tensor | None, *, cancels: bool = False) -> None:
    """Raise unless each element is right to its dtype's precision, or tiny beside the largest.

    Args:
        cancels: The elements are sums of rounded terms of both signs, as in a matrix product. They
            are then only expected to be right relative to the largest one.
    """
    if actual is None or expected is None:
        raise AssertionError("a gradient is missing")
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    if not expected.numel():
        return
    magnitude = expected.detach().abs()
    floor = (
        _TOLERANCE[actual.dtype if cancels else compute_dtype_for(actual.dtype)] * magnitude.max()
    )
    limits = torch.finfo(actual.dtype)
    smallest_subnormal = limits.smallest_normal * limits.eps
    allowed = _TOLERANCE[actual.dtype] * magnitude + floor + smallest_subnormal
    error = (exact(actual) - expected.detach()).abs()
    if not (error <= allowed).all():
        raise AssertionError(f"the result on {actual.device} is wrong by {error.max().item():.3g}")
