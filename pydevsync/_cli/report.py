"""What ``pydevsync run`` says at exit about the repairs that it made."""

import os
import sys

from pydevsync._align.missing import log
from pydevsync._integrations import installation

_MOVES_SHOWN = 20


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def _format_entry(entry: object) -> str:
    """Return an entry as one line. A file's name may hold a line break or a terminal's escape."""
    return "  " + "".join(map(_escape, str(entry)))


def _lines_about_moves(pid: int) -> list[str]:
    moves = installation.move_log.moves()
    if not moves:
        return []
    lines = [f"pydevsync: process {pid} moved tensors between devices at these lines:"]
    lines += map(_format_entry, moves[:_MOVES_SHOWN])
    if len(moves) > _MOVES_SHOWN:
        lines.append(f"  and {len(moves) - _MOVES_SHOWN} more")
    lines.append(
        "To save the copies, create those tensors on the second device, or move them there once."
    )
    return lines


def _lines_about_repairs(pid: int) -> list[str]:
    repairs = log.repairs()
    if not repairs:
        return []
    return [f"pydevsync: process {pid} was repaired at these lines:", *map(_format_entry, repairs)]


def report_repairs(pid: int) -> None:
    """Print the repairs and moves to stderr, unless this is a fork of the process ``pid``."""
    if pid != os.getpid():
        return
    lines = _lines_about_repairs(pid) + _lines_about_moves(pid)
    if lines:
        # One write, so that the reports of several ranks do not run into each other.
        print("\n".join(lines) + "\n", end="", file=sys.stderr)
