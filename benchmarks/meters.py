"""Measures one piece of work: its time, its memory and its operators."""

import functools
import os
import statistics
import time
from typing import Any
from unittest import mock

import torch
from case import Work

# No GPU's clock is much faster than this, so a sleep lasts at least about as long as asked.
_CYCLES_PER_SECOND = 2e9


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device=device)


def _queue_between_events(work: Work, device: torch.device) -> tuple[torch.Event, torch.Event]:
    """Queue ``work``, and return the events before and after it. The second waits for every GPU."""
    begin = torch.Event(device, enable_timing=True)
    end = torch.Event(device, enable_timing=True)
    stream = torch.accelerator.current_stream(device)
    begin.record(stream)
    work()
    for index in range(torch.accelerator.device_count()):
        if index != device.index:
            stream.wait_stream(torch.accelerator.current_stream(index))
    end.record(stream)
    return begin, end


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    """Return the time of one call. A GPU starts idle, so the host's time to queue work counts."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls
    _cache_filler(device).zero_()
    torch.accelerator.synchronize(device)
    begin, end = _queue_between_events(work, device)
    end.synchronize()
    return begin.elapsed_time(end) / 1000


def device_seconds(work: Work, device: torch.device, whole: float, reset: Work) -> float | None:
    """Return a GPU's own time for ``work``, which the host queues while a kernel sleeps.

    Args:
        whole: The time with the host's part in it, which bounds how long the sleep must be.

    Returns:
        None if the GPU woke before the host was done, as it does when the work waits for it.
    """
    sleep = min(1.5 * whole + 0.001, 0.2)
    samples = []
    for _ in range(5):
        reset()
        _cache_filler(device).zero_()
        with torch.cuda.device(device):
            torch.cuda._sleep(int(sleep * _CYCLES_PER_SECOND))
        begin, end = _queue_between_events(work, device)
        still_asleep = not begin.query()
        end.synchronize()
        if still_asleep:
            samples.append(begin.elapsed_time(end) / 1000)
    return statistics.median(samples) if samples else None


def peak_bytes(work: Work, device: torch.device) -> int:
    """Return the most memory that torch holds during the work, beyond what it held before."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    # The profiler would not see a gradient in recycled memory.
    with (
        mock.patch.dict(os.environ, PYDEVSYNC_RECYCLE_BYTES="0"),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def _is_outermost_operator(event: Any) -> bool:
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith("aten::"):
        parent = parent.cpu_parent
    return parent is None and event.name.startswith("aten::")


def operator_count(work: Work) -> int:
    """Return how many of torch's operators ``work`` calls, not counting those that they call.

    It asks the profiler, since under a dispatch mode the loss takes the path of a traced program.
    """
    with torch.autograd.profiler.profile() as profile:
        work()
    return sum(map(_is_outermost_operator, profile.function_events))


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read plus written each second by a copy between two large, used buffers."""
    source = torch.ones(64 << 20, device=device)
    target = source.clone()

    def copy() -> None:
        target.copy_(source)

    fastest = min(seconds(copy, device) for _ in range(7))
    if device.type == "cuda":
        fastest = device_seconds(copy, device, whole=fastest, reset=copy) or fastest
    return 2 * source.nbytes / fastest
