"""Tells the user about repairs: the first of each category at once, and every line at exit."""

import sys
from typing import NamedTuple

from pydevsync import _torch_private
from pydevsync._align.moves import MAX_ENTRIES, OTHER_LINES, CallSite, find_call_site


class Repair(NamedTuple):
    """A line of the user's code that would have failed, and what we did there."""

    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


# Neither needs a lock, which a fork could leave held: each change is one step of a dictionary.
_repairs: dict[Repair, None] = {}  # a set that keeps its order
_announced_categories: dict[str, object] = {}


def record(message: str, site: CallSite | None = None) -> None:
    """Keep a repair for the report at exit. ``site`` is by default the line that is running."""
    if site is None:
        site = find_call_site()
    repair = Repair(site.file, site.line, message)
    if repair not in _repairs and len(_repairs) >= MAX_ENTRIES:
        repair = Repair(OTHER_LINES.file, OTHER_LINES.line, "more repairs")
    _repairs[repair] = None


@_torch_private.constant_when_compiled
def announce(message: str, category: str | None = None, site: CallSite | None = None) -> bool:
    """Record a repair, and print it if it is the first of its category. Return whether it was.

    It is no warning, because the programs that need these repairs often silence all warnings.

    Args:
        category: By default, each message is a category of its own.
    """
    record(message, site)
    # Of several threads that come here at once, only one gets its own token back.
    token = object()
    is_first = _announced_categories.setdefault(category or message, token) is token
    if is_first and sys.stderr is not None:
        # One write, so that the lines of several ranks do not run into each other.
        print(f"pydevsync: {message}.\n", end="", file=sys.stderr, flush=True)
    return is_first


def forget_announcements() -> None:
    """Let the next repair of each category be printed again."""
    _announced_categories.clear()


def repairs() -> list[Repair]:
    """Return the repairs of this process, in the order in which they were first made."""
    return list(_repairs.copy())
