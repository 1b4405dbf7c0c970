"""Measures one piece of work: its time, its memory and its operators."""

import functools
import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from unittest import mock

import torch
from case import Work
from torch.autograd.profiler_util import FunctionEvent

# No GPU's clock is much faster than this, so a sleep lasts at least about as long as asked.
_CYCLES_PER_SECOND = 2e9
_MAX_SLEEP_SECONDS = 0.2
_DEVICE_SAMPLES = 5
_COPY_SAMPLES = 7
# A buffer of this size does not fit in any cache.
_LARGE_BYTES = 256 << 20


@functools.cache
def _large_buffer(device: torch.device) -> torch.Tensor:
    return torch.empty(_LARGE_BYTES, dtype=torch.uint8, device=device)


def _flush_l2_cache(device: torch.device) -> None:
    _large_buffer(device).zero_()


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


def measure_seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    """Return the time of one call. A GPU starts idle, so the host's time to queue work counts.

    Args:
        calls: The result is the mean of this many calls. On a GPU there is always one.
    """
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls
    _flush_l2_cache(device)
    torch.accelerator.synchronize(device)
    begin, end = _queue_between_events(work, device)
    end.synchronize()
    return begin.elapsed_time(end) / 1000


def measure_device_seconds(
    work: Work, device: torch.device, *, total_seconds: float, reset: Callable[[], object]
) -> float | None:
    """Return a GPU's own time for ``work``, which the host queues while a kernel sleeps.

    Args:
        total_seconds: The time with the host's part in it, which bounds how long the sleep must be.
        reset: Runs untimed before each call.

    Returns:
        None if the GPU woke before the host was done, as it does when the work waits for it.
    """
    sleep_seconds = min(1.5 * total_seconds + 0.001, _MAX_SLEEP_SECONDS)
    samples = []
    for _ in range(_DEVICE_SAMPLES):
        reset()
        _flush_l2_cache(device)
        with torch.cuda.device(device):
            torch.cuda._sleep(int(sleep_seconds * _CYCLES_PER_SECOND))
        begin, end = _queue_between_events(work, device)
        still_asleep = not begin.query()
        end.synchronize()
        if still_asleep:
            samples.append(begin.elapsed_time(end) / 1000)
    return statistics.median(samples) if samples else None


def measure_accelerator_peaks(work: Work, devices: Sequence[torch.device]) -> list[int]:
    """Return the most bytes that each device holds during the work, beyond what it held before."""
    allocated_before = [torch.accelerator.memory_allocated(device) for device in devices]
    for device in devices:
        torch.accelerator.reset_peak_memory_stats(device)
    work()
    return [
        torch.accelerator.max_memory_allocated(device) - before
        for device, before in zip(devices, allocated_before, strict=True)
    ]


def measure_peak_bytes(work: Work, device: torch.device) -> int:
    """Return the most memory that torch holds during the work, beyond what it held before."""
    if device.type != "cpu":
        (peak,) = measure_accelerator_peaks(work, [device])
        return peak
    # The profiler would not see a gradient in recycled memory.
    with (
        mock.patch.dict(os.environ, PYDEVSYNC_RECYCLE_BYTES="0"),
        torch.autograd.profiler.profile(profile_memory=True) as profile,
    ):
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = 0
    allocated = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        allocated += event.nbytes()  # negative when memory is freed
        peak = max(peak, allocated)
    return peak


def read_peak_resident_bytes() -> int:
    """Return the most physical memory that this process has held. psutil has no such figure."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS counts it in bytes, and Linux in KiB.
    return peak if platform.system() == "Darwin" else peak * 1024


def _is_outermost_operator(event: FunctionEvent) -> bool:
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith("aten::"):
        parent = parent.cpu_parent
    return parent is None and event.name.startswith("aten::")


def count_operators(work: Work) -> int:
    """Return how many of torch's operators ``work`` calls, not counting those that they call.

    It asks the profiler, since under a dispatch mode the loss takes the path of a traced program.
    """
    with torch.autograd.profiler.profile() as profile:
        work()
    return len([event for event in profile.function_events if _is_outermost_operator(event)])


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read plus written each second by a copy between two large, used buffers."""
    source = torch.ones(_LARGE_BYTES // torch.float32.itemsize, device=device)
    destination = source.clone()

    def copy() -> None:
        destination.copy_(source)

    seconds = min(measure_seconds(copy, device) for _ in range(_COPY_SAMPLES))
    if device.type == "cuda":
        device_seconds = measure_device_seconds(copy, device, total_seconds=seconds, reset=copy)
        if device_seconds is not None:
            seconds = device_seconds
    return 2 * source.nbytes / seconds
