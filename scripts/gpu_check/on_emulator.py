"""Runs a module as ``python -m`` does, with one virtual device whose CUDA kernels are emulated.

Without a module it only builds the emulator and the virtual devices. It installs nothing.
"""

import runpy
import sys

from gpu_check.stages import TESTS
from pydevsync import _backends
from pydevsync.testing import enable_virtual_devices


def main() -> None:
    cpu_kernels = _backends.backend_for(_backends.CPU).name
    sys.path.insert(0, str(TESTS))
    from support import emulator

    (device,) = enable_virtual_devices(1)
    _backends._chosen[device] = emulator.backend()
    print(f"The CPU has {cpu_kernels} kernels, and {device} has emulated CUDA kernels.")
    if len(sys.argv) > 1:
        del sys.argv[0]  # the module sees only its own name and arguments
        module = sys.argv[0]
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
