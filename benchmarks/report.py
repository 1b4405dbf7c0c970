"""Turns results into tables and plots."""

from collections.abc import Sequence
from pathlib import Path

from case import OURS, Result

_COLUMNS = ("case", "contender", "median", "time / ours", "peak MB", "of bandwidth", "notes")
_WIN_COLOUR = "#2a7ab0"
_LOSS_COLOUR = "#c8553d"


def _duration(seconds: float) -> str:
    for unit, length in (("s", 1.0), ("ms", 1e-3)):
        # A time that rounds to 1000 of the next unit is shown in this one.
        if seconds >= 0.9995 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(value: float, *, at_least: float | None = None, at_most: float | None = None) -> str:
    """Return the words that follow a figure to say whether it meets its target, if it has one."""
    if at_least is not None:
        return f" (at least {at_least:.3g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        return f" (at most {at_most:.3g}: {'met' if value <= at_most else 'MISSED'})"
    return ""


def _notes(row: Result, *, with_targets: bool) -> list[str]:
    """Return a contender's further figures: its time in other units, and what was observed."""
    notes = []
    if with_targets and "target" in row:
        notes.append("speed-up" + _verdict(row["ratio"], at_least=row["target"]))
    for comparison in row.get("comparisons", []):
        note = f"{comparison['times']:.2f} x {comparison['unit']}"
        if with_targets:
            note += _verdict(comparison["times"], at_most=comparison["at_most"])
        if "device_times" in comparison:
            note += f", {comparison['device_times']:.2f} x on the device"
        notes.append(note)
    for figure, value in row.get("observed", {}).items():
        note = f"{_number(value)} {figure}"
        if with_targets:
            note += _verdict(
                value,
                at_least=row.get("observed_at_least", {}).get(figure),
                at_most=row.get("observed_at_most", {}).get(figure),
            )
        notes.append(note)
    return notes


def _cells(contender: str, row: Result, *, with_targets: bool) -> dict[str, str]:
    """Return the cells of one contender's line, by their columns."""
    cells = {"contender": contender}
    if "skipped" in row:
        cells["notes"] = f"skipped: {row['skipped']}"
        return cells
    cells["median"] = f"{_duration(row['seconds'])} +-{row['spread'] / 2:.0%}"
    if "device_seconds" in row:
        cells["median"] += f", {_duration(row['device_seconds'])} on the device"
    if contender != OURS:
        cells["time / ours"] = f"{row['ratio']:.2f}x"
    if "peak_bytes" in row:
        cells["peak MB"] = _number(round(row["peak_bytes"] / 1e6, 2))
    if "bandwidth_share" in row:
        cells["of bandwidth"] = f"{row['bandwidth_share']:.0%}"
    cells["notes"] = "; ".join(_notes(row, with_targets=with_targets))
    return cells


def _markdown(lines: Sequence[dict[str, str]], *, is_padded: bool) -> str:
    """Return a table of the columns that hold anything. Padding aligns it for a terminal."""
    columns = [column for column in _COLUMNS if any(line.get(column) for line in lines)]
    rows = [columns, ["---"] * len(columns)]
    for line in lines:
        rows.append([line.get(column, "").replace("|", r"\|") for column in columns])
    if is_padded:
        for index in range(len(columns) - 1):
            width = max(len(row[index]) for row in rows)
            for row in rows:
                row[index] = row[index].ljust(width)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _lines_of_case(
    name: str, rows: dict[str, Result], *, with_targets: bool
) -> list[dict[str, str]]:
    lines = [_cells(contender, row, with_targets=with_targets) for contender, row in rows.items()]
    lines[0]["case"] = name
    return lines


def table(results: Sequence[Result]) -> str:
    """Return the table that a run prints, with targets, failures and skipped peers."""
    lines = []
    for result in results:
        if "failed" in result:
            lines.append({"case": result["case"], "notes": f"FAILED: {result['failed']}"})
        else:
            lines += _lines_of_case(result["case"], result["contenders"], with_targets=True)
    return _markdown(lines, is_padded=True)


def published_table(results: Sequence[Result]) -> str:
    """Return the table for the manual, which holds only what was measured."""
    lines = []
    for result in results:
        measured = {name: row for name, row in result["contenders"].items() if "skipped" not in row}
        lines += _lines_of_case(result["case"], measured, with_targets=False)
    return _markdown(lines, is_padded=False)


def plot(title: str, results: Sequence[Result], path: Path) -> None:
    """Draw a bar for each peer of each case, as long as its time over ours."""
    from matplotlib.figure import Figure

    labels = []
    ratios = []
    for result in results:
        for name, row in result["contenders"].items():
            if "ratio" in row and not name.startswith(OURS):
                labels.append(f"{result['case']}: {name}")
                ratios.append(row["ratio"])

    figure = Figure(figsize=(10, 1.2 + 0.24 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(ratios))
    colours = [_WIN_COLOUR if ratio >= 1 else _LOSS_COLOUR for ratio in ratios]
    bars = axes.barh(positions, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=8)
    axes.set_yticks(positions, labels, fontsize=8)
    axes.set(xscale="log", xlim=(min([*ratios, 1]) / 1.6, max([*ratios, 1]) * 1.6))
    axes.set(ylim=(len(ratios), -1), xlabel="the peer's time over ours; right of the line, we win")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, metadata={"Date": None})
