"""Sends the program's own copies through the host, between devices that would corrupt them.

To *stage* a tensor is to replace it by its copy on the CPU, so that torch's own call then copies it
from there to its target.
"""

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.arguments import Args, Kwargs, TorchFunction, get_argument
from pydevsync._align.calls import device_of
from pydevsync._backends import CPU
from pydevsync._transport import health
from pydevsync._transport.links import refuse_capture

_CONSTRUCTORS = (torch.as_tensor, torch.asarray, torch.tensor)
# The functions with which a program copies a tensor to another device.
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
def _is_faulty_link(
    source: torch.device, target: torch.device | str | int, both_ways: bool
) -> bool:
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


def _stage_if_needed(source: object, target: object) -> object:
    """Return ``source``, or its copy on the host if it cannot go straight to ``target``.

    Autograd sends the gradient back by the same route.

    Args:
        source: Anything. It counts if it is a tensor.
        target: Anything. It counts if it is a tensor or names a device.
    """
    if not isinstance(source, Tensor):
        return source
    if isinstance(target, Tensor):
        target = device_of(target)
    if not isinstance(target, (torch.device, str, int)) or isinstance(target, bool):
        return source
    source_device = device_of(source)
    if source_device.type == "cpu" or source_device == target:
        return source
    if not torch.compiler.is_dynamo_compiling() and _torch_private.is_fake(source):
        return source
    gradient_returns = source.requires_grad and torch.is_grad_enabled()
    if not _is_faulty_link(source_device, target, gradient_returns):
        return source
    if not torch.compiler.is_compiling():
        refuse_capture()
    # A subclass's own ``to`` has already had its turn.
    return Tensor.to(source, CPU)


def _stage_argument(
    args: Args, kwargs: Kwargs, target: object, position: int, *names: str
) -> tuple[Args, Kwargs]:
    """Stage, if it needs it, the argument that has this position or one of these names."""
    if len(args) > position:
        staged = _stage_if_needed(args[position], target)
        return (*args[:position], staged, *args[position + 1 :]), kwargs
    staged_kwargs = {
        name: _stage_if_needed(kwargs[name], target) for name in names if name in kwargs
    }
    return args, {**kwargs, **staged_kwargs}


def _stage_foreach_copy(args: Args) -> Args:
    """Return the arguments for ``torch._foreach_copy_``. Invalid ones are left for torch."""
    if len(args) < 2:
        return args
    targets, sources, *options = args
    if len(targets) != len(sources):
        return args
    staged = [
        _stage_if_needed(source, target) for target, source in zip(targets, sources, strict=True)
    ]
    return (targets, staged, *options)


def staged_arguments(func: TorchFunction, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Return the arguments for one of ``FUNCTIONS``, with no copy over a faulty link left."""
    if func is Tensor.to or func is Tensor.type_as:
        target = get_argument(args, kwargs, 1, "device", "tensor", "other")
        return _stage_argument(args, kwargs, target, position=0)
    if func is Tensor.cuda:
        target = get_argument(args, kwargs, 1, "device")
        if target is None:
            target = "cuda"
        return _stage_argument(args, kwargs, target, position=0)
    if func is Tensor.copy_:
        target = args[0]
        return _stage_argument(args, kwargs, target, 1, "other", "src")
    if func is Tensor.new_tensor:
        target = kwargs.get("device")
        if target is None:
            target = args[0]
        return _stage_argument(args, kwargs, target, 1, "data")
    if func is Tensor.__setitem__:
        target, index, value = args
        staged = _stage_if_needed(value, target)
        if staged is value or not isinstance(staged, Tensor):
            return args, kwargs
        # An assignment through an index tensor takes no value from the host.
        return (target, index, staged.to(target.device)), kwargs
    if func in _CONSTRUCTORS:
        target = kwargs.get("device")
        return _stage_argument(args, kwargs, target, 0, "data", "obj")
    return _stage_foreach_copy(args), kwargs
