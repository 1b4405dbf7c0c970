"""Measures one case: checks the contenders against each other, then times them in turns."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

OURS = "pydevsync"
Work = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Config:
    device: torch.device
    quick: bool


@dataclasses.dataclass
class Case:
    """One piece of work, done in several ways.

    Attributes:
        contenders: By name, the work, or the reason why it cannot run here. Ours is ``OURS``, and
            the first of the others that runs is the one that results are checked against.
        targets: By peer, the least speed-up that we aim for.
        traffic: The bytes that must cross the memory bus, for the share of the bandwidth limit.
        bus_bytes: The bytes of a collective as nccl-tests counts them for its bus bandwidth.
        unchecked: Contenders that only show a bound, and compute something else.
        reset: Runs untimed before each call.
        agree: In a job of several ranks, turns a count of calls into the one that all will use.
        observe: Runs a contender once and returns further figures about it.
    """

    name: str
    contenders: dict[str, Work | str]
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    traffic: int = 0
    bus_bytes: float = 0
    tolerance: float = 1e-4
    unchecked: tuple[str, ...] = ()
    reset: Work | None = None
    profile_memory: bool = True
    agree: Callable[[int], int] = int
    observe: Callable[[Work], dict[str, float]] | None = None


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value.detach()]
    items = value.values() if hasattr(value, "values") else value
    return [tensor for item in items for tensor in _tensors(item)]


def _check(case: Case, runnable: dict[str, Work]) -> None:
    """Each tensor must agree with the peer's, relative to its largest value."""

    def result(name: str) -> list[torch.Tensor]:
        if case.reset:
            case.reset()
        return _tensors(runnable[name]())

    names = [name for name in runnable if name not in case.unchecked]
    peer = next(name for name in names if not name.startswith(OURS))
    expected = [tensor.clone() for tensor in result(peer)]
    for name in names:
        for actual, wanted in zip(result(name), expected, strict=True) if name != peer else ():
            error = (actual.to(wanted.device, wanted.dtype) - wanted).abs_().max().item()
            if actual.shape != wanted.shape or not error <= case.tolerance * wanted.abs().max():
                raise AssertionError(f"{case.name}: {name} differs from {peer} by {error}")


@functools.cache
def _cache_filler(device: torch.device) -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device=device)


def _seconds(work: Work, device: torch.device, calls: int) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls
    others = [index for index in range(torch.cuda.device_count()) if index != device.index]
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream(device)
    _cache_filler(device).zero_()
    stream.synchronize()
    begin.record(stream)
    work()
    for index in others:
        stream.wait_stream(torch.cuda.current_stream(index))
    end.record(stream)
    end.synchronize()
    return begin.elapsed_time(end) / 1000


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that torch holds during the work, beyond what it held before."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return torch.accelerator.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    peak = held = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second by torch's copy between two large, used buffers."""
    source = torch.ones(64 << 20, device=device)
    target = source.clone()
    return (
        2 * source.nbytes / min(_seconds(lambda: target.copy_(source), device, 1) for _ in range(7))
    )


def measure(case: Case, config: Config) -> dict[str, Any]:
    device = config.device
    runnable = {name: work for name, work in case.contenders.items() if callable(work)}
    _check(case, runnable)

    def sample(work: Work, calls: int) -> float:
        if case.reset:
            case.reset()
        return _seconds(work, device, calls)

    # Very short work is timed in batches of about 2 ms.
    first = {name: sample(work, 1) for name, work in runnable.items()}
    calls = 1 if case.reset or device.type == "cuda" else max(1, int(0.002 / min(first.values())))
    calls = case.agree(calls)
    one_round = calls * sum(first.values())
    budget, fewest = (0.15, 2) if config.quick else (4.0, 5 if one_round < 20 else 3)
    rounds = min(max(fewest, int(budget / one_round)), 300)
    rounds = case.agree(rounds)
    samples: dict[str, list[float]] = {name: [] for name in runnable}
    for _ in range(rounds):
        for name, work in runnable.items():
            samples[name].append(sample(work, calls))

    ours = statistics.median(samples[OURS])
    rows: dict[str, dict[str, Any]] = {}
    for name, work in case.contenders.items():
        if not callable(work):
            rows[name] = {"skipped": work}
            continue
        low, median, high = statistics.quantiles(samples[name], n=4, method="inclusive")
        row = rows[name] = {
            "seconds": median,
            "spread": (high - low) / median,
            "ratio": median / ours,
        }
        if name in case.targets:
            row["target"] = case.targets[name]
        if case.reset:
            case.reset()
        if device.type in ("cpu", "cuda") and case.profile_memory:
            row["peak_bytes"] = peak_bytes(work, device)
        if case.traffic:
            row["bandwidth_share"] = case.traffic / median / copy_bandwidth(device)
        if case.bus_bytes:
            row["observed"] = {"bus GB/s": case.bus_bytes / median / 1e9}
        if case.observe:
            row["observed"] = case.observe(work)
    return {"case": case.name, "rounds": rounds, "contenders": rows}
