"""Decides which micro-batch queues its work when.

Each runs the model's own ``forward`` on a thread, but only one runs at a time, and they take turns
at fixed points. So every device gets the same work in the same order in every run. The devices
overlap because the host only queues their work, and does not wait for it.

A micro-batch gives up its turn in two cases:

- It comes back to a device that it has left, as for a tied head. A stream runs in order, so that
  work would hold up the first stage of the next micro-batch. It begins a new phase, and no
  micro-batch does so before all have ended the old one.
- It is about to read a value, for which the host must wait. The others queue their work first.

Within a phase, micro-batches enter each device in order, and one at a time.
"""

import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pydevsync._parallel.workers import Pool

# After Ctrl-C, how long the caller waits for the running micro-batch to reach a torch function.
_GRACE_SECONDS = 1.0


class Cancelled(BaseException):
    """Ends a micro-batch after another has failed. A model's ``except Exception`` lets it pass."""


@dataclasses.dataclass(eq=False)
class Position:
    """How far one micro-batch has come."""

    index: int
    device: torch.device  # where it works, or wants to
    phase: int = 0
    left: set[torch.device] = dataclasses.field(default_factory=set)  # in this phase
    has_started: bool = False
    has_ended: bool = False
    turn: threading.Semaphore = dataclasses.field(default_factory=lambda: threading.Semaphore(0))


Task = Callable[["Schedule", Position], Any]


class Schedule:
    """One call's micro-batches. Only the thread whose turn it is uses the methods but ``run``."""

    def __init__(self, tasks: Sequence[Task], first_device: torch.device, pool: Pool) -> None:
        self.is_cancelled = False
        self._tasks = tasks
        self._pool = pool
        self._positions = [Position(index, first_device) for index in range(len(tasks))]
        self._context = contextvars.copy_context()
        self._results: list[Any] = [None] * len(tasks)
        self._errors: list[BaseException] = []
        self._all_ended = threading.Event()

    def run(self) -> list[Any]:
        """Return the results of the tasks, or raise the first error once all threads are free."""
        try:
            self._give_turn_to(self._positions[0])
            self._all_ended.wait()
        except BaseException:
            self.is_cancelled = True
            self._all_ended.wait(_GRACE_SECONDS)
            raise
        # The threads and the traceback may keep this object, but must keep no tensors through it.
        results = self._results
        self._results = []
        self._tasks = []
        if self._errors:
            del results
            raise self._errors.pop()
        return results

    def may_run(self, position: Position) -> bool:
        for other in self._positions:
            if other.has_ended or other.phase > position.phase:
                continue
            if other.phase < position.phase:
                return False
            if other.index < position.index and position.device not in other.left:
                return False
        return True

    def next_after(self, position: Position) -> Position | None:
        """Return the micro-batch whose turn comes next, which may be this one again."""
        start = position.index + 1
        for other in (*self._positions[start:], *self._positions[:start]):
            if other.has_ended:
                continue
            if other.has_started if self.is_cancelled else self.may_run(other):
                return other
        return None

    def move(self, position: Position, device: torch.device) -> None:
        """Note that a micro-batch goes on at another device. It must then ask ``may_run``."""
        position.left.add(position.device)
        position.device = device
        if device in position.left:
            position.phase += 1
            position.left = set()

    def pass_turn(self, position: Position) -> None:
        """Let the others run, and return when it is this one's turn again."""
        following = self.next_after(position)
        if following is not None and following is not position:
            self._give_turn_to(following)
            position.turn.acquire()

    def _give_turn_to(self, position: Position) -> None:
        if position.has_started:
            position.turn.release()
            return
        # The pool passes on the present context, and this micro-batch's would keep its tensors.
        self._context.copy().run(self._pool.submit, functools.partial(self._work, position))

    def _work(self, first: Position) -> None:
        """Run one micro-batch, and then further ones while they need no thread of their own."""
        position: Position | None = first
        while position is not None:
            if position.has_started:
                position.turn.release()
                return
            position.has_started = True
            self._run_task(position)
            position.has_ended = True
            position = self.next_after(position)
        self._all_ended.set()

    def _run_task(self, position: Position) -> None:
        index = position.index
        try:
            self._results[index] = self._context.copy().run(self._tasks[index], self, position)
        except BaseException as error:
            if not self.is_cancelled:
                place = f"(in micro-batch {index} of {len(self._positions)})"
                error.__notes__ = [*getattr(error, "__notes__", ()), place]
                self._errors.append(error)
            self.is_cancelled = True
