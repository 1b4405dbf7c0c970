"""Finds out how a child process ended, and names the signal that ended it."""

import os
import signal
import sys


def signal_name(number: int) -> str:
    """Return a name such as ``SIGKILL``. Most real-time signals have only a number."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def peek_exit_code(pid: int) -> int | None:
    """Return what ``Process.exitcode`` will be, and leave the child for its parent to collect.

    Raises:
        ChildProcessError: The child has been collected already.
    """
    cause, status = _waitid(pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if cause == os.CLD_EXITED:
        return status
    if cause in (os.CLD_KILLED, os.CLD_DUMPED):
        return -status
    return None


if sys.platform == "darwin" and sys.version_info < (3, 13):

    def _waitid(pid: int, options: int) -> tuple[int, int]:
        """Call the C library's ``waitid``, which Python offers on macOS only from 3.13."""
        import ctypes

        siginfo = (ctypes.c_int * 32)()  # more room than the 104 bytes of a siginfo_t
        if ctypes.CDLL(None).waitid(os.P_PID, pid, siginfo, options) != 0:
            raise ChildProcessError(pid)
        _signal, _errno, cause, _pid, _uid, status = siginfo[:6]
        return cause, status

else:

    def _waitid(pid: int, options: int) -> tuple[int, int]:
        """Return the cause and the status that ``waitid`` gives, or zeros for a live child."""
        result = os.waitid(os.P_PID, pid, options)
        if result is None:
            return 0, 0
        return result.si_code, result.si_status
