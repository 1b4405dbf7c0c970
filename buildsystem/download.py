"""Downloads NVIDIA's nvcc packages in such a way that a failure does not end the installation.

A build requirement cannot be optional: if an index lacks it, the installer gives up. So a plain
installation runs the installer a second time, into a folder that is deleted after the build.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from buildsystem.nvcc import REQUIREMENT, Obstacle

FOLDER = Path(__file__).resolve().parent.parent / "build" / "nvcc"
_FAILURE_FILE = "failure.txt"
_TIMEOUT_SECONDS = 900
_INDEX_OPTIONS = {"--no-index", "--offline", "-i", "--index-url", "--index", "--default-index"}


def _callers_arguments() -> list[str]:
    """Return the command line of the installer that runs this build."""
    try:
        return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")
    except OSError:
        return []


def _install_command() -> list[str]:
    """Return the start of a command that installs with the user's configuration."""
    if uv := os.environ.get("UV"):  # uv tells its children where it is
        return [uv, "pip", "install", "--python", sys.executable]
    # Without -E, pip's isolation would hide pip itself. Few retries keep an offline build short.
    return [sys.executable, "-E", "-m", "pip", "install", "--no-user", "--retries=1"]


def _install() -> str | None:
    """Install the packages into FOLDER. Return what went wrong, or None."""
    # A second installer inherits variables and configuration files, but not the command line.
    for argument in _callers_arguments():
        option = argument.partition("=")[0]
        if option in _INDEX_OPTIONS:
            return f"the installer was given {option}, so no other index was asked"
    command = [*_install_command(), "--only-binary=:all:", "--target", str(FOLDER), REQUIREMENT]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"it took more than {_TIMEOUT_SECONDS} seconds"
    except OSError as error:
        return str(error)
    if done.returncode == 0:
        return None
    print(done.stderr, file=sys.stderr)
    lines = [line for line in done.stderr.splitlines() if not line.startswith(("WARN", "[notice"))]
    return " ".join(" ".join(lines).split())[:400]


def download() -> None:
    """Put the packages in FOLDER, or else a note of why they could not be had."""
    remove()
    failure = _install()
    if failure is not None:
        remove()
        FOLDER.mkdir(parents=True)
        (FOLDER / _FAILURE_FILE).write_text(failure, encoding="utf-8")


def remove() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)


def why_missing() -> Obstacle:
    """Return why the build has no packaged nvcc, although it wanted one."""
    if (FOLDER / _FAILURE_FILE).exists():
        failure = (FOLDER / _FAILURE_FILE).read_text(encoding="utf-8")
        return Obstacle(
            f"NVIDIA's Python packages could not be downloaded ({failure})",
            f"Reinstall with PYDEVSYNC_BUILD=cuda, from an index that has {REQUIREMENT}.",
        )
    return Obstacle(
        "NVIDIA's Python packages were not installed (a build without isolation fetches nothing)",
        f"Reinstall without --no-build-isolation, or after pip install '{REQUIREMENT}'.",
    )
