"""Registers the virtual devices of type ``virt`` with torch."""

import contextlib
import ctypes
import threading
import types
import warnings

import torch

from pydevsync import _torch_private
from pydevsync._errors import DeviceWarning
from pydevsync.testing import _library, _machine
from pydevsync.testing._machine import MAX_DEVICES

DEVICE_TYPE: _library.DeviceType = "virt"

_lock = threading.Lock()
_enabled_count = 0


def _virt_library() -> ctypes.CDLL:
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
    global _enabled_count
    if type(count) is not int or not 1 <= count <= MAX_DEVICES:
        raise ValueError(
            f"enable_virtual_devices: count is {count!r}, but must be an integer from 1 to "
            f"{MAX_DEVICES}."
        )
    with _lock:
        if _enabled_count == 0:
            _warn_of_real_gpus()
            _register()
        _enabled_count = max(_enabled_count, count)
        _virt_library().pds_set_device_count(_enabled_count)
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
    taken_by = _torch_private.custom_device_type()
    if taken_by is not None:
        raise RuntimeError(
            "enable_virtual_devices: torch has room for one custom back end in a process, and "
            f"{taken_by!r} has taken it. Use a process that does not load it."
        )
    # With every possible device present, autograd makes the threads for a later, larger count.
    _virt_library().pds_set_device_count(MAX_DEVICES)
    if not _virt_library().pds_start_autograd():
        _virt_library().pds_set_device_count(0)
        raise RuntimeError(
            "enable_virtual_devices: too late. This process has run a backward pass, and autograd "
            "cannot learn of new devices after that. Call it first thing (in conftest.py for "
            "pytest), or restart the notebook."
        )
    _torch_private.register_device_type(DEVICE_TYPE, _device_module())
    _virt_library().pds_refuse_later_forks()
    _machine.start(DEVICE_TYPE)
    _machine.drain_autograd_at_exit(DEVICE_TYPE)
    _keep_fake_cuda_guard_alive()


def _keep_fake_cuda_guard_alive() -> None:
    """Make the main thread the owner of the device guard that stands in for a missing GPU.

    A CUDA build makes that guard at the first use of fake tensors, as in ``torch.compile``. torch
    2.10 frees it when that thread ends, which a replica's does, and autograd's threads for our
    devices then crash on it. In 2.13 it is never freed.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if torch.__version__ < "2.13" and is_main_thread:
        torch._C._ensureCUDADeviceGuardSet()


def _device_context(device: int | str | torch.device) -> contextlib.AbstractContextManager[None]:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.accelerator.device_index(index)


def _stream_context(stream: torch.Stream | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if stream is None else stream


def _do_nothing(*args: object) -> None:
    pass


def _device_module() -> types.ModuleType:
    """Return what torch and other libraries expect to find at ``torch.virt``."""
    module = types.ModuleType(DEVICE_TYPE)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,  # without it, torch 2.10 skips torch.accelerator.synchronize
        _is_in_bad_fork=lambda: _virt_library().pds_forked(),
        device_count=lambda: _enabled_count,
        device=_device_context,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        can_device_access_peer=lambda device, peer: _virt_library().pds_can_access_peer(
            device, peer
        ),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_stream_context,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        # The devices cache no memory, and draw from the CPU's generator.
        empty_cache=_do_nothing,
        manual_seed=_do_nothing,
        manual_seed_all=_do_nothing,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    return module
