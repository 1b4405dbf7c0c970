"""Compares the outputs of a call's chunks with its output in one piece.

Here ``whole`` is a value in the output of the whole call, and ``pieces`` are the values at the same
path in the chunks' outputs. All are *records*: copies of the numbers on the CPU, which outlive the
sandboxed run that made them.
"""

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
from pydevsync._collectives.operands import without_dim

# The tolerance is divided by this for a reduced output. A mean of many values rounds far less than
# they do, and hides far more.
REDUCED_STRICTNESS = 30

# A tensor's typical magnitude is taken from about this many of its values.
_MAX_SAMPLED_VALUES = 1 << 16
# A larger magnitude is taken for the fill value of a mask.
_MAX_ORDINARY_MAGNITUDE = 1e8
# An error is relative to at least this much, so that rounding near zero does not count.
_MIN_MAGNITUDE = 1e-4
# A message shows no more than 999%.
_MAX_ERROR_SHOWN = 9.99


@dataclasses.dataclass(frozen=True)
class _HintedRecord:
    """The record of an output inside a ``Split``, for which the program has said how to merge."""

    value: "Record"


Record = Tensor | list["Record"] | dict[str, "Record"] | _HintedRecord | None


def record(output: object) -> Record:
    """Return an output's numbers, as lists and dicts of new CPU tensors. Other leaves are None.

    The keys of the dicts are the steps of paths, such as ``.loss`` or ``['loss']``.
    """
    if isinstance(output, Replicated):
        return None
    if isinstance(output, Split):
        return _HintedRecord(record(output.value))
    if isinstance(output, PackedSequence):
        return record(unpack_sequence(output))
    if isinstance(output, numpy.ndarray) and output.dtype.kind in "biuf":  # real numbers
        return torch.from_numpy(output.astype(numpy.float64))
    if isinstance(output, Tensor):
        if output.is_nested:
            return record(list(output.unbind()))
        return output.detach().to_dense().to(CPU, copy=True)
    node_type = output_node_type(type(output))
    if node_type is None:
        return None
    children, keys = node_type.flatten(output)
    if is_sequence(output):
        return [record(child) for child in children]
    return {_tree.step_of(keys, index): record(child) for index, child in enumerate(children)}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error of a value, over its own magnitude plus the tensor's typical one.

    For integers it is the share of the values that differ, and for unequal shapes infinity. NaN
    counts as equal to NaN.
    """
    if actual.shape != expected.shape:
        return math.inf
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return differs.sum().item() / differs.numel()
    dtype = torch.promote_types(expected.dtype, torch.float32)
    magnitudes = expected.to(dtype).abs()
    scales = magnitudes.add_(_typical_magnitude(magnitudes) + _MIN_MAGNITUDE)
    errors = (actual.to(dtype) - expected).abs_().div_(scales)
    return errors.where(differs, 0).nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def _typical_magnitude(magnitudes: Tensor) -> float:
    """Return a median, since a mask may have filled the rest with the most negative number."""
    stride = magnitudes.numel() // _MAX_SAMPLED_VALUES + 1
    sample = magnitudes.flatten()[::stride]
    ordinary = sample[(sample > 0) & (sample < _MAX_ORDINARY_MAGNITUDE)]
    return ordinary.median().item() if ordinary.numel() > 0 else 0.0


def reduce_pieces(stacked: Tensor, weights: Sequence[float] | None) -> Tensor:
    """Return the weighted mean of the chunks' stacked values, or without weights their sum."""
    if weights is None:
        return stacked.sum(0)
    # A chunk of weight 0 has no label, so its value may be NaN.
    addends = [value * weight for value, weight in zip(stacked, weights, strict=True) if weight]
    return sum(addends, torch.zeros_like(stacked[0])) / sum(weights)


class ReducedOutput(NamedTuple):
    """A sum or mean over the rows, in float64: the whole call's, and the chunks' stacked."""

    whole: Tensor
    stacked: Tensor


class FixedShapeOutput(NamedTuple):
    """An output that has the same shape in the whole call and in each chunk."""

    whole: Tensor
    pieces: Sequence[Tensor]


