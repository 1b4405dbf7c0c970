"""Measures one case: checks the contenders against each other, then times them in turns."""

import statistics
from typing import Any, TypedDict

import meters
import torch
from case import OURS, Case, Config, Figures, Result, Work
from torch import Tensor

# Very short work is timed in batches of calls that last about this long.
_BATCH_SECONDS = 0.002
# In a round, each contender is timed once.
_MAX_ROUNDS = 300
_MIN_ROUNDS = 5
_MIN_QUICK_ROUNDS = 2
_MIN_LONG_ROUNDS = 3
_LONG_ROUND_SECONDS = 20


class ComparisonResult(TypedDict, total=False):
    """A measured ``Comparison``, as it is written to the JSON file."""

    unit: str
    times: float
    device_times: float  # the same ratio of a GPU's own times
    at_most: float | None


class Row(TypedDict, total=False):
    """The figures of one contender, as they are written to the JSON file."""

    skipped: str  # why it did not run; such a row has nothing else
    seconds: float  # the median time of a call
    spread: float  # the interquartile range over the median
    device_seconds: float  # a GPU's own time, without the host's
    ratio: float  # its time over ours
    target: float  # the least ratio that we aim for
    comparisons: list[ComparisonResult]
    peak_bytes: int
    bandwidth_share: float  # its memory traffic a second, over that of a large copy
    observed: Figures
    observed_at_most: Figures
    observed_at_least: Figures


def reason_of(error: Exception) -> str:
    """Describe an exception in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _reset(case: Case) -> None:
    if case.reset is not None:
        case.reset()


def _flatten(result: Any) -> list[Tensor]:
    """Return the tensors in a contender's result, which may nest sequences and mappings."""
    if isinstance(result, Tensor):
        return [result.detach()]
    items = result.values() if hasattr(result, "values") else result
    return [tensor for item in items for tensor in _flatten(item)]


def _check_results(case: Case, runnable: dict[str, Work]) -> dict[str, str]:
    """Check that each contender's tensors agree with those of the first peer.

    Returns:
        The optional peers that raised or disagreed, with the reasons.
    """

    def run(name: str) -> list[Tensor]:
        _reset(case)
        return _flatten(runnable[name]())

    names = [name for name in runnable if name not in case.unchecked]
    peer = next(name for name in names if not name.startswith(OURS))
    names.remove(peer)
    # A later contender may write over the peer's buffers.
    peer_tensors = [tensor.clone() for tensor in run(peer)]

    def compare(name: str) -> None:
        for actual, expected in zip(run(name), peer_tensors, strict=True):
            error = (actual.to(expected.device, expected.dtype) - expected).abs_().max().item()
            is_close = error <= case.tolerance * expected.abs().max()  # false for a NaN
            if actual.shape != expected.shape or not is_close:
                raise AssertionError(f"{name} differs from {peer} by {error:.3g}")

    failures = {}
    for name in names:
        try:
            compare(name)
        except Exception as error:
            if name not in case.optional:
                raise
            failures[name] = reason_of(error)
    return failures


def _count_rounds(round_seconds: float, config: Config) -> int:
    """Return how many rounds fill the time that a case is given."""
    if config.quick:
        min_rounds = _MIN_QUICK_ROUNDS
    elif round_seconds < _LONG_ROUND_SECONDS:
        min_rounds = _MIN_ROUNDS
    else:
        min_rounds = _MIN_LONG_ROUNDS
    rounds = int(config.seconds / round_seconds)
    return min(max(min_rounds, rounds), _MAX_ROUNDS)


