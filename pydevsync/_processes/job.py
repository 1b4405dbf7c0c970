"""Says that a child has failed, and under ``--fail-fast`` ends the job.

The *job* is the program's own process, called its *root*, and all that descends from it. Whichever
process notices the failure leaves its report in a file. The root looks for that file, prints it,
and replaces itself with descendants.py, which ends the others and exits with status 1.
"""

import atexit
import contextlib
import os
import sys
import time
from _thread import RLock
from typing import NamedTuple, NoReturn

from .. import _settings
from .poller import Poller

_ENDING_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "descendants.py")
_STDERR = 2
_SECONDS_FOR_THE_ROOT = 3
# It ends the report in the file, so that the root never reads half of one.
_END_OF_REPORT = b"\0"


class _SavedFile(NamedTuple):
    """A duplicate of a descriptor, and the status that tells its file from any other."""

    descriptor: int
    status: os.stat_result


def _write_to_stderr(data: bytes) -> None:
    """Write to the descriptor itself, whatever the program has done to ``sys.stderr``."""
    with contextlib.suppress(OSError), open(_STDERR, "wb", closefd=False) as file:
        file.write(data)


def flush_output() -> None:
    """Write out what the program has printed, whatever it has done to its streams."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(Exception):
                stream.flush()


class Job:
    """One process's view of the job.

    Args:
        mark: A path that no other job uses. The names of the job's files start with it.
        root: The pid of the program's own process under ``--fail-fast``, and otherwise None.
    """

    def __init__(self, mark: str, root: int | None, poller: Poller) -> None:
        self.fails_fast = root is not None
        self._mark = mark
        self._root = root
        self._report_path = f"{mark}.failed"
        self._environment = dict(os.environ)
        self._python = sys.executable
        self._saved_stderr: _SavedFile | None = None
        self._ending_lock = RLock()
        if os.getpid() == root:
            self._save_stderr()
            poller.add(self._end_if_failed)
            atexit.register(self._end_if_failed)

    def interruption_path(self, pid: int) -> str:
        """Return the file by which a parent tells this child that a SIGINT is its own."""
        return f"{self._mark}.{pid}.interrupted"

    def report(self, failure: str) -> None:
        """Print the failure. Under ``--fail-fast`` this does not return."""
        text = f"pydevsync: {failure}\n"
        if self.fails_fast:
            text += "pydevsync: ending the job, because of --fail-fast.\n"
        data = text.encode(errors="backslashreplace")
        if not self.fails_fast:
            _write_to_stderr(data)
            return
        if os.getpid() == self._root:
            self._end(data)
        flush_output()
        is_first = self._tell_root(data)
        # Wait to be killed. This process must not exit meanwhile, or its parent would go on. A
        # later reporter waits longer, so that only the first one steps in for the root.
        time.sleep(_SECONDS_FOR_THE_ROOT if is_first else 2 * _SECONDS_FOR_THE_ROOT)
        # The root is gone, or is stuck in native code that holds the GIL.
        self._end(data)

    def _tell_root(self, report: bytes) -> bool:
        """Leave the report for the root. Return False if another process has left one."""
        try:
            with open(self._report_path, "xb") as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(report + _END_OF_REPORT)
        except FileExistsError:
            return False
        except OSError:
            pass  # with no room for the file, this process ends the job itself
        return True

    def _end_if_failed(self) -> None:
        """In the root, end the job if another process has left a report."""
        if os.getpid() != self._root:
            return
        with self._ending_lock, contextlib.suppress(OSError), open(self._report_path, "rb") as file:
            report = file.read()
            if report.endswith(_END_OF_REPORT):
                self._end(report.removesuffix(_END_OF_REPORT))

    def _end(self, report: bytes) -> NoReturn:
        """Become the process that ends the job. That stops all of the program's threads at once."""
        if os.getpid() == self._root:
            self._ending_lock.acquire()  # Only one thread may print a report.
        flush_output()
        self._restore_stderr()
        _write_to_stderr(report)
        self._environment.pop(_settings.FAIL_FAST, None)
        command = [self._python, _ENDING_SCRIPT, self._mark]
        os.execve(self._python, command, self._environment)

    def _save_stderr(self) -> None:
        """Keep the job's own stderr, since a report that pytest had captured would be lost."""
        with contextlib.suppress(OSError):
            self._saved_stderr = _SavedFile(os.dup(_STDERR), os.fstat(_STDERR))

    def _restore_stderr(self) -> None:
        if self._saved_stderr is None:
            return
        descriptor, status = self._saved_stderr
        with contextlib.suppress(OSError):
            # The program may have closed the descriptor, and opened a file in its place.
            if os.path.samestat(os.fstat(descriptor), status):
                os.dup2(descriptor, _STDERR)
