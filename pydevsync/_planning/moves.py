"""Follows tensors from place to place: through accelerate's hooks, and the model's own ``to``.

All stand-ins claim one device, so a move would do nothing. Each is noted as a possible copy
instead, which takes memory only in a map that puts its two places on different devices.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._planning.stand_ins import StandIn, possible_copy

_MOVES = (Tensor.to, Tensor.type_as, torch.as_tensor)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SET_DATA = vars(Tensor.__base__)["data"].__set__


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: StandIn, place: int) -> StandIn:
        copy = possible_copy(tensor, place)
        ctx.allocation = copy.shared.allocation
        ctx.set_materialize_grads(False)
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: StandIn | None) -> tuple[StandIn | None, None]:
        if gradient is None:
            return None, None
        ctx.allocation.has_gradient = True
        return possible_copy(gradient, ctx.allocation.source.place), None


def _move(tensor: StandIn, place: int) -> StandIn:
    allocation = tensor.shared.allocation
    if allocation.place is None:
        allocation.place = place
    return tensor if allocation.place == place else _Move.apply(tensor, place)


def map_tensors(function: Callable[[Tensor], Any], value: Any, skip: Collection[str] = ()) -> Any:
    """Apply a function to the tensors that accelerate finds: those in tuples, lists and mappings.

    It leaves out the values of the keys in ``skip``.
    """
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item, skip) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, Mapping):
        mapping_type: Any = type(value)
        entries = {
            key: item if key in skip else map_tensors(function, item, skip)
            for key, item in value.items()
        }
        return mapping_type(entries)
    return value


def send(value: Any, place: int, device: torch.device, skip: Collection[str]) -> Any:
    """Do what accelerate's ``send_to_device`` does."""

    def send_tensor(tensor: Tensor) -> Tensor:
        stand_in = tensor if isinstance(tensor, StandIn) else tensor.to(device)
        assert isinstance(stand_in, StandIn)
        return _move(stand_in, place)

    return map_tensors(send_tensor, value, skip)


def add_hook(module: nn.Module, send_arguments: Callable[[Any], Any]) -> None:
    """Wrap ``forward`` on the instance, as accelerate does, since some callers skip other hooks."""
    inner = module.forward

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return inner(*send_arguments(args), **send_arguments(kwargs))

    vars(module)["forward"] = forward


class _IdleHook:
    """Takes the place of a hook of accelerate's, and moves nothing."""

    no_grad = False

    def pre_forward(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        return output


def silence_hooks(model: nn.Module) -> None:
    """Switch off the hooks of a map that the model has already."""
    for module in model.modules():
        if "_hf_hook" in vars(module):
            vars(module)["_hf_hook"] = _IdleHook()


def _read_items(value: Any) -> Any:
    """Bring the tensors in a list to the CPU, since torch reads those past every dispatch mode."""
    return map_tensors(Tensor.cpu, value) if isinstance(value, list | tuple) else value


class FollowDevices(TorchFunctionMode):
    """Learns which place is meant by ``x.to(y.device)`` or ``torch.ones(3, device=y.device)``.

    Each read of ``y.device`` makes a new object, whose identity tells where it came from.
    """

    def __init__(self) -> None:
        super().__init__()
        self._origins: dict[int, tuple[torch.device, int]] = {}

    def _named_place(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        for value in (*args, kwargs.get("device")):
            if id(value) in self._origins:
                return self._origins[id(value)][1]
        if func in (Tensor.to, Tensor.type_as) and len(args) > 1 and isinstance(args[1], StandIn):
            return args[1].shared.allocation.place
        return None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        place = self._named_place(func, args, kwargs)
        if place is not None and func in _MOVES and args and isinstance(args[0], StandIn):
            return func(_move(args[0], place), *args[1:], **kwargs)
        if func in _FROM_LISTS:
            args = tuple(map(_read_items, args))
        result = func(*args, **kwargs)
        if place is not None and isinstance(result, StandIn):
            result.shared.allocation.place = place
        elif isinstance(result, torch.device) and args and isinstance(args[0], StandIn):
            if (origin := args[0].shared.allocation.place) is not None:
                self._origins[id(result)] = result, origin
        elif func == _SET_DATA and isinstance(args[0], StandIn):
            args[0].twin = args[1].twin
            args[0].shared = args[1].shared
        return result


_torch_private.never_compile_alone(FollowDevices.__torch_function__)