def _time_in_turns(case: Case, runnable: dict[str, Work], config: Config) -> dict[str, list[float]]:
    """Return each contender's times. They take turns, so that other load affects all alike."""

    def take_sample(work: Work, calls: int) -> float:
        _reset(case)
        return meters.measure_seconds(work, config.device, calls)

    estimates = [take_sample(work, calls=1) for work in runnable.values()]
    calls = 1
    if case.reset is None and config.device.type != "cuda":
        calls = max(1, int(_BATCH_SECONDS / min(estimates)))
    calls = case.agree_on_count(calls)
    rounds = case.agree_on_count(_count_rounds(calls * sum(estimates), config))

    samples: dict[str, list[float]] = {name: [] for name in runnable}
    for _ in range(rounds):
        for name, work in runnable.items():
            samples[name].append(take_sample(work, calls))
    return samples


def _observe(case: Case, name: str, work: Work, seconds: float) -> Figures:
    """Return the figures of one contender that are particular to this case."""
    figures = {}
    if case.bus_bytes:
        figures["GB/s of bus bandwidth"] = case.bus_bytes / seconds / 1e9
    if case.observe is not None:
        _reset(case)
        figures |= case.observe(work)
    if case.observe_ours is not None and name == OURS:
        _reset(case)
        figures |= case.observe_ours()
    return figures


def _make_row(case: Case, name: str, work: Work, samples: list[float], device: torch.device) -> Row:
    """Return the figures of one contender that do not depend on the others."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    row = Row(seconds=median, spread=(high - low) / median)
    if device.type == "cuda":
        device_seconds = meters.measure_device_seconds(
            work, device, total_seconds=median, reset=lambda: _reset(case)
        )
        if device_seconds is not None:
            row["device_seconds"] = device_seconds

    if device.type in ("cpu", "cuda") and case.profile_memory and name not in case.unprofiled:
        _reset(case)
        row["peak_bytes"] = meters.measure_peak_bytes(work, device)

    memory_traffic = case.memory_traffic_of.get(name, case.memory_traffic)
    if memory_traffic:
        bandwidth = memory_traffic / row.get("device_seconds", median)
        row["bandwidth_share"] = bandwidth / meters.copy_bandwidth(device)

    figures = _observe(case, name, work, median)
    if figures:
        row["observed"] = figures
    return row


def _add_targets(case: Case, rows: dict[str, Row]) -> None:
    for name, target in case.targets.items():
        if name in rows:
            rows[name]["target"] = target
    if case.observed_at_most:
        rows[OURS]["observed_at_most"] = case.observed_at_most
    if case.observed_at_least:
        rows[OURS]["observed_at_least"] = case.observed_at_least


def _add_comparisons(case: Case, rows: dict[str, Row]) -> None:
    for row in rows.values():
        row["ratio"] = row["seconds"] / rows[OURS]["seconds"]
    for comparison in case.comparisons:
        if comparison.contender not in rows or comparison.unit not in rows:
            continue
        row = rows[comparison.contender]
        unit_row = rows[comparison.unit]
        result = ComparisonResult(
            unit=comparison.unit,
            times=row["seconds"] / unit_row["seconds"],
            at_most=comparison.at_most,
        )
        if "device_seconds" in row and "device_seconds" in unit_row:
            result["device_times"] = row["device_seconds"] / unit_row["device_seconds"]
        row.setdefault("comparisons", []).append(result)


def measure(case: Case, config: Config) -> Result:
    """Check and time a case, and return its name, its count of rounds and each contender's row.

    Raises:
        AssertionError: A contender that is not optional gives another result than the peer.
    """
    skipped = {name: work for name, work in case.contenders.items() if isinstance(work, str)}
    runnable = {name: work for name, work in case.contenders.items() if callable(work)}
    for name, reason in _check_results(case, runnable).items():
        skipped[name] = reason
        del runnable[name]

    samples = _time_in_turns(case, runnable, config)
    rows = {
        name: _make_row(case, name, work, samples[name], config.device)
        for name, work in runnable.items()
    }
    _add_targets(case, rows)
    _add_comparisons(case, rows)
    for name, reason in skipped.items():
        rows[name] = Row(skipped=reason)
    ordered_rows = {name: rows[name] for name in case.contenders}
    return {"case": case.name, "rounds": len(samples[OURS]), "contenders": ordered_rows}
