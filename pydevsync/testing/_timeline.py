"""Replays what the virtual devices were asked to do, as if they worked side by side.

The C++ half keeps a journal, with an entry for each product, copy, event and wait. Here each entry
becomes a task that depends on earlier ones, and starts once those have ended and its hardware is
free.
"""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import heapq
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy
import torch

from pydevsync.testing import _machine
from pydevsync.testing._library import DeviceType
from pydevsync.testing._machine import HOST


class _Step(enum.IntEnum):
    """The numbers of ``Step`` in csrc/journal.h."""

    PRODUCT = 0
    COPY = 1
    RECORD = 2
    WAIT = 3
    HOST_WAITS_FOR_EVENT = 4
    HOST_WAITS_FOR_STREAM = 5
    HOST_WAITS_FOR_DEVICE = 6


_HOST_WAITS = (_Step.HOST_WAITS_FOR_EVENT, _Step.HOST_WAITS_FOR_STREAM, _Step.HOST_WAITS_FOR_DEVICE)
_MICROSECONDS_PER_SECOND = 1e6


class _Entry(NamedTuple):
    """The fields of ``Entry`` in csrc/journal.h.

    Attributes:
        by_caller: Whether the thread is the one that opened the block.
        amount: The multiply-adds of a product, the bytes of a copy, or the number of an event.
    """

    step: int
    by_caller: int
    thread: int
    device: int
    stream: int
    amount: int
    source: int
    target: int


class _Rates(NamedTuple):
    flops: float
    peer_bandwidth: float
    host_bandwidth: float


class _Resource(NamedTuple):
    """A part of a device that does one thing at a time."""

    job: Literal["multiplies", "sends", "receives"]
    device: int


@dataclasses.dataclass(slots=True)
class _Task:
    """An entry, which holds its resources for its duration once its dependencies have ended.

    Attributes:
        dependencies: The positions of earlier tasks in the list of all.
    """

    entry: _Entry
    dependencies: set[int]
    resources: list[_Resource]
    duration: float
    start: float = 0.0

    @property
    def end(self) -> float:
        return self.start + self.duration


class _Track(NamedTuple):
    """A row of the trace: a stream of a device, or a thread of the host."""

    device: int
    stream_or_thread: int

    def ids(self) -> dict[str, int]:
        """Return its numbers. Perfetto wants positive ones, and no thread's in two processes."""
        process = self.device - HOST + 1
        return {"pid": process, "tid": 100 * (self.stream_or_thread + 1) + process}


@dataclasses.dataclass
class Timeline:
    """The result of :func:`timeline`. Its times are seconds of the model, not of any machine.

    Attributes:
        busy: The time that each device spends on products. An idle device is left out.
        links: The time that copies take, for each pair of a source and a target.
        span: The time from the start of the block to the end of its last product or copy.
        overlap: The average number of busy devices, which is the sum of ``busy`` over ``span``.
    """

    busy: dict[torch.device, float] = dataclasses.field(default_factory=dict)
    links: dict[tuple[torch.device, torch.device], float] = dataclasses.field(default_factory=dict)
    span: float = 0.0
    overlap: float = 0.0


