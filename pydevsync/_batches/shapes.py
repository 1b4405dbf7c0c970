"""What the rules read from a value: its shape, and the lengths of the arrays in it."""

from collections.abc import Iterator, Sequence
from typing import TypeGuard

import numpy
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync._tree.kinds import node_type_of

# An *array* is any value that is split along a dimension, and not item by item.
Array = Tensor | numpy.ndarray | PackedSequence
ARRAY_TYPES = (Tensor, numpy.ndarray, PackedSequence)


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    """Return whether a value may hold an item for each sample, which a named tuple does not."""
    return isinstance(value, list) or type(value) is tuple


def has_dim(shape: Sequence[int], dim: int) -> bool:
    """Return whether a shape has the dimension ``dim``, which may count from the end."""
    return -len(shape) <= dim < len(shape)


def length_of(value: object, dim: int) -> int | None:
    """Return an array's length along ``dim``, or None if it is no array or lacks that dimension."""
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, (Tensor, numpy.ndarray)) and -value.ndim <= dim < value.ndim:
        return value.shape[dim]
    return None


def lengths_in(tree: object, dim: int) -> set[int | None]:
    """Return ``length_of`` for each array in a tree. Those inside a hint are left out."""
    return {length_of(array, dim) for array in _arrays_in(tree)}


def _arrays_in(tree: object) -> Iterator[Array]:
    if isinstance(tree, ARRAY_TYPES):
        yield tree
        return
    node_type = node_type_of(type(tree))
    if node_type is not None:
        children, _ = node_type.flatten(tree)
        for child in children:
            yield from _arrays_in(child)
