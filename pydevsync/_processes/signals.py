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
from types import ModuleType
from typing import TYPE_CHECKING

from .job import Job
from .poller import Poller
from .status import peek_exit_code, signal_name

if TYPE_CHECKING:
    from multiprocessing.popen_fork import Popen
    from multiprocessing.process import BaseProcess


class _Child:
    """What is known of one child.

    Attributes:
        popen: The handle that ``multiprocessing`` has of it.
        signals_sent: The signals that this process has sent it.
        is_collected: Whether it has been waited for, after which its pid may be another's.
        is_handled: Whether its end has been seen, and reported if need be.
    """

    def __init__(self, popen: "Popen", name: str) -> None:
        self.popen = popen
        self.name = name
        self.signals_sent: set[int] = set()
        self.is_collected = False
        self.is_handled = False
        self.lock = RLock()

    @property
    def pid(self) -> int | None:
        """Return the pid, or None if the child has yet to start."""
        return getattr(self.popen, "pid", None)

    def exit_code(self) -> int | None:
        """Return the exit code, or None while the child lives. The program may still join it."""
        if self.pid is None or self.is_collected or self.popen.returncode is not None:
            return getattr(self.popen, "returncode", None)  # A starting handle has none yet.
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
        process_group = os.getpgrp() if target == 0 else -target
        with contextlib.suppress(OSError):
            return os.getpgid(self.pid) == process_group
        return False


class _NotingSender:
    """Stands for ``os.kill`` or ``os.killpg``, and notes each signal before it is sent.

    It is no Python function, since that would become a method in a class that keeps it.

    Args:
        note: It takes a target as ``os.kill`` does, for which a process group is negative.
        sends_to_group: Whether ``send`` is ``os.killpg``.
    """

    def __init__(
        self,
        send: Callable[[int, int], None],
        note: Callable[[int, int], None],
        *,
        sends_to_group: bool,
    ) -> None:
        functools.update_wrapper(self, send)
        self.__module__ = "os"  # where pickle will look for it
        self._send = send
        self._note = note
        self._sends_to_group = sends_to_group

    def __call__(self, target: int, number: int, /) -> None:
        # Arguments that are no integers are left to the real function, for its own error.
        if hasattr(target, "__index__") and hasattr(number, "__index__"):
            kill_target = -int(target) if self._sends_to_group else int(target)
            self._note(kill_target, int(number))
        self._send(target, number)

    def __reduce__(self) -> str:
        return self._send.__name__


class SignalWatcher:
    """Watches the children of this process, and notes the signals that it sends them."""

    def __init__(self, job: Job, poller: Poller) -> None:
        self._job = job
        self._poller = poller
        self._children: dict[Popen, _Child] = {}
        os.register_at_fork(after_in_child=self._children.clear)

    def patch_os(self) -> None:
        """Note the signals of ``os.kill`` and ``os.killpg``, which all other ways come down to."""
        vars(os)["kill"] = _NotingSender(os.kill, self._note_signal, sends_to_group=False)
        vars(os)["killpg"] = _NotingSender(os.killpg, self._note_signal, sends_to_group=True)

    def patch_popen_fork(self, module: ModuleType) -> None:
        """Patch the handle of a forked child, from which those of the other kinds derive."""
        start = module.Popen.__init__
        poll = module.Popen.poll

        @functools.wraps(start)
        def start_and_watch(popen: "Popen", process_obj: "BaseProcess") -> None:
            # The child is watched before it starts, since it may die while its parent is still
            # sending it its arguments, and then ``start`` never returns. A fork is sent nothing,
            # so the poller can wait for it. The forked child itself never returns from here.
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
        def poll_and_check(popen: "Popen", flag: int = os.WNOHANG) -> int | None:
            code = poll(popen, flag)
            child = self._children.get(popen)
            if child is not None:
                self._handle_exit(child, code)
            return code

        module.Popen.__init__ = start_and_watch
        module.Popen.poll = poll_and_check

    def patch_popen_forkserver(self, module: ModuleType) -> None:
        """Patch the handle that reads an exit code from a pipe, which only one thread may do."""
        from multiprocessing.connection import wait

        poll = module.Popen.poll

        @functools.wraps(poll)
        def poll_and_check(popen: "Popen", flag: int = os.WNOHANG) -> int | None:
            child = self._children.get(popen)
            if child is None:
                return poll(popen, flag)
            if flag != os.WNOHANG and popen.returncode is None:
                wait([popen.sentinel])  # Block here, and not while the lock is held.
            with child.lock:
                code = poll(popen, flag)
                self._handle_exit(child, code)
            return code

        module.Popen.poll = poll_and_check

    def _note_signal(self, target: int, number: int) -> None:
        """Record a signal for each child that ``os.kill(target, number)`` is about to reach."""
        for child in self._children.copy().values():
            if not child.is_reached_by(target):
                continue
            with child.lock:
                # This signal is not the cause of a death that has happened already.
                self._handle_exit(child, child.exit_code())
                child.signals_sent.add(number)
                if number == signal.SIGINT and not child.is_handled:
                    # The child will get a KeyboardInterrupt, and must not report it.
                    with contextlib.suppress(OSError):
                        open(self._job.interruption_path(child.popen.pid), "x").close()

    def _check_all(self) -> None:
        """Look for children that have ended. The poller calls this while there are any."""
        for child in self._children.copy().values():
            # A thread that holds the lock is making the same check.
            if child.lock.acquire(blocking=False):
                try:
                    self._handle_exit(child, child.exit_code())
                finally:
                    child.lock.release()
        if not self._children:
            self._poller.discard(self._check_all)
            if self._children:  # another thread has just started one
                self._poller.add(self._check_all)

    def _handle_exit(self, child: _Child, code: int | None) -> None:
        """If the child has ended, stop watching it, and report it if it was killed."""
        if code is None:
            return
        with child.lock:
            if child.is_handled:
                return
            child.is_handled = True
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
