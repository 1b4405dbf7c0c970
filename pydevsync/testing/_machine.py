"""What the two types of virtual device share in Python, and which of them this process has.

The machine is the C++ model of csrc/machine.h, which follows the memory, streams and copies of all
devices. Its controls are the functions of the library whose names start with ``pds_``.
"""

import atexit
import ctypes

import torch

from pydevsync import _backends, _torch_private
from pydevsync.testing import _kernels, _library
from pydevsync.testing._library import DeviceType

MAX_DEVICES = 32  # kMaxDevices in csrc/machine.h
HOST = -1  # kHost there

_started_types: list[DeviceType] = []


def start(device_type: DeviceType) -> None:
    """Put the devices of a loaded library into service."""
    _started_types.append(device_type)
    _kernels.register_recurrent_cells("CUDA" if device_type == "cuda" else "PrivateUse1")
    _backends.share_host_memory(device_type)


def current_device_type(caller: str) -> DeviceType:
    """Return the type that is ``torch.accelerator``, which is the one that came last."""
    if not _started_types:
        raise RuntimeError(
            f"{caller}: this process has no virtual devices. Call enable_virtual_devices() first, "
            "or start it with `pydevsync run --virtual-gpus 2`."
        )
    return _started_types[-1]


def library(caller: str = "pydevsync.testing") -> ctypes.CDLL:
    """Return the library of this process's virtual devices, or raise if it has none."""
    return _library.load(current_device_type(caller))


def device_at(device_type: DeviceType, index: int) -> torch.device:
    """Return the device that has this number in csrc/machine.h."""
    return torch.device("cpu") if index == HOST else torch.device(device_type, index)


def drain_autograd_at_exit(device_type: DeviceType) -> None:
    """At exit, queue an empty backward pass on each device, and wait for it.

    A worker frees the Python state of a pass after the caller has resumed, and aborts the process
    if Python is ending by then.
    """

    @atexit.register
    def drain() -> None:
        loaded = _library.load(device_type)
        if loaded.pds_forked():
            return
        for index in range(loaded.pds_device_count()):
            # An empty tensor needs no memory, so this works on a device that is full.
            with _torch_private.unobserved(), torch.inference_mode(False):
                leaf = torch.empty(0, device=device_at(device_type, index), requires_grad=True)
                _torch_private.bare_backward(leaf)
