"""The inputs of the checks, and the comparison of their results with float64."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._backends.interface import compute_dtype_for
from pydevsync._devices import lacked_dtypes

IGNORE_INDEX = -100
# The loss's incoming gradient. It is exact in 16 bits, and keeps float16 gradients from vanishing.
GRAD_OUTPUT = 1000.0
# One that travels packed, and one that travels alone and is reduced in pieces.
TRANSFER_SHAPES = ((19, 5), (67, 8209))

_EXACT_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": torch.prod,
}
_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 2e-2, torch.float16: 2e-3}


class Layout(NamedTuple):
    """Logits with their classes in dimension 1, as a view of a flat buffer.

    They end where the buffer does, so a sanitizer sees any access past them.
    """

    shape: tuple[int, ...]
    offset: int  # unused elements at the start of the buffer
    gap: int = 0  # unused elements before each run of the last dimension

    def buffer_size(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * (self.gap + self.shape[-1])

    def view(self, buffer: Tensor) -> Tensor:
        """Return the logits in a buffer of ``buffer_size()`` elements."""
        with_gaps = buffer[self.offset :].view(*self.shape[:-1], -1)
        return with_gaps[..., self.gap :]


def dtypes_on(*devices: torch.device) -> list[torch.dtype]:
    """Return the floating dtypes that all of ``devices`` have."""
    lacked = {dtype for device in devices for dtype in lacked_dtypes(device)}
    return [dtype for dtype in _TOLERANCE if dtype not in lacked]


def near_one(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return random values whose sums and products neither cancel nor overflow."""
    return (torch.rand(shape, dtype=torch.float64) + 0.5).to(dtype).to(device)


def near_zero(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return random values of both signs, for the operands of a matrix product."""
    return near_one(shape, dtype, device) - 1


def random_labels(logits_shape: Sequence[int]) -> Tensor:
    """Return labels on the CPU, of which the first is ignored and the last is the last class."""
    rows, classes, *spatial_sizes = logits_shape
    labels = torch.randint(classes, (rows, *spatial_sizes))
    labels[0] = IGNORE_INDEX
    labels[-1] = classes - 1
    return labels


class Head(NamedTuple):
    """The operands of a linear head, in the order in which ``F.linear`` takes them."""

    input: Tensor
    weight: Tensor
    bias: Tensor


def random_head(
    *, tokens: int, width: int, classes: int, dtype: torch.dtype, device: torch.device
) -> Head:
    return Head(
        input=near_zero((tokens, width), dtype, device),
        weight=near_zero((classes, width), dtype, device),
        bias=near_zero((classes,), dtype, device),
    )


def exact(tensor: Tensor) -> Tensor:
    """Return a copy of ``tensor`` in float64 on the CPU, outside the autograd graph."""
    return tensor.detach().to(CPU).to(torch.float64, copy=True)


def exact_reduction(inputs: Sequence[Tensor], op: str) -> Tensor:
    """Return the result of a reducing collective, in float64 on the CPU."""
    stacked = torch.stack([exact(tensor) for tensor in inputs])
    return _EXACT_REDUCTIONS[op](stacked, dim=0)


def compare(actual: Tensor | None, expected: Tensor | None, *, cancels: bool = False) -> None:
    """Raise unless each element is right to its dtype's precision, or tiny beside the largest.

    Args:
        cancels: The elements are sums of rounded numbers of both signs, as in a matrix product.
            They are then only expected to be right relative to the largest one.
    """
    if actual is None or expected is None:
        raise AssertionError("a gradient is missing")
    if actual.shape != expected.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(expected.shape)}")
    if expected.numel() == 0:
        return
    magnitude = expected.detach().abs()
    floor_dtype = actual.dtype if cancels else compute_dtype_for(actual.dtype)
    floor = _TOLERANCE[floor_dtype] * magnitude.max()
    limits = torch.finfo(actual.dtype)
    smallest_subnormal = limits.smallest_normal * limits.eps
    allowed = _TOLERANCE[actual.dtype] * magnitude + floor + smallest_subnormal
    error = (exact(actual) - expected.detach()).abs()
    if not (error <= allowed).all():
        raise AssertionError(f"the result on {actual.device} is wrong by {error.max().item():.3g}")
