"""Repairs the current device, synchronization and memory statistics of a missing device.

What asks about a device, such as ``is_available`` or ``get_device_properties``, is left alone.
"""

import collections
import functools
import sys
from collections.abc import Callable, Mapping

import psutil
import torch

from pydevsync._align.missing import devices, log
from pydevsync._integrations.missing.handlers import (
    announce_cpu_for,
    without_accelerator,
    without_cuda,
)
from pydevsync._patches import Handler, Patch, wrapped_in_place

# The ``__init__`` of a context manager that takes a device.
_ContextInit = Callable[[object, object], None]


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


_skip_without_cuda = without_cuda(_do_nothing)


def _is_negative_index(device: object) -> bool:
    """Return whether this is a negative index, which torch takes to mean "do nothing"."""
    return devices.is_index(device) and int(device) < 0


def _set_device(set_device: Callable[[object], None], device: object) -> None:
    if not _is_negative_index(device):
        _skip_without_cuda(set_device, device)


def _current_device(current_device: Callable[[], int]) -> int:
    if not devices.cuda_is_missing():
        return current_device()
    # Inductor asks only to find out whether there is a GPU, and then asks for its properties.
    if not torch.compiler.is_compiling() and not _is_called_by_torch():
        devices.announce_cpu()
    return 0


def _is_called_by_torch() -> bool:
    frame = sys._getframe(3)  # past this function, the handler and torch's function
    return frame.f_globals.get("__name__", "").startswith("torch.")


def _init_cuda_device_context(init: _ContextInit, self: object, device: object) -> None:
    if _is_negative_index(device):
        init(self, device)
    elif devices.cuda_is_missing():
        announce_cpu_for(device)
        init(self, -1)  # With this index the context does nothing.
    else:
        init(self, devices.replace_if_missing(device, index_type="cuda"))


def _init_device_index_context(init: _ContextInit, self: object, device: object) -> None:
    stand_in = devices.find_stand_in(device)
    init(self, device if stand_in is None else stand_in.index)


def _init_default_device_context(init: _ContextInit, self: object, device: object) -> None:
    init(self, devices.replace_if_missing(device))


class _ZeroStatistics(collections.OrderedDict[str, int]):
    """Memory statistics that are empty, as torch's are without CUDA, but give 0 for any key.

    They are pickled and printed as a plain ``OrderedDict``.
    """

    def __missing__(self, key: str) -> int:
        devices.announce_cpu()
        return 0

    def __reduce__(self) -> tuple[object, ...]:
        return collections.OrderedDict, (list(self.items()),)

    def __repr__(self) -> str:
        return repr(collections.OrderedDict(self))


def _cuda_memory_stats(
    memory_stats: Callable[[object], Mapping[str, int]], device: object = None
) -> Mapping[str, int]:
    """Return the statistics that ``memory_allocated`` and its like read.

    Until CUDA starts, torch asks it nothing, so any device will do.
    """
    if torch.cuda.is_initialized():
        return memory_stats(devices.replace_if_missing(device, index_type="cuda"))
    return _ZeroStatistics(memory_stats(device))


def _memory_summary(*args: object, **kwargs: object) -> str:
    return "No CUDA memory is in use: the CPU stands in for the GPU.\n"


def _host_memory_info(device: object = None) -> tuple[int, int]:
    """Return the bytes of the host's memory that a program can still get, and all of them."""
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def _skip_nvtx_call(function: Callable[..., int], *args: object, **kwargs: object) -> int:
    """Leave out a call of NVTX, which a CPU build lacks. A CUDA build takes it without a GPU."""
    log.announce("this build of torch has no NVTX; leaving out its ranges and marks")
    return 0


_CUDA_HANDLERS: dict[str, Handler] = {
    "set_device": _set_device,
    "current_device": _current_device,
    "synchronize": _skip_without_cuda,
    "ipc_collect": _skip_without_cuda,
    "memory_stats": _cuda_memory_stats,
    "memory_summary": without_cuda(_memory_summary),
    "mem_get_info": without_cuda(_host_memory_info),
    "reset_peak_memory_stats": _skip_without_cuda,
    "reset_accumulated_memory_stats": _skip_without_cuda,
    "set_per_process_memory_fraction": without_cuda(_do_nothing, device_position=1),
}
_ACCELERATOR_SUBSTITUTES: dict[str, Callable[..., object]] = {
    "set_device_index": _do_nothing,
    "synchronize": _do_nothing,
    "empty_cache": _do_nothing,
    "memory_stats": lambda device=None: _ZeroStatistics(),
    "get_memory_info": _host_memory_info,
    "reset_peak_memory_stats": _do_nothing,
    "reset_accumulated_memory_stats": _do_nothing,
}
_NVTX_FUNCTIONS = ("range_push", "range_pop", "range_start", "range_end", "mark")

_FEATURE = "the runtime's functions for a missing device"
# No program can call a function that torch has dropped, so each of these is optional.
_function_patch = functools.partial(
    Patch,
    reason="A call for a missing device goes to the CPU, or to a device that exists.",
    feature=_FEATURE,
    method=wrapped_in_place,
    optional=True,
)
_context_patch = functools.partial(
    Patch, name="__init__", reason="The context selects the device that replaces a missing one."
)
PATCHES = (
    *(
        _function_patch(owner="torch.cuda", name=name, value=handler)
        for name, handler in _CUDA_HANDLERS.items()
    ),
    _function_patch(owner="torch.cuda.profiler", name="start", value=_skip_without_cuda),
    _function_patch(owner="torch.cuda.profiler", name="stop", value=_skip_without_cuda),
    *(
        _function_patch(owner="torch.accelerator", name=name, value=without_accelerator(substitute))
        for name, substitute in _ACCELERATOR_SUBSTITUTES.items()
    ),
    *(
        _function_patch(
            owner="torch.cuda.nvtx",
            name=name,
            value=_skip_nvtx_call,
            reason="They do nothing in a build of torch that has no NVTX, where they would raise.",
            only_if=lambda: not torch.backends.cuda.is_built(),
        )
        for name in _NVTX_FUNCTIONS
    ),
    _context_patch(
        owner="torch.cuda:device", feature=_FEATURE, value=_init_cuda_device_context, optional=True
    ),
    _context_patch(
        owner="torch.accelerator:device_index",
        feature=_FEATURE,
        value=_init_device_index_context,
        optional=True,
    ),
    _context_patch(
        owner="torch.utils._device:DeviceContext",
        feature="the repair of a missing default device",
        value=_init_default_device_context,
    ),
)
