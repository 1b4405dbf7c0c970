"""The function modes that take over a model's own copies between devices."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._align import transfers
from pydevsync._backends import CPU, memory
from pydevsync._pipeline import copies
from pydevsync._pipeline.copier import Copier
from pydevsync._transport import links

# Any function of torch that comes to a mode, and its arguments.
TorchFunction = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Whether a pipelined module is running, so that the pipelined modules inside it run as they are.
in_pipelined_call = contextvars.ContextVar("in_pipelined_call", default=False)

# The functions whose copies become one-way copies.
MOVES = frozenset((Tensor.to, Tensor.cuda, Tensor.type_as))


@contextlib.contextmanager
def below_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Put a mode below the others, so that it also sees the copies that alignment makes."""
    _torch_private.set_function_modes(_torch_private.modes_with_lowest(mode))
    try:
        yield
    finally:
        others = [other for other in _torch_private.function_modes() if other is not mode]
        _torch_private.set_function_modes(others)


class StagingMode(TorchFunctionMode):
    """Sends the model's own copies through the host, on a pair that would corrupt them."""

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in transfers.FUNCTIONS:
            args, kwargs = transfers.staged_arguments(func, args, kwargs)
        return func(*args, **kwargs)


@functools.cache
def _devices_by_name(devices: tuple[torch.device, ...]) -> dict[object, torch.device]:
    """Return the CPU and these accelerators, under each value by which a program may name them."""
    by_name: dict[object, torch.device] = {"cpu": CPU, CPU: CPU}
    for device in devices:
        for name in (device, str(device), device.index):
            by_name[name] = device
    return by_name


def _needs_torchs_copy(source: Tensor) -> bool:
    """Return whether a tensor is being traced, or its memory does not hold its values."""
    return _torch_private.is_traced() or not memory.are_materialized([source])


def _may_be_non_blocking(options: Sequence[object], kwargs: Kwargs) -> bool:
    """Return whether the arguments of ``Tensor.to`` may ask for a copy that does not block.

    A positional ``True`` is ``non_blocking`` or ``copy``, and counts as the first.
    """
    if kwargs.get("non_blocking"):
        return True
    return any(option is True for option in options)


class CopyMode(TorchFunctionMode):
    """Turns ``.to()`` between the model's devices into a one-way copy.

    A checkpoint's replay runs under this class. The forward pass runs under its subclass
    ``MicroBatch``, which also follows the schedule.
    """

    def __init__(self, copier: Copier, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.copier = copier
        self.devices = devices
        self._devices_by_name = _devices_by_name(tuple(devices))
        device_type = devices[0].type
        self._names_of_current_device = device_type, torch.device(device_type)

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func in MOVES:
            args = self._move_source(func, args, kwargs)
        return func(*args, **kwargs)

    def _resolve_device(self, name: object) -> torch.device | None:
        """Return the CPU or one of the model's devices, if that is what an argument stands for."""
        if isinstance(name, Tensor):
            name = name.device
        device = self._devices_by_name.get(name)
        if device is None and name in self._names_of_current_device:
            return self._devices_by_name.get(torch.accelerator.current_device_index())
        return device

    def _move_source(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> Args:
        """Return the arguments of one of ``MOVES``, with the tensor on its target already.

        torch's function is then left with any cast, or with a copy that is not ours to make.
        """
        source, *options = args
        target = options[0] if options else kwargs.get("device", kwargs.get("other"))
        if target is None and func is Tensor.cuda:
            target = "cuda"
        device = self._resolve_device(target)
        if device is None or source.device == device or source.device not in self._devices_by_name:
            return args
        if device == CPU:
            if _may_be_non_blocking(options, kwargs):
                return self._before_copy(source, device), *options
            return self._copy_to_host(source), *options
        if not source.is_cpu:
            return self._copy_between_accelerators(source, device), *options
        if _needs_torchs_copy(source):
            return args
        return copies.upload(self._before_copy(source, device), device), *options

    def _copy_to_host(self, source: Tensor) -> Tensor:
        """Return a copy on the host if it gets a gradient, or else the tensor for torch to copy."""
        source = self._before_copy(source, CPU)
        gets_gradient = source.requires_grad and torch.is_grad_enabled()
        if not gets_gradient or source.device not in self.devices:
            return source
        if _needs_torchs_copy(source):
            return source
        return copies.download(source)

    def _copy_between_accelerators(self, source: Tensor, device: torch.device) -> Tensor:
        if _needs_torchs_copy(source):
            return links.move(source, device)
        memory.addresses([source])  # raises if its memory was freed, which a copy would read
        return self._attach_gradient(source, self.copier.copy_to(source, device))

    def _before_copy(self, source: Tensor, device: torch.device) -> Tensor:
        """Return the tensor to copy to a device in place of ``source``. Subclasses override it."""
        return source

    def _attach_gradient(self, source: Tensor, copy: Tensor) -> Tensor:
        """Return a finished copy as part of the autograd graph."""
        return copies.attach_gradient(self._before_copy(source, copy.device), copy)
