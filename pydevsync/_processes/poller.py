"""Repeats checks in a background thread that the program does not notice.

The thread exists only while there is a check. ``threading`` does not list it, since a program may
wait for all of its threads. It takes no signal. It is stopped for each fork, since Python warns of
a fork in a process that has threads.
"""

import atexit
import contextlib
import os
import signal
from _thread import RLock, allocate_lock, start_new_thread
from collections.abc import Callable, Iterator

_INTERVAL_SECONDS = 0.1


class _Thread:
    """The handle of one background thread. Its locks start out held, and serve as events.

    Attributes:
        stop: It is released to ask the thread to stop.
        stopped: The thread releases it as it ends.
    """

    def __init__(self) -> None:
        self.stop = allocate_lock()
        self.stopped = allocate_lock()
        self.stop.acquire()
        self.stopped.acquire()


class Poller:
    """Calls each of its checks ten times a second. A forked child starts with no checks."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(
            before=self._pause, after_in_parent=self._resume, after_in_child=self._reset
        )
        # Python freezes other threads as it ends, and this one might hold a lock by then.
        atexit.register(self._pause)

    def add(self, check: Callable[[], None]) -> None:
        self._checks.add(check)
        self._start_if_needed()

    def discard(self, check: Callable[[], None]) -> None:
        self._checks.discard(check)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the thread for the time of a block."""
        self._pause()
        try:
            yield
        finally:
            self._resume()

    def _reset(self) -> None:
        self._lock = RLock()
        self._checks: set[Callable[[], None]] = set()
        self._pauses = 0
        self._thread: _Thread | None = None

    def _pause(self) -> None:
        """Stop the thread and wait for it. None starts until each pause has been resumed."""
        with self._lock:
            self._pauses += 1
            thread = self._thread
            self._thread = None
        if thread is not None:
            thread.stop.release()
            thread.stopped.acquire()

    def _resume(self) -> None:
        with self._lock:
            self._pauses -= 1
        self._start_if_needed()

    def _start_if_needed(self) -> None:
        # A process that is ending, or is at its limit of threads, goes on without the checks.
        with self._lock, contextlib.suppress(RuntimeError):
            if self._checks and not self._pauses and self._thread is None:
                thread = _Thread()
                start_new_thread(self._run_checks, (thread,))
                self._thread = thread

    def _run_checks(self, thread: _Thread) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while self._should_continue(thread):
                for check in self._checks.copy():
                    check()
                thread.stop.acquire(timeout=_INTERVAL_SECONDS)  # a sleep that _pause can end
        finally:
            thread.stopped.release()

    def _should_continue(self, thread: _Thread) -> bool:
        """Return whether this is still the poller's thread. With no checks left, retire it."""
        with self._lock:
            if self._thread is thread and not self._checks:
                self._thread = None
            return self._thread is thread
