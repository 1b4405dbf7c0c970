"""The function modes that take over a model's own copies between devices."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._align import transfers
from pydevsync._backends import CPU, memory
from pydevsync._pipeline import copies
from pydevsync._pipeline.fetcher import Fetcher
from pydevsync._transport import links

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Whether a pipelined module is running, so that those inside it run as they are.
is_inside: contextvars.ContextVar[bool] = contextvars.ContextVar("is_inside", default=False)

MOVES = frozenset((Tensor.to, Tensor.cuda, Tensor.type_as))


@contextlib.contextmanager
def lowest(mode: TorchFunctionMode) -> Iterator[None]:
    """Put a mode below the others, so that it also sees the copies that alignment makes."""
    _torch_private.set_function_modes(_torch_private.with_lowest(mode))
    try:
        yield
    finally:
        others = [other for other in _torch_private.function_modes() if other is not mode]
        _torch_private.set_function_modes(others)


@functools.cache
def _by_each_name(devices: tuple[torch.device, ...]) -> dict[object, torch.device]:
    names = {name: device for device in devices for name in (device, str(device), device.index)}
    return names | {"cpu": CPU, CPU: CPU}


class StagingMode(TorchFunctionMode):
    """Sends the model's own copies through the host, on a pair that would corrupt them."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in transfers.FUNCTIONS:
            args, kwargs = transfers.staged_arguments(func, args, kwargs)
        return func(*args, **kwargs)


class CopyMode(TorchFunctionMode):
    """Turns ``.to()`` between the model's devices into a one-way copy."""

    def __init__(self, fetcher: Fetcher, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.fetcher = fetcher
        self.devices = devices
        self._by_name = _by_each_name(tuple(devices))
        self._without_index = devices[0].type, torch.device(devices[0].type)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func in MOVES:
            args = self._moved(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _device_named(self, name: Any) -> torch.device | None:
        """Return the CPU or one of the model's devices, if that is what an argument stands for."""
        if isinstance(name, Tensor):
            name = name.device
        device = self._by_name.get(name)
        if device is None and name in self._without_index:
            return self._by_name.get(torch.accelerator.current_device_index())
        return device

    def _moved(self, func: Any, args: Args, kwargs: Kwargs) -> Args:
        """Return the arguments of one of ``MOVES``, with the tensor on its target already."""
        source = args[0]
        target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        device = self._device_named("cuda" if target is None and func is Tensor.cuda else target)
        if device is None or source.device == device or source.device not in self._by_name:
            return args
        if device == CPU:
            return self._leaving(source, device), *args[1:]
        if not source.is_cpu:
            return self._fetched(source, device), *args[1:]
        if _torch_private.is_traced() or not memory.are_materialized([source]):
            return args
        return copies.upload(self._leaving(source, device), device), *args[1:]

    def _fetched(self, source: Tensor, device: torch.device) -> Tensor:
        """Return the copy of a tensor from one accelerator on another."""
        if _torch_private.is_traced() or not memory.are_materialized([source]):
            return links.move(source, device)
        memory.addresses([source])  # a copy would read a freed tensor
        return self._linked(source, self.fetcher.values_of(source, device))

    def _leaving(self, source: Tensor, device: torch.device) -> Tensor:
        """Return what is to be copied to a device in place of ``source``."""
        return source

    def _linked(self, source: Tensor, values: Tensor) -> Tensor:
        return copies.as_copy_of(self._leaving(source, values.device), values)