@dataclasses.dataclass
class Comparison:
    """What one comparison has shown.

    Attributes:
        decisions: How each output is merged, by its path and its number of dimensions, which is
            None for a sequence.
        differences: By path, how an output differs that no merge makes right.
        shape_mismatches: Those of these paths that differ in shape, and not only in their values.
        reduced: By path, the outputs that are reduced over the rows.
        fixed_shape: By path, the outputs whose shapes do not follow the rows.
        max_error: The largest relative error of the outputs that agree.
        is_inconclusive: Whether some output only may be right, such as a mean with unknown weights.
        depends_on_rows: Whether any output depends on what was split.
    """

    decisions: dict[tuple[str, int | None], Decision] = dataclasses.field(default_factory=dict)
    differences: dict[str, str] = dataclasses.field(default_factory=dict)
    shape_mismatches: set[str] = dataclasses.field(default_factory=set)
    reduced: dict[str, ReducedOutput] = dataclasses.field(default_factory=dict)
    fixed_shape: dict[str, FixedShapeOutput] = dataclasses.field(default_factory=dict)
    max_error: float = 0.0
    is_inconclusive: bool = False
    depends_on_rows: bool = False


def compare(
    whole: Record,
    pieces: Sequence[Record],
    *,
    weightings: Sequence[Sequence[float]],
    tolerance: float,
) -> Comparison:
    """Find out how the recorded outputs of the chunks make up that of the whole call.

    Args:
        weightings: The ways in which the chunks may count in a mean, such as by rows or by labels.
        tolerance: The largest ``relative_error`` that rounding explains.
    """
    comparer = _Comparer(weightings, tolerance)
    comparer.visit(whole, pieces, "output")
    return comparer.result


