"""Replays what the virtual devices were asked to do, as if they worked side by side."""

import collections
import contextlib
import ctypes
import dataclasses
import enum
import heapq
import json
import math
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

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


class _Entry(NamedTuple):
    """The fields of ``Entry`` in csrc/journal.h."""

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


@dataclasses.dataclass(slots=True)
class _Task:
    """An entry, which holds its ``units`` for ``duration`` once the tasks before it have ended."""

    entry: _Entry
    before: set[int]
    units: tuple[Hashable, ...] = ()
    duration: float = 0.0
    start: float = 0.0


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
    kind = _machine.kind_in_use("timeline")
    library = _machine.library()
    if not library.pds_open_journal():
        raise RuntimeError("timeline: another timeline is being recorded, and they cannot nest.")
    result = Timeline()
    try:
        yield result
    finally:
        entries = _close_journal(library)
    tasks = _order(entries, rates)
    _schedule(tasks)
    _summarize(tasks, kind, result)
    if trace is not None:
        Path(trace).write_text(json.dumps({"traceEvents": _trace_events(tasks, kind)}))


def _close_journal(library: ctypes.CDLL) -> list[_Entry]:
    count = ctypes.c_int64()
    address = library.pds_close_journal(ctypes.byref(count))
    size = count.value * len(_Entry._fields) * ctypes.sizeof(ctypes.c_int64)
    numbers = numpy.frombuffer(ctypes.string_at(address or 0, size), dtype=numpy.int64)
    return [_Entry(*row) for row in numbers.reshape(-1, len(_Entry._fields)).tolist()]


def _order(entries: list[_Entry], rates: _Rates) -> list[_Task]:
    """Return a task for each entry, with the tasks that it must follow.

    The journal does not show how threads wait for each other. The thread that opened the block is
    taken to start all others, so its waits hold them back. Their waits do not hold it back.
    """
    tasks: list[_Task] = []
    last_on_stream: dict[int, dict[int, int]] = collections.defaultdict(dict)
    last_record: dict[int, int] = {}
    last_host_wait: dict[int, int] = {}
    caller = next((entry.thread for entry in entries if entry.by_caller), -1)
    for number, entry in enumerate(entries):
        streams = last_on_stream[entry.device]
        before = [last_host_wait.get(entry.thread), last_host_wait.get(caller)]
        if entry.step in (_Step.WAIT, _Step.HOST_WAITS_FOR_EVENT):
            before.append(last_record.get(entry.amount))
        if entry.step == _Step.HOST_WAITS_FOR_DEVICE:
            before.extend(streams.values())
        elif entry.step != _Step.HOST_WAITS_FOR_EVENT:
            before.append(streams.get(entry.stream))

        if entry.step >= _Step.HOST_WAITS_FOR_EVENT:
            last_host_wait[entry.thread] = number
        else:
            streams[entry.stream] = number
        if entry.step == _Step.RECORD:
            last_record[entry.amount] = number

        known = {earlier for earlier in before if earlier is not None}
        tasks.append(_Task(entry, known, *_cost(entry, rates)))
    return tasks


def _cost(entry: _Entry, rates: _Rates) -> tuple[tuple[Hashable, ...], float]:
    """Return the units that an entry holds, and for how long. The host's ports have no limit."""
    if entry.step == _Step.PRODUCT:
        return (("multiplies", entry.device),), 2 * entry.amount / rates.flops
    if entry.step != _Step.COPY:
        return (), 0.0
    if entry.source == HOST:
        return (("receives", entry.target),), entry.amount / rates.host_bandwidth
    if entry.target == HOST:
        return (("sends", entry.source),), entry.amount / rates.host_bandwidth
    units = ("sends", entry.source), ("receives", entry.target)
    return units, entry.amount / rates.peer_bandwidth


def _schedule(tasks: list[_Task]) -> None:
    """Set each task's start."""
    followers: dict[int, list[int]] = collections.defaultdict(list)
    for number, task in enumerate(tasks):
        for earlier in task.before:
            followers[earlier].append(number)
    awaited = [len(task.before) for task in tasks]
    ready = [(0.0, number) for number, count in enumerate(awaited) if not count]
    free_at: dict[Hashable, float] = collections.defaultdict(float)
    while ready:
        _, number = heapq.heappop(ready)
        task = tasks[number]
        if task.duration:
            task.start = max(task.start, *(free_at[unit] for unit in task.units))
            free_at.update(dict.fromkeys(task.units, task.start + task.duration))
        for later in followers[number]:
            tasks[later].start = max(tasks[later].start, task.start + task.duration)
            awaited[later] -= 1
            if not awaited[later]:
                heapq.heappush(ready, (tasks[later].start, later))


def _summarize(tasks: list[_Task], kind: DeviceType, result: Timeline) -> None:
    for task in tasks:
        if not task.duration:
            continue
        entry = task.entry
        result.span = max(result.span, task.start + task.duration)
        if entry.step == _Step.PRODUCT:
            device = _machine.device_at(kind, entry.device)
            result.busy[device] = result.busy.get(device, 0.0) + task.duration
        else:
            link = _machine.device_at(kind, entry.source), _machine.device_at(kind, entry.target)
            result.links[link] = result.links.get(link, 0.0) + task.duration
    if result.span:
        result.overlap = math.fsum(result.busy.values()) / result.span


def _trace_events(tasks: list[_Task], kind: DeviceType) -> list[dict[str, Any]]:
    """Return the events of Chrome's trace format: a process for a device, a thread for a stream.

    The host is one more process, with a mark where each of its waits ends.
    """
    events: list[dict[str, Any]] = []
    tracks = set()
    for task in tasks:
        entry = task.entry
        event: dict[str, Any]
        if entry.step >= _Step.HOST_WAITS_FOR_EVENT:
            track = HOST, entry.thread
            event = {"ph": "i", "name": _Step(entry.step).name.lower().replace("_", " ")}
        elif task.duration:
            track = entry.device, entry.stream
            event = {"ph": "X", "dur": task.duration * 1e6, **_describe(entry, kind)}
        else:
            continue
        tracks.add(track)
        events.append({**event, "ts": task.start * 1e6, **_track_numbers(*track)})
    for device, stream in sorted(tracks):
        names = {
            "process_name": str(_machine.device_at(kind, device)),
            "thread_name": f"thread {stream}" if device == HOST else f"stream {stream}",
        }
        for field, name in names.items():
            numbers = _track_numbers(device, stream)
            events.append({"ph": "M", "name": field, "args": {"name": name}, **numbers})
    return events


def _track_numbers(device: int, stream: int) -> dict[str, int]:
    """Perfetto wants positive numbers, and no thread's number in two processes."""
    process = device - HOST + 1
    return {"pid": process, "tid": 100 * (stream + 1) + process}


def _describe(entry: _Entry, kind: DeviceType) -> dict[str, Any]:
    if entry.step == _Step.PRODUCT:
        return {"name": "product", "args": {"multiply-adds": entry.amount}}
    source = _machine.device_at(kind, entry.source)
    target = _machine.device_at(kind, entry.target)
    return {"name": f"copy from {source} to {target}", "args": {"bytes": entry.amount}}
