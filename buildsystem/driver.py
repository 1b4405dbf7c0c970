"""Asks the NVIDIA driver, if there is one, for its version and its GPUs."""

import ctypes
import json
import subprocess
import sys
from typing import NamedTuple

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR in cuda.h.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_TIMEOUT_SECONDS = 60


class Driver(NamedTuple):
    """What the NVIDIA driver reports."""

    cuda_version: int  # the newest that it runs, such as 13000 for CUDA 13.0
    architectures: list[int]  # of each visible GPU, such as 90


def find_driver() -> Driver | None:
    """Return the machine's driver, or None if it has no working one.

    The driver is loaded in a process of its own, since a broken one can crash or hang.
    """
    command = [sys.executable, "-I", __file__]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
        return Driver(**json.loads(answer.stdout))
    except (subprocess.SubprocessError, ValueError):
        return None


def _ask_driver() -> Driver:
    """Load the driver into this process, and return what it reports."""
    library = ctypes.CDLL("libcuda.so.1")

    def ask(function: str, *arguments: int) -> int:
        """Call a function of the driver that writes an integer through its first argument."""
        result = ctypes.c_int()
        status = getattr(library, function)(ctypes.byref(result), *arguments)
        if status != 0:
            raise OSError(f"{function} returned {status}")
        return result.value

    cuda_version = ask("cuDriverGetVersion")
    architectures = []
    # This fails where no GPU is visible, as on the login node of a cluster.
    if library.cuInit(0) == 0:
        for index in range(ask("cuDeviceGetCount")):
            device = ask("cuDeviceGet", index)
            major = ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
            minor = ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
            architectures.append(10 * major + minor)
    return Driver(cuda_version, architectures)


if __name__ == "__main__":
    print(json.dumps(_ask_driver()._asdict()))