@dataclasses.dataclass
class _Comparer:
    """Walks the records side by side for ``compare``, and fills in the result."""

    weightings: Sequence[Sequence[float]]
    tolerance: float
    result: Comparison = dataclasses.field(default_factory=Comparison)

    def visit(self, whole: Record, pieces: Sequence[Any], path: str) -> None:
        if any(type(piece) is not type(whole) for piece in pieces):
            self.result.differences[path] = "has another type in a chunk"
        elif isinstance(whole, _HintedRecord):
            self._visit_hinted(whole, pieces)
        elif isinstance(whole, Tensor):
            self._visit_tensors(whole, pieces, path)
        elif isinstance(whole, list):
            self._visit_lists(whole, pieces, path)
        elif isinstance(whole, dict):
            self._visit_dicts(whole, pieces, path)

    def _visit_hinted(self, whole: _HintedRecord, pieces: Sequence[_HintedRecord]) -> None:
        """Let a hinted output help to choose a spec, but never report that it differs."""
        inner = compare(
            whole.value,
            [piece.value for piece in pieces],
            weightings=self.weightings,
            tolerance=self.tolerance,
        )
        if inner.is_inconclusive or inner.differences:
            self.result.is_inconclusive = True
        if inner.depends_on_rows:
            self.result.depends_on_rows = True
        self.result.max_error = max(self.result.max_error, inner.max_error)

    def _visit_dicts(
        self, whole: dict[str, Record], pieces: Sequence[dict[str, Record]], path: str
    ) -> None:
        if any(piece.keys() != whole.keys() for piece in pieces):
            self.result.differences[path] = "has other keys in a chunk"
            return
        for step, child in whole.items():
            self.visit(child, [piece[step] for piece in pieces], path + step)

    def _visit_lists(self, whole: list[Record], pieces: Sequence[list[Record]], path: str) -> None:
        if not whole and not any(pieces):
            return
        counts = [len(piece) for piece in pieces]
        if sum(counts) == len(whole):
            self.result.decisions[path, None] = Decision("cat", "its items add up")
            self.result.depends_on_rows = True
            pieces_by_item = [[item] for piece in pieces for item in piece]
        elif all(count == len(whole) for count in counts):
            self.result.decisions[path, None] = Decision("recurse", "its length is fixed")
            pieces_by_item = [list(items) for items in zip(*pieces, strict=True)]
        else:
            self.result.differences[path] = f"has {len(whole)} items, but in the chunks {counts}"
            return
        for index, item in enumerate(whole):
            self.visit(item, pieces_by_item[index], f"{path}[{index}]")

    def _visit_tensors(self, whole: Tensor, pieces: Sequence[Tensor], path: str) -> None:
        if all(piece.shape == whole.shape for piece in pieces):
            if whole.numel() > 0:
                self.result.fixed_shape[path] = FixedShapeOutput(whole, pieces)
                self._visit_fixed_shape(whole, pieces, path)
            return
        cat_dim = _find_cat_dim(whole, pieces)
        if cat_dim is None:
            shapes = " and ".join(str(tuple(piece.shape)) for piece in pieces)
            self.result.differences[path] = f"is {tuple(whole.shape)}, but in the chunks {shapes}"
            self.result.shape_mismatches.add(path)
            return
        self.result.decisions[path, whole.dim()] = Decision("cat", "it adds up", dim=cat_dim)
        self.result.depends_on_rows = True
        self._note_error(relative_error(torch.cat(list(pieces), cat_dim), whole), path)

    def _visit_fixed_shape(self, whole: Tensor, pieces: Sequence[Tensor], path: str) -> None:
        """Find out whether an output is a constant, a sum or mean over the rows, or wrong."""
        result = self.result
        # The rules reduce a single number in any case, so it needs no decision.
        is_number = whole.shape in ((), (1,))
        strict_tolerance = self.tolerance / REDUCED_STRICTNESS
        error = max(relative_error(piece, whole) for piece in pieces)
        if len(pieces) == 1 or whole.is_complex():
            self._note_error(error, path)
            return
        if error <= strict_tolerance:
            self._note_error(error, path)
            if not is_number:
                result.decisions[path, whole.dim()] = Decision("first", "it is a constant")
            return

        whole = whole.double()
        stacked = torch.stack(list(pieces)).double()
        for weights in (None, *self.weightings):
            error = min(error, relative_error(reduce_pieces(stacked, weights), whole))
        if error <= strict_tolerance:
            self._note_error(error, path)
        elif error <= self.tolerance or _could_be_a_mean(whole, stacked, self.tolerance):
            result.is_inconclusive = True
        else:
            self._note_error(error, path)
            return
        result.depends_on_rows = True
        result.reduced[path] = ReducedOutput(whole, stacked)
        if not is_number:
            result.decisions[path, whole.dim()] = Decision("reduce", "it is reduced over rows")

    def _note_error(self, error: float, path: str) -> None:
        """Count an output's error as rounding, or as a difference if it is too large for that."""
        if error > self.tolerance:
            shown = min(error, _MAX_ERROR_SHOWN)
            self.result.differences[path] = f"differs by {shown:.1%} of its size"
        else:
            self.result.max_error = max(self.result.max_error, error)


def _find_cat_dim(whole: Tensor, pieces: Sequence[Tensor]) -> int | None:
    """Return the first dimension along which the pieces concatenate to the shape of the whole."""
    if any(piece.dim() != whole.dim() for piece in pieces):
        return None
    for dim in range(whole.dim()):
        other_sizes = without_dim(whole.shape, dim)
        others_match = all(without_dim(piece.shape, dim) == other_sizes for piece in pieces)
        if others_match and sum(piece.shape[dim] for piece in pieces) == whole.shape[dim]:
            return dim
    return None


def _could_be_a_mean(whole: Tensor, stacked: Tensor, tolerance: float) -> bool:
    """Return whether ``whole`` lies among the chunks' values, as a mean with any weights does.

    The NaN of a chunk with no label is left out.
    """
    low = stacked.nan_to_num(nan=math.inf).amin(0)
    high = stacked.nan_to_num(nan=-math.inf).amax(0)
    slack = (high - low) / 4 + tolerance * whole.abs()
    return bool(((low - slack <= whole) & (whole <= high + slack)).all())
