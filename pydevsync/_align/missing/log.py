"""Tells the user about repairs: the first of each kind at once, and every line at exit."""

import sys
from typing import NamedTuple

from pydevsync import _torch_private
from pydevsync._align.moves import MAX_ENTRIES, users_line


class Repair(NamedTuple):
    file: str
    line: int
    what: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.what}"


# Neither needs a lock, which a fork could leave held: each change is one step of a dictionary.
_repairs: dict[Repair, None] = {}
_announced: dict[str, object] = {}


def record(what: str, where: tuple[str, int] | None = None) -> None:
    """Keep a repair for the report. ``where`` is its file and line, if not the present ones."""
    repair = Repair(*(where or users_line()), what)
    if repair not in _repairs and len(_repairs) >= MAX_ENTRIES:
        repair = Repair("(other lines)", 0, "more repairs")
    _repairs[repair] = None


@_torch_private.constant_when_compiled
def announce(what: str, kind: str | None = None, where: tuple[str, int] | None = None) -> bool:
    """Record a repair, and print it if it is the first of its kind. Return whether it was.

    It is no warning, because the programs that need these repairs often silence all warnings.
    """
    record(what, where)
    ticket = object()
    is_first = _announced.setdefault(kind or what, ticket) is ticket
    if is_first and sys.stderr is not None:
        # One write, so that the lines of several ranks do not run into each other.
        print(f"pydevsync: {what}.\n", end="", file=sys.stderr, flush=True)
    return is_first


def announce_anew() -> None:
    _announced.clear()


def repairs() -> list[Repair]:
    """Return the repairs of this process, in the order in which they were first made."""
    return list(_repairs.copy())
