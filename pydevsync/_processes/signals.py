"""Reports a ``multiprocessing`` child that was killed by a signal that its parent did not send.

Only the parent can learn how a child ended. It looks whenever the program does, and from a
background thread, since the program may be waiting for something that will never come.
"""

import contextlib
import functools
import os
import signal
from _thread import RLock
from collections.abc import Callable
from typing import Any

from .job import Job
from .poller import Poller
from .status import peek_exit_code, signal_name


class _Child:
    """Holds what is known of one child. ``popen`` is the handle that ``multiprocessing`` has."""

    def __init__(self, popen: Any, name: str) -> None:
        self.popen = popen
        self.name = name
        self.signals_sent: set[int] = set()
        self.is_collected = False
        self.is_judged = False
        self.lock = RLock()

    @property
    def pid(self) -> int | None:
        """Return the pid, or None if the child has yet to start."""
        return getattr(self.popen, "pid", None)

    def exit_code(self) -> int | None:
        if self.pid is None or self.is_collected or self.popen.returncode is not None:
            return getattr(self.popen, "returncode", None)
        if self.popen.method == "forkserver":
            # The server has collected the child, and the handle keeps what it reads from there.
            return self.popen.poll()
        try:
            return peek_exit_code(self.pid)
        except ChildProcessError:
            self.is_collected = True
            return self.popen.returncode

    def is_reached_by(self, target: int) -> bool:
        """Return whether ``os.kill(target, ...)`` sends its signal to this child."""
        if self.pid is None:
            return False
        if target > 0:
            return target == self.pid
        with contextlib.suppress(OSError):
            return os.getpgid(self.pid) == (-target or os.getpgrp())
        return False


class _NotingSender:
    """Stands for ``os.kill`` or ``os.killpg``, and notes each signal before it is sent.

    It is no Python function, since that would become a method in a class that keeps it.
    """

    def __init__(
        self, send: Callable[[int, int], None], note: Callable[[int, int], None], *, sign: int
    ) -> None:
        functools.update_wrapper(self, send)
        self.__module__ = "os"  # where pickle will look for it
        self._send = send
        self._note = note
        self._sign = sign

    def __call__(self, target: int, number: int, /) -> None:
        if hasattr(target, "__index__") and hasattr(number, "__index__"):
            self._note(self._sign * int(target), int(number))
        self._send(target, number)

    def __reduce__(self) -> str:
        return self._send.__name__


class SignalWatcher:
    """Watches the children of this process, and notes the signals that it sends them."""

    def __init__(self, job: Job, poller: Poller) -> None:
        self._job = job
        self._poller = poller
        self._children: dict[object, _Child] = {}
        os.register_at_fork(after_in_child=self._children.clear)

    def patch_os(self) -> None:
        """Note the signals of ``os.kill`` and ``os.killpg``, which all other ways come down to."""
        vars(os)["kill"] = _NotingSender(os.kill, self._note_signal, sign=1)
        vars(os)["killpg"] = _NotingSender(os.killpg, self._note_signal, sign=-1)

    def patch_popen_fork(self, module: Any) -> None:
        """Patch the handle of a forked child, from which those of the other kinds derive."""
        start = module.Popen.__init__
        poll = module.Popen.poll

        @functools.wraps(start)
        def start_and_watch(popen: Any, process_obj: Any) -> None:
            # A forked child never returns from here. Any other may die while its parent is still
            # sending it its arguments, and then the parent never does.
            is_fork = popen.method == "fork"
            with self._poller.paused() if is_fork else contextlib.nullcontext():
                self._children[popen] = _Child(popen, process_obj.name)
                self._poller.add(self._check_all)
                try:
                    start(popen, process_obj)
                except BaseException:
                    self._children.pop(popen, None)
                    raise

        @functools.wraps(poll)
        def poll_and_check(popen: Any, flag: int = os.WNOHANG) -> int | None:
            code = poll(popen, flag)
            if child := self._children.get(popen):
                self._judge(child, code)
            return code

        module.Popen.__init__ = start_and_watch
        module.Popen.poll = poll_and_check

    def patch_popen_forkserver(self, module: Any) -> None:
        """Patch the handle that reads an exit code from a pipe, which only one thread may do."""
        from multiprocessing.connection import wait

        poll = module.Popen.poll

        @functools.wraps(poll)
        def poll_and_check(popen: Any, flag: int = os.WNOHANG) -> int | None:
            child = self._children.get(popen)
            if child is None:
                return poll(popen, flag)
            if flag != os.WNOHANG and popen.returncode is None:
                wait([popen.sentinel])
            with child.lock:
                code = poll(popen, flag)
                self._judge(child, code)
            return code

        module.Popen.poll = poll_and_check

    def _note_signal(self, target: int, number: int) -> None:
        for child in self._children.copy().values():
            if not child.is_reached_by(target):
                continue
            with child.lock:
                # This signal is not the cause of a death that has happened already.
                self._judge(child, child.exit_code())
                child.signals_sent.add(number)
                if number == signal.SIGINT and not child.is_judged:
                    # The child will get a KeyboardInterrupt, and must not report it.
                    with contextlib.suppress(OSError):
                        open(self._job.interruption_path(child.popen.pid), "x").close()

    def _check_all(self) -> None:
        for child in self._children.copy().values():
            # A thread that holds the lock is making the same check.
            if child.lock.acquire(blocking=False):
                try:
                    self._judge(child, child.exit_code())
                finally:
                    child.lock.release()
        if not self._children:
            self._poller.discard(self._check_all)
            if self._children:  # another thread has just started one
                self._poller.add(self._check_all)

    def _judge(self, child: _Child, code: int | None) -> None:
        """If the child has ended, stop watching it, and report it if it was killed."""
        if code is None:
            return
        with child.lock:
            if child.is_judged:
                return
            child.is_judged = True
            if signal.SIGINT in child.signals_sent:
                with contextlib.suppress(OSError):
                    os.unlink(self._job.interruption_path(child.popen.pid))
            if code < 0 and -code not in child.signals_sent:
                self._job.report(
                    f"child process {child.pid} ({child.name!r}) was killed by "
                    f"{signal_name(-code)}, which its parent, process {os.getpid()}, did not send."
                )
            # Until now, a thread that joins the child has had to wait for the report.
            self._children.pop(child.popen, None)
