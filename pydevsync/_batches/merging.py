"""Merges the outputs of the chunks into the output that the whole call would have given.

Here ``pieces`` are the values at one path in the chunks' outputs, in the order of the chunks.
"""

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
from pydevsync._batches.merge_rules import Chunking, ConditionalDecision, Decision
from pydevsync._batches.shapes import is_sequence, lengths_in
from pydevsync._collectives import functions
from pydevsync._collectives.operands import without_dim
from pydevsync._errors import describe
from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._migration import migrate_tensors
from pydevsync._transport.links import move
from pydevsync._tree.kinds import NodeType, is_transformers_cache, node_type_of
from pydevsync._tree.parts import Attribute

_HOW_TO_HINT = (
    "Return Split(value, dim) to have it joined, or Replicated(value) to get the first one, or say "
    "so with out_dims."
)

# How a trial has found that each output is merged, by its path and its number of dimensions, which
# is None for a sequence.
MergeDecisions = Mapping[tuple[str, int | None], Decision]
# How much each chunk counts in a mean.
Weights = Sequence[float | Tensor]
# Returns a merged value. It may be called only after the tensors have been gathered.
_Builder = Callable[[], object]


class MergeError(ValueError):
    """The chunks' outputs do not show what the whole call's would be."""

    @property
    def problem(self) -> str:
        """The message as a clause, without the caller's name."""
        _, _, message = str(self).partition(": ")
        return f"it {message}"


class Reduction(NamedTuple):
    """How values that the chunks have reduced over their rows become one.

    Attributes:
        op: ``"stack"``, ``"sum"``, ``"mean"`` or ``"first"``.
        weights: Those of the pieces, for a mean.
    """

    op: str
    weights: Weights
    pieces: Sequence[Tensor]


