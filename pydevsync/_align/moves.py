"""The record of what alignment has moved, summed by line of the user's code."""

import dataclasses
import os
import sys
import threading
from types import FrameType

import torch

MAX_ENTRIES = 1000
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))
)


def users_line() -> tuple[str, int]:
    """The innermost line that is in neither torch nor this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return ("(backward pass)", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


@dataclasses.dataclass(frozen=True)
class Move:
    """``count`` copies, of ``bytes`` in all, that one line needed between two devices."""

    file: str
    line: int
    operator: str
    source: str
    target: str
    count: int
    bytes: int

    def __str__(self) -> str:
        return (
            f"{self.file}:{self.line}: {self.operator}, {self.source} to {self.target}, "
            f"{self.count:,} moves, {self.bytes:,} bytes"
        )


class MoveLog:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, int, str, str, str], tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, operator: str, source: torch.device, target: torch.device, size: int) -> None:
        key = *users_line(), operator, str(source), str(target)
        with self._lock:
            if key not in self._totals and len(self._totals) >= MAX_ENTRIES:
                key = "(other lines)", 0, "any", "any", "any"
            count, total = self._totals.get(key, (0, 0))
            self._totals[key] = count + 1, total + size

    def moves(self) -> list[Move]:
        """Most bytes first."""
        found = [Move(*key, *totals) for key, totals in self._totals.copy().items()]
        return sorted(found, key=lambda move: -move.bytes)
