"""Describes the machine, and turns results into tables and plots."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch
from case import OURS, Result
from meters import copy_bandwidth

from pydevsync._backends import backend_for

PACKAGES = (
    *("pydevsync", "torch", "transformers", "accelerate", "tensordict", "liger-kernel"),
    *("jax", "optax", "tensorflow", "tensorflow-cpu"),
)


def _read(path: str) -> str:
    return Path(path).read_text().strip() if Path(path).exists() else ""


def machine(device: torch.device) -> dict[str, Any]:
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    processor = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return {
        "processor": processor[1] if processor else platform.machine(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "device": str(device),
        "kernels": backend_for(device).name,
        "threads": torch.get_num_threads(),
        "huge pages": _read("/sys/kernel/mm/transparent_hugepage/enabled"),
        "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "unset"),
        "copy bandwidth, GB/s": round(copy_bandwidth(device) / 1e9, 1),
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _against_limit(value: float, at_most: float | None) -> str:
    if at_most is None:
        return ""
    return f" (at most {at_most:.3g}: {'met' if value <= at_most else 'MISSED'})"


def _notes(row: Result) -> list[str]:
    notes = []
    if "target" in row:
        verdict = "met" if row["ratio"] >= row["target"] else "MISSED"
        notes.append(f"target {row['target']:.3g}x {verdict}")
    for comparison in row.get("comparisons", []):
        times = comparison["times"]
        note = f"{times:.2f} x {comparison['unit']}{_against_limit(times, comparison['at_most'])}"
        if "device_times" in comparison:
            note += f", {comparison['device_times']:.2f} x on the device"
        notes.append(note)
    for figure, value in row.get("observed", {}).items():
        at_most = row.get("observed_at_most", {}).get(figure)
        notes.append(f"{value:.5g} {figure}{_against_limit(value, at_most)}")
    return notes


def _cells(name: str, row: Result) -> list[str]:
    if "skipped" in row:
        return [name, "", "", "", "", f"skipped: {row['skipped']}"]
    median = f"{_duration(row['seconds'])} +-{row['spread'] / 2:.0%}"
    if "device_seconds" in row:
        median += f", {_duration(row['device_seconds'])} on the device"
    return [
        name,
        median,
        "" if name == OURS else f"{row['ratio']:.2f}x",
        f"{row['peak_bytes'] / 1e6:.2f}" if "peak_bytes" in row else "",
        f"{row['bandwidth_share']:.0%}" if "bandwidth_share" in row else "",
        "; ".join(_notes(row)),
    ]


def table(results: list[Result]) -> str:
    """Return the results as a table in Markdown."""
    lines = [["case", "contender", "median", "time / ours", "peak MB", "of bandwidth", "notes"]]
    for result in results:
        if "failed" in result:
            lines.append([result["case"], "", "", "", "", "", f"FAILED: {result['failed']}"])
        for index, (name, row) in enumerate(result["contenders"].items()):
            lines.append(["" if index else result["case"], *_cells(name, row)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = len("notes")
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def plot(title: str, results: list[Result], path: Path) -> None:
    """A bar for each peer of each case: its time over ours."""
    from matplotlib.figure import Figure

    bars = [
        (result["case"], name, row["ratio"])
        for result in results
        for name, row in result["contenders"].items()
        if "ratio" in row and not name.startswith(OURS)
    ]
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(bars)), layout="constrained")
    axes = figure.subplots()
    ratios = [ratio for *_, ratio in bars]
    colours = ["#2a7ab0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    drawn = axes.barh(range(len(bars)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(range(len(bars)), [f"{case}: {name}" for case, name, _ in bars], fontsize=8)
    axes.set(xscale="log", xlim=(min([*ratios, 1]) / 1.6, max([*ratios, 1]) * 1.6))
    axes.set(ylim=(len(bars), -1), xlabel="the peer's time over ours; right of the line, we win")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, metadata={"Date": None})