@dataclasses.dataclass
class Merger:
    """Merges the outputs of one call.

    It works in three steps, so that all tensors travel together. It walks the outputs, notes the
    tensors to concatenate, and makes a builder for each value. Then it gathers those tensors, and
    then it calls the builders.

    Attributes:
        device: That of the result. With None, each tensor is where its first piece is.
        scalars: How reduced outputs are merged: ``"stack"``, ``"sum"`` or ``"mean"``.
        weights: Those of the chunks, for a mean.
        known: What a trial has found. It comes before the rules that read only shapes.
        falls_back_on_torch: Whether an unclear output is merged as torch would, or raises.
        choose_reduction: Decides for each reduced output, from its path and its pieces, in place
            of ``scalars`` and ``weights``.
        before_gather: Gets the tensors of each chunk in turn, and returns those to be gathered.
        device_for: Returns the device of a concatenated tensor by its path, in place of ``device``.
    """

    caller: str
    chunking: Chunking
    device: torch.device | None
    scalars: str
    weights: Weights
    trial_decisions: MergeDecisions
    falls_back_on_torch: bool
    choose_reduction: Callable[[str, Sequence[Tensor]], Reduction] | None = None
    before_gather: Callable[[Sequence[Tensor]], list[Tensor]] = list
    device_for: Callable[[str], torch.device | None] | None = None

    def merge(self, outputs: Sequence[object]) -> Any:
        """Return the merged output, given that of each chunk.

        Raises:
            Unmergeable: Neither a hint, a trial nor the shapes tell how to merge some value.
        """
        for output in outputs:
            # The walk below would not end on a cyclic or endless nest, for which this raises.
            _tree.flatten(output, self.caller, "output")
        # By dimension and device: the pieces of each output, and later their concatenations.
        self._to_gather: dict[tuple[int, torch.device | None], list[Sequence[Tensor]]] = {}
        self._gathered: dict[tuple[int, torch.device | None], list[Tensor]] = {}

        build = self._plan(outputs, "output", hinted_dim=None)
        for (dim, device), pieces_by_output in self._to_gather.items():
            tensors_by_chunk = [
                self.before_gather(tensors) for tensors in zip(*pieces_by_output, strict=True)
            ]
            self._gathered[dim, device] = functions.gather(tensors_by_chunk, device, dim=dim)
        return build()

    def _plan(self, pieces: Sequence[Any], path: str, hinted_dim: int | None) -> _Builder:
        """Return the builder of any value, which lies inside a ``Split`` if there is a dim."""
        first = pieces[0]
        are_tensors = all(isinstance(piece, Tensor) for piece in pieces)
        if not are_tensors and any(type(piece) is not type(first) for piece in pieces):
            raise self._error(path, pieces, "its type differs between replicas")
        if isinstance(first, Replicated):
            return self._plan_as_is(first)
        if isinstance(first, Split):
            return self._plan([piece.value for piece in pieces], path, hinted_dim=first.dim)
        if isinstance(first, PackedSequence):
            samples = [sample for piece in pieces for sample in unpack_sequence(piece)]
            return lambda: pack_sequence(self._to_device(samples), enforce_sorted=False)
        if isinstance(first, (Tensor, numpy.ndarray)):
            if hinted_dim is not None:
                return self._plan_cat(pieces, path, hinted_dim)
            return self._plan_arrays(pieces, path)
        if is_sequence(first) and self._holds_samples(pieces, path, hinted_dim):
            items = itertools.chain.from_iterable(pieces)
            return self._plan_as_is(list(items) if isinstance(first, list) else tuple(items))
        node_type = output_node_type(type(first))
        if node_type is None:
            return self._plan_leaves(pieces, path)
        return self._plan_containers(node_type, pieces, path, hinted_dim)

    def _plan_as_is(self, value: object) -> _Builder:
        """Return the builder of a value that only has to lose its hints and move to the device."""
        return lambda: self._to_device(without_hints(value))

    def _plan_leaves(self, pieces: Sequence[object], path: str) -> _Builder:
        """Return the builder of a value that is neither an array nor a container."""
        first = pieces[0]
        if all(_tree.equal(first, piece) for piece in pieces):
            return lambda: first
        if isinstance(first, torch.device) and self.device is not None:
            return lambda: self.device
        raise self._error(path, pieces, "it differs between replicas and is no tensor")

    def _plan_containers(
        self, node_type: NodeType, pieces: Sequence[object], path: str, hinted_dim: int | None
    ) -> _Builder:
        """Return the builder of a container whose children are merged key by key."""
        first = pieces[0]
        flattened = [node_type.flatten(piece) for piece in pieces]
        children_by_chunk = [
            dict(zip(range(len(children)) if keys is None else keys, children, strict=True))
            for children, keys in flattened
        ]
        first_children = children_by_chunk[0]
        for piece, children in zip(pieces, children_by_chunk, strict=True):
            is_alike = children.keys() == first_children.keys()
            if is_alike and node_type.context is not None:
                is_alike = _tree.equal(node_type.context(first), node_type.context(piece))
            if not is_alike:
                raise self._error(path, pieces, "its keys or its length differ between replicas")

        _, keys = flattened[0]
        builders = []
        for index, (key, first_child) in enumerate(first_children.items()):
            if _is_metadata(first, key, first_child):
                builders.append(self._plan_as_is(first_child))
            else:
                child_pieces = [children[key] for children in children_by_chunk]
                child_path = path + _tree.step_of(keys, index)
                builders.append(self._plan(child_pieces, child_path, hinted_dim))
        return lambda: node_type.unflatten(first, keys, [build() for build in builders])

    def _holds_samples(
        self, pieces: Sequence[Sequence[object]], path: str, hinted_dim: int | None
    ) -> bool:
        """Return whether a sequence has an item for each row, so that it is concatenated."""
        is_list = isinstance(pieces[0], list)
        if is_list and hinted_dim == 0:
            return True
        decision = self.trial_decisions.get((path, None))
        if decision is None:
            if not is_list:
                return False
            item_counts = [len(piece) for piece in pieces]
            array_lengths = [lengths_in(piece, self.chunking.dim) for piece in pieces]
            decision = merge_rules.decide_for_lists(item_counts, array_lengths, self.chunking)
        if decision.action == "unclear" and not self.falls_back_on_torch:
            raise self._error(path, pieces, decision.reason)
        return decision.action == "cat"

    def _plan_arrays(self, pieces: Sequence[Any], path: str) -> _Builder:
        """Return the builder of a tensor or numpy array that has no hint."""
        if_equal, otherwise = self._decide_for_arrays(pieces, path)
        decision = otherwise
        if if_equal != otherwise and self._are_equal(pieces):
            decision = if_equal
        if decision.action == "cat":
            return self._plan_cat(pieces, path, decision.dim)
        if decision.action == "first":
            return self._plan_as_is(pieces[0])
        if decision.action == "reduce":
            return self._plan_reduction(pieces, path)
        if self.falls_back_on_torch and _can_cat(pieces, self.chunking.dim):
            return self._plan_cat(pieces, path, self.chunking.dim)
        raise self._error(path, pieces, decision.reason)

    def _decide_for_arrays(
        self, pieces: Sequence[Tensor | numpy.ndarray], path: str
    ) -> ConditionalDecision:
        """Decide as a trial has found, where that can be followed, or else by the shapes."""
        shapes = [tuple(piece.shape) for piece in pieces]
        are_tensors = isinstance(pieces[0], Tensor)
        by_shapes = merge_rules.decide_for_arrays(shapes, self.chunking, are_tensors=are_tensors)
        by_trial = self.trial_decisions.get((path, len(shapes[0])))
        if by_trial is None or len(pieces) == 1:
            return by_shapes
        if by_trial.action == "first":
            # It may have been equal in the trial by chance, as losses that start at 0 are.
            return ConditionalDecision(if_equal=by_trial, otherwise=by_shapes.otherwise)
        can_reduce = are_tensors and self.scalars != "stack"
        if by_trial.action != "reduce" or can_reduce:
            return merge_rules.unconditional(by_trial)
        if self.falls_back_on_torch:
            as_torch = Decision("cat", by_trial.reason, dim=self.chunking.dim)
            return merge_rules.unconditional(as_torch)
        return by_shapes

    def _are_equal(self, pieces: Sequence[Tensor | numpy.ndarray]) -> bool:
        """Return whether all pieces have the same values.

        This is the one step that reads values, and so makes the host wait.
        """
        if any(piece.shape != pieces[0].shape for piece in pieces):
            return False
        first, *others = self._to_device([torch.as_tensor(piece).detach() for piece in pieces])
        return all(((first == other) | (first.isnan() & other.isnan())).all() for other in others)

    def _plan_cat(self, pieces: Sequence[Any], path: str, dim: int) -> Callable[[], Any]:
        """Return the builder of a concatenation, and note its tensors for the gather."""
        if not _can_cat(pieces, dim):
            raise self._error(path, pieces, f"its pieces do not fit along dimension {dim}")
        first = pieces[0]
        if isinstance(first, numpy.ndarray):
            return lambda: numpy.concatenate(pieces, dim)
        device = self.device if self.device_for is None else self.device_for(path)
        if all(isinstance(piece, LazyTensor) for piece in pieces):
            return lambda: first.join(pieces, dim, device or first.device)
        pieces_by_output = self._to_gather.setdefault((dim, device), [])
        index = len(pieces_by_output)
        pieces_by_output.append(pieces)
        return lambda: self._gathered[dim, device][index]

    def _plan_reduction(self, pieces: Sequence[Tensor], path: str) -> _Builder:
        """Return the builder that stacks, adds or averages values that the chunks have reduced."""
        if self.choose_reduction is None:
            op = self.scalars
            weights = self.weights
        else:
            op, weights, pieces = self.choose_reduction(path, pieces)
        first = pieces[0]
        if op == "first":
            return self._plan_as_is(first)
        if op == "stack":
            return self._plan_cat([piece.reshape(1) for piece in pieces], path, dim=0)
        if op == "mean" and not (first.is_floating_point() or first.is_complex()):
            if len(pieces) == 1:
                return self._plan_as_is(first)
            raise self._error(path, pieces, "it is an integer, which cannot hold a mean")
        build_stacked = self._plan_cat([piece.unsqueeze(0) for piece in pieces], path, dim=0)
        result_dtype = torch.int64 if first.dtype == torch.bool else first.dtype

        def build() -> Tensor:
            stacked = build_stacked().to(accumulator_dtype(first.dtype))
            if op == "mean":
                return _weighted_mean(stacked, weights).to(result_dtype)
            return stacked.sum(0).to(result_dtype)

        return build

    def _to_device(self, tree: object) -> Any:
        return tree if self.device is None else migrate_tensors(tree, self.device)

    def _error(self, path: str, pieces: Sequence[object], problem: str) -> MergeError:
        shown = ", ".join(map(_describe_piece, pieces))
        return MergeError(
            f"{self.caller}: cannot merge {path}: {problem}. For chunks of "
            f"{list(self.chunking.rows)} rows it is {shown}. {_HOW_TO_HINT}"
        )


