"""Compares the outputs of a call's chunks with its output in one piece."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._batches.distributions import output_node_type
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.merge_rules import Decision
from pydevsync._batches.shapes import is_sequence
from pydevsync._collectives.operands import without

# A mean of many values rounds far less than they do, and hides far more.
SCALAR_STRICTNESS = 30
_SAMPLED_VALUES = 1 << 16
REDUCED = Decision("scalars", "it is reduced over rows")


class _Stated(NamedTuple):
    """An output that the program has said how to merge."""

    value: Any


def record(output: Any) -> Any:
    """Return an output's numbers, as lists and dicts of new CPU tensors. Other leaves are None."""
    if isinstance(output, Replicated):
        return None
    if isinstance(output, Split):
        return _Stated(record(output.value))
    if isinstance(output, PackedSequence):
        return record(unpack_sequence(output))
    if isinstance(output, numpy.ndarray) and output.dtype.kind in "biuf":
        return torch.from_numpy(output.astype(numpy.float64))
    if isinstance(output, Tensor):
        if output.is_nested:
            return record(list(output.unbind()))
        return output.detach().to_dense().to(CPU, copy=True)
    kind = output_node_type(type(output))
    if kind is None:
        return None
    children, keys = kind.flatten(output)
    if is_sequence(output):
        return [record(child) for child in children]
    return {_tree.step_of(keys, index): record(child) for index, child in enumerate(children)}


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error over the value plus a typical one; for integers, the wrong share."""
    if actual.shape != expected.shape:
        return math.inf
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return differs.sum().item() / differs.numel()
    dtype = torch.promote_types(expected.dtype, torch.float32)
    sizes = expected.to(dtype).abs()
    # A median, since a mask may have filled the rest with the most negative number.
    sample = sizes.flatten()[:: sizes.numel() // _SAMPLED_VALUES + 1]
    usable = sample[(sample > 0) & (sample < 1e8)]
    typical = usable.median().item() if usable.numel() else 0.0
    errors = (actual.to(dtype) - expected).abs_().div_(sizes.add_(typical + 1e-4))
    return errors.where(differs, 0).nan_to_num(math.inf, math.inf).max().item()


@dataclasses.dataclass
class Evidence:
    """What one comparison has shown.

    Attributes:
        decisions: How each output is merged, by its path and its number of dimensions.
        differences: By path, how an output differs that no merge makes right.
        misshapen: Those of these paths that differ in their shape, and not only their values.
        reduced: By path, each value that is reduced over the rows: whole, and the chunks' stacked.
        same_shape: By path, each value that has one shape in the whole call and in its chunks.
        error: The largest error of the outputs that agree.
        is_weak: Whether some output only may be right, such as a mean with unknown weights.
        follows_rows: Whether any output depends on what was cut.
    """

    decisions: dict[tuple[str, int | None], Decision] = dataclasses.field(default_factory=dict)
    differences: dict[str, str] = dataclasses.field(default_factory=dict)
    misshapen: set[str] = dataclasses.field(default_factory=set)
    reduced: dict[str, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)
    same_shape: dict[str, tuple[Tensor, Sequence[Tensor]]] = dataclasses.field(default_factory=dict)
    error: float = 0.0
    is_weak: bool = False
    follows_rows: bool = False


def combined(stacked: Tensor, weights: Sequence[float] | None) -> Tensor:
    """Return the weighted mean of the chunks' values, or without weights their sum."""
    if weights is None:
        return stacked.sum(0)
    terms = [value * weight for value, weight in zip(stacked, weights, strict=True) if weight]
    return sum(terms, torch.zeros_like(stacked[0])) / sum(weights)


def _lies_among(stacked: Tensor, whole: Tensor, tolerance: float) -> bool:
    """Whether some weights could make ``whole`` the mean. A chunk with no label may be NaN."""
    low = stacked.nan_to_num(math.inf).amin(0)
    high = stacked.nan_to_num(-math.inf).amax(0)
    slack = (high - low) / 4 + tolerance * whole.abs()
    return bool(((low - slack <= whole) & (whole <= high + slack)).all())