@contextlib.contextmanager
def timeline(
    *,
    flops: float = 100e12,
    peer_bandwidth: float = 25e9,
    host_bandwidth: float = 25e9,
    trace: str | os.PathLike[str] | None = None,
) -> Iterator[Timeline]:
    """Show how much of the work inside the block could overlap. The result is there when it ends.

    Streams, events and the host's waits order the work as they do on CUDA. A device runs one
    product, sends one copy and receives one copy at a time, in the order in which they became
    ready. Other operators and the host take no time. So this bounds the overlap, and predicts no
    seconds. A rate of ``math.inf`` makes that kind of work free.

    Args:
        flops: A device's operations a second in matrix products and convolutions. A multiply-add
            counts as two.
        peer_bandwidth: The bytes a second from one device to another.
        host_bandwidth: The bytes a second between a device and the host.
        trace: A file to write, in the JSON format that Perfetto opens.

    Raises:
        ValueError: A rate is not positive.
        RuntimeError: There are no virtual devices, or another timeline is being recorded.
    """
    rates = _Rates(flops, peer_bandwidth, host_bandwidth)
    for name, rate in rates._asdict().items():
        if not isinstance(rate, int | float) or not rate > 0:
            raise ValueError(f"timeline: {name} is {rate!r}, but must be a positive number.")
    if trace is not None and not Path(trace).parent.is_dir():
        raise FileNotFoundError(f"timeline: the folder of trace={str(trace)!r} does not exist.")
    device_type = _machine.current_device_type("timeline")
    library = _machine.library()
    if not library.pds_open_journal():
        raise RuntimeError("timeline: another timeline is being recorded, and they cannot nest.")
    result = Timeline()
    try:
        yield result
    finally:
        entries = _close_journal(library)
    tasks = _make_tasks(entries, rates)
    _schedule(tasks)
    _summarize(tasks, device_type, result)
    if trace is not None:
        Path(trace).write_text(json.dumps({"traceEvents": _trace_events(tasks, device_type)}))


def _close_journal(library: ctypes.CDLL) -> list[_Entry]:
    """Stop recording, and return the entries."""
    count = ctypes.c_int64()
    address = library.pds_close_journal(ctypes.byref(count))
    if count.value == 0:
        return []
    size = count.value * len(_Entry._fields) * ctypes.sizeof(ctypes.c_int64)
    numbers = numpy.frombuffer(ctypes.string_at(address, size), dtype=numpy.int64)
    return [_Entry(*row) for row in numbers.reshape(-1, len(_Entry._fields)).tolist()]


def _make_tasks(entries: list[_Entry], rates: _Rates) -> list[_Task]:
    """Return a task for each entry, with the tasks that it must follow.

    The journal does not show how threads wait for each other. The thread that opened the block is
    taken to start all others, so its waits hold them back. Their waits do not hold it back.
    """
    tasks: list[_Task] = []
    # These hold positions in the list: by device and stream, by event, and by thread.
    last_on_stream: dict[int, dict[int, int]] = collections.defaultdict(dict)
    last_record: dict[int, int] = {}
    last_host_wait: dict[int, int] = {}
    caller_thread = next((entry.thread for entry in entries if entry.by_caller), -1)
    for position, entry in enumerate(entries):
        streams = last_on_stream[entry.device]
        earlier = [last_host_wait.get(entry.thread), last_host_wait.get(caller_thread)]
        if entry.step in (_Step.WAIT, _Step.HOST_WAITS_FOR_EVENT):
            earlier.append(last_record.get(entry.amount))
        if entry.step == _Step.HOST_WAITS_FOR_DEVICE:
            earlier.extend(streams.values())
        elif entry.step != _Step.HOST_WAITS_FOR_EVENT:
            earlier.append(streams.get(entry.stream))

        if entry.step in _HOST_WAITS:
            last_host_wait[entry.thread] = position
        else:
            streams[entry.stream] = position
        if entry.step == _Step.RECORD:
            last_record[entry.amount] = position

        task = _Task(
            entry,
            dependencies={dependency for dependency in earlier if dependency is not None},
            resources=_resources_of(entry),
            duration=_duration_of(entry, rates),
        )
        tasks.append(task)
    return tasks


def _resources_of(entry: _Entry) -> list[_Resource]:
    """Return what an entry occupies. The host sends and receives any number of copies at once."""
    if entry.step == _Step.PRODUCT:
        return [_Resource("multiplies", entry.device)]
    if entry.step == _Step.COPY:
        ends = [_Resource("sends", entry.source), _Resource("receives", entry.target)]
        return [resource for resource in ends if resource.device != HOST]
    return []


def _duration_of(entry: _Entry, rates: _Rates) -> float:
    if entry.step == _Step.PRODUCT:
        return 2 * entry.amount / rates.flops
    if entry.step != _Step.COPY:
        return 0.0
    if HOST in (entry.source, entry.target):
        return entry.amount / rates.host_bandwidth
    return entry.amount / rates.peer_bandwidth


