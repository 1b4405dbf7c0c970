"""The current device, synchronization and memory statistics, for a device that is missing.

What asks about a device, such as ``is_available`` or ``get_device_properties``, is left alone.
"""

import collections
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from pydevsync._align.missing import devices, log
from pydevsync._patches import Handler, Patch, wrapped_in_place


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _device_argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int) -> Any:
    return args[position] if len(args) > position else kwargs.get("device")


def _call_wrapped_round(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    position: int,
    index_type: str | None,
) -> Any:
    """Call ``function``, with the index of its ``device`` argument wrapped round."""
    stand_in = devices.stand_in(_device_argument(args, kwargs, position), index_type)
    if stand_in is None:
        return function(*args, **kwargs)
    if len(args) > position:
        return function(*args[:position], stand_in.index, *args[position + 1 :], **kwargs)
    return function(*args, **{**kwargs, "device": stand_in.index})


def _announce_cpu(device: object) -> None:
    if devices.stand_in(device, "cuda") is None:
        devices.announce_cpu()


def without_cuda(substitute: Callable[..., Any], device_position: int = 0) -> Handler:
    """Return a handler for a function of ``torch.cuda`` that takes a device, or nothing.

    With no CUDA it calls ``substitute`` in the function's place.
    """

    def handler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not devices.cuda_is_missing():
            return _call_wrapped_round(function, args, kwargs, device_position, "cuda")
        _announce_cpu(_device_argument(args, kwargs, device_position))
        return substitute(*args, **kwargs)

    return handler


def _is_no_device(device: Any) -> bool:
    """Whether it is a negative index, which torch takes to mean "do nothing"."""
    return devices.is_index(device) and device < 0


def _set_device(set_device: Callable[..., None], device: object) -> None:
    if not _is_no_device(device):
        without_cuda(_nothing)(set_device, device)


def _init_device_context(init: Callable[..., None], self: object, device: object) -> None:
    if _is_no_device(device):
        init(self, device)
    elif devices.cuda_is_missing():
        _announce_cpu(device)
        init(self, -1)
    else:
        init(self, devices.existing(device, "cuda"))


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


class _NoStatistics(collections.OrderedDict[str, int]):
    """It is empty, as torch's statistics are without CUDA, but has 0 for any key."""

    def __missing__(self, key: str) -> int:
        devices.announce_cpu()
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (list(self.items()),)

    def __repr__(self) -> str:
        return repr(collections.OrderedDict(self))


def _memory_stats(memory_stats: Callable[..., Any], device: object = None) -> Any:
    """``memory_allocated`` and its kind read these. Until CUDA starts, torch asks it nothing."""
    if torch.cuda.is_initialized():
        return memory_stats(devices.existing(device, "cuda"))
    return _NoStatistics(memory_stats(device))


def _memory_summary(*args: object, **kwargs: object) -> str:
    return "No CUDA memory is in use: the CPU stands in for the GPU.\n"


def _host_memory(device: object = None) -> tuple[int, int]:
    """Return the bytes of the host's memory that are free, and all of them."""
    total = os.sysconf("SC_PHYS_PAGES")
    free = os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in os.sysconf_names else total
    return free * os.sysconf("SC_PAGE_SIZE"), total * os.sysconf("SC_PAGE_SIZE")


def _skip_marker(function: Callable[..., int], *args: object, **kwargs: object) -> int:
    """A CUDA build takes NVTX's marks even without a GPU, and a CPU build has no NVTX."""
    log.announce("this build of torch has no NVTX; leaving out its ranges and marks")
    return 0


def _without_accelerator(substitute: Callable[..., Any]) -> Handler:
    """Do as :func:`without_cuda` for a function of ``torch.accelerator``."""

    def handler(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if devices.has_accelerator():
            return _call_wrapped_round(function, args, kwargs, 0, None)
        _announce_cpu(_device_argument(args, kwargs, 0))
        return substitute(*args, **kwargs)

    return handler


def _init_index_context(init: Callable[..., None], self: object, device: object) -> None:
    stand_in = devices.stand_in(device)
    init(self, device if stand_in is None else stand_in.index)


def _init_default_device(init: Callable[..., None], self: object, device: object) -> None:
    init(self, devices.existing(device))


_CUDA_HANDLERS: dict[str, Handler] = {
    "set_device": _set_device,
    "current_device": _current_device,
    "synchronize": without_cuda(_nothing),
    "ipc_collect": without_cuda(_nothing),
    "memory_stats": _memory_stats,
    "memory_summary": without_cuda(_memory_summary),
    "mem_get_info": without_cuda(_host_memory),
    "reset_peak_memory_stats": without_cuda(_nothing),
    "reset_accumulated_memory_stats": without_cuda(_nothing),
    "set_per_process_memory_fraction": without_cuda(_nothing, device_position=1),
}
_ACCELERATOR_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "set_device_index": _nothing,
    "synchronize": _nothing,
    "empty_cache": _nothing,
    "memory_stats": lambda device=None: _NoStatistics(),
    "get_memory_info": _host_memory,
    "reset_peak_memory_stats": _nothing,
    "reset_accumulated_memory_stats": _nothing,
}
_FEATURE = "the runtime's functions for a missing device"
# No program can call a function that torch has dropped, so each of these is optional.
_function = functools.partial(
    Patch,
    reason="It answers for the stand-in of a missing device.",
    feature=_FEATURE,
    method=wrapped_in_place,
    optional=True,
)
_context = functools.partial(
    Patch, name="__init__", reason="The context selects the stand-in of a missing device."
)
PATCHES = (
    *(
        _function(owner="torch.cuda", name=name, value=handler)
        for name, handler in _CUDA_HANDLERS.items()
    ),
    *(
        _function(owner="torch.cuda.profiler", name=name, value=without_cuda(_nothing))
        for name in ("start", "stop")
    ),
    *(
        _function(owner="torch.accelerator", name=name, value=_without_accelerator(substitute))
        for name, substitute in _ACCELERATOR_SUBSTITUTES.items()
    ),
    *(
        _function(
            owner="torch.cuda.nvtx",
            name=name,
            value=_skip_marker,
            reason="It does nothing in a build of torch that has no NVTX.",
            only_if=lambda: not torch.backends.cuda.is_built(),
        )
        for name in ("range_push", "range_pop", "range_start", "range_end", "mark")
    ),
    _context(
        owner="torch.cuda:device", feature=_FEATURE, value=_init_device_context, optional=True
    ),
    _context(
        owner="torch.accelerator:device_index",
        feature=_FEATURE,
        value=_init_index_context,
        optional=True,
    ),
    _context(
        owner="torch.utils._device:DeviceContext",
        feature="the repair of a missing default device",
        value=_init_default_device,
    ),
)
