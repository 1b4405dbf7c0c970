"""What the two kinds of virtual device share in Python, and which of them this process has."""

import atexit
import ctypes

import torch

from pydevsync import _backends, _torch_private
from pydevsync.testing import _kernels, _library

MAX_DEVICES = 32  # kMaxDevices in csrc/machine.h
HOST = -1  # kHost there

_kinds: list[_library.DeviceType] = []


def start(kind: _library.DeviceType) -> None:
    """Put the devices of a loaded library into service."""
    _kinds.append(kind)
    _kernels.register_recurrent_cells("CUDA" if kind == "cuda" else "PrivateUse1")
    _backends.share_host_memory(kind)


def kind_in_use(caller: str) -> _library.DeviceType:
    """Return the kind that is ``torch.accelerator``, which is the one that came last."""
    if not _kinds:
        raise RuntimeError(
            f"{caller}: this process has no virtual devices. Call enable_virtual_devices() first, or "
            "start it with `pydevsync run --virtual-gpus 2`."
        )
    return _kinds[-1]


def library(caller: str = "pydevsync.testing") -> ctypes.CDLL:
    return _library.load(kind_in_use(caller))


def device_at(kind: _library.DeviceType, index: int) -> torch.device:
    """Return the device that has this number in csrc/machine.h."""
    return torch.device("cpu") if index == HOST else torch.device(kind, index)


def drain_autograd_at_exit(kind: _library.DeviceType) -> None:
    """At exit, queue an empty backward pass on each device, and wait for it.

    A worker frees the Python state of a pass after the caller has resumed, and aborts the process
    if Python is ending by then.
    """

    @atexit.register
    def drain() -> None:
        loaded = _library.load(kind)
        if loaded.pds_forked():
            return
        for index in range(loaded.pds_device_count()):
            # An empty tensor needs no memory, so this works on a device that is full.
            with _torch_private.unobserved(), torch.inference_mode(False):
                leaf = torch.empty(0, device=device_at(kind, index), requires_grad=True)
                _torch_private.bare_backward(leaf)