def _schedule(tasks: list[_Task]) -> None:
    """Set each task's start. Tasks get their resources in the order in which they become ready."""
    dependents: dict[int, list[int]] = collections.defaultdict(list)
    for position, task in enumerate(tasks):
        for dependency in task.dependencies:
            dependents[dependency].append(position)
    unmet_dependencies = [len(task.dependencies) for task in tasks]
    # A heap of the times at which tasks become ready, each with the task's position.
    ready = [(0.0, position) for position, task in enumerate(tasks) if not task.dependencies]
    free_at: dict[_Resource, float] = collections.defaultdict(float)
    while ready:
        _, position = heapq.heappop(ready)
        task = tasks[position]
        if task.duration > 0:
            task.start = max(task.start, *(free_at[resource] for resource in task.resources))
            for resource in task.resources:
                free_at[resource] = task.end
        for dependent in dependents[position]:
            tasks[dependent].start = max(tasks[dependent].start, task.end)
            unmet_dependencies[dependent] -= 1
            if unmet_dependencies[dependent] == 0:
                heapq.heappush(ready, (tasks[dependent].start, dependent))


def _link_of(entry: _Entry, device_type: DeviceType) -> tuple[torch.device, torch.device]:
    """Return the source and the target of a copy."""
    source = _machine.device_at(device_type, entry.source)
    target = _machine.device_at(device_type, entry.target)
    return source, target


def _summarize(tasks: list[_Task], device_type: DeviceType, result: Timeline) -> None:
    """Fill in the result that the block was given."""
    for task in tasks:
        if task.duration == 0:
            continue
        result.span = max(result.span, task.end)
        if task.entry.step == _Step.PRODUCT:
            device = _machine.device_at(device_type, task.entry.device)
            result.busy[device] = result.busy.get(device, 0.0) + task.duration
        else:
            link = _link_of(task.entry, device_type)
            result.links[link] = result.links.get(link, 0.0) + task.duration
    if result.span > 0:
        result.overlap = math.fsum(result.busy.values()) / result.span


def _trace_events(tasks: list[_Task], device_type: DeviceType) -> list[dict[str, object]]:
    """Return the events of Chrome's trace format: a process for a device, a thread for a stream.

    The host is one more process, with a mark where each of its waits ends. The phase ``"ph"`` of an
    event is ``"i"`` for an instant, ``"X"`` for a slice of time, and ``"M"`` for a track's name.
    """
    events: list[dict[str, object]] = []
    tracks = set()
    for task in tasks:
        entry = task.entry
        event: dict[str, object]
        if entry.step in _HOST_WAITS:
            track = _Track(HOST, entry.thread)
            event = {"ph": "i", "name": _Step(entry.step).name.lower().replace("_", " ")}
        elif task.duration > 0:
            track = _Track(entry.device, entry.stream)
            duration = task.duration * _MICROSECONDS_PER_SECOND
            event = {"ph": "X", "dur": duration, **_describe_work(entry, device_type)}
        else:
            continue
        tracks.add(track)
        events.append({**event, "ts": task.start * _MICROSECONDS_PER_SECOND, **track.ids()})
    for track in sorted(tracks):
        noun = "thread" if track.device == HOST else "stream"
        names = {
            "process_name": str(_machine.device_at(device_type, track.device)),
            "thread_name": f"{noun} {track.stream_or_thread}",
        }
        for field, name in names.items():
            events.append({"ph": "M", "name": field, "args": {"name": name}, **track.ids()})
    return events


def _describe_work(entry: _Entry, device_type: DeviceType) -> dict[str, object]:
    if entry.step == _Step.PRODUCT:
        return {"name": "product", "args": {"multiply-adds": entry.amount}}
    source, target = _link_of(entry, device_type)
    return {"name": f"copy from {source} to {target}", "args": {"bytes": entry.amount}}
