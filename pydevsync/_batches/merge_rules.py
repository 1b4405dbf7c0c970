"""Decides from shapes alone how the chunks' values of one output are merged."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydevsync._batches import split_rules
from pydevsync._batches.shapes import has_dim
from pydevsync._batches.split_rules import SplitSpec

Shape = tuple[int, ...]


class Decision(NamedTuple):
    """How one output is merged.

    Attributes:
        action: One of these:

            - ``"cat"`` concatenates arrays along ``dim``, or the items of sequences.
            - ``"first"`` takes the first chunk's value, as for a constant.
            - ``"reduce"`` stacks, adds or averages a value that is reduced over the rows.
            - ``"recurse"`` merges sequences position by position.
            - ``"unclear"`` means that the shapes do not tell.
        reason: Why, as a clause. For an unclear output it becomes part of the error.
    """

    action: Literal["cat", "first", "reduce", "recurse", "unclear"]
    reason: str
    dim: int = 0


class ConditionalDecision(NamedTuple):
    """The decisions if the chunks' values are all equal, and if they are not.

    Where the two differ the values must be read, for which the host waits.
    """

    if_equal: Decision
    otherwise: Decision


def unconditional(decision: Decision) -> ConditionalDecision:
    return ConditionalDecision(if_equal=decision, otherwise=decision)


@dataclasses.dataclass(frozen=True)
class Chunking:
    """What the merge needs to know about the split of the call.

    Attributes:
        rows: The count of rows in each chunk.
        dim: The usual dimension of the batch.
        hinted_dims: The dimensions along which hints have split arguments.
        stacks_scalars: Whether a reduced output becomes a vector with a value for each chunk.
    """

    rows: Sequence[int]
    dim: int
    hinted_dims: frozenset[int] = frozenset()
    stacks_scalars: bool = True


def chunking_of(spec: SplitSpec, sample_counts: Sequence[int], dim: int) -> Chunking:
    """Describe the split of a call into chunks with these counts of samples.

    The rows are those of the first value that is split.
    """
    lengths = split_rules.split_lengths(spec)
    rows = (
        split_rules.sizes_by_length(spec, sample_counts)[lengths[0]] if lengths else sample_counts
    )
    hinted_dims = {entry.dim for entry in spec if entry.is_hinted and entry.dim is not None}
    return Chunking(rows=rows, dim=dim, hinted_dims=frozenset(hinted_dims), stacks_scalars=False)


def decide_for_arrays(
    shapes: Sequence[Shape], chunking: Chunking, *, are_tensors: bool = True
) -> ConditionalDecision:
    """Decide how to merge an output that has these shapes in the chunks."""
    ndim = len(shapes[0])
    if any(len(shape) != ndim for shape in shapes):
        return unconditional(Decision("unclear", "its number of dimensions differs"))
    if ndim == 0 and are_tensors:
        return unconditional(Decision("reduce", "it has no dimension"))
    if len(shapes) == 1:
        return unconditional(Decision("first", "there is one chunk"))
    rows = list(chunking.rows)
    row_dims = [dim for dim in range(ndim) if [shape[dim] for shape in shapes] == rows]
    decision = _decide_by_rows(row_dims, ndim, chunking)
    if decision is not None:
        return unconditional(decision)
    if are_tensors and set(shapes) == {(1,)}:
        return unconditional(Decision("reduce", "it is one number"))
    return _decide_by_values(shapes, row_dims, chunking)


def _decide_by_rows(row_dims: Sequence[int], ndim: int, chunking: Chunking) -> Decision | None:
    """Decide by the dimensions in which each chunk's output has its count of rows, if they tell."""

    def is_hinted(dim: int) -> bool:
        return dim in chunking.hinted_dims or dim - ndim in chunking.hinted_dims

    usual_dims = [dim for dim in row_dims if chunking.dim in (dim, dim - ndim)]
    # With equal chunks, only a hint makes it more than chance that another dimension fits.
    are_chunks_unequal = len(set(chunking.rows)) > 1
    other_dims = [
        dim for dim in row_dims if dim not in usual_dims and (are_chunks_unequal or is_hinted(dim))
    ]
    if len(usual_dims) + len(other_dims) > 1 and is_hinted(other_dims[0]):
        return Decision("unclear", "several of its dimensions could be the batch")
    if usual_dims:
        return Decision("cat", "it has each chunk's rows", dim=usual_dims[0])
    if len(other_dims) == 1:
        return Decision("cat", "it has each chunk's rows", dim=other_dims[0])
    return None


def _decide_by_values(
    shapes: Sequence[Shape], row_dims: Sequence[int], chunking: Chunking
) -> ConditionalDecision:
    """Decide for an output with no sure batch dimension, which may be a constant."""
    lengths = []
    if has_dim(shapes[0], chunking.dim):
        lengths = [shape[chunking.dim] for shape in shapes]
    follows_rows = _may_follow_rows(lengths, chunking.rows)
    is_stacked_already = chunking.stacks_scalars and len(lengths) > 0 and lengths[0] == 1

    if row_dims and shapes[0] != (1,):
        otherwise = Decision("unclear", f"its batch may be in dimension {row_dims[0]}")
    elif follows_rows or is_stacked_already:
        otherwise = Decision("cat", "its length follows the rows", dim=chunking.dim)
    else:
        otherwise = Decision("unclear", "it differs between replicas and has no batch dimension")
    if len(set(shapes)) > 1:
        return unconditional(otherwise)

    if follows_rows and lengths[0] > 0:
        if_equal = Decision("unclear", "it may be a constant, or rows that are equal")
    else:
        if_equal = Decision("first", "it is the same in every chunk")
    return ConditionalDecision(if_equal=if_equal, otherwise=otherwise)


def _may_follow_rows(lengths: Sequence[int], rows: Sequence[int]) -> bool:
    """Return whether an output's lengths may depend on the chunks' rows, without being equal.

    Such an output has an item for each token, or for each token that a mask selects.
    """
    if not lengths:
        return False
    if len(set(lengths)) > 1:
        return True
    return len(set(rows)) == 1 and lengths[0] % rows[0] == 0


def decide_for_lists(
    item_counts: Sequence[int], array_lengths: Sequence[set[int | None]], chunking: Chunking
) -> Decision:
    """Decide how to merge a list, from its count of items and its arrays' lengths in each chunk."""
    rows = list(chunking.rows)
    if list(item_counts) != rows or len(rows) == 1:
        return Decision("recurse", "it lacks an item for each row")
    if len(set(rows)) == 1:  # with equal chunks, the counts may fit by chance
        if array_lengths[0] == {None}:
            return Decision("unclear", "it may hold a number for each row, or several losses")
        if list(array_lengths) == [{count} for count in rows]:
            return Decision("recurse", "each of its arrays has the chunk's rows")
    return Decision("cat", "it has an item for each row")
