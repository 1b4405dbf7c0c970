"""Follows tensors from owner to owner: through accelerate's hooks, and the model's own ``to``.

All stand-ins claim one device, so a move would do nothing. Each is noted as a possible copy
instead, which takes memory only in a map that puts its two owners on different devices.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._planning.record import Allocation
from pydevsync._planning.stand_ins import StandIn, possible_copy

_MOVES = (Tensor.to, Tensor.type_as, torch.as_tensor)
_MOVES_TO_A_TENSOR = (Tensor.to, Tensor.type_as)
_CONSTRUCTORS_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# What a function mode is given for ``tensor.data = other``.
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class _MoveContext(Protocol):
    allocation: Allocation

    def set_materialize_grads(self, value: bool) -> None: ...


class _Move(torch.autograd.Function):
    """A possible copy to another owner, whose gradient is a possible copy back."""

    @staticmethod
    def forward(ctx: _MoveContext, tensor: StandIn, owner: int) -> StandIn:
        copy = possible_copy(tensor, owner)
        ctx.allocation = copy.allocation
        ctx.set_materialize_grads(False)
        return copy

    @staticmethod
    def backward(ctx: _MoveContext, grad_output: StandIn | None) -> tuple[StandIn | None, None]:
        if grad_output is None:
            return None, None
        ctx.allocation.has_gradient = True
        source = ctx.allocation.source
        assert source is not None and source.owner is not None
        return possible_copy(grad_output, source.owner), None


def _move(tensor: StandIn, owner: int) -> StandIn:
    allocation = tensor.allocation
    if allocation.owner is None:
        allocation.owner = owner
    if allocation.owner == owner:
        return tensor
    return _Move.apply(tensor, owner)


def map_tensors(
    function: Callable[[Tensor], Tensor], value: object, skip_keys: Collection[str] = ()
) -> Any:
    """Apply a function to the tensors that accelerate finds: those in tuples, lists and mappings.

    It leaves out the values under ``skip_keys``.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item, skip_keys) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, Mapping):
        mapping_type: Callable[..., object] = type(value)
        entries = {
            key: item if key in skip_keys else map_tensors(function, item, skip_keys)
            for key, item in value.items()
        }
        return mapping_type(entries)
    return value


def send(value: object, owner: int, device: torch.device, skip_keys: Collection[str]) -> Any:
    """Send the tensors in a value to an owner, as accelerate's ``send_to_device`` does."""

    def send_tensor(tensor: Tensor) -> Tensor:
        # Under the simulator, a real tensor that goes to the device becomes a stand-in.
        stand_in = tensor if isinstance(tensor, StandIn) else tensor.to(device)
        assert isinstance(stand_in, StandIn)
        return _move(stand_in, owner)

    return map_tensors(send_tensor, value, skip_keys)


def add_hook(module: nn.Module, send_arguments: Callable[[object], Any]) -> None:
    """Wrap ``forward`` on the instance, as accelerate does, since some callers skip other hooks."""
    original_forward = module.forward

    @functools.wraps(original_forward)
    def forward(*args: object, **kwargs: object) -> object:
        return original_forward(*send_arguments(args), **send_arguments(kwargs))

    vars(module)["forward"] = forward


class _IdleHook:
    """Takes the place of a hook of accelerate's, and moves nothing."""

    no_grad = False

    def pre_forward(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        return args, kwargs

    def post_forward(self, module: nn.Module, output: object) -> object:
        return output


def silence_hooks(model: nn.Module) -> None:
    """Switch off the hooks of a map that the model has already."""
    for module in model.modules():
        if "_hf_hook" in vars(module):
            vars(module)["_hf_hook"] = _IdleHook()


def _list_items_to_cpu(value: object) -> object:
    """Bring the tensors in a list to the CPU, since torch reads those past every dispatch mode."""
    return map_tensors(Tensor.cpu, value) if isinstance(value, list | tuple) else value


class _DeviceOrigin(NamedTuple):
    """The result of one ``tensor.device``, kept so that its id stays taken, and whose it was."""

    device: torch.device
    owner: int


class FollowDevices(TorchFunctionMode):
    """Learns which owner is meant by ``x.to(y.device)`` or ``torch.ones(3, device=y.device)``.

    Each read of ``y.device`` makes a new object, whose identity tells where it came from.
    """

    def __init__(self) -> None:
        super().__init__()
        self._origins_by_id: dict[int, _DeviceOrigin] = {}

    def _target_owner(
        self, func: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> int | None:
        """Return the owner whose device a call names, by a device or by a tensor, if any."""
        for value in (*args, kwargs.get("device")):
            if id(value) in self._origins_by_id:
                return self._origins_by_id[id(value)].owner
        if func in _MOVES_TO_A_TENSOR and len(args) > 1 and isinstance(args[1], StandIn):
            return args[1].allocation.owner
        return None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        target = self._target_owner(func, args, kwargs)
        tensor = args[0] if args and isinstance(args[0], StandIn) else None
        if target is not None and tensor is not None and func in _MOVES:
            return func(_move(tensor, target), *args[1:], **kwargs)
        if func in _CONSTRUCTORS_FROM_LISTS:
            args = tuple(map(_list_items_to_cpu, args))

        result = func(*args, **kwargs)
        if target is not None and isinstance(result, StandIn):
            result.allocation.owner = target
        elif tensor is not None and isinstance(result, torch.device):
            owner = tensor.allocation.owner
            if owner is not None:
                self._origins_by_id[id(result)] = _DeviceOrigin(result, owner)
        elif tensor is not None and func == _SET_DATA:
            _, data = args
            tensor.meta_tensor = data.meta_tensor
            tensor.shared_storage = data.shared_storage
        return result


_torch_private.never_compile_alone(FollowDevices.__torch_function__)
