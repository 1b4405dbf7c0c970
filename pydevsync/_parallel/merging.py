"""Joins the outputs of the replicas into the output that one device would have given."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from pydevsync import _tree
from pydevsync._backends.reference_bulk import accumulator_dtype
from pydevsync._collectives import functions
from pydevsync._collectives.operands import without
from pydevsync._errors import describe
from pydevsync._migration import migrate
from pydevsync._parallel.hints import Replicated, Split, without_hints
from pydevsync._parallel.splitting import WHO, lengths_in
from pydevsync._tree.kinds import kind_of

_HINTS = "Return Split(value, dim) to have it joined, or Replicated(value) to get the first one."


@dataclasses.dataclass
class Merger:
    """Walks the outputs twice: to list what must be joined, so that it travels together, and to
    build the result.
    """

    rows: Sequence[int]
    device: torch.device
    dim: int
    hinted_dims: set[int]
    scalars: str  # "stack", "sum" or "mean"
    weights: Sequence[Any]  # of the chunks, for a mean

    def merge(self, outputs: Sequence[Any]) -> Any:
        for output in outputs:
            _tree.flatten(output, WHO, "output")
        self._wanted: dict[int, list[Sequence[Tensor]]] = {}
        build = self._plan(outputs, "output", None)
        self._joined = {
            dim: functions.gather(list(map(list, zip(*columns, strict=True))), self.device, dim=dim)
            for dim, columns in self._wanted.items()
        }
        return build()

    def _unclear(self, path: str, values: Sequence[Any], problem: str) -> ValueError:
        shown = [
            describe(v) if isinstance(v, Tensor) or kind_of(type(v)) else f"{v!r:.40}"
            for v in values
        ]
        return ValueError(
            f"{WHO}: cannot merge {path}: {problem}. For chunks of {list(self.rows)} rows it is "
            f"{', '.join(shown)}. {_HINTS}"
        )

    def _join(self, values: Sequence[Any], path: str, dim: int) -> Any:
        first = values[0]
        if not -first.ndim <= dim < first.ndim or any(
            (v.dtype, without(v.shape, dim)) != (first.dtype, without(first.shape, dim))
            for v in values
        ):
            raise self._unclear(path, values, f"its pieces do not fit along dimension {dim}")
        if isinstance(first, numpy.ndarray):
            return lambda: numpy.concatenate(values, dim)
        columns = self._wanted.setdefault(dim, [])
        columns.append(values)
        index = len(columns) - 1
        return lambda: self._joined[dim][index]

    def _first(self, values: Sequence[Any]) -> Any:
        return lambda: migrate(without_hints(values[0]), self.device)

    def _scalars(self, values: Sequence[Tensor], path: str) -> Any:
        if self.scalars == "mean" and not (values[0].is_floating_point() or values[0].is_complex()):
            if len(values) == 1:
                return self._first(values)
            raise self._unclear(path, values, "it is an integer, which cannot hold a mean")
        stacked = self._join([value.reshape(1) for value in values], path, 0)

        def combine() -> Tensor:
            terms = stacked()
            wide = terms.to(accumulator_dtype(terms.dtype))
            if self.scalars == "mean":
                placed = [
                    migrate(w, self.device) if isinstance(w, Tensor) else w for w in self.weights
                ]
                weights = torch.stack(
                    [
                        torch.as_tensor(w, device=self.device).reshape(()).to(wide.dtype)
                        for w in placed
                    ]
                )
                # A chunk of weight 0 may have a NaN for its mean, and gets a gradient of 0.
                total = weights.sum()
                shares = (weights / total).where(weights != 0, 0)
                wide = wide.where((weights != 0) | (total == 0), 0) * shares
            return (
                wide.sum()
                .to(terms.dtype if terms.dtype != torch.bool else torch.int64)
                .reshape(values[0].shape)
            )

        return stacked if self.scalars == "stack" else combine

    def _all_equal(self, values: Sequence[Any]) -> bool:
        if any(value.shape != values[0].shape for value in values):
            return False
        first, *others = migrate([torch.as_tensor(value).detach() for value in values], self.device)
        return all(
            bool(((first == other) | (first.isnan() & other.isnan())).all()) for other in others
        )

    def _arrays(self, values: Sequence[Any], path: str) -> Any:
        first, rows, rank = values[0], list(self.rows), values[0].ndim
        if any(value.ndim != rank for value in values):
            raise self._unclear(path, values, "its number of dimensions differs")
        if rank == 0 and isinstance(first, Tensor):
            return self._scalars(values, path)
        dim = self.dim % rank if -rank <= self.dim < rank else None
        fitting = [d for d in range(rank) if [value.shape[d] for value in values] == rows]
        if len(values) == 1:
            return self._first(values)
        # With equal chunks, only a hint makes it more than chance that another dimension fits.
        others = [
            d
            for d in fitting
            if d != dim and (len(set(rows)) > 1 or {d, d - rank} & self.hinted_dims)
        ]
        if len(others) + (dim in fitting) > 1 and {others[0], others[0] - rank} & self.hinted_dims:
            raise self._unclear(path, values, "several of its dimensions could be the batch")
        if dim is not None and dim in fitting:
            return self._join(values, path, dim)
        if len(others) == 1:
            return self._join(values, path, others[0])
        if fitting and first.shape != (1,) and not self._all_equal(values):
            raise self._unclear(path, values, f"its batch may be in dimension {fitting[0]}")
        if isinstance(first, Tensor) and all(value.shape == (1,) for value in values):
            return self._scalars(values, path)
        lengths = [] if dim is None else [value.shape[dim] for value in values]
        # Such as a row for each token, or for each token that a mask selects.
        follows_rows = len(set(lengths)) > 1 or (
            len(set(rows)) == 1 and bool(lengths) and lengths[0] % rows[0] == 0
        )
        if self._all_equal(values):
            if follows_rows and lengths[0]:
                raise self._unclear(path, values, "it may be a constant, or rows that are equal")
            return self._first(values)
        if dim is not None and (follows_rows or (lengths[0] == 1 and self.scalars == "stack")):
            return self._join(values, path, dim)
        raise self._unclear(path, values, "it differs between replicas and has no batch dimension")

    def _holds_samples(self, values: Sequence[Any], path: str, hinted: int | None) -> bool:
        if not isinstance(values[0], list):
            return False
        if hinted == 0 or [len(value) for value in values] != list(self.rows):
            return hinted == 0
        lengths = [set(lengths_in(value, self.dim)) for value in values]
        if len(set(self.rows)) > 1 or len(values) == 1:
            return len(values) > 1
        if lengths[0] == {None}:
            raise self._unclear(
                path, values, "it may hold a number for each row, or several losses"
            )
        return lengths != [{rows} for rows in self.rows]

    def _plan(self, values: Sequence[Any], path: str, hinted: int | None) -> Any:
        """Returns a function that builds the merged value."""
        first = values[0]
        arrays = all(isinstance(value, Tensor) for value in values)
        if not arrays and any(type(value) is not type(first) for value in values):
            raise self._unclear(path, values, "its type differs between replicas")
        if isinstance(first, Replicated):
            return self._first(values)
        if isinstance(first, Split):
            return self._plan([value.value for value in values], path, first.dim)
        if isinstance(first, PackedSequence):
            samples = [sample for value in values for sample in unpack_sequence(value)]
            return lambda: pack_sequence(migrate(samples, self.device), enforce_sorted=False)
        if isinstance(first, (Tensor, numpy.ndarray)):
            return (
                self._arrays(values, path) if hinted is None else self._join(values, path, hinted)
            )
        if self._holds_samples(values, path, hinted):
            return self._first([list(itertools.chain(*values))])
        if (kind := kind_of(type(first))) is None:
            if all(_tree.equal(first, value) for value in values):
                return lambda: first
            if isinstance(first, torch.device):
                return lambda: self.device
            raise self._unclear(path, values, "it differs between replicas and is no tensor")
        opened = [kind.open(value) for value in values]
        names = [list(range(len(children)) if keys is None else keys) for children, keys in opened]
        same_context = not kind.context or all(
            _tree.equal(kind.context(first), kind.context(v)) for v in values
        )
        if not same_context or any(set(own) != set(names[0]) for own in names):
            raise self._unclear(path, values, "its keys or its length differ between replicas")
        tables = [
            dict(zip(own, children, strict=True))
            for own, (children, _) in zip(names, opened, strict=True)
        ]
        keys = opened[0][1]
        builders = [
            self._plan([table[name] for table in tables], path + _tree.step_of(keys, index), hinted)
            for index, name in enumerate(names[0])
        ]
        return lambda: kind.close(first, keys, [build() for build in builders])
