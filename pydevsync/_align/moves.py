"""The log of what alignment has moved, summed by line of the user's code."""

import collections
import dataclasses
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

import torch

# A log keeps this many entries apart, and sums all later ones in one more.
MAX_ENTRIES = 1000

_TORCH_FOLDER = os.path.dirname(torch.__file__)
_PYDEVSYNC_FOLDER = os.path.dirname(os.path.dirname(__file__))
_LIBRARY_PREFIXES = (_TORCH_FOLDER + os.sep, _PYDEVSYNC_FOLDER + os.sep)


class CallSite(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int


OTHER_LINES = CallSite("(other lines)", 0)
# Autograd's own threads have no frame of the user's.
_BACKWARD_PASS = CallSite("(backward pass)", 0)


def find_call_site() -> CallSite:
    """Return the innermost line on this thread's stack that is in neither torch nor pydevsync."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_PREFIXES):
        frame = frame.f_back
    if frame is None:
        return _BACKWARD_PASS
    return CallSite(frame.f_code.co_filename, frame.f_lineno)


@dataclasses.dataclass(frozen=True)
class Move:
    """The copies that one line needed between two devices: ``count`` of them, ``bytes`` in all."""

    file: str
    line: int
    operator: str
    source: str
    target: str
    count: int
    bytes: int

    def __str__(self) -> str:
        noun = "move" if self.count == 1 else "moves"
        return (
            f"{self.file}:{self.line}: {self.operator}, {self.source} to {self.target}, "
            f"{self.count:,} {noun}, {self.bytes:,} bytes"
        )


class _MoveKey(NamedTuple):
    """What the copies that are summed in one :class:`Move` have in common."""

    site: CallSite
    operator: str
    source: str
    target: str


_OVERFLOW_KEY = _MoveKey(OTHER_LINES, operator="any", source="any", target="any")


class MoveLog:
    """Counts the copies that alignment makes, on any thread."""

    def __init__(self) -> None:
        self._counts: collections.Counter[_MoveKey] = collections.Counter()
        self._bytes: collections.Counter[_MoveKey] = collections.Counter()
        self._lock = threading.Lock()

    def add(self, operator: str, source: torch.device, target: torch.device, nbytes: int) -> None:
        """Log one copy, under the line of the user's code that is running."""
        key = _MoveKey(find_call_site(), operator, str(source), str(target))
        with self._lock:
            if key not in self._counts and len(self._counts) >= MAX_ENTRIES:
                key = _OVERFLOW_KEY
            self._counts[key] += 1
            self._bytes[key] += nbytes

    def moves(self) -> list[Move]:
        """Return the sums so far, most bytes first."""
        return [
            Move(
                file=key.site.file,
                line=key.site.line,
                operator=key.operator,
                source=key.source,
                target=key.target,
                count=self._counts[key],
                bytes=nbytes,
            )
            for key, nbytes in self._bytes.copy().most_common()
        ]
