"""``pydevsync run``: Python itself runs the program, and installs us when it imports torch."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import _settings

REPAIRS = (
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


def run(
    command: Sequence[str],
    *,
    features: Sequence[str],
    max_bytes: int | None,
    micro_batches: int | None,
    virtual_gpus: int | None,
    gpu_memory: int,
    fail_fast: bool,
) -> NoReturn:
    """Become ``python command``, so that arguments, signals and the exit status are its own.

    Args:
        command: The arguments for Python.
        features: The options of ``install`` that are on.
        max_bytes: The largest tensor that alignment may move, if not the default.
        micro_batches: Their count in each pipeline, if not the default.
        virtual_gpus: How many virtual GPUs the program gets, if any.
        gpu_memory: The bytes of each.
        fail_fast: Whether a child's failure ends the job.
    """
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        _settings.RUN_FEATURES: ",".join(features),
        _settings.RUN_MAX_BYTES: "" if max_bytes is None else str(max_bytes),
        _settings.RUN_MICRO_BATCHES: str(micro_batches or ""),
        _settings.JOB_MARK: _new_job_mark(),
        _settings.FAIL_FAST: str(os.getpid()) if fail_fast else "",
    }
    if virtual_gpus is not None:
        _build_virtual_gpus()
        environment[_settings.VIRTUAL_GPUS] = f"{virtual_gpus},{gpu_memory}"
        # The shell's value is about real GPUs. One that the program sets is honoured.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    os.execve(sys.executable, [sys.executable, *command], environment)


def _new_job_mark() -> str:
    """Return a path that nobody can guess. Most jobs make no file, so none need be possible."""
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(folder, f"pydevsync-{os.urandom(12).hex()}")


def _build_virtual_gpus() -> None:
    # The file is loaded by its path, since its package imports torch.
    library = runpy.run_path(str(PACKAGE_FOLDER / "testing" / "_library.py"))
    try:
        library["build"]("cuda")
    except (RuntimeError, OSError) as error:
        sys.exit(f"pydevsync run: {error}")