def _describe_piece(piece: object) -> str:
    if isinstance(piece, Tensor) or node_type_of(type(piece)) is not None:
        return describe(piece)
    return f"{piece!r:.40}"


def _can_cat(pieces: Sequence[Tensor | numpy.ndarray], dim: int) -> bool:
    """Return whether arrays have one dtype, and one shape apart from ``dim``."""
    first = pieces[0]
    if not -first.ndim <= dim < first.ndim:
        return False
    return all(
        piece.ndim == first.ndim
        and piece.dtype == first.dtype
        and without_dim(piece.shape, dim) == without_dim(first.shape, dim)
        for piece in pieces
    )


def _is_metadata(container: object, key: object, value: object) -> bool:
    """Return whether a child describes its container, so that the first chunk's serves for all.

    That is an attribute without arrays on a dict or a list, such as a time or a name, or a number
    in a transformers cache, such as its length.
    """
    if not isinstance(key, Attribute):
        return False
    if isinstance(value, Tensor) and value.dim() == 0:
        return is_transformers_cache(type(container))
    return isinstance(container, (Mapping, list)) and not lengths_in(value, 0)


def _weighted_mean(stacked: Tensor, weights: Weights) -> Tensor:
    """Return the mean over the first dimension. A value of weight 0 may even be NaN."""
    if any(isinstance(weight, Tensor) for weight in weights):
        on_device = migrate_tensors(list(map(torch.as_tensor, weights)), stacked.device)
        weight_column = torch.stack([weight.reshape(()).to(stacked.dtype) for weight in on_device])
    else:
        on_host = torch.tensor(weights, dtype=stacked.dtype, device="cpu")
        weight_column = move(on_host, stacked.device)
    trailing_ones = [1] * (stacked.dim() - 1)
    weight_column = weight_column.view(-1, *trailing_ones)
    total = weight_column.sum()
    shares = (weight_column / total).where(weight_column != 0, 0)
    # If all weights are 0 the values are kept, so that a mean over nothing stays NaN.
    counted = stacked.where((weight_column != 0) | (total == 0), 0)
    return (counted * shares).sum(0)
