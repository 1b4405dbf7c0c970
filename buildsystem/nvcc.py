"""Decides whether to build with the nvcc of NVIDIA's Python packages, and finds it."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from buildsystem.driver import find_driver

REQUIREMENT = "cuda-toolkit[nvcc,cudart,crt,cccl,nvvm]==13.0.*"
_PATH_IN_PACKAGES = Path("nvidia", "cu13", "bin", "nvcc")
# What code from the packaged nvcc needs of the driver and the GPU.
_OLDEST_CUDA_VERSION = 13_000
_OLDEST_ARCHITECTURE = 75
# The oldest major version of a user's own toolkit that can compile the kernels.
_OLDEST_TOOLKIT = 12

_USE_CUDA_12 = "with CUDACXX set to the nvcc of a CUDA 12 toolkit"


class Obstacle(NamedTuple):
    """Why NVIDIA's packages do not serve, and what the user can do. ``doctor`` shows both."""

    reason: str
    fix: str


def build_choice() -> str:
    """Return the value of PYDEVSYNC_BUILD."""
    choice = os.environ.get("PYDEVSYNC_BUILD") or "auto"
    if choice not in ("auto", "none", "cpu", "cuda"):
        sys.exit(f"PYDEVSYNC_BUILD is {choice!r}, but must be none, cpu or cuda, or unset.")
    return choice


def _toolkit_nvcc() -> str | None:
    """Return the nvcc that cmake/toolchains.cmake would find."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = os.get_exec_path() + [f"{toolkit}/bin" for toolkit in toolkits if toolkit]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def _is_recent(nvcc: str) -> bool:
    """Return whether this nvcc runs, and is new enough to compile the kernels."""
    try:
        answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return False
    release = re.search(r"release (\d+)", answer.stdout)
    return release is not None and int(release[1]) >= _OLDEST_TOOLKIT


def lacks_toolkit() -> bool:
    """Return whether the CUDA kernels are wanted, and the user has no toolkit to build them."""
    if build_choice() in ("none", "cpu") or "CUDACXX" in os.environ:
        return False
    nvcc = _toolkit_nvcc()
    return nvcc is None or not _is_recent(nvcc)


def machine_obstacle() -> Obstacle | None:
    """Return why this machine could not run what the packaged nvcc builds, or None if it could."""
    if platform.system() == "Darwin":
        return Obstacle("macOS has no CUDA", "The CUDA kernels need Linux and an NVIDIA GPU.")
    driver = find_driver()
    if driver is None:
        return Obstacle(
            "this machine had no NVIDIA driver",
            "Reinstall with PYDEVSYNC_BUILD=cuda, which needs no driver or toolkit.",
        )
    # An old GPU comes first, since no new driver would help it.
    if driver.architectures and max(driver.architectures) < _OLDEST_ARCHITECTURE:
        newest = max(driver.architectures)
        return Obstacle(
            f"the GPU is sm_{newest}, while the nvcc of NVIDIA's Python packages needs "
            f"sm_{_OLDEST_ARCHITECTURE}",
            f"Reinstall {_USE_CUDA_12}, and CUDAARCHS={newest}.",
        )
    if driver.cuda_version < _OLDEST_CUDA_VERSION:
        major = driver.cuda_version // 1000
        minor = driver.cuda_version % 1000 // 10
        return Obstacle(
            f"the driver runs CUDA {major}.{minor}, while NVIDIA's Python packages need 13.0",
            f"Reinstall after updating the driver to 580 or later, or {_USE_CUDA_12}.",
        )
    return None


def packaged_nvcc(download_folder: Path) -> Path | None:
    """Return the nvcc that was downloaded, or one that is installed in the build's environment."""
    for folder in (download_folder, *map(Path, sys.path)):
        if (folder / _PATH_IN_PACKAGES).is_file():
            return folder / _PATH_IN_PACKAGES
    return None


def variables_for(nvcc: Path) -> dict[str, str]:
    """Return the environment variables that make CMake use a packaged nvcc.

    nvcc looks for its libraries in ``lib64``, but the packages have them in ``lib``.
    """
    libraries = [str(nvcc.parent.parent / "lib")]
    if os.environ.get("LIBRARY_PATH"):
        libraries.append(os.environ["LIBRARY_PATH"])
    return {"CUDACXX": str(nvcc), "LIBRARY_PATH": os.pathsep.join(libraries)}
