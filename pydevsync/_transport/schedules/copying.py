"""Schedules for copies. Each leaf goes from one device to one or several others."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pydevsync._transport.schedules.steps import (
    Job,
    PieceSizes,
    Schedule,
    Segment,
    Step,
    ceil_div,
    round_of,
    split_into_pieces,
)

# A relay takes one piece's time longer for each device that it passes. With this many pieces for
# each, that adds a quarter.
_PIECES_PER_RELAY = 4

# A source, and then its targets in the order in which a piece visits them.
_Ring = tuple[int, ...]


class Leaf(NamedTuple):
    """A tensor to copy, with the devices of its source and its targets.

    Its buffers are the source and then the targets, numbered after those of the leaves before it.
    """

    size: int
    source: int
    targets: tuple[int, ...]


class _Hop(NamedTuple):
    """The copy of one piece from the device at ``position`` in a ring to the next."""

    ring: _Ring
    position: int
    piece_index: int
    segments: list[Segment]


def _number_buffers(leaves: Sequence[Leaf]) -> list[dict[int, int]]:
    """Return, for each leaf, the number of its buffer on each device."""
    numbers = itertools.count()
    return [{device: next(numbers) for device in (leaf.source, *leaf.targets)} for leaf in leaves]


def _send_directly(leaves: Sequence[Leaf], device_count: int) -> list[Step]:
    """Return steps in which each source sends to all of its targets itself, in rounds."""
    buffers = _number_buffers(leaves)
    jobs_by_pair: dict[tuple[int, int], list[Job]] = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        read = (buffers[number][leaf.source], 0)
        for target in leaf.targets:
            write = (buffers[number][target], 0)
            job = Job(number, leaf.size, reads=(read,), writes=(write,))
            jobs_by_pair[leaf.source, target].append(job)
    steps = [Step(source, target, tuple(jobs)) for (source, target), jobs in jobs_by_pair.items()]
    return sorted(steps, key=lambda step: round_of(step.source, step.target, device_count))


def _list_hops(leaves: Sequence[Leaf], device_count: int, piece_sizes: PieceSizes) -> list[_Hop]:
    """Split the leaves of each ring into pieces, and return all hops in the order of their time."""
    leaf_sizes_by_ring: dict[_Ring, dict[int, int]] = collections.defaultdict(dict)
    for number, leaf in enumerate(leaves):
        stops = sorted(leaf.targets, key=lambda target: round_of(leaf.source, target, device_count))
        leaf_sizes_by_ring[(leaf.source, *stops)][number] = leaf.size

    hops = []
    for ring, leaf_sizes in leaf_sizes_by_ring.items():
        total = sum(leaf_sizes.values())
        relay_count = len(ring) - 2  # all devices but the first and the last
        piece_count = min(total // piece_sizes.smallest, _PIECES_PER_RELAY * relay_count)
        piece_count = max(piece_count, ceil_div(total, piece_sizes.largest))
        for piece_index, segments in enumerate(split_into_pieces(leaf_sizes, piece_count)):
            for position in range(len(ring) - 1):
                hops.append(_Hop(ring, position, piece_index, segments))
    # Each piece sets out one hop's time after the piece before it.
    return sorted(hops, key=lambda hop: hop.piece_index + hop.position)


def _relay_around_rings(
    leaves: Sequence[Leaf], device_count: int, piece_sizes: PieceSizes
) -> list[Step]:
    """Return steps in which each target passes a piece on, while it receives the next piece."""
    buffers = _number_buffers(leaves)
    steps: list[Step] = []
    # By a ring and a piece's index, the number of the step that last moved that piece.
    last_step: dict[tuple[_Ring, int], int] = {}
    for hop in _list_hops(leaves, device_count, piece_sizes):
        source = hop.ring[hop.position]
        target = hop.ring[hop.position + 1]
        jobs = tuple(
            Job(
                leaf=segment.leaf,
                size=segment.size,
                reads=((buffers[segment.leaf][source], segment.start),),
                writes=((buffers[segment.leaf][target], segment.start),),
            )
            for segment in hop.segments
        )
        piece = (hop.ring, hop.piece_index)
        reads_after = (last_step[piece],) if piece in last_step else ()
        last_step[piece] = len(steps)
        steps.append(Step(source, target, jobs, reads_after=reads_after))
    return steps


def _is_faster_to_relay(leaves: Sequence[Leaf], piece_sizes: PieceSizes) -> bool:
    """Return whether the busiest sender would be relieved if its targets relayed what it sends."""
    sent_directly: collections.Counter[int] = collections.Counter()
    sent_once: collections.Counter[int] = collections.Counter()
    received: collections.Counter[int] = collections.Counter()
    for leaf in leaves:
        sent_directly[leaf.source] += leaf.size * len(leaf.targets)
        sent_once[leaf.source] += leaf.size
        received.update(dict.fromkeys(leaf.targets, leaf.size))
    if max(sent_once.values()) < 2 * piece_sizes.smallest:
        return False  # there would be only one piece
    # Times are in the bytes that the busiest link carries.
    least_time = max(*sent_once.values(), *received.values())
    relay_time = least_time + least_time // _PIECES_PER_RELAY
    return relay_time < max(sent_directly.values())


@functools.lru_cache(maxsize=64)
def make_schedule(leaves: tuple[Leaf, ...], device_count: int, piece_sizes: PieceSizes) -> Schedule:
    """Return the schedule that copies these leaves. It is cached, and must not be changed."""
    if _is_faster_to_relay(leaves, piece_sizes):
        return Schedule(_relay_around_rings(leaves, device_count, piece_sizes))
    return Schedule(_send_directly(leaves, device_count))
