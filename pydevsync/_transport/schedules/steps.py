"""What a schedule is made of. Devices and buffers are numbers here, and sizes are in bytes.

A device is taken to send one copy and receive one at a time. So copies are listed in rounds: in
round k device i sends to device i + k, and no two copies of a round share a sender or a receiver.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Tensors are cut at multiples of this, which suits every dtype and the widest loads of a kernel.
_CUT_ALIGNMENT = 128


class Job(NamedTuple):
    """Bytes of one leaf that are copied or reduced. Each place is a buffer and an offset in it."""

    leaf: int
    size: int
    reads: tuple[tuple[int, int], ...]
    writes: tuple[tuple[int, int], ...]


class Step(NamedTuple):
    """Copies from one device to another, or a reduction on one device if the two are the same."""

    source: int
    target: int
    jobs: tuple[Job, ...]
    reads_after: tuple[int, ...] = ()  # the earlier steps that write what this one reads
    writes_after: tuple[int, ...] = ()  # those that read what it overwrites


class Schedule:
    """Steps in the order in which they are queued.

    The caller's buffers are numbered first. One more for each device follows, of ``scratch`` bytes.
    """

    def __init__(self, steps: Sequence[Step], scratch: Sequence[int] = ()) -> None:
        self.steps = steps
        self.scratch = scratch
        self.pairs = {(step.source, step.target) for step in steps if step.source != step.target}
        self.most_arrays = max(len(step.jobs[0].reads + step.jobs[0].writes) for step in steps)


class PieceSizes(NamedTuple):
    """A smaller piece is not worth its calls, and a larger one takes too much working memory."""

    smallest: int
    largest: int


class Segment(NamedTuple):
    """The part of one leaf that lies in a piece."""

    leaf: int
    start: int  # in the leaf
    size: int
    offset: int  # in the piece


def _aligned(size: int) -> int:
    return size + -size % _CUT_ALIGNMENT


def divided_up(size: int, parts: int) -> int:
    return -(-size // parts)


def cut(leaves: Sequence[tuple[int, int]], count: int) -> Iterator[list[Segment]]:
    """Lay leaves end to end, and cut the whole into at most ``count`` pieces of equal length.

    Each leaf is given as its number and its size.
    """
    length = _aligned(divided_up(sum(_aligned(size) for _, size in leaves), count))
    piece: list[Segment] = []
    offset = 0
    for leaf, size in leaves:
        start = 0
        while start < size:
            taken = min(size - start, length - offset)
            piece.append(Segment(leaf, start, taken, offset))
            start += taken
            offset += _aligned(taken)
            if offset == length:
                yield piece
                piece = []
                offset = 0
    if piece:
        yield piece


def length_of(piece: Sequence[Segment]) -> int:
    return piece[-1].offset + _aligned(piece[-1].size)


def round_of(source: int, target: int, devices: int) -> int:
    return (target - source) % devices
