"""Decides which micro-batch queues its work when.

Each runs the model's own ``forward`` on a thread, but only one runs at a time, and they take turns
at fixed points. So every device gets the same work in the same order in every run. The devices
overlap because the host only queues their work, and does not wait for it.

A micro-batch gives up its turn in two cases:

- It comes back to a device that it has left, as for a tied head. A stream runs in order, so that
  work would hold up the first stage of the next micro-batch. It begins a new *phase*, and no
  micro-batch does so before all have ended the old one.
- It is about to read a value, for which the host must wait. The others queue their work first.

Within a phase, micro-batches enter each device in order, and one at a time.
"""

import contextvars
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from pydevsync._parallel.workers import Pool

# After Ctrl-C, how long the caller waits for the running micro-batch to reach a torch function.
_GRACE_SECONDS = 1.0

Result = TypeVar("Result")


class Cancelled(BaseException):
    """Ends a micro-batch after another has failed. A model's ``except Exception`` lets it pass."""


@dataclasses.dataclass(eq=False)
class Progress:
    """How far one micro-batch has come.

    Attributes:
        device: Where it works, or waits to.
        finished_devices: Those that it has left in this phase.
        turn: Its thread waits here, and is released when it gets the turn.
    """

    index: int
    device: torch.device
    phase: int = 0
    finished_devices: set[torch.device] = dataclasses.field(default_factory=set)
    has_started: bool = False
    has_ended: bool = False
    turn: threading.Semaphore = dataclasses.field(default_factory=lambda: threading.Semaphore(0))

    def move(self, device: torch.device) -> None:
        """Go on at another device, in a new phase if that is a return. Ask ``may_run`` next."""
        self.finished_devices.add(self.device)
        self.device = device
        if device in self.finished_devices:
            self.phase += 1
            self.finished_devices = set()

    def move_within_phase(self, device: torch.device) -> None:
        """Go on at another device without a new phase, for a micro-batch that cannot wait now."""
        self.finished_devices.add(self.device)
        self.finished_devices.discard(device)
        self.device = device


class Schedule(Generic[Result]):
    """Gives the turn to the micro-batches of one call.

    The caller's thread calls ``run``. Only the thread that has the turn calls the other methods, so
    there is no lock.

    Args:
        tasks: The work of each micro-batch, which gets this schedule and its own progress.
        first_device: Where all micro-batches begin.
    """

    def __init__(
        self,
        tasks: Sequence[Callable[["Schedule[Result]", Progress], Result]],
        *,
        first_device: torch.device,
        pool: Pool,
    ) -> None:
        self.is_cancelled = False
        self._tasks = tasks
        self._pool = pool
        self._micro_batches = [Progress(index, first_device) for index in range(len(tasks))]
        self._caller_context = contextvars.copy_context()
        self._results: dict[int, Result] = {}
        self._errors: list[BaseException] = []
        self._all_ended = threading.Event()

    def run(self) -> list[Result]:
        """Return the results of the tasks, or raise the first error once all threads are free."""
        try:
            self._give_turn_to(self._micro_batches[0])
            self._all_ended.wait()
        except BaseException:
            self.is_cancelled = True
            self._all_ended.wait(_GRACE_SECONDS)
            raise
        # The threads and the traceback may keep this object, but must keep no tensors through it.
        self._tasks = []
        if self._errors:
            self._results.clear()
            raise self._errors.pop()
        return [self._results.pop(index) for index in range(len(self._micro_batches))]

    def may_run(self, progress: Progress) -> bool:
        """Return whether no micro-batch is in an earlier phase, or must use its device first."""
        for other in self._micro_batches:
            if other.has_ended or other.phase > progress.phase:
                continue
            if other.phase < progress.phase:
                return False
            if other.index < progress.index and progress.device not in other.finished_devices:
                return False
        return True

    def next_after(self, progress: Progress) -> Progress | None:
        """Return the micro-batch whose turn comes next, which may be this one again."""
        start = progress.index + 1
        for other in self._micro_batches[start:] + self._micro_batches[:start]:
            if other.has_ended:
                continue
            # After a cancellation, those that have started must unwind, and no other starts.
            is_ready = other.has_started if self.is_cancelled else self.may_run(other)
            if is_ready:
                return other
        return None

    def pass_turn(self, progress: Progress) -> None:
        """Let the others run, and return when it is this one's turn again."""
        following = self.next_after(progress)
        if following is not None and following is not progress:
            self._give_turn_to(following)
            progress.turn.acquire()

    def _give_turn_to(self, progress: Progress) -> None:
        """Wake a micro-batch's thread, or start it on a new one."""
        if progress.has_started:
            progress.turn.release()
            return
        # The pool passes on the present context, and this micro-batch's would keep its tensors.
        work = functools.partial(self._work, progress)
        self._caller_context.copy().run(self._pool.submit, work)

    def _work(self, first: Progress) -> None:
        """Run one micro-batch, and then further ones while they need no thread of their own."""
        progress: Progress | None = first
        while progress is not None:
            if progress.has_started:
                progress.turn.release()
                return
            progress.has_started = True
            self._run_task(progress)
            progress.has_ended = True
            progress = self.next_after(progress)
        self._all_ended.set()

    def _run_task(self, progress: Progress) -> None:
        """Keep a task's result. If it is the first to fail, keep its error and cancel the rest."""
        index = progress.index
        try:
            self._results[index] = self._caller_context.copy().run(
                self._tasks[index], self, progress
            )
        except BaseException as error:
            if not self.is_cancelled:
                note = f"(in micro-batch {index} of {len(self._micro_batches)})"
                error.__notes__ = [*getattr(error, "__notes__", ()), note]  # 3.10 lacks add_note
                self._errors.append(error)
            self.is_cancelled = True
