"""Measures one case: checks the contenders against each other, then times them in turns."""

import statistics
from typing import Any

import meters
import torch
from case import OURS, Case, Config, Result, Work

Row = dict[str, Any]


def reason_of(error: Exception) -> str:
    """Describe an exception in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _reset(case: Case) -> None:
    if case.reset:
        case.reset()


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value.detach()]
    items = value.values() if hasattr(value, "values") else value
    return [tensor for item in items for tensor in _tensors(item)]


def _check(case: Case, runnable: dict[str, Work]) -> dict[str, str]:
    """Check that each tensor agrees with the peer's, relative to its largest value.

    Returns the optional peers that failed, with the reasons.
    """

    def result_of(name: str) -> list[torch.Tensor]:
        _reset(case)
        return _tensors(runnable[name]())

    names = [name for name in runnable if name not in case.unchecked]
    peer = next(name for name in names if not name.startswith(OURS))
    names.remove(peer)
    expected = [tensor.clone() for tensor in result_of(peer)]

    def compare(name: str) -> None:
        for actual, wanted in zip(result_of(name), expected, strict=True):
            error = (actual.to(wanted.device, wanted.dtype) - wanted).abs_().max().item()
            if actual.shape != wanted.shape or not error <= case.tolerance * wanted.abs().max():
                raise AssertionError(f"{name} differs from {peer} by {error:.3g}")

    failed = {}
    for name in names:
        try:
            compare(name)
        except Exception as error:
            if name not in case.optional:
                raise
            failed[name] = reason_of(error)
    return failed


def _take_turns(case: Case, runnable: dict[str, Work], config: Config) -> dict[str, list[float]]:
    """Return each contender's times."""

    def sample(work: Work, calls: int) -> float:
        _reset(case)
        return meters.seconds(work, config.device, calls)

    first = [sample(work, 1) for work in runnable.values()]
    calls = 1
    if case.reset is None and config.device.type != "cuda":
        calls = max(1, int(0.002 / min(first)))  # very short work is timed in batches of 2 ms
    calls = case.agree(calls)
    one_round = calls * sum(first)
    fewest = 5 if one_round < 20 else 3
    if config.quick:
        fewest = 2
    rounds = case.agree(min(max(fewest, int(config.seconds / one_round)), 300))
    samples: dict[str, list[float]] = {name: [] for name in runnable}
    for _ in range(rounds):
        for name, work in runnable.items():
            samples[name].append(sample(work, calls))
    return samples


def _row(case: Case, name: str, work: Work, samples: list[float], device: torch.device) -> Row:
    """Return the figures of one contender that do not depend on the others."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    row: Row = {"seconds": median, "spread": (high - low) / median}
    if device.type == "cuda":
        on_device = meters.device_seconds(work, device, whole=median, reset=lambda: _reset(case))
        if on_device is not None:
            row["device_seconds"] = on_device
    if name in case.targets:
        row["target"] = case.targets[name]
    if device.type in ("cpu", "cuda") and case.profile_memory and name not in case.unprofiled:
        _reset(case)
        row["peak_bytes"] = meters.peak_bytes(work, device)
    if traffic := case.traffic_of.get(name, case.traffic):
        busy = row.get("device_seconds", median)
        row["bandwidth_share"] = traffic / busy / meters.copy_bandwidth(device)
    if case.bus_bytes:
        row["observed"] = {"bus GB/s": case.bus_bytes / median / 1e9}
    if case.observe:
        _reset(case)
        row["observed"] = case.observe(work)
    if name == OURS and case.observed_at_most:
        row["observed_at_most"] = case.observed_at_most
    return row


def _add_comparisons(case: Case, rows: dict[str, Row]) -> None:
    for row in rows.values():
        row["ratio"] = row["seconds"] / rows[OURS]["seconds"]
    for contender, unit, at_most in case.comparisons:
        if contender not in rows or unit not in rows:
            continue
        row, unit_row = rows[contender], rows[unit]
        entry = {"unit": unit, "times": row["seconds"] / unit_row["seconds"], "at_most": at_most}
        if "device_seconds" in row and "device_seconds" in unit_row:
            entry["device_times"] = row["device_seconds"] / unit_row["device_seconds"]
        row.setdefault("comparisons", []).append(entry)


def measure(case: Case, config: Config) -> Result:
    skipped = {name: work for name, work in case.contenders.items() if isinstance(work, str)}
    runnable = {name: work for name, work in case.contenders.items() if callable(work)}
    for name, reason in _check(case, runnable).items():
        skipped[name] = reason
        del runnable[name]
    samples = _take_turns(case, runnable, config)
    rows = {
        name: _row(case, name, work, samples[name], config.device)
        for name, work in runnable.items()
    }
    _add_comparisons(case, rows)
    contenders = {name: rows.get(name) or {"skipped": skipped[name]} for name in case.contenders}
    return {"case": case.name, "rounds": len(samples[OURS]), "contenders": contenders}
