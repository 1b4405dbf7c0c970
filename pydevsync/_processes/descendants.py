"""Ends processes and all that they started, even those whose parent has died.

An orphan is known by a *mark*, which is a path. A new program inherits it as the value of an
environment variable. A forked process shows only the environment that its program started with,
so it inherits a later mark as an open file.

Run as a script, this file ends the job whose mark it is given. It imports nothing of pydevsync.
"""

import collections
import contextlib
import glob
import os
import sys
import time
from collections.abc import Collection, Iterable
from typing import NoReturn

import psutil

# A cleaner removes the shared memory and semaphores of dead processes, and then ends by itself.
_CLEANER_COMMANDS = (".resource_tracker import main", "torch_shm_manager")
_SECONDS_FOR_CLEANERS = 3
_SECONDS_IN_ALL = 6
_POLL_SECONDS = 0.02


def mark_this_process(variable: str, mark: str) -> None:
    """Make every process that this one starts from now on bear the mark."""
    os.environ[variable] = mark
    os.open(mark, os.O_CREAT | os.O_RDONLY, 0o600)  # it stays open for the life of the process


def _bears_mark(
    process: psutil.Process, marks: Collection[str], mark_files: Collection[str]
) -> bool:
    """Return whether a process has a mark in its environment, or has one open as a file."""
    with contextlib.suppress(psutil.Error, OSError):
        if any(value in marks for value in process.environ().values()):
            return True
        # Open files are slow to list, and a process that is older than this one has none of ours.
        if mark_files and process.create_time() >= psutil.Process().create_time():
            return any(file.path in mark_files for file in process.open_files())
    return False


def _is_cleaner(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        command = " ".join(process.cmdline())
        return any(name in command for name in _CLEANER_COMMANDS)
    return False


def _is_dead(process: psutil.Process) -> bool:
    # A process also shows as a zombie if its main thread has ended, while other threads still run.
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def _find_living(known: Collection[psutil.Process], marks: Collection[str]) -> list[psutil.Process]:
    """Return the living processes that are known or marked, and their descendants, oldest first."""
    mark_files = {os.path.realpath(mark) for mark in marks if os.path.exists(mark)}
    children_by_parent = collections.defaultdict(list)
    pending = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if _is_dead(process):
                continue
            children_by_parent[process.ppid()].append(process)
            if process in known or _bears_mark(process, marks, mark_files):
                pending.append(process)

    sort_keys = {}
    while pending:
        process = pending.pop()
        pending += children_by_parent.pop(process.pid, [])
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                sort_keys[process] = (process.create_time(), process.pid)
    return sorted(sort_keys, key=lambda process: sort_keys[process])


def end(pids: Iterable[int], marks: Collection[str]) -> None:
    """Kill these processes, those that bear a mark, and their descendants, and wait for them.

    The calling process is spared. Parents die first, so that none replaces or reports a child.
    """
    known = set()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            known.add(psutil.Process(pid))
    start = time.monotonic()
    while living := _find_living(known, marks):
        known.update(living)
        seconds = time.monotonic() - start
        if seconds < _SECONDS_FOR_CLEANERS:
            living = [process for process in living if not _is_cleaner(process)]
        for process in living:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if seconds > _SECONDS_IN_ALL:
            return  # what is left belongs to another user, or is stuck in a driver
        time.sleep(_POLL_SECONDS)


def _end_job(mark: str) -> NoReturn:
    """Kill all other processes of the job, remove its files, and exit with status 1."""
    end([os.getpid()], [mark])
    # Collect the dead children, which would otherwise stay as zombies.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG) != (0, 0):
            pass
    for path in glob.glob(f"{glob.escape(mark)}.*"):
        os.unlink(path)
    os._exit(1)


if __name__ == "__main__":
    _end_job(sys.argv[1])
