"""Joins the outputs of the chunks into the output that one device would have given."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from pydevsync import _tree
from pydevsync._backends.reference_bulk import accumulator_dtype
from pydevsync._batches import merge_rules
from pydevsync._batches.distributions import output_node_type
from pydevsync._batches.hints import Replicated, Split, without_hints
from pydevsync._batches.merge_rules import Choice, Chunking, Decision
from pydevsync._batches.shapes import is_sequence, lengths_in
from pydevsync._collectives import functions
from pydevsync._collectives.operands import without
from pydevsync._errors import describe
from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._migration import migrate_tensors
from pydevsync._transport.links import move
from pydevsync._tree.kinds import NodeType, is_transformers_cache, node_type_of
from pydevsync._tree.parts import Attribute

_HINTS = (
    "Return Split(value, dim) to have it joined, or Replicated(value) to get the first one, or say "
    "so with out_dims."
)
# What a trial has shown, by an output's path and its number of dimensions, or None for a sequence.
Known = Mapping[tuple[str, int | None], Decision]
Builder = Callable[[], Any]


class Unmergeable(ValueError):
    """The chunks' outputs do not show what the whole call's would be."""

    @property
    def problem(self) -> str:
        """The message as a clause, without the caller's name."""
        return "it " + str(self).partition(": ")[2]


class Combination(NamedTuple):
    """How values that the chunks have reduced over their rows become one."""

    how: str  # "stack", "sum", "mean" or "first"
    weights: Sequence[Any]
    values: Sequence[Tensor]


def _fit_together(values: Sequence[Any], dim: int) -> bool:
    first = values[0]
    if not -first.ndim <= dim < first.ndim:
        return False
    return all(
        value.ndim == first.ndim
        and value.dtype == first.dtype
        and without(value.shape, dim) == without(first.shape, dim)
        for value in values
    )


def _is_note(container: object, key: object, value: object) -> bool:
    """Whether it describes its container, so that the first chunk's serves for all.

    That is an attribute without arrays on a dict or a list, such as a time or a name, or a number
    in a transformers cache, such as its length.
    """
    if not isinstance(key, Attribute):
        return False
    if isinstance(value, Tensor) and not value.dim():
        return is_transformers_cache(type(container))
    return isinstance(container, (Mapping, list)) and not lengths_in(value, 0)


def _weighted_mean(terms: Tensor, weights: Sequence[Any]) -> Tensor:
    """Return the mean over the first dimension. A term of weight 0 may even be NaN."""
    if any(isinstance(weight, Tensor) for weight in weights):
        placed = migrate_tensors(list(map(torch.as_tensor, weights)), terms.device)
        column = torch.stack([weight.reshape(()).to(terms.dtype) for weight in placed])
    else:
        column = move(torch.tensor(weights, dtype=terms.dtype, device="cpu"), terms.device)
    column = column.view(-1, *[1] * (terms.dim() - 1))
    total = column.sum()
    shares = (column / total).where(column != 0, 0)
    return (terms.where((column != 0) | (total == 0), 0) * shares).sum(0)


