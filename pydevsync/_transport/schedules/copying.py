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
    Step,
    cut,
    divided_up,
    round_of,
)

# A relay takes one piece's time longer for each device that it passes. With this many pieces for
# each, that adds a quarter.
_PIECES_PER_RELAY = 4


class Leaf(NamedTuple):
    """Its buffers are the source and then the targets, after those of the leaves before it."""

    size: int
    source: int
    targets: tuple[int, ...]


def _buffers(leaves: Sequence[Leaf]) -> list[dict[int, int]]:
    """Return, for each leaf, the number of its buffer on each device."""
    numbers = itertools.count()
    return [{device: next(numbers) for device in (leaf.source, *leaf.targets)} for leaf in leaves]


def _in_rounds(leaves: Sequence[Leaf], devices: int) -> list[Step]:
    """Each source sends to all of its targets itself."""
    jobs: dict[tuple[int, int], list[Job]] = collections.defaultdict(list)
    for number, (leaf, buffers) in enumerate(zip(leaves, _buffers(leaves), strict=True)):
        for target in leaf.targets:
            job = Job(number, leaf.size, ((buffers[leaf.source], 0),), ((buffers[target], 0),))
            jobs[leaf.source, target].append(job)
    pairs = sorted(jobs, key=lambda pair: round_of(pair[0], pair[1], devices))
    return [Step(source, target, tuple(jobs[source, target])) for source, target in pairs]


def _around_a_ring(leaves: Sequence[Leaf], devices: int, sizes: PieceSizes) -> list[Step]:
    """Each target passes a piece on to the next, while it receives the following piece."""
    buffers = _buffers(leaves)
    routes: dict[tuple[int, ...], list[tuple[int, int]]] = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        stops = sorted(leaf.targets, key=lambda target: round_of(leaf.source, target, devices))
        routes[(leaf.source, *stops)].append((number, leaf.size))

    hops = []
    for route, members in routes.items():
        total = sum(size for _, size in members)
        count = min(total // sizes.smallest, _PIECES_PER_RELAY * (len(route) - 2))
        count = max(count, divided_up(total, sizes.largest))
        for index, piece in enumerate(cut(members, count)):
            hops += [(index + hop, route, index, hop, piece) for hop in range(len(route) - 1)]

    steps: list[Step] = []
    latest: dict[tuple[tuple[int, ...], int], tuple[int]] = {}
    for _, route, index, hop, piece in sorted(hops, key=lambda hop: hop[0]):
        source, target = route[hop : hop + 2]
        jobs = tuple(
            Job(leaf, size, ((buffers[leaf][source], start),), ((buffers[leaf][target], start),))
            for leaf, start, size, _ in piece
        )
        steps.append(Step(source, target, jobs, reads_after=latest.get((route, index), ())))
        latest[route, index] = (len(steps) - 1,)
    return steps


def _is_bound_by_a_sender(leaves: Sequence[Leaf], sizes: PieceSizes) -> bool:
    """Return whether the busiest sender would be relieved if its targets relayed what it sends."""
    sent: collections.Counter[int] = collections.Counter()
    held: collections.Counter[int] = collections.Counter()
    received: collections.Counter[int] = collections.Counter()
    for leaf in leaves:
        sent[leaf.source] += leaf.size * len(leaf.targets)
        held[leaf.source] += leaf.size
        received.update(dict.fromkeys(leaf.targets, leaf.size))
    least = max(*held.values(), *received.values())
    has_pieces = max(held.values()) >= 2 * sizes.smallest
    return has_pieces and max(sent.values()) > least + least // _PIECES_PER_RELAY


@functools.lru_cache(maxsize=64)
def schedule_of(leaves: tuple[Leaf, ...], devices: int, sizes: PieceSizes) -> Schedule:
    if _is_bound_by_a_sender(leaves, sizes):
        return Schedule(_around_a_ring(leaves, devices, sizes))
    return Schedule(_in_rounds(leaves, devices))
