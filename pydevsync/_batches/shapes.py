"""What the rules read from a value: its shape, and the lengths of the arrays in it."""

from collections.abc import Iterator
from typing import Any

import numpy
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync._tree.kinds import node_type_of

ARRAYS = (Tensor, numpy.ndarray, PackedSequence)


def is_sequence(value: object) -> bool:
    """Whether it may hold an item for each sample, which a named tuple does not."""
    return isinstance(value, list) or type(value) is tuple


def length_of(value: object, dim: int) -> int | None:
    """Return an array's length along ``dim``, or None if it is no array or lacks that dimension."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (Tensor, numpy.ndarray)) and -value.ndim <= dim < value.ndim:
        return value.shape[dim]
    return None


def _arrays_in(value: Any) -> Iterator[Any]:
    if isinstance(value, ARRAYS):
        yield value
    elif (kind := node_type_of(type(value))) is not None:
        children, _ = kind.flatten(value)
        for child in children:
            yield from _arrays_in(child)


def lengths_in(value: object, dim: int) -> set[int | None]:
    """Return the lengths of the arrays in a tree. Those inside a hint are left out."""
    return {length_of(array, dim) for array in _arrays_in(value)}
