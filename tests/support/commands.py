"""Starts the pydevsync command as its console script does, and looks at what is left running."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from support.paths import ROOT

_ENTRY_POINT = ROOT / "_pydevsync_command.py"
_SCRIPT = f"import runpy, sys; sys.exit(runpy.run_path({str(_ENTRY_POINT)!r})['main']())"
PYDEVSYNC = [sys.executable, "-c", _SCRIPT]
RUN = [*PYDEVSYNC, "run"]


@contextlib.contextmanager
def started(command, *, cwd=None, **environment):
    """Start a command in a process group of its own, and kill that group afterwards."""
    with subprocess.Popen(
        [str(word) for word in command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env={**os.environ, "PYTHONUNBUFFERED": "", **environment},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(command, *, stdin="", timeout=100, **options):
    """Run a command until it, and every process that shares its output, has ended."""
    with started(command, **options) as process:
        stdout, stderr = process.communicate(stdin, timeout=timeout)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def run_python(code, *arguments, cwd=None, timeout=300, **environment):
    """Run a script in a new interpreter."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=timeout,
        env={**os.environ, **environment},
    )


def living(folder):
    """Return the pids that name files in the folder, and whose processes have not ended."""
    pids = []
    for path in Path(folder).iterdir():
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(int(path.name)).status() != psutil.STATUS_ZOMBIE:
                pids.append(int(path.name))
    return pids


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
