"""Covers logits with slices of whole rows, so that work on them needs little memory."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from pydevsync._backends.interface import Rows

# A slice on the CPU stays in its cache. On an accelerator each operator costs a launch.
_CPU_SLICE_ELEMENTS = 1 << 21
_ACCELERATOR_SLICE_ELEMENTS = 1 << 25

Index = tuple[int | slice, ...]


def _slice_indices(shape: Sequence[int], limit: int) -> Iterator[Index]:
    """Yield indices of slices with at most ``limit`` elements, or one row if that is longer."""
    if len(shape) == 1 or math.prod(shape) <= limit:
        yield ()
    elif len(shape) > 2 and math.prod(shape[1:]) > limit:
        for outer in range(shape[0]):
            for inner in _slice_indices(shape[1:], limit):
                yield (outer, *inner)
    else:
        step = max(1, limit // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            yield (slice(start, start + step),)


def slice_elements(tensor: Tensor) -> int:
    """Return the number of elements in a slice that suits a tensor's device."""
    return _CPU_SLICE_ELEMENTS if tensor.is_cpu else _ACCELERATOR_SLICE_ELEMENTS


def row_slices(tensor: Tensor) -> Iterator[Index]:
    """Yield indices that cover a tensor with slices of whole rows, sized for its device."""
    return _slice_indices(tensor.shape, slice_elements(tensor))


def slices_of(rows: Rows, limit: int) -> Iterator[tuple[Index, Rows]]:
    """Yield each slice's index, and its part of the logits, the target and the teacher."""
    logits = rows.logits
    target = rows.target
    if not target.is_floating_point():
        target = target.view(logits.shape[:-1])
    for index in _slice_indices(logits.shape, limit):
        teacher = None if rows.teacher is None else rows.teacher[index]
        yield index, rows._replace(logits=logits[index], target=target[index], teacher=teacher)
