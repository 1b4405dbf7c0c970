"""Downloads NVIDIA's nvcc packages in such a way that a failure does not end the installation.

A build requirement cannot be optional: if an index lacks it, the installer gives up. So a plain
installation runs the installer a second time, into a folder that is deleted after the build.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from buildsystem.nvcc import REQUIREMENT, Obstacle

FOLDER = Path(__file__).resolve().parent.parent / "build" / "nvcc"
_FAILURE_FILE = "failure.txt"
_TIMEOUT_SECONDS = 900
# The options with which pip and uv are told where packages may come from.
_INDEX_SWITCHES = ("--no-index", "--offline")
_INDEX_OPTIONS = (
    ("--index-url", "-i"),
    ("--find-links", "-f"),
    ("--extra-index-url",),
    ("--default-index",),
    ("--index",),
    ("--trusted-host",),
    ("--proxy",),
    ("--cert",),
    ("--client-cert",),
)


def _caller() -> tuple[list[str], str | None]:
    """Return the command line and the working directory of the installer that runs this build."""
    process = Path("/proc", str(os.getppid()))
    try:
        arguments = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        return arguments, os.readlink(process / "cwd")
    except OSError:
        return [], None


def _index_options(arguments: list[str]) -> list[str]:
    """Return the options on an installer's command line that choose its sources of packages."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for names in _INDEX_OPTIONS:
        parser.add_argument(*names, dest=names[0], action="append", nargs="?", default=[])
    found, others = parser.parse_known_args(arguments)
    options = [switch for switch in _INDEX_SWITCHES if switch in others]
    for name, values in vars(found).items():
        options += [f"{name}={value}" for value in values if value is not None]
    return options


def _install_command() -> list[str]:
    """Return the start of a command that installs with the user's configuration."""
    if uv := os.environ.get("UV"):  # uv tells its children where it is
        return [uv, "pip", "install", "--python", sys.executable]
    # Without -E, pip's isolation would hide pip itself. Few retries keep an offline build short.
    return [sys.executable, "-E", "-m", "pip", "install", "--no-user", "--retries=1"]


def _install() -> str | None:
    """Install the packages into FOLDER. Return what went wrong, or None."""
    # A second installer inherits variables and configuration files, but not the command line.
    arguments, directory = _caller()
    command = [*_install_command(), *_index_options(arguments)]
    command += ["--only-binary=:all:", "--target", str(FOLDER), REQUIREMENT]
    try:
        done = subprocess.run(
            command,
            cwd=directory,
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
    message = " ".join(" ".join(lines).split())
    return message[:400] or f"the installer ended with status {done.returncode}"


def download() -> None:
    """Put the packages in FOLDER, or else a note of why they could not be had."""
    remove()
    failure = _install()
    if failure is not None:
        remove()
        FOLDER.mkdir(parents=True)
        (FOLDER / _FAILURE_FILE).write_text(failure, encoding="utf-8")


def remove() -> None:
    """Delete the packages, or the note that stands in their place."""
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
