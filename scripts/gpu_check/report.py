"""Formats the table that a run prints last. It has fewer than 40 lines."""

import textwrap
from typing import Any

from gpu_check.summary import NOT_SHOWN_BY_ONE_GPU, StageRecord, Summary

_WIDTH = 160
_NOTE_WIDTH = _WIDTH - 32  # what is left after a stage's name, status and time
_MAX_CASES = 22
# The name of our contender in the benchmarks. The names of its variants start with it too.
_OURS = "pydevsync"


def _format_stage(name: str, stage: StageRecord) -> str:
    seconds = f"{stage['seconds']:.0f} s" if "seconds" in stage else ""
    note = stage.get("note", "").strip("= ")  # pytest pads its last line with "="
    return f"{name:10}{stage['status']:12}{seconds:>7}   {textwrap.shorten(note, _NOTE_WIDTH)}"


def _format_case(case: dict[str, Any]) -> str:
    """Return our time in a benchmark's JSON, and that of each variant in units of a peer's."""
    if "failed" in case:
        return textwrap.shorten(f"{case['case']}: FAILED, {case['failed']}", _WIDTH)
    figures = [f"{case['contenders'][_OURS]['seconds'] * 1e3:.3g} ms"]
    for name, row in case["contenders"].items():
        if name.startswith(_OURS):
            variant = name.removeprefix(_OURS).lstrip(",")
            for comparison in row.get("comparisons", []):
                figures.append(f"{variant} {comparison['times']:.2f} x {comparison['unit']}")
    return textwrap.shorten(f"{case['case']}: {'; '.join(figures)}", _WIDTH)


def _format_benchmarks(summary: Summary) -> list[str]:
    """Return a line for each of the first cases that the speed stage has measured."""
    if "speed" not in summary.stages:
        return []
    families = summary.stages["speed"].get("results", {})
    cases = [case for family in families.values() for case in family["cases"]]
    return [_format_case(case) for case in cases[:_MAX_CASES]]


def format_table(summary: Summary) -> str:
    """Return the outcome of each stage, the benchmarks' figures, and what is left to run."""
    lines = [_format_stage(name, stage).rstrip() for name, stage in summary.stages.items()]
    benchmark_lines = _format_benchmarks(summary)
    if benchmark_lines:
        lines += ["", *benchmark_lines]
    lines.append("")
    if summary.rehearsal:
        lines.append("This was a rehearsal: nothing ran on a GPU, and the times mean nothing.")
    lines += textwrap.wrap(f"One GPU cannot show: {'; '.join(NOT_SHOWN_BY_ONE_GPU)}.", _WIDTH)
    lines.append(f"The logs and every figure are in {summary.folder}.")
    stages_left = summary.stages_left()
    lines.append(f"Left: --stages {','.join(stages_left)}" if stages_left else "No stage is left.")
    return "\n".join(lines)
