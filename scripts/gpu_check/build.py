"""Installs this checkout with its CUDA kernels, for this machine's GPUs alone, with no network."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from gpu_check.stages import ROOT


def _reason_to_build() -> str | None:
    """Return why a build is needed, or None. The package knows if its modules are stale."""
    try:
        import pydevsync
        from pydevsync._backends import load_backend
    except ImportError:
        return "pydevsync is not installed"
    if Path(pydevsync.__file__).resolve().parent.parent != ROOT:
        return "the installed pydevsync is not this checkout"
    for device in ("cpu", "cuda:0"):
        try:
            load_backend(torch.device(device))
        except pydevsync.BackendUnavailable as error:
            return f"the kernels cannot run on {device}: {error}"
    return None


def _gpu_architectures() -> str:
    """Return the architectures of this machine's GPUs as CUDAARCHS lists them: "80;90"."""
    capabilities = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    if not capabilities:
        sys.exit("torch sees no GPU to build for. To name an architecture, set CUDAARCHS.")
    return ";".join(f"{major}{minor}" for major, minor in sorted(capabilities))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--if-needed", action="store_true", help="keep modules that are up to date")
    arguments = parser.parse_args()
    if arguments.if_needed:
        reason = _reason_to_build()
        if reason is None:
            print("The modules are up to date.")
            return 0
        print(f"Building, because {reason}.")
    environment = os.environ | {
        "PYDEVSYNC_BUILD": "cuda",
        "CUDAARCHS": os.environ.get("CUDAARCHS") or _gpu_architectures(),
        # The sanitizer then names the source line of a fault.
        "CUDAFLAGS": f"{os.environ.get('CUDAFLAGS', '')} -lineinfo".strip(),
    }
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--disable-pip-version-check"]
    command += ["--no-index", "--no-build-isolation", "--no-deps", "-e", str(ROOT)]
    return subprocess.run(command, env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
