"""Splits the arguments of a call as a split spec says. The chunks are views, and nothing moves."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from pydevsync import _tree
from pydevsync._batches import split_rules
from pydevsync._batches.hints import Replicated, Split, without_hints
from pydevsync._batches.shapes import ARRAY_TYPES, Array, is_sequence
from pydevsync._batches.split_rules import Arguments, SplitSpec
from pydevsync._tree.kinds import node_type_of


def split(
    arguments: Arguments, spec: SplitSpec, sample_counts: Sequence[int]
) -> list[dict[str, Any]]:
    """Return a chunk of the arguments, without hints, for each count of samples."""
    splitter = _Splitter(spec, sample_counts)
    pieces_by_path = {path: splitter.split(value, path) for path, value in arguments.items()}
    return [
        {path: pieces[chunk] for path, pieces in pieces_by_path.items()}
        for chunk in range(len(sample_counts))
    ]


class _Splitter:
    """Splits the values of one call. A value's *piece* is what one chunk gets of it."""

    def __init__(self, spec: SplitSpec, sample_counts: Sequence[int]) -> None:
        self._chunk_count = len(sample_counts)
        self._sizes_by_length = split_rules.sizes_by_length(spec, sample_counts)
        self._split_entries = {entry.path: entry for entry in spec if entry.dim is not None}
        # By id and dimension, so that a tensor which is passed twice is one tensor in each chunk.
        self._array_pieces: dict[tuple[int, int], Sequence[Array]] = {}

    def split(self, value: object, path: str) -> Sequence[object]:
        """Return each chunk's piece of a value."""
        if isinstance(value, Replicated):
            return [without_hints(value.value)] * self._chunk_count
        if isinstance(value, Split):
            return self.split(value.value, path)
        entry = self._split_entries.get(path)
        if entry is not None and entry.dim is not None:
            return self._split_along(value, entry.dim, length=entry.shape[entry.dim])
        node_type = node_type_of(type(value))
        if node_type is None or isinstance(value, ARRAY_TYPES):
            return [value] * self._chunk_count
        children, keys = node_type.flatten(value)
        pieces_by_child = [
            self.split(child, path + _tree.step_of(keys, index))
            for index, child in enumerate(children)
        ]
        return [
            node_type.unflatten(value, keys, [pieces[chunk] for pieces in pieces_by_child])
            for chunk in range(self._chunk_count)
        ]

    def _split_along(self, value: object, dim: int, *, length: int) -> Sequence[object]:
        sizes = self._sizes_by_length[length]
        if not isinstance(value, ARRAY_TYPES):
            assert is_sequence(value)
            return [value[items] for items in _consecutive_slices(sizes)]
        if sizes == [length]:
            return [value]
        key = id(value), dim
        if key not in self._array_pieces:
            self._array_pieces[key] = _split_array(value, dim, _consecutive_slices(sizes))
        return self._array_pieces[key]


def _split_array(array: Array, dim: int, slices: Sequence[slice]) -> Sequence[Array]:
    if isinstance(array, PackedSequence):
        samples = unpack_sequence(array)
        return [pack_sequence(samples[rows], enforce_sorted=False) for rows in slices]
    if isinstance(array, Tensor) and array.is_sparse:
        index = torch.arange(array.shape[dim], device=array.device)
        return [array.index_select(dim, index[rows]) for rows in slices]
    leading_dims = (slice(None),) * (dim % array.ndim)
    return [array[(*leading_dims, rows)] for rows in slices]


def _consecutive_slices(sizes: Sequence[int]) -> list[slice]:
    ends = itertools.accumulate(sizes)
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
