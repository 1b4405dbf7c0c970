"""Registers the virtual devices of type ``virt`` with torch."""

import contextlib
import ctypes
import threading
import types
import warnings
from typing import Any

import torch

from pydevsync import _torch_private
from pydevsync._errors import DeviceWarning
from pydevsync.testing import _library, _machine
from pydevsync.testing._machine import MAX_DEVICES

DEVICE_TYPE: _library.DeviceType = "virt"

_lock = threading.Lock()
_count = 0


def library() -> ctypes.CDLL:
    return _library.load(DEVICE_TYPE)


def enable_virtual_devices(count: int) -> list[torch.device]:
    """Give this process ``count`` accelerators, ``virt:0`` and up, and return them.

    They compute on the CPU, but refuse what CUDA refuses, such as operands on two devices. They
    last until the process ends, and become its ``torch.accelerator``. A later call may add more.
    The first call on a machine compiles a small library, and needs GCC or Clang.

    It warns if a real GPU is visible, because parts of torch then prefer CUDA to these devices.

    Raises:
        ValueError: ``count`` is not between 1 and 32.
        RuntimeError: The process has already run a backward pass, or has another custom back end.
    """
    global _count
    if type(count) is not int or not 1 <= count <= MAX_DEVICES:
        raise ValueError(
            f"enable_virtual_devices: count is {count!r}, but must be an integer from 1 to "
            f"{MAX_DEVICES}."
        )
    with _lock:
        if not _count:
            _warn_of_real_gpus()
            _register()
        _count = max(_count, count)
        library().pds_set_device_count(_count)
    return [torch.device(DEVICE_TYPE, index) for index in range(count)]


def _warn_of_real_gpus() -> None:
    # Unlike is_available, device_count does not start the driver, which would break a later fork.
    if torch.cuda.device_count():
        warnings.warn(
            "enable_virtual_devices: a real GPU is visible, so nn.DataParallel and pinned memory "
            'will use CUDA, and not the virtual devices. Set CUDA_VISIBLE_DEVICES="" before torch '
            "is imported.",
            DeviceWarning,
            stacklevel=3,
        )


def _register() -> None:
    if taken_by := _torch_private.custom_device_type():
        raise RuntimeError(
            "enable_virtual_devices: torch has room for one custom back end in a process, and "
            f"{taken_by!r} has taken it. Use a process that does not load it."
        )
    # With every possible device present, autograd makes the threads for a later, larger count.
    library().pds_set_device_count(MAX_DEVICES)
    if not library().pds_start_autograd():
        library().pds_set_device_count(0)
        raise RuntimeError(
            "enable_virtual_devices: too late. This process has run a backward pass, and autograd "
            "cannot learn of new devices after that. Call it first thing (in conftest.py for "
            "pytest), or restart the notebook."
        )
    _torch_private.register_device_type(DEVICE_TYPE, _device_module())
    library().pds_refuse_later_forks()
    _machine.start(DEVICE_TYPE)
    _machine.drain_autograd_at_exit(DEVICE_TYPE)


def _device_module() -> types.ModuleType:
    """What torch and other libraries expect to find at ``torch.virt``."""

    def device(which: int | str | torch.device) -> Any:
        index = which if isinstance(which, int) else torch.device(which).index
        return torch.accelerator.device_index(index)

    def nothing(*_: object) -> None:
        """The devices draw from the CPU's generator, and cache no memory."""

    module = types.ModuleType(DEVICE_TYPE)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,  # without it, torch 2.10 skips torch.accelerator.synchronize
        _is_in_bad_fork=lambda: library().pds_forked(),
        device_count=lambda: _count,
        device=device,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        can_device_access_peer=lambda a, b: library().pds_can_access_peer(a, b),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        empty_cache=nothing,
        manual_seed=nothing,
        manual_seed_all=nothing,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
