"""What ``pydevsync run`` says at exit about the repairs that it made."""

import os
import sys

from pydevsync._align.missing import log
from pydevsync._integrations import installation

_MOVES_SHOWN = 20


def _item(entry: object) -> str:
    """Return an entry as one line. A file's name may hold a line break or a terminal's escape."""
    characters = (each if each.isprintable() else ascii(each)[1:-1] for each in str(entry))
    return "  " + "".join(characters)


def _lines_about_moves(process: int) -> list[str]:
    moves = installation.move_log.moves()
    if not moves:
        return []
    lines = [f"pydevsync: process {process} moved tensors between devices at these lines:"]
    lines += map(_item, moves[:_MOVES_SHOWN])
    if len(moves) > _MOVES_SHOWN:
        lines.append(f"  and {len(moves) - _MOVES_SHOWN} more")
    lines.append(
        "To save the copies, create those tensors on the second device, or move them there once."
    )
    return lines


def _lines_about_repairs(process: int) -> list[str]:
    repairs = log.repairs()
    if not repairs:
        return []
    return [f"pydevsync: process {process} was repaired at these lines:", *map(_item, repairs)]


def report_repairs(process: int) -> None:
    if process != os.getpid():
        return
    lines = _lines_about_repairs(process) + _lines_about_moves(process)
    if lines:
        # One write, so that the reports of several ranks do not run into each other.
        print("\n".join(lines) + "\n", end="", file=sys.stderr)
