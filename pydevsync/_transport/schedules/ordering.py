"""Puts the steps of a schedule on streams, with the fewest waits that order them.

Each device has three streams. The caller's current one runs the kernels, and owns all the memory.
Two side streams send and receive. A step waits for the caller's earlier work on the devices whose
memory it touches, and at the end each current stream waits for the steps that touched its device.
So the caching allocator, which knows the current streams alone, cannot reuse memory too early.

Each stream has a *vector clock*, which says how much of every stream's work it has waited for,
directly or not. A wait that would add nothing to the clock is left out.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from pydevsync._transport.schedules.steps import Schedule, Step

# The roles of a device's streams.
CURRENT = 0
SENDING = 1
RECEIVING = 2
STREAMS_PER_DEVICE = 3

# The numbers of a stream and of an event. It is a plain tuple, which native code reads faster.
StreamAndEvent = tuple[int, int]
# The sources and targets of copies.
Pairs = frozenset[tuple[int, int]]
# For each stream, how many times it has had work.
_Clock = tuple[int, ...]


class Instruction(NamedTuple):
    """A step, if any, with the events that are waited for before it and recorded after it."""

    waits: list[StreamAndEvent]
    step: Step | None
    records: list[StreamAndEvent]


@dataclasses.dataclass(eq=False)
class _Point:
    """A place in a stream's queue. It gets an event when a stream is to wait for it."""

    stream: int
    clock: _Clock
    instruction: Instruction
    event: int | None = None

    def is_reached_by(self, clock: _Clock) -> bool:
        """Return whether a stream with this clock has already waited for this point."""
        return clock[self.stream] >= self.clock[self.stream]


def stream_of(device: int, role: int) -> int:
    """Return the number of one of a device's streams."""
    return device * STREAMS_PER_DEVICE + role


class _Streams:
    """The clocks of all streams, and the instructions that have brought them there."""

    def __init__(self, device_count: int) -> None:
        stream_count = device_count * STREAMS_PER_DEVICE
        self.instructions: list[Instruction] = []
        self._clocks: list[_Clock] = [(0,) * stream_count] * stream_count
        self._event_count = 0

    def begin(self, step: Step | None) -> None:
        """Start a new instruction, to which the following waits and work belong."""
        self.instructions.append(Instruction(waits=[], step=step, records=[]))

    def note_implicit_wait(self, stream: int, other: int) -> None:
        """Note that a copy itself makes ``stream`` wait for all that ``other`` has queued."""
        self._merge(stream, self._clocks[other])

    def _merge(self, stream: int, clock: _Clock) -> None:
        self._clocks[stream] = tuple(map(max, self._clocks[stream], clock))

    def wait(self, stream: int, points: Iterable[_Point]) -> None:
        """Make a stream wait for those of the points that it has not yet waited for."""
        # A point that implies another has the greater clock, so it is met first.
        for point in sorted(points, key=lambda point: sum(point.clock), reverse=True):
            if point.is_reached_by(self._clocks[stream]):
                continue
            if point.event is None:
                point.event = self._event_count
                point.instruction.records.append((point.stream, point.event))
                self._event_count += 1
            self.instructions[-1].waits.append((stream, point.event))
            self._merge(stream, point.clock)

    def work(self, stream: int) -> _Point:
        """Note work on a stream, and return the point after it."""
        clock = list(self._clocks[stream])
        clock[stream] += 1
        self._clocks[stream] = tuple(clock)
        return _Point(stream, self._clocks[stream], self.instructions[-1])


@functools.lru_cache(maxsize=128)
def instructions_for(
    schedule: Schedule, device_count: int, staged: Pairs, *, has_barriers: bool
) -> list[Instruction]:
    """Return the steps with their waits and records. The list is cached, and must not be changed.

    Args:
        staged: The pairs whose copies go through the host. The sending stream downloads, and the
            receiving one waits for that and uploads.
        has_barriers: A direct copy is torch's kind, which makes the two streams wait for each
            other, before and after. Otherwise it involves the sending stream alone.
    """
    streams = _Streams(device_count)
    streams.begin(step=None)
    # For each device, the end of the caller's earlier work.
    starts = [streams.work(stream_of(device, CURRENT)) for device in range(device_count)]
    # For each step, the point at which it has finished with the memory of each of its devices.
    ends: list[dict[int, _Point]] = []

    for step in schedule.steps:
        source = step.source
        target = step.target
        is_reduction = source == target
        before_read = [starts[source], *(ends[number][source] for number in step.reads_after)]
        before_write = [starts[target], *(ends[number][target] for number in step.writes_after)]
        sender = stream_of(source, CURRENT if is_reduction else SENDING)
        receiver = stream_of(target, RECEIVING)
        streams.begin(step)
        if (source, target) in staged:
            streams.wait(sender, before_read)
            downloaded = streams.work(sender)
            streams.note_implicit_wait(receiver, sender)
            streams.wait(receiver, before_write)
            uploaded = streams.work(receiver)
            ends.append({source: downloaded, target: uploaded})
        else:
            joins_streams = has_barriers and not is_reduction
            if joins_streams:
                streams.note_implicit_wait(sender, receiver)
            streams.wait(sender, [*before_read, *before_write])
            done = streams.work(sender)
            ends.append({source: done, target: done})
            if joins_streams:
                streams.note_implicit_wait(receiver, sender)

    # The caller's later work waits for every step that touched its device.
    streams.begin(step=None)
    for device in range(device_count):
        streams.wait(stream_of(device, CURRENT), [end[device] for end in ends if device in end])
    return streams.instructions