@dataclasses.dataclass
class Merger:
    """It lists all that must be joined, so that it travels together, and then builds the result.

    Attributes:
        device: That of the result. With None, each tensor is where its first piece is.
        scalars: ``"stack"``, ``"sum"`` or ``"mean"``.
        weights: Those of the chunks, for a mean.
        falls_back_on_torch: Whether an unclear output is merged as torch would, or raises.
        combine: Decides for each such value by its path, in place of ``scalars`` and ``weights``.
        before_joining: Gets the tensors of each chunk in turn, and returns those to be joined.
        device_for: Gives the device of a joined tensor by its path, in place of ``device``.
    """

    caller: str
    chunking: Chunking
    device: torch.device | None
    scalars: str
    weights: Sequence[Any]
    known: Known
    falls_back_on_torch: bool
    combine: Callable[[str, Sequence[Tensor]], Combination] | None = None
    before_joining: Callable[[Sequence[Tensor]], list[Tensor]] = list
    device_for: Callable[[str], torch.device | None] | None = None

    def merge(self, outputs: Sequence[Any]) -> Any:
        for output in outputs:
            _tree.flatten(output, self.caller, "output")  # which refuses a cyclic or endless nest
        self._columns: dict[tuple[int, torch.device | None], list[Sequence[Tensor]]] = {}
        build = self._plan(outputs, "output", hinted_dim=None)
        self._joined = {}
        for (dim, device), columns in self._columns.items():
            by_chunk = [self.before_joining(row) for row in zip(*columns, strict=True)]
            self._joined[dim, device] = functions.gather(by_chunk, device, dim=dim)
        return build()

    def _refusal(self, path: str, values: Sequence[Any], problem: str) -> Unmergeable:
        shown = [
            describe(value)
            if isinstance(value, Tensor) or node_type_of(type(value))
            else f"{value!r:.40}"
            for value in values
        ]
        return Unmergeable(
            f"{self.caller}: cannot merge {path}: {problem}. For chunks of "
            f"{list(self.chunking.rows)} rows it is {', '.join(shown)}. {_HINTS}"
        )

    def _join(self, values: Sequence[Any], path: str, dim: int) -> Builder:
        if not _fit_together(values, dim):
            raise self._refusal(path, values, f"its pieces do not fit along dimension {dim}")
        if isinstance(values[0], numpy.ndarray):
            return lambda: numpy.concatenate(values, dim)
        device = self.device if self.device_for is None else self.device_for(path)
        if all(isinstance(value, LazyTensor) for value in values):
            return lambda: values[0].join(values, dim, device or values[0].device)
        columns = self._columns.setdefault((dim, device), [])
        columns.append(values)
        index = len(columns) - 1
        return lambda: self._joined[dim, device][index]

    def _placed(self, tree: Any) -> Any:
        return tree if self.device is None else migrate_tensors(tree, self.device)

    def _take(self, value: Any) -> Builder:
        return lambda: self._placed(without_hints(value))

    def _combine(self, values: Sequence[Tensor], path: str) -> Builder:
        """Stack, add or average a value that each chunk has reduced over its rows."""
        how, weights = self.scalars, self.weights
        if self.combine is not None:
            how, weights, values = self.combine(path, values)
        first = values[0]
        if how == "first":
            return self._take(first)
        if how == "stack":
            return self._join([value.reshape(1) for value in values], path, 0)
        if how == "mean" and not (first.is_floating_point() or first.is_complex()):
            if len(values) == 1:
                return self._take(first)
            raise self._refusal(path, values, "it is an integer, which cannot hold a mean")
        stacked = self._join([value.unsqueeze(0) for value in values], path, 0)
        dtype = torch.int64 if first.dtype == torch.bool else first.dtype

        def combine() -> Tensor:
            terms = stacked().to(accumulator_dtype(first.dtype))
            if how == "mean":
                return _weighted_mean(terms, weights).to(dtype)
            return terms.sum(0).to(dtype)

        return combine

    def _are_equal(self, values: Sequence[Any]) -> bool:
        """This is the one step that reads values, and so makes the host wait."""
        if any(value.shape != values[0].shape for value in values):
            return False
        first, *others = self._placed([torch.as_tensor(value).detach() for value in values])
        return all(((first == other) | (first.isnan() & other.isnan())).all() for other in others)

    def _choice_for(self, values: Sequence[Any], path: str) -> Choice:
        shapes = [tuple(value.shape) for value in values]
        are_tensors = isinstance(values[0], Tensor)
        by_shapes = merge_rules.for_arrays(shapes, self.chunking, are_tensors=are_tensors)
        known = self.known.get((path, len(shapes[0])))
        if known is None or len(values) == 1:
            return by_shapes
        if known.action == "first":
            # It may have been equal in the trial by chance, as losses that start at 0 are.
            return Choice(known, by_shapes.otherwise)
        if known.action != "scalars":
            return merge_rules.always(known)
        if self.scalars != "stack" and are_tensors:
            return merge_rules.always(known)
        if self.falls_back_on_torch:
            return merge_rules.always(Decision("join", known.reason, self.chunking.dim))
        return by_shapes

    def _plan_arrays(self, values: Sequence[Any], path: str) -> Builder:
        if_equal, decision = self._choice_for(values, path)
        if if_equal != decision and self._are_equal(values):
            decision = if_equal
        if decision.action == "join":
            return self._join(values, path, decision.dim)
        if decision.action == "first":
            return self._take(values[0])
        if decision.action == "scalars":
            return self._combine(values, path)
        if self.falls_back_on_torch and _fit_together(values, self.chunking.dim):
            return self._join(values, path, self.chunking.dim)
        raise self._refusal(path, values, decision.reason)

    def _holds_samples(self, values: Sequence[Any], path: str, hinted_dim: int | None) -> bool:
        is_list = isinstance(values[0], list)
        if is_list and hinted_dim == 0:
            return True
        decision = self.known.get((path, None))
        if decision is None and is_list:
            inner_lengths = [lengths_in(value, self.chunking.dim) for value in values]
            decision = merge_rules.for_lists(list(map(len, values)), inner_lengths, self.chunking)
        if decision is None:
            return False
        if decision.action == "unclear" and not self.falls_back_on_torch:
            raise self._refusal(path, values, decision.reason)
        return decision.action == "join"

    def _plan_leaves(self, values: Sequence[Any], path: str) -> Builder:
        if all(_tree.equal(values[0], value) for value in values):
            return lambda: values[0]
        if isinstance(values[0], torch.device) and self.device is not None:
            return lambda: self.device
        raise self._refusal(path, values, "it differs between replicas and is no tensor")

    def _plan_containers(
        self, kind: NodeType, values: Sequence[Any], path: str, hinted_dim: int | None
    ) -> Builder:
        first = values[0]
        opened = [kind.flatten(value) for value in values]
        tables = [
            dict(zip(range(len(children)) if keys is None else keys, children, strict=True))
            for children, keys in opened
        ]
        context = kind.context or (lambda value: None)
        for value, table in zip(values, tables, strict=True):
            if table.keys() != tables[0].keys() or not _tree.equal(context(first), context(value)):
                raise self._refusal(path, values, "its keys or its length differ between replicas")
        _, keys = opened[0]
        builders = []
        for index, key in enumerate(tables[0]):
            column = [table[key] for table in tables]
            if _is_note(first, key, column[0]):
                builders.append(self._take(column[0]))
            else:
                builders.append(self._plan(column, path + _tree.step_of(keys, index), hinted_dim))
        return lambda: kind.unflatten(first, keys, [build() for build in builders])

    def _plan(self, values: Sequence[Any], path: str, hinted_dim: int | None) -> Builder:
        """Return a function that builds the merged value, once the tensors have been joined."""
        first = values[0]
        are_tensors = all(isinstance(value, Tensor) for value in values)
        if not are_tensors and any(type(value) is not type(first) for value in values):
            raise self._refusal(path, values, "its type differs between replicas")
        if isinstance(first, Replicated):
            return self._take(first)
        if isinstance(first, Split):
            return self._plan([value.value for value in values], path, first.dim)
        if isinstance(first, PackedSequence):
            samples = [sample for value in values for sample in unpack_sequence(value)]
            return lambda: pack_sequence(self._placed(samples), enforce_sorted=False)
        if isinstance(first, (Tensor, numpy.ndarray)):
            if hinted_dim is not None:
                return self._join(values, path, hinted_dim)
            return self._plan_arrays(values, path)
        if is_sequence(first) and self._holds_samples(values, path, hinted_dim):
            items = itertools.chain(*values)
            return self._take(list(items) if isinstance(first, list) else tuple(items))
        kind = output_node_type(type(first))
        if kind is None:
            return self._plan_leaves(values, path)
        return self._plan_containers(kind, values, path, hinted_dim)
