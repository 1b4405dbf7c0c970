"""``pydevsync run``: Python itself runs the program, and installs us when it imports torch."""

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pydevsync import _settings
from pydevsync._integrations import installation

FEATURES = ("align", "data_parallel", "ddp", "fast_loss")
_LINES_SHOWN = 20


def run(command: Sequence[str], features: Sequence[str]) -> NoReturn:
    """Become ``python command``, so that arguments, signals and the exit status are its own."""
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _settings.RUN_FEATURES: ",".join(features),
    }
    os.execve(sys.executable, [sys.executable, *command], environment)


def _report(process: int) -> None:
    moves = installation.ledger.moves()
    if not moves or process != os.getpid():
        return
    lines = [f"  {move}" for move in moves[:_LINES_SHOWN]]
    lines += [f"  and {len(moves) - _LINES_SHOWN} more"] * (len(moves) > _LINES_SHOWN)
    print(
        f"pydevsync: process {process} moved tensors between devices at these lines:",
        *lines,
        "To save the copies, create those tensors on the second device, or move them there once.",
        sep="\n",
        file=sys.stderr,
    )


def begin() -> None:
    """In the program's process, and in each of its children."""
    chosen = _settings.run_features()
    installation.install(**{feature: feature in chosen for feature in FEATURES})
    if threading.current_thread() is not threading.main_thread():
        message = "pydevsync run: the main thread is not aligned, as another imported torch first."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    atexit.register(_report, os.getpid())
