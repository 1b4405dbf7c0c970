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
from pydevsync._align.missing import copies
from pydevsync._align.missing import devices as missing_devices
from pydevsync._align.missing import operations as missing_operations
from pydevsync._align.repair import Policy, repair, send_home
from pydevsync._backends import CPU, memory
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._transport.links import move

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_DEVICE_CHANGES = (Tensor.to, Tensor.type_as, Tensor.copy_, Tensor.view_as, Tensor.expand_as)
_SPECIAL = frozenset(
    (*_BACKWARDS, Tensor.register_hook, F.cross_entropy, _torch_private.pack_padded_sequence)
)
_NEEDS_A_LOOK = _SPECIAL | missing_operations.FUNCTIONS
_PARSE_TO = missing_operations.PARSE_TO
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


def _is_host_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def _repair(func: Any, args: Any, kwargs: Any, policy: Policy) -> Any:
    if not policy.align:
        return func(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return repair(func, args, kwargs, policy)
    # The compiled graph is cut here, unless torch takes the call as it is.
    others = [value for value in (*args, *kwargs.values()) if not _is_host_number(value)]
    if func is Tensor.__getitem__ and not _is_mixed(others[1:], CPU):
        return func(*args)
    if func in _DEVICE_CHANGES or not _is_mixed(others, None):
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
        if not kwargs and func not in _NEEDS_A_LOOK and func is not _PARSE_TO:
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
                if copies.any_marked and missing_devices.enabled:
                    return copies.pass_on(args, func(*args))
                return func(*args)
        # Missing devices are repaired for the whole process, so also inside an auto_align.
        if missing_devices.enabled:
            return missing_operations.repair(self._run, func, args, kwargs or {})
        return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _SPECIAL:
            return self._special(func, args, kwargs)
        if _is_mixed((*args, *kwargs.values()), None):
            return _repair(func, args, kwargs, self.policy)
        return func(*args, **kwargs)

    def _special(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        policy = self.policy
        if func is Tensor.register_hook:
            hook = args[1] if torch.compiler.is_compiling() else _aligned_hook(policy, args[1])
            return func(args[0], hook)
        if func in _BACKWARDS:
            for name in kwargs.keys() & {"gradient", "grad_tensors", "grad_outputs"}:
                kwargs[name] = _beside(policy, args[0], kwargs[name])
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


_torch_private.never_compile_alone(AlignMode.__torch_function__)


def _beside(policy: Policy, outputs: Any, gradients: Any) -> Any:
    """The first gradients of a backward pass, each on its output's device."""
    places = [
        getattr(o, "device", None)
        for o in (outputs if isinstance(outputs, (list, tuple)) else [outputs])
    ]
    if not isinstance(gradients, (list, tuple)):
        return send_home(policy, "backward", gradients, places[0])
    places += [None] * len(gradients)
    return [send_home(policy, "backward", *pair) for pair in zip(gradients, places, strict=False)]


def _aligned_hook(policy: Policy, hook: Any) -> Any:
    def run(gradient: Tensor | None) -> Any:
        with aligning(policy):
            result = hook(gradient)
        return send_home(policy, "a tensor's hook", result, getattr(gradient, "device", None))

    return run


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


def is_aligning() -> bool:
    return (policy := current_policy()) is not None and policy.align


def add_mode(mode: AlignMode) -> None:
    """Below other modes, which leave by taking the top one off."""
    _torch_private.set_function_modes(_torch_private.with_lowest(mode))


def remove_mode(mode: AlignMode) -> None:
    _torch_private.set_function_modes([m for m in _torch_private.function_modes() if m is not mode])


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Without this thread's alignment."""
    outer = [mode for mode in _torch_private.function_modes() if isinstance(mode, AlignMode)]
    for mode in outer:
        remove_mode(mode)
    try:
        yield
    finally:
        for mode in reversed(outer):
            if not mode.policy.is_uninstalled:
                add_mode(mode)


@contextlib.contextmanager
def aligning(policy: Policy) -> Iterator[None]:
    """On this thread, in place of any outer alignment."""
    with suspended():
        add_mode(mode := AlignMode(policy))
        try:
            yield
        finally:
            remove_mode(mode)
