"""Replaces ``pydevsync run`` with Python, which installs us when the program imports torch."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from .. import _settings

# The keywords of ``install`` that are switched on or off.
FEATURES = (
    "align",
    "data_parallel",
    "ddp",
    "fast_loss",
    "missing_devices",
    "check",
    "pipeline",
    "fuse_head",
)
PACKAGE_FOLDER = Path(__file__).parent.parent


class RunOptions(NamedTuple):
    """What the command line of ``pydevsync run`` asks for.

    Attributes:
        python_arguments: Python's options, the program, and the program's arguments.
        features: Those of ``FEATURES`` that are on.
        max_bytes: The largest tensor that alignment may move, if not the default.
        micro_batches: Their count in each pipeline, if not the default.
        virtual_gpus: How many virtual GPUs the program gets, if any.
        gpu_memory: The bytes of each.
        fail_fast: Whether a child's failure ends the job.
    """

    python_arguments: Sequence[str]
    features: Sequence[str]
    max_bytes: int | None
    micro_batches: int | None
    virtual_gpus: int | None
    gpu_memory: int
    fail_fast: bool


def exec_python(options: RunOptions) -> NoReturn:
    """Become Python, so that the arguments, signals and exit status are the program's own."""
    if options.virtual_gpus is not None:
        _build_virtual_gpus()
    command = [sys.executable, *options.python_arguments]
    os.execve(sys.executable, command, _program_environment(options))


def _program_environment(options: RunOptions) -> dict[str, str]:
    """Return the environment through which the program, and its children, get the options."""
    python_path = [str(Path(__file__).with_name("startup"))]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    # An empty value hides that of an outer `pydevsync run`.
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(python_path),
        _settings.RUN_FEATURES: ",".join(options.features),
        _settings.RUN_MAX_BYTES: _text_or_empty(options.max_bytes),
        _settings.RUN_MICRO_BATCHES: _text_or_empty(options.micro_batches),
        _settings.JOB_MARK: _new_job_mark(),
        _settings.FAIL_FAST: str(os.getpid()) if options.fail_fast else "",
    }
    if options.virtual_gpus is not None:
        environment[_settings.VIRTUAL_GPUS] = f"{options.virtual_gpus},{options.gpu_memory}"
        # The shell's value is about real GPUs. One that the program sets is honoured.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    return environment


def _text_or_empty(number: int | None) -> str:
    return "" if number is None else str(number)


def _new_job_mark() -> str:
    """Return a path that nobody can guess, by which the job's processes and files are known.

    Most jobs create no file, so the folder need not be writable, as ``tempfile`` would demand.
    """
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(folder, f"pydevsync-{os.urandom(12).hex()}")


def _build_virtual_gpus() -> None:
    """Compile their library unless it is cached, or exit with the reason why that fails."""
    # The file is loaded by its path, since its package imports torch.
    library = runpy.run_path(str(PACKAGE_FOLDER / "testing" / "_library.py"))
    try:
        library["build"]("cuda")
    except (RuntimeError, OSError) as error:
        sys.exit(f"pydevsync run: {error}")