@dataclasses.dataclass
class _Comparison:
    weightings: Sequence[Sequence[float]]
    tolerance: float
    evidence: Evidence = dataclasses.field(default_factory=Evidence)

    def visit(self, whole: Any, pieces: Sequence[Any], path: str) -> None:
        if any(type(piece) is not type(whole) for piece in pieces):
            self.evidence.differences[path] = "has another type in a chunk"
        elif isinstance(whole, _Stated):
            self._visit_stated(whole, pieces, path)
        elif isinstance(whole, Tensor):
            self._visit_tensors(whole, pieces, path)
        elif isinstance(whole, list):
            self._visit_lists(whole, pieces, path)
        elif isinstance(whole, dict):
            if any(piece.keys() != whole.keys() for piece in pieces):
                self.evidence.differences[path] = "has other keys in a chunk"
                return
            for step, child in whole.items():
                self.visit(child, [piece[step] for piece in pieces], path + step)

    def _visit_stated(self, whole: _Stated, pieces: Sequence[_Stated], path: str) -> None:
        """It helps to choose a reading, but the program is not told that it differs."""
        inner = compare(
            whole.value,
            [piece.value for piece in pieces],
            weightings=self.weightings,
            tolerance=self.tolerance,
        )
        self.evidence.is_weak |= inner.is_weak or bool(inner.differences)
        self.evidence.follows_rows |= inner.follows_rows
        self.evidence.error = max(self.evidence.error, inner.error)

    def _visit_lists(self, whole: list[Any], pieces: Sequence[list[Any]], path: str) -> None:
        if not whole and not any(pieces):
            return
        if sum(map(len, pieces)) == len(whole):
            self.evidence.decisions[path, None] = Decision("join", "its items add up")
            self.evidence.follows_rows = True
            items = [[item] for piece in pieces for item in piece]
        elif all(len(piece) == len(whole) for piece in pieces):
            self.evidence.decisions[path, None] = Decision("open", "its length is fixed")
            items = [list(column) for column in zip(*pieces, strict=True)]
        else:
            counts = list(map(len, pieces))
            self.evidence.differences[path] = f"has {len(whole)} items, but in the chunks {counts}"
            return
        for index, child in enumerate(whole):
            self.visit(child, items[index], f"{path}[{index}]")

    def _accept(self, error: float, path: str) -> bool:
        if error > self.tolerance:
            self.evidence.differences[path] = f"differs by {min(error, 9.99):.1%} of its size"
            return False
        self.evidence.error = max(self.evidence.error, error)
        return True

    def _visit_tensors(self, whole: Tensor, pieces: Sequence[Tensor], path: str) -> None:
        if all(piece.shape == whole.shape for piece in pieces):
            if whole.numel():
                self.evidence.same_shape[path] = whole, pieces
                self._visit_reduced(whole, pieces, path)
            return
        for dim in range(whole.dim()):
            rest = without(whole.shape, dim)
            fits = all(
                each.dim() == whole.dim() and without(each.shape, dim) == rest for each in pieces
            )
            if fits and sum(piece.shape[dim] for piece in pieces) == whole.shape[dim]:
                self.evidence.decisions[path, whole.dim()] = Decision("join", "it adds up", dim)
                self.evidence.follows_rows = True
                self._accept(distance(torch.cat(list(pieces), dim), whole), path)
                return
        shapes = " and ".join(str(tuple(piece.shape)) for piece in pieces)
        self.evidence.differences[path] = f"is {tuple(whole.shape)}, but in the chunks {shapes}"
        self.evidence.misshapen.add(path)

    def _visit_reduced(self, whole: Tensor, pieces: Sequence[Tensor], path: str) -> None:
        """Look at an output whose shape does not follow the rows: a constant, a mean or a sum."""
        evidence = self.evidence
        is_number = whole.shape in ((), (1,))
        limit = self.tolerance / SCALAR_STRICTNESS
        error = max(distance(piece, whole) for piece in pieces)
        if len(pieces) == 1 or whole.is_complex():
            self._accept(error, path)
            return
        if error <= limit:
            self._accept(error, path)
            if not is_number:
                evidence.decisions[path, whole.dim()] = Decision("first", "it is a constant")
            return
        whole = whole.double()
        stacked = torch.stack(list(pieces)).double()
        for weights in (None, *self.weightings):
            error = min(error, distance(combined(stacked, weights), whole))
        if error <= limit:
            self._accept(error, path)
        elif error <= self.tolerance or _lies_among(stacked, whole, self.tolerance):
            evidence.is_weak = True
        else:
            self._accept(error, path)
            return
        evidence.follows_rows = True
        evidence.reduced[path] = whole, stacked
        if not is_number:
            evidence.decisions[path, whole.dim()] = REDUCED


def compare(
    whole: Any, pieces: Sequence[Any], *, weightings: Sequence[Sequence[float]], tolerance: float
) -> Evidence:
    """Find out how the recorded outputs of the chunks make up that of the whole call.

    Args:
        weightings: The ways in which the chunks may count in a mean, such as by rows or by labels.
        tolerance: The largest ``distance`` that rounding explains.
    """
    comparison = _Comparison(weightings, tolerance)
    comparison.visit(whole, pieces, "output")
    return comparison.evidence
