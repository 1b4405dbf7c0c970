"""Cuts the arguments of a call as a reading says. The chunks are views, and nothing moves."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from pydevsync import _tree
from pydevsync._batches import cut_rules
from pydevsync._batches.cut_rules import Arguments, Reading
from pydevsync._batches.hints import Replicated, Split, without_hints
from pydevsync._batches.shapes import ARRAYS
from pydevsync._tree.kinds import node_type_of


def _cut_array(value: Any, dim: int, slices: list[slice]) -> Sequence[Any]:
    if isinstance(value, PackedSequence):
        samples = unpack_sequence(value)
        return [pack_sequence(samples[rows], enforce_sorted=False) for rows in slices]
    if isinstance(value, Tensor) and value.is_sparse:
        index = torch.arange(value.shape[dim], device=value.device)
        return [value.index_select(dim, index[rows]) for rows in slices]
    before = (slice(None),) * (dim % value.ndim)
    return [value[(*before, rows)] for rows in slices]


def _slices(sizes: list[int]) -> list[slice]:
    ends = itertools.accumulate(sizes)
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


class _Splitter:
    def __init__(self, reading: Reading, samples: Sequence[int]) -> None:
        self._count = len(samples)
        self._sizes = cut_rules.sizes_by_length(reading, samples)
        self._cut_parts = {part.path: part for part in reading if part.dim is not None}
        # By id and dimension, so that a tensor which is listed twice stays one.
        self._pieces: dict[tuple[int, int], Sequence[Any]] = {}

    def split(self, value: Any, path: str) -> Sequence[Any]:
        if isinstance(value, Replicated):
            return [without_hints(value.value)] * self._count
        if isinstance(value, Split):
            return self.split(value.value, path)
        part = self._cut_parts.get(path)
        if part is not None and part.dim is not None:
            return self._cut(value, part.dim, length=part.shape[part.dim])
        kind = node_type_of(type(value))
        if kind is None or isinstance(value, ARRAYS):
            return [value] * self._count
        children, keys = kind.flatten(value)
        columns = [
            self.split(child, path + _tree.step_of(keys, index))
            for index, child in enumerate(children)
        ]
        return [
            kind.unflatten(value, keys, [column[chunk] for column in columns])
            for chunk in range(self._count)
        ]

    def _cut(self, value: Any, dim: int, *, length: int) -> Sequence[Any]:
        sizes = self._sizes[length]
        if not isinstance(value, ARRAYS):
            return [value[items] for items in _slices(sizes)]
        if sizes == [length]:
            return [value]
        if (id(value), dim) not in self._pieces:
            self._pieces[id(value), dim] = _cut_array(value, dim, _slices(sizes))
        return self._pieces[id(value), dim]


def split(arguments: Arguments, reading: Reading, samples: Sequence[int]) -> list[dict[str, Any]]:
    """Return a chunk of the arguments, without hints, for each count of samples."""
    splitter = _Splitter(reading, samples)
    columns = {path: splitter.split(value, path) for path, value in arguments.items()}
    return [
        {path: column[chunk] for path, column in columns.items()} for chunk in range(len(samples))
    ]
