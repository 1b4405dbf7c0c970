"""Registers the virtual devices with torch."""

import atexit
import contextlib
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from pydevsync import _backends, _torch_private
from pydevsync.testing._library import library

DEVICE_TYPE = "virt"
MAX_DEVICES = 32  # kMaxDevices in csrc/machine.h

_lock = threading.Lock()
_count = 0
_recurrent_kernels = torch.library.Library("aten", "IMPL")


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
            RuntimeWarning,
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
    for operator in (torch.ops.aten.lstm, torch.ops.aten.gru):
        for overload in (operator.input, operator.data):
            _recurrent_kernels.impl(overload, _through_cpu(overload), "AutogradPrivateUse1")
    _backends.share_host_memory(DEVICE_TYPE)
    atexit.register(_drain_autograd_workers)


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
        _is_in_bad_fork=lambda: bool(library().pds_forked()),
        device_count=lambda: _count,
        device=device,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        can_device_access_peer=lambda a, b: bool(library().pds_can_access_peer(a, b)),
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


def _through_cpu(operator: Callable[..., Any]) -> Callable[..., Any]:
    """A differentiable kernel for a recurrent operator, whose fused cells have no CPU version."""

    def kernel(data: torch.Tensor, *others: Any) -> tuple[torch.Tensor, ...]:
        def on_cpu(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [on_cpu(item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            if value.device != data.device and value.is_floating_point():
                raise RuntimeError("Input and parameter tensors are not at the same device")
            return value.cpu()

        return tuple(result.to(data.device) for result in operator(data.cpu(), *on_cpu(others)))

    return kernel


def _drain_autograd_workers() -> None:
    """Queue an empty backward pass on each device, and wait for it.

    A worker frees the Python state of a pass after the caller has resumed, and aborts the process
    if Python is ending by then.
    """
    if not library().pds_forked():
        for index in range(_count):
            leaf = torch.zeros((), device=torch.device(DEVICE_TYPE, index), requires_grad=True)
            _torch_private.bare_backward(leaf)
