"""The function mode that sees every torch call, and how it is put on a thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._align.calls import tensors_in
from pydevsync._align.repair import Policy, repair
from pydevsync._backends import CPU, memory
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._transport.links import move

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_SPECIAL = frozenset((*_BACKWARDS, F.cross_entropy, _torch_private.pack_padded_sequence))
# A mode is off while it handles a call, so it leaves word here for the backward pass.
_handling = threading.local()


def _is_mixed(values: Any, device: torch.device | None) -> bool:
    for value in values:
        for tensor in tensors_in(value):
            if device is None:
                device = tensor.device
            elif tensor.device != device:
                return True
    return False


def _repair(func: Any, args: Any, kwargs: Any, policy: Policy) -> Any:
    if not policy.align:
        return func(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return repair(func, args, kwargs, policy)
    # The compiled graph is cut here, unless the stray is a number that torch takes anywhere.
    others = [v for v in args[1:] if not (isinstance(v, Tensor) and v.is_cpu and v.dim() == 0)]
    if not _is_mixed([*args[:1], *others, *kwargs.values()], None):
        return func(*args, **kwargs)
    return torch.compiler.disable(repair)(func, args, kwargs, policy)


class AlignMode(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # The common case comes first, and calls no other Python function.
        if not kwargs and func not in _SPECIAL:
            device = None
            for value in args:
                if isinstance(value, Tensor):
                    if device is None:
                        device = value.device
                    elif value.device != device:
                        break
                elif isinstance(value, (list, tuple)):
                    break
            else:
                return func(*args)
        kwargs = kwargs or {}
        if func in _SPECIAL:
            return self._special(func, args, kwargs)
        if _is_mixed((*args, *kwargs.values()), None):
            return _repair(func, args, kwargs, self.policy)
        return func(*args, **kwargs)

    def _special(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        policy = self.policy
        if func in _BACKWARDS:
            _handling.policy = policy
            try:
                return func(*args, **kwargs)
            finally:
                _handling.policy = None
        if func is F.cross_entropy:
            func = _fast_cross_entropy if policy.fast_loss else func
        elif policy.align and not policy.strict and isinstance(args[1], Tensor):
            return func(args[0], move(args[1], CPU), *args[2:], **kwargs)
        if _is_mixed((*args, *kwargs.values()), None):
            return _repair(func, args, kwargs, policy)
        return func(*args, **kwargs)


def _fast_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """What ours refuses goes to torch, which accepts it or raises the error that callers expect."""
    if memory.are_plain_types([input, target]):
        with contextlib.suppress(TypeError, ValueError):
            return cross_entropy(input, target, **options)
    return F.cross_entropy(input, target, **options)


_fast_cross_entropy.__name__ = "cross_entropy"


def current_policy() -> Policy | None:
    for mode in reversed(_torch_private.function_modes()):
        if isinstance(mode, AlignMode):
            return mode.policy
    return getattr(_handling, "policy", None)


def add_mode(mode: AlignMode) -> None:
    """Below other modes, which leave by taking the top one off."""
    _torch_private.set_function_modes(_torch_private.with_lowest(mode))


def remove_mode(mode: AlignMode) -> None:
    _torch_private.set_function_modes([m for m in _torch_private.function_modes() if m is not mode])


@contextlib.contextmanager
def aligning(policy: Policy | None) -> Iterator[None]:
    """On this thread, in place of any outer alignment. None changes nothing."""
    if policy is None:
        yield
        return
    mode = AlignMode(policy)
    outer = [m for m in _torch_private.function_modes() if isinstance(m, AlignMode)]
    for other in outer:
        remove_mode(other)
    add_mode(mode)
    try:
        yield
    finally:
        remove_mode(mode)
        for other in reversed(outer):
            if other.policy.align or other.policy.fast_loss:
                add_mode(other)
