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
from pydevsync._align import transfers
from pydevsync._align.calls import BASE_TYPES, device_of, is_mixed
from pydevsync._align.missing import copies
from pydevsync._align.missing import devices as missing_devices
from pydevsync._align.missing import operations as missing_operations
from pydevsync._align.repair import Policy, repair, send_to
from pydevsync._backends import CPU, memory
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._transport.links import move

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_TAKE_ANY_DEVICES = (
    Tensor.to,
    Tensor.type_as,
    Tensor.copy_,
    Tensor.new_tensor,
    Tensor.view_as,
    Tensor.expand_as,
    Tensor.reshape_as,
)
_SPECIAL = frozenset(
    (*_BACKWARDS, Tensor.register_hook, F.cross_entropy, _torch_private.pack_padded_sequence)
)
_NEEDS_A_LOOK = _SPECIAL | missing_operations.FUNCTIONS | transfers.FUNCTIONS
_PARSE_TO = missing_operations.PARSE_TO
_MAY_HOLD_TENSORS = (Tensor, list, tuple)
# A mode is off while it handles a call, so it leaves word here for the backward pass.
_handling = threading.local()


def _is_host_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def _is_surely_legal(func: Any, operands: tuple[Any, ...]) -> bool:
    """Return whether torch takes a call with mixed operands, where we cannot try it to find out."""
    others = [value for value in operands if not _is_host_number(value)]
    if func in _TAKE_ANY_DEVICES or not is_mixed(others):
        return True
    if func is Tensor.__getitem__:
        return not is_mixed(operands[1:], CPU)
    if func is Tensor.__setitem__:
        tensor, index, value = operands
        # With no index tensor or list, the assignment is a copy_.
        parts = index if isinstance(index, tuple) else (index,)
        is_copy = not any(isinstance(part, _MAY_HOLD_TENSORS) for part in parts)
        return is_copy or not (is_mixed([index], CPU) or is_mixed([tensor, value]))
    if func is F.embedding:
        return operands[1].is_meta
    return False


def _align(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Any:
    """Make a call, and repair it if its operands are on several devices."""
    operands = (*args, *kwargs.values())
    if not policy.align or not is_mixed(operands):
        return func(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return repair(func, args, kwargs, policy)
    if _is_surely_legal(func, operands):
        return func(*args, **kwargs)
    # The compiled graph is cut here.
    return torch.compiler.disable(repair)(func, args, kwargs, policy)


class AlignMode(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Every operation comes here. One of plain tensors on one device calls nothing else of ours.
        if func in _NEEDS_A_LOOK or func is _PARSE_TO:
            return self._look_at(func, args, kwargs or {})
        if not kwargs:
            kwargs = {}
            operands = args
        elif "device" in kwargs or "generator" in kwargs or "pin_memory" in kwargs:
            return self._look_at(func, args, kwargs)
        else:
            operands = (*args, *kwargs.values())
        first = None
        for value in operands:
            if type(value) in BASE_TYPES:
                if first is None:
                    first = value
                elif value.device != first.device:
                    return self._look_at(func, args, kwargs)
            elif isinstance(value, _MAY_HOLD_TENSORS):
                if is_mixed(operands):
                    return self._look_at(func, args, kwargs)
                break
        if copies.any_marked and missing_devices.enabled:
            return copies.pass_on(operands, func(*args, **kwargs))
        return func(*args, **kwargs)

    def _look_at(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Missing devices are repaired for the whole process, so also inside an auto_align.
        if missing_devices.enabled:
            return missing_operations.repair(self._run, func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _SPECIAL:
            return self._run_special(func, args, kwargs)
        if func in transfers.FUNCTIONS and self.policy.align:
            args, kwargs = transfers.staged_arguments(func, args, kwargs)
        return _align(func, args, kwargs, self.policy)

    def _run_special(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        policy = self.policy
        if func is Tensor.register_hook:
            tensor, hook = args
            if not torch.compiler.is_compiling():
                hook = _aligned_hook(policy, hook)
            return func(tensor, hook)
        if func in _BACKWARDS:
            return _run_backward(func, args, kwargs, policy)
        if func is F.cross_entropy:
            if policy.fast_loss:
                func = _fast_cross_entropy
        elif policy.align and not policy.strict and isinstance(args[1], Tensor):
            padded, lengths, *options = args
            return func(padded, move(lengths, CPU), *options, **kwargs)
        return _align(func, args, kwargs, policy)


_torch_private.never_compile_alone(AlignMode.__torch_function__)


def _run_backward(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Any:
    for name in ("gradient", "grad_tensors", "grad_outputs"):
        if name in kwargs:
            kwargs[name] = _beside_outputs(policy, args[0], kwargs[name])
    _handling.policy = policy
    try:
        return func(*args, **kwargs)
    finally:
        _handling.policy = None


def _beside_outputs(policy: Policy, outputs: Any, gradients: Any) -> Any:
    """Return the first gradients of a backward pass, each on its output's device."""
    if not isinstance(outputs, (list, tuple)):
        outputs = [outputs]
    devices = [device_of(output) if isinstance(output, Tensor) else None for output in outputs]
    if not isinstance(gradients, (list, tuple)):
        return send_to(policy, "backward", gradients, devices[0])
    sent = [
        send_to(policy, "backward", gradient, device)
        for gradient, device in zip(gradients, devices, strict=False)
    ]
    return [*sent, *gradients[len(sent) :]]


def _aligned_hook(policy: Policy, hook: Any) -> Any:
    def run(gradient: Tensor | None) -> Any:
        with aligning(policy):
            result = hook(gradient)
        return send_to(policy, "a tensor's hook", result, getattr(gradient, "device", None))

    return run


def _fast_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Try our loss. torch gets what ours refuses, and raises the error that callers expect."""
    if memory.are_base_tensors([input, target]):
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
    policy = current_policy()
    return policy is not None and policy.align


def add_mode(mode: AlignMode) -> None:
    """Insert ``mode`` below this thread's other modes, since each exits by popping the top one."""
    _torch_private.set_function_modes(_torch_private.with_lowest(mode))


def remove_mode(mode: AlignMode) -> None:
    _torch_private.set_function_modes([m for m in _torch_private.function_modes() if m is not mode])


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Turn this thread's alignment off for the block."""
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
    """Align this thread under ``policy`` for the block, in place of any outer alignment."""
    mode = AlignMode(policy)
    with suspended():
        add_mode(mode)
        try:
            yield
        finally:
            remove_mode(mode)
