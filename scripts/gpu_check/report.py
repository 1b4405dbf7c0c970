"""The table that a run prints last. It has fewer than 40 lines."""

import textwrap
from typing import Any

from gpu_check.summary import NOT_SHOWN_BY_ONE_GPU, Summary

_WIDTH = 160
_MOST_CASES = 22


def _stage_line(name: str, stage: dict[str, Any]) -> str:
    seconds = f"{stage['seconds']:.0f} s" if "seconds" in stage else ""
    note = textwrap.shorten(stage.get("note", "").strip("= "), _WIDTH - 32)
    return f"{name:10}{stage['status']:12}{seconds:>7}   {note}".rstrip()


def _case_line(case: dict[str, Any]) -> str:
    """Give our time for a benchmark case, and each of our variants against its yardstick."""
    if "failed" in case:
        return textwrap.shorten(f"{case['case']}: FAILED, {case['failed']}", _WIDTH)
    figures = [f"{case['contenders']['pydevsync']['seconds'] * 1e3:.3g} ms"]
    for name, row in case["contenders"].items():
        if name.startswith("pydevsync"):
            variant = name.removeprefix("pydevsync").lstrip(",")
            for comparison in row.get("comparisons", []):
                figures.append(f"{variant} {comparison['times']:.2f} x {comparison['unit']}")
    return textwrap.shorten(f"{case['case']}: {'; '.join(figures)}", _WIDTH)


def table(summary: Summary) -> str:
    lines = [_stage_line(name, stage) for name, stage in summary.stages.items()]
    families = summary.stages.get("speed", {}).get("results", {})
    cases = [case for family in families.values() for case in family["cases"]]
    if cases:
        lines += ["", *map(_case_line, cases[:_MOST_CASES])]
    lines.append("")
    if summary.rehearsal:
        lines.append("This was a rehearsal: nothing ran on a GPU, and the times mean nothing.")
    lines += textwrap.wrap(f"One GPU cannot show: {'; '.join(NOT_SHOWN_BY_ONE_GPU)}.", _WIDTH)
    lines.append(f"The logs and every figure are in {summary.folder}.")
    left = summary.left()
    lines.append(f"Left: --stages {','.join(left)}" if left else "No stage is left.")
    return "\n".join(lines)
