"""What a schedule is made of. Devices and buffers are numbers here, and sizes are in bytes.

A *leaf* is one tensor of a transfer, with a *buffer* for it on each device that takes part. Leaves
are laid end to end and split into *pieces* of equal length, so that one piece can be passed on
while the next arrives.

A device is taken to send one copy and receive one at a time. So copies are listed in rounds: in
round k device i sends to device i + k, and no two copies of a round share a sender or a receiver.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Leaves are split at multiples of this, which suits every dtype and the widest loads of a kernel.
_SPLIT_ALIGNMENT = 128

# A buffer's number, and an offset in it. It is a plain tuple, which native code reads faster.
Location = tuple[int, int]


class Job(NamedTuple):
    """Adjacent bytes of one leaf that are copied or reduced.

    A copy reads one location and writes one. A reduction reads its inputs, in order.
    """

    leaf: int
    size: int
    reads: tuple[Location, ...]
    writes: tuple[Location, ...]


class Step(NamedTuple):
    """Copies from one device to another, or a reduction on one device if the two are the same."""

    source: int
    target: int
    jobs: tuple[Job, ...]
    reads_after: tuple[int, ...] = ()  # the earlier steps that write what this one reads
    writes_after: tuple[int, ...] = ()  # those that read what it overwrites


class Schedule:
    """Steps in the order in which they are queued.

    Attributes:
        scratch_sizes: The working memory that each device needs, or nothing if none needs any. Its
            buffers are numbered after the caller's.
        pairs: Each source and target between which there is a copy.
        max_arrays: The most locations that one job reads and writes.
    """

    def __init__(self, steps: Sequence[Step], scratch_sizes: Sequence[int] = ()) -> None:
        self.steps = steps
        self.scratch_sizes = scratch_sizes
        self.pairs = {(step.source, step.target) for step in steps if step.source != step.target}
        # All jobs of a step have the same numbers of locations.
        self.max_arrays = max(len(step.jobs[0].reads + step.jobs[0].writes) for step in steps)


class PieceSizes(NamedTuple):
    """The bounds on a piece's size.

    A smaller piece is not worth its calls, and a larger one takes too much working memory.
    """

    smallest: int
    largest: int


class Segment(NamedTuple):
    """The part of one leaf that lies in a piece."""

    leaf: int
    start: int  # in the leaf
    size: int
    offset: int  # in the piece


def _align(size: int) -> int:
    return size + -size % _SPLIT_ALIGNMENT


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def split_into_pieces(leaf_sizes: dict[int, int], count: int) -> Iterator[list[Segment]]:
    """Lay leaves end to end, and split the whole into at most ``count`` pieces of equal length.

    Args:
        leaf_sizes: The size of each leaf, by its number.
    """
    total = sum(map(_align, leaf_sizes.values()))
    length = _align(ceil_div(total, count))
    piece: list[Segment] = []
    offset = 0
    for leaf, size in leaf_sizes.items():
        start = 0
        while start < size:
            taken = min(size - start, length - offset)
            piece.append(Segment(leaf, start, taken, offset))
            start += taken
            offset += _align(taken)
            if offset == length:
                yield piece
                piece = []
                offset = 0
    if piece:
        yield piece


def length_of(piece: Sequence[Segment]) -> int:
    """Return the bytes that a piece takes, with the padding after each segment."""
    return piece[-1].offset + _align(piece[-1].size)


def round_of(source: int, target: int, device_count: int) -> int:
    """Return the round in which one device sends to another."""
    return (target - source) % device_count
