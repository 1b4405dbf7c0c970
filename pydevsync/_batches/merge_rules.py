"""Decides from shapes alone how the chunks' outputs are merged."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydevsync._batches import cut_rules
from pydevsync._batches.cut_rules import Reading

Shape = tuple[int, ...]
# "join" concatenates arrays, or the items of sequences. "open" merges a sequence item by item.
Action = Literal["join", "first", "scalars", "open", "unclear"]


class Decision(NamedTuple):
    action: Action
    reason: str
    dim: int = 0


class Choice(NamedTuple):
    """The decisions if the chunks' values are all equal, and if they are not.

    Where the two differ the values must be read, for which the host waits.
    """

    if_equal: Decision
    otherwise: Decision


@dataclasses.dataclass(frozen=True)
class Chunking:
    """How the call was cut."""

    rows: Sequence[int]
    dim: int
    hinted_dims: frozenset[int] = frozenset()
    stacks_scalars: bool = True


def chunking_of(reading: Reading, samples: Sequence[int], dim: int) -> Chunking:
    """Describe the cut of a call into chunks with these counts of samples."""
    lengths = cut_rules.cut_lengths(reading)
    rows = cut_rules.sizes_by_length(reading, samples)[lengths[0]] if lengths else samples
    hinted = {part.dim for part in reading if part.is_stated and part.dim is not None}
    return Chunking(rows, dim, frozenset(hinted), stacks_scalars=False)


def always(decision: Decision) -> Choice:
    return Choice(decision, decision)


def _unclear(reason: str) -> Decision:
    return Decision("unclear", reason)


def _by_rows(shapes: Sequence[Shape], chunking: Chunking, fitting: list[int]) -> Decision | None:
    """Decide by the ``fitting`` dimensions, in which each chunk's output has its count of rows."""
    rank = len(shapes[0])

    def is_hinted(dim: int) -> bool:
        return dim in chunking.hinted_dims or dim - rank in chunking.hinted_dims

    usual = [dim for dim in fitting if chunking.dim in (dim, dim - rank)]
    # With equal chunks, only a hint makes it more than chance that another dimension fits.
    are_unequal = len(set(chunking.rows)) > 1
    others = [dim for dim in fitting if dim not in usual and (are_unequal or is_hinted(dim))]
    if len(usual) + len(others) > 1 and is_hinted(others[0]):
        return _unclear("several of its dimensions could be the batch")
    if usual or len(others) == 1:
        return Decision("join", "it has each chunk's rows", (usual or others)[0])
    return None


def _by_values(shapes: Sequence[Shape], chunking: Chunking, fitting: list[int]) -> Choice:
    rank = len(shapes[0])
    rows = chunking.rows
    lengths = [shape[chunking.dim] for shape in shapes] if -rank <= chunking.dim < rank else []
    # Such as a row for each token, or for each token that a mask selects.
    follows_rows = len(set(lengths)) > 1 or (
        len(set(rows)) == 1 and bool(lengths) and lengths[0] % rows[0] == 0
    )
    if follows_rows and lengths[0]:
        if_equal = _unclear("it may be a constant, or rows that are equal")
    else:
        if_equal = Decision("first", "it is the same in every chunk")
    if fitting and shapes[0] != (1,):
        otherwise = _unclear(f"its batch may be in dimension {fitting[0]}")
    elif follows_rows or (lengths[:1] == [1] and chunking.stacks_scalars):
        otherwise = Decision("join", "its length follows the rows", chunking.dim)
    else:
        otherwise = _unclear("it differs between replicas and has no batch dimension")
    if len(set(shapes)) > 1:
        return always(otherwise)
    return Choice(if_equal, otherwise)


def for_arrays(shapes: Sequence[Shape], chunking: Chunking, *, are_tensors: bool = True) -> Choice:
    """Decide for an output that has these shapes in the chunks."""
    rank = len(shapes[0])
    if any(len(shape) != rank for shape in shapes):
        return always(_unclear("its number of dimensions differs"))
    if rank == 0 and are_tensors:
        return always(Decision("scalars", "it has no dimension"))
    if len(shapes) == 1:
        return always(Decision("first", "there is one chunk"))
    rows = list(chunking.rows)
    fitting = [dim for dim in range(rank) if [shape[dim] for shape in shapes] == rows]
    if (decision := _by_rows(shapes, chunking, fitting)) is not None:
        return always(decision)
    if are_tensors and set(shapes) == {(1,)}:
        return always(Decision("scalars", "it is one number"))
    return _by_values(shapes, chunking, fitting)


def for_lists(
    counts: Sequence[int], inner_lengths: Sequence[set[int | None]], chunking: Chunking
) -> Decision:
    """Decide for a list, from its count of items and the lengths of its arrays in each chunk."""
    rows = list(chunking.rows)
    if list(counts) != rows or len(rows) == 1:
        return Decision("open", "it lacks an item for each row")
    if len(set(rows)) == 1:
        if inner_lengths[0] == {None}:
            return _unclear("it may hold a number for each row, or several losses")
        if list(inner_lengths) == [{count} for count in rows]:
            return Decision("open", "each of its arrays has the chunk's rows")
    return Decision("join", "it has an item for each row")
