"""The function mode that sees every torch call, and how it is put on a thread.

torch.compile traces the mode along with the program, so this code keeps to simple constructs.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._align import transfers
from pydevsync._align.arguments import Args, Kwargs, TorchFunction
from pydevsync._align.calls import BASE_TYPES, device_of, is_mixed
from pydevsync._align.missing import devices as missing_devices
from pydevsync._align.missing import gpu_marks
from pydevsync._align.missing import operations as missing_operations
from pydevsync._align.policy import Policy
from pydevsync._align.repair import move_gradients, move_result, repair
from pydevsync._backends import CPU, memory
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._transport.links import move

_TensorHook = Callable[[Tensor | None], object]

_BACKWARD_FUNCTIONS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# The keywords under which those three take the gradients of their outputs.
_GRAD_OUTPUT_KEYWORDS = ("gradient", "grad_tensors", "grad_outputs")
_TAKE_ANY_DEVICES = (
    Tensor.to,
    Tensor.type_as,
    Tensor.copy_,
    Tensor.new_tensor,
    Tensor.view_as,
    Tensor.expand_as,
    Tensor.reshape_as,
)
# AlignMode._run_special has a rule for each of these.
_SPECIAL_FUNCTIONS = frozenset(
    (
        *_BACKWARD_FUNCTIONS,
        Tensor.register_hook,
        F.cross_entropy,
        _torch_private.pack_padded_sequence,
    )
)
# These take the slow path even if their operands are on one device, and so does _PARSE_TO.
_SLOW_PATH_FUNCTIONS = _SPECIAL_FUNCTIONS | missing_operations.FUNCTIONS | transfers.FUNCTIONS
_PARSE_TO = missing_operations.PARSE_TO
_MAY_HOLD_TENSORS = (Tensor, list, tuple)

# torch turns a mode off while the mode handles a call. So while it handles backward(), it leaves
# its policy here, where current_policy() finds it.
_running_backward = threading.local()


class AlignMode(TorchFunctionMode):
    """Repairs mixed calls as its policy says, and under ``install`` those for missing devices."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # Every operation comes here, so the checks are written out: an operation on ordinary
        # tensors of one device calls no other function of ours.
        if func in _SLOW_PATH_FUNCTIONS or func is _PARSE_TO:
            return self._slow_path(func, args, kwargs or {})
        if not kwargs:
            kwargs = {}
            operands = args
        elif "device" in kwargs or "generator" in kwargs or "pin_memory" in kwargs:
            return self._slow_path(func, args, kwargs)
        else:
            operands = (*args, *kwargs.values())

        first_tensor = None
        for value in operands:
            if type(value) in BASE_TYPES:
                if first_tensor is None:
                    first_tensor = value
                elif value.device != first_tensor.device:
                    return self._slow_path(func, args, kwargs)
            elif isinstance(value, _MAY_HOLD_TENSORS):
                # A subclass or a list needs the full check, which covers all the operands.
                if is_mixed(operands):
                    return self._slow_path(func, args, kwargs)
                break

        if gpu_marks.any_marked and missing_devices.enabled:
            return gpu_marks.propagate(operands, func(*args, **kwargs))
        return func(*args, **kwargs)

    def _slow_path(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        # Missing devices are repaired for the whole process, so also inside an auto_align.
        if missing_devices.enabled:
            return missing_operations.repair(self._run, func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Make a call that needs no further repair for a missing device."""
        if func in _SPECIAL_FUNCTIONS:
            return self._run_special(func, args, kwargs)
        if func in transfers.FUNCTIONS and self.policy.align:
            args, kwargs = transfers.staged_arguments(func, args, kwargs)
        return _run_aligned(func, args, kwargs, self.policy)

    def _run_special(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        policy = self.policy
        if func is Tensor.register_hook:
            tensor, hook = args
            if not torch.compiler.is_compiling():
                hook = _aligned_hook(policy, hook)
            return func(tensor, hook)
        if func in _BACKWARD_FUNCTIONS:
            return _run_backward(func, args, kwargs, policy)
        if func is F.cross_entropy:
            loss_function = _fast_cross_entropy if policy.fast_loss else func
            return _run_aligned(loss_function, args, kwargs, policy)
        # That leaves pack_padded_sequence, whose lengths must be on the CPU.
        if policy.align and not policy.strict and isinstance(args[1], Tensor):
            padded, lengths, *options = args
            return func(padded, move(lengths, CPU), *options, **kwargs)
        return _run_aligned(func, args, kwargs, policy)


_torch_private.never_compile_alone(AlignMode.__torch_function__)


def _run_aligned(func: TorchFunction, args: Args, kwargs: Kwargs, policy: Policy) -> object:
    """Make a call, and repair it if its operands are on several devices."""
    operands = (*args, *kwargs.values())
    if not policy.align or not is_mixed(operands):
        return func(*args, **kwargs)
    if not torch.compiler.is_compiling():
        return repair(func, args, kwargs, policy)
    if _torch_surely_accepts(func, operands):
        return func(*args, **kwargs)
    # This is a graph break.
    return torch.compiler.disable(repair)(func, args, kwargs, policy)


def _is_cpu_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def _torch_surely_accepts(func: TorchFunction, operands: Args) -> bool:
    """Return whether torch accepts a mixed call. While compiling, we cannot try it to find out."""
    without_cpu_scalars = [value for value in operands if not _is_cpu_scalar(value)]
    if func in _TAKE_ANY_DEVICES or not is_mixed(without_cpu_scalars):
        return True
    if func is Tensor.__getitem__:
        _, *indices = operands
        return not is_mixed(indices, device=CPU)
    if func is Tensor.__setitem__:
        tensor, index, value = operands
        # With no index tensor or list, the assignment is a copy_.
        index_parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, _MAY_HOLD_TENSORS) for part in index_parts):
            return True
        return not is_mixed([index], device=CPU) and not is_mixed([tensor, value])
    if func is F.embedding:
        weight = operands[1]
        return weight.is_meta
    return False


def _run_backward(func: TorchFunction, args: Args, kwargs: Kwargs, policy: Policy) -> object:
    """Start a backward pass, with each given gradient on the device of its output."""
    for keyword in _GRAD_OUTPUT_KEYWORDS:
        if keyword in kwargs:
            outputs = args[0]
            kwargs[keyword] = _move_grad_outputs(policy, outputs, kwargs[keyword])
    _running_backward.policy = policy
    try:
        return func(*args, **kwargs)
    finally:
        _running_backward.policy = None


def _move_grad_outputs(policy: Policy, outputs: object, grad_outputs: object) -> object:
    """Return the gradients, each on its output's device. Both may be one tensor or a sequence."""
    output_list = outputs if isinstance(outputs, (list, tuple)) else [outputs]
    devices = [device_of(output) if isinstance(output, Tensor) else None for output in output_list]
    if isinstance(grad_outputs, (list, tuple)):
        return move_gradients(policy, "backward", grad_outputs, devices)
    return move_result(policy, "backward", grad_outputs, devices[0])


def _aligned_hook(policy: Policy, hook: _TensorHook) -> _TensorHook:
    """Return a tensor hook that runs ``hook`` aligned, and leaves the gradient on its device."""

    def run_hook(gradient: Tensor | None) -> object:
        with aligning(policy):
            new_gradient = hook(gradient)
        device = getattr(gradient, "device", None)
        return move_result(policy, "a tensor's hook", new_gradient, device)

    return run_hook


def _fast_cross_entropy(input: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Try our loss. torch gets what ours refuses, and raises the error that callers expect."""
    if memory.are_base_tensors([input, target]):
        with contextlib.suppress(TypeError, ValueError):
            return cross_entropy(input, target, **options)
    return F.cross_entropy(input, target, **options)


# Errors and the log of moves show this name.
_fast_cross_entropy.__name__ = "cross_entropy"


def current_policy() -> Policy | None:
    """Return the policy that this thread runs under, or None if it has no mode of ours."""
    for mode in reversed(_torch_private.function_modes()):
        if isinstance(mode, AlignMode):
            return mode.policy
    return getattr(_running_backward, "policy", None)


def is_aligning() -> bool:
    """Return whether this thread's mixed calls are repaired, or under ``strict`` refused."""
    policy = current_policy()
    return policy is not None and policy.align


def add_mode(mode: AlignMode) -> None:
    """Insert ``mode`` below this thread's other modes, since each exits by popping the top one."""
    _torch_private.set_function_modes(_torch_private.modes_with_lowest(mode))


def remove_mode(mode: AlignMode) -> None:
    """Take ``mode`` out of this thread's modes, wherever it is among them."""
    other_modes = [other for other in _torch_private.function_modes() if other is not mode]
    _torch_private.set_function_modes(other_modes)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Turn this thread's alignment off for the block."""
    our_modes = [mode for mode in _torch_private.function_modes() if isinstance(mode, AlignMode)]
    for mode in our_modes:
        remove_mode(mode)
    try:
        yield
    finally:
        for mode in reversed(our_modes):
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
