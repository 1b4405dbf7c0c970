"""Sends the program's own copies through the host, between devices that would corrupt them."""

from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.calls import device_of
from pydevsync._backends import CPU
from pydevsync._transport import health
from pydevsync._transport.links import refuse_capture

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_CONSTRUCTORS = (torch.as_tensor, torch.asarray, torch.tensor)
FUNCTIONS = frozenset(
    (
        Tensor.to,
        Tensor.cuda,
        Tensor.type_as,
        Tensor.new_tensor,
        Tensor.copy_,
        Tensor.__setitem__,
        *_CONSTRUCTORS,
        _torch_private.foreach_copy,
    )
)


@_torch_private.constant_when_compiled
def _is_bad_pair(source: torch.device, target: torch.device | str | int, both_ways: bool) -> bool:
    """Return whether a direct copy cannot be trusted. An invalid target is left for torch."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or source.type != accelerator.type:
        return False
    target = torch.device(target)
    if target.type != source.type:
        return False
    if target.index is None:
        target = torch.device(target.type, torch.accelerator.current_device_index())
    if target == source or target.index >= torch.accelerator.device_count():
        return False
    if health.probed_fault_of(source, target):
        return True
    return both_ways and bool(health.probed_fault_of(target, source))


def _staged(source: object, target: object) -> Any:
    """Return ``source``, or its copy on the host if it cannot go straight to ``target``.

    Autograd sends the gradient back by the same route.

    Args:
        target: Anything. It counts if it is a tensor or names a device.
    """
    if not isinstance(source, Tensor):
        return source
    if isinstance(target, Tensor):
        target = device_of(target)
    if not isinstance(target, (torch.device, str, int)) or isinstance(target, bool):
        return source
    device = device_of(source)
    if device.type == "cpu" or device == target:
        return source
    if not torch.compiler.is_dynamo_compiling() and _torch_private.is_fake(source):
        return source
    if not _is_bad_pair(device, target, source.requires_grad and torch.is_grad_enabled()):
        return source
    if not torch.compiler.is_compiling():
        refuse_capture()
    # A subclass's own ``to`` has already had its turn.
    return Tensor.to(source, CPU)


def _argument(args: Args, kwargs: Kwargs, position: int, *names: str) -> Any:
    if len(args) > position:
        return args[position]
    for name in names:
        if name in kwargs:
            return kwargs[name]
    return None


def _with_staged(
    args: Args, kwargs: Kwargs, target: object, position: int, *names: str
) -> tuple[Args, Kwargs]:
    """Stage the argument that has this position, or one of these names."""
    if len(args) > position:
        return (*args[:position], _staged(args[position], target), *args[position + 1 :]), kwargs
    staged = {name: _staged(kwargs[name], target) for name in names if name in kwargs}
    return args, {**kwargs, **staged}


def staged_arguments(func: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Return the arguments for one of ``FUNCTIONS``, with no copy over a bad pair left in them."""
    if func is Tensor.to or func is Tensor.type_as:
        target = _argument(args, kwargs, 1, "device", "tensor", "other")
        return _with_staged(args, kwargs, target, 0)
    if func is Tensor.cuda:
        target = _argument(args, kwargs, 1, "device")
        return _with_staged(args, kwargs, "cuda" if target is None else target, 0)
    if func is Tensor.copy_:
        return _with_staged(args, kwargs, args[0], 1, "other", "src")
    if func is Tensor.new_tensor:
        target = kwargs.get("device")
        return _with_staged(args, kwargs, args[0] if target is None else target, 1, "data")
    if func is Tensor.__setitem__:
        tensor, index, value = args
        staged = _staged(value, tensor)
        if staged is value:
            return args, kwargs
        # An assignment through an index tensor takes no value from the host.
        return (tensor, index, staged.to(tensor.device)), kwargs
    if func in _CONSTRUCTORS:
        return _with_staged(args, kwargs, kwargs.get("device"), 0, "data", "obj")
    if len(args) < 2 or len(args[0]) != len(args[1]):
        return args, kwargs
    sources = [_staged(source, target) for target, source in zip(args[0], args[1], strict=True)]
    return (args[0], sources, *args[2:]), kwargs
