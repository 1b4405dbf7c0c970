"""Puts the steps of a schedule on streams, with the fewest waits that order them.

Each device has three streams. The caller's current one runs the kernels, and owns all the memory.
Two side streams send and receive. A step waits for the caller's earlier work on the devices whose
memory it touches, and at the end each current stream waits for the steps that touched its device.
So the caching allocator, which knows the current streams alone, cannot reuse memory too early.

A vector clock for each stream tells what it has waited for already, directly or not.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from pydevsync._transport.schedules.steps import Schedule, Step

CURRENT, SENDING, RECEIVING = range(3)
STREAMS_PER_DEVICE = 3


class Instruction(NamedTuple):
    """Waits, then a step if there is one, then records. Each of those is a stream and an event."""

    waits: list[tuple[int, int]]
    step: Step | None
    records: list[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class _Point:
    """A place in a stream's queue. It gets an event when a stream is to wait for it."""

    stream: int
    clock: tuple[int, ...]
    instruction: Instruction
    event: int | None = None

    def is_reached_by(self, clock: tuple[int, ...]) -> bool:
        return clock[self.stream] >= self.clock[self.stream]


def stream_of(device: int, kind: int) -> int:
    return device * STREAMS_PER_DEVICE + kind


class _Streams:
    def __init__(self, devices: int) -> None:
        count = devices * STREAMS_PER_DEVICE
        self.instructions: list[Instruction] = []
        self._clocks = [(0,) * count] * count
        self._events = 0

    def begin(self, step: Step | None) -> None:
        self.instructions.append(Instruction([], step, []))

    def follow(self, stream: int, other: int) -> None:
        """Note a wait that is made inside a copy."""
        self._merge(stream, self._clocks[other])

    def _merge(self, stream: int, clock: tuple[int, ...]) -> None:
        self._clocks[stream] = tuple(map(max, self._clocks[stream], clock))

    def wait(self, stream: int, points: Iterable[_Point]) -> None:
        # A point that implies another has the greater clock, so it is met first.
        for point in sorted(points, key=lambda point: sum(point.clock), reverse=True):
            if point.is_reached_by(self._clocks[stream]):
                continue
            if point.event is None:
                point.event = self._events
                point.instruction.records.append((point.stream, point.event))
                self._events += 1
            self.instructions[-1].waits.append((stream, point.event))
            self._merge(stream, point.clock)

    def work(self, stream: int) -> _Point:
        clock = list(self._clocks[stream])
        clock[stream] += 1
        self._clocks[stream] = tuple(clock)
        return _Point(stream, self._clocks[stream], self.instructions[-1])


@functools.lru_cache(maxsize=128)
def instructions_for(
    schedule: Schedule, devices: int, staged: frozenset[tuple[int, int]], *, has_barriers: bool
) -> list[Instruction]:
    """Return the steps with their waits and records.

    Args:
        staged: The pairs whose copies go through the host. The sending stream downloads, and the
            receiving one waits for that and uploads.
        has_barriers: A direct copy is torch's kind, which makes the two streams wait for each
            other, before and after. Otherwise it involves the sending stream alone.
    """
    streams = _Streams(devices)
    streams.begin(None)
    entries = [streams.work(stream_of(device, CURRENT)) for device in range(devices)]
    # For each step, the point at which it has finished with the memory of each of its devices.
    ends: list[dict[int, _Point]] = []
    for step in schedule.steps:
        source, target = step.source, step.target
        before_read = [entries[source], *(ends[number][source] for number in step.reads_after)]
        before_write = [entries[target], *(ends[number][target] for number in step.writes_after)]
        sender = stream_of(source, CURRENT if source == target else SENDING)
        receiver = stream_of(target, RECEIVING)
        streams.begin(step)
        if (source, target) in staged:
            streams.wait(sender, before_read)
            downloaded = streams.work(sender)
            streams.follow(receiver, sender)
            streams.wait(receiver, before_write)
            ends.append({source: downloaded, target: streams.work(receiver)})
            continue
        joins_streams = has_barriers and source != target
        if joins_streams:
            streams.follow(sender, receiver)
        streams.wait(sender, [*before_read, *before_write])
        ends.append(dict.fromkeys((source, target), streams.work(sender)))
        if joins_streams:
            streams.follow(receiver, sender)

    streams.begin(None)
    for device in range(devices):
        streams.wait(stream_of(device, CURRENT), [end[device] for end in ends if device in end])
    return streams.instructions
