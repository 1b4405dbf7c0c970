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
from pydevsync._cli.report import report_repairs
from pydevsync._integrations import installation
from pydevsync.testing import _cuda, _library

REPAIRS = ("align", "data_parallel", "ddp", "fast_loss", "missing_devices")


def run(
    command: Sequence[str], features: Sequence[str], virtual_gpus: int | None, gpu_memory: int
) -> NoReturn:
    """Become ``python command``, so that arguments, signals and the exit status are its own.

    Args:
        command: The arguments for Python.
        features: The options of ``install`` that are on.
        virtual_gpus: How many virtual GPUs the program gets, if any.
        gpu_memory: The bytes of each.
    """
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _settings.RUN_FEATURES: ",".join(features),
    }
    if virtual_gpus is not None:
        try:
            _library.build("cuda")
        except RuntimeError as error:
            sys.exit(f"pydevsync run: {error}")
        environment[_settings.VIRTUAL_GPUS] = f"{virtual_gpus},{gpu_memory}"
        # The shell's value is about real GPUs. One that the program sets is honoured.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    os.execve(sys.executable, [sys.executable, *command], environment)


def begin() -> None:
    """Set up the program's process, or one of its children, which has just imported torch."""
    if virtual_gpus := _settings.virtual_gpus():
        _cuda.enable(*virtual_gpus)
    features = _settings.run_features()
    repairs = {name: name in features for name in REPAIRS}
    if not any(repairs.values()):
        return
    installation.install(**repairs)
    if threading.current_thread() is not threading.main_thread():
        message = "pydevsync run: the main thread is not aligned, as another imported torch first."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    atexit.register(report_repairs, os.getpid())
