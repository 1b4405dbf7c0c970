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
from typing import NamedTuple

from buildsystem.nvcc import REQUIREMENT, Obstacle

FOLDER = Path(__file__).resolve().parent.parent / "build" / "nvcc"
_FAILURE_FILE = "failure.txt"
_TIMEOUT_SECONDS = 900
_MAX_MESSAGE_LENGTH = 400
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


class _Installer(NamedTuple):
    """The process, such as pip or uv, that runs this build."""

    arguments: list[str]
    working_directory: str | None


def _inspect_installer() -> _Installer:
    """Return the installer's command line and working directory, if they can be read.

    A build cannot count on psutil. /proc is enough, since only Linux has an NVIDIA driver.
    """
    process = Path("/proc", str(os.getppid()))
    try:
        arguments = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        return _Installer(arguments, working_directory=os.readlink(process / "cwd"))
    except OSError:
        return _Installer(arguments=[], working_directory=None)


def _index_options(arguments: list[str]) -> list[str]:
    """Return the options on an installer's command line that choose its sources of packages."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for long_name, *short_names in _INDEX_OPTIONS:
        # The value is optional, since Python's own -i has none.
        parser.add_argument(
            long_name, *short_names, dest=long_name, action="append", nargs="?", default=[]
        )
    parsed, other_arguments = parser.parse_known_args(arguments)
    options = [switch for switch in _INDEX_SWITCHES if switch in other_arguments]
    for name, values in vars(parsed).items():
        options += [f"{name}={value}" for value in values if value is not None]
    return options


def _install_command() -> list[str]:
    """Return the start of a command that installs with the user's configuration."""
    uv = os.environ.get("UV")  # uv tells its children where it is
    if uv:
        return [uv, "pip", "install", "--python", sys.executable]
    # Without -E, pip's isolation would hide pip itself. Few retries keep an offline build short.
    return [sys.executable, "-E", "-m", "pip", "install", "--no-user", "--retries=1"]


def _summarize_failure(process: subprocess.CompletedProcess[str]) -> str:
    """Return an installer's errors on one short line, without its warnings."""
    words = []
    for line in process.stderr.splitlines():
        if not line.startswith(("WARN", "[notice")):
            words += line.split()
    if not words:
        return f"the installer ended with status {process.returncode}"
    return " ".join(words)[:_MAX_MESSAGE_LENGTH]


def _install() -> str | None:
    """Install the packages into FOLDER. Return what went wrong, or None."""
    # A second installer inherits variables and configuration files, but not the command line.
    installer = _inspect_installer()
    command = [*_install_command(), *_index_options(installer.arguments)]
    command += ["--only-binary=:all:", "--target", str(FOLDER), REQUIREMENT]
    try:
        process = subprocess.run(
            command,
            cwd=installer.working_directory,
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
    if process.returncode == 0:
        return None
    print(process.stderr, file=sys.stderr)
    return _summarize_failure(process)


def download() -> None:
    """Put the packages in FOLDER, or else a note of why the download failed."""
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
    """Return why the build has no packaged nvcc, although it needed one."""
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
