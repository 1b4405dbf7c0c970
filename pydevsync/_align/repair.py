"""Runs one call whose operands are on several devices."""

import dataclasses
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._align.calls import (
    Call,
    can_move,
    device_of,
    has_own_operations,
    is_mixed,
    tensors_in,
)
from pydevsync._align.moves import MoveLog, users_line
from pydevsync._backends import CPU
from pydevsync._errors import DeviceMismatch, describe
from pydevsync._transport.links import move

_ABOUT_DEVICES = re.compile(r"device|\bcpu\b|should be the same", re.IGNORECASE)
_OPERANDS_SHOWN = 12
_NO_VALUES = "One is on the meta device, so it has no values. Load it first."


@dataclasses.dataclass
class Policy:
    """The options of one ``auto_align`` or ``install``, and its record of moves."""

    strict: bool
    max_bytes: int
    fast_loss: bool
    align: bool = True
    move_log: MoveLog = dataclasses.field(default_factory=MoveLog)
    is_uninstalled: bool = False


def _size(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return sum(map(_size, _torch_private.sparse_parts(tensor)))
    return tensor.numel() * tensor.element_size()


def _refusal(call: Call, problem: str) -> DeviceMismatch:
    lines = [f"  argument {key}: {describe(tensor)}" for key, tensor in call.operands()]
    if len(lines) > _OPERANDS_SHOWN:
        lines[_OPERANDS_SHOWN:] = ["  ..."]
    file, line = users_line()
    shown = "\n".join(lines)
    return DeviceMismatch(
        f"auto_align: {call.name} at {file}:{line} has operands on different devices.\n\n"
        f"{shown}\n\n{problem} Nothing was written."
    )


def _may_be_legal(call: Call, policy: Policy) -> bool:
    """Return whether torch may accept the call.

    In many places it takes a number from any device, and indices or lengths from the CPU.
    """
    tensors = call.tensors()
    if call.name == "__setitem__" or any(map(has_own_operations, tensors)):
        return True
    if call.would_fail_in_backward() and not policy.strict:
        return False
    bulk = [t for t in tensors if t.dim() and (not t.is_cpu or t.is_floating_point())]
    return not is_mixed(bulk)


def _has_meta(call: Call) -> bool:
    """Return whether an operand has no values. A subclass on the meta device may keep its own."""
    return any(tensor.is_meta for tensor in call.tensors() if not has_own_operations(tensor))


def _needs_no_meta_values(call: Call) -> bool:
    """Return whether the operands alone show that the result will be on the meta device."""
    written = call.written()
    if written:
        return all(tensor.is_meta for tensor in written)
    tensors = call.tensors()
    real = [tensor for tensor in tensors if not tensor.is_meta and tensor.dim()]
    is_indexing = tensors[0].is_meta and not any(tensor.is_floating_point() for tensor in real)
    return is_indexing or not real


def _is_meta_layer(call: Call) -> bool:
    weight = call.layer_weight()
    if weight is None or not weight.is_meta:
        return False
    # A normalisation may have only buffers.
    return isinstance(weight, nn.Parameter) or call.name.endswith("_norm")


def _run_with_meta(call: Call, policy: Policy) -> Any:
    """Run a call as torch does, unless it would put what a meta tensor lacks into a real one.

    torch then often raises nothing: it skips a write, or returns uninitialized memory. A model on
    the meta device is run for its shapes, so its layers return meta tensors in place of that.
    """
    is_safe = _needs_no_meta_values(call)
    if call.written() and not is_safe:
        raise _refusal(call, _NO_VALUES)
    try:
        result = call.run()
    except RuntimeError as error:
        if is_safe or not _ABOUT_DEVICES.search(str(error)):
            raise
        raise _refusal(call, _NO_VALUES) from error
    if all(tensor.is_meta for tensor in tensors_in(result)):
        return result
    if _is_meta_layer(call) and not policy.strict:
        return call.run(lambda tensor: tensor.to("meta"))
    if not is_safe:
        raise _refusal(call, _NO_VALUES)
    return result


def _device_of_layer(call: Call, max_bytes: int) -> torch.device | None:
    """Return the accelerator that holds a layer's weight, if the other operands may go there."""
    weight = call.layer_weight()
    if weight is None or weight.is_cpu:
        return None
    to_move = [tensor for tensor in call.tensors() if tensor.device != weight.device]
    if any(_size(tensor) > max_bytes for tensor in to_move):
        return None
    return weight.device


def _choose_device(call: Call, max_bytes: int) -> torch.device:
    tensors = call.tensors()
    written = call.written()
    if written:
        return max(written, key=lambda t: (not can_move(t), t.requires_grad, _size(t))).device
    generator = call.kwargs.get("generator")
    if isinstance(generator, torch.Generator):
        return torch.empty(0, device=generator.device).device
    for tensor in tensors:
        if not can_move(tensor):
            return tensor.device
    # The result of indexing may be a view, which must stay a view of the original.
    if call.name == "__getitem__":
        return tensors[0].device
    layer_device = _device_of_layer(call, max_bytes)
    if layer_device is not None:
        return layer_device
    bytes_held: dict[torch.device, int] = {}
    for tensor in tensors:
        if not tensor.is_cpu:
            bytes_held[tensor.device] = bytes_held.get(tensor.device, 0) + _size(tensor)
    return max(bytes_held, key=bytes_held.__getitem__, default=CPU)


def _can_write_back(tensor: Tensor) -> bool:
    is_trained = tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
    is_expanded = tensor.numel() > 1 and 0 in tensor.stride()
    return not (is_trained or is_expanded)


def _plan(call: Call, policy: Policy) -> torch.device:
    """Return where a call with mixed operands is to run, or raise if it cannot run."""
    device = _choose_device(call, policy.max_bytes)
    written = call.written()
    to_move = [tensor for tensor in call.tensors() if tensor.device != device]
    if device.type == "meta" or any(tensor.is_meta for tensor in to_move):
        raise _refusal(call, _NO_VALUES)
    if policy.strict:
        raise _refusal(call, f'Move the operands on {to_move[0].device} with .to("{device}").')
    for tensor in to_move:
        if not can_move(tensor):
            raise _refusal(call, f"A {type(tensor).__name__} cannot be moved safely to {device}.")
        if _size(tensor) > policy.max_bytes:
            raise _refusal(
                call,
                f"Moving {describe(tensor)} to {device} would copy {_size(tensor):,} bytes at each "
                f"call, and max_bytes is {policy.max_bytes:,}. Move it there once, or raise the "
                "limit with auto_align(max_bytes=), install(max_bytes=) or "
                "`pydevsync run --max-bytes`.",
            )
        if any(tensor is other for other in written) and not _can_write_back(tensor):
            raise _refusal(call, f"It writes to {describe(tensor)}, which cannot be written back.")
    return device


class _Copy(NamedTuple):
    original: Tensor
    tensor: Tensor
    version: int


def _run_on(call: Call, device: torch.device, policy: Policy) -> Any:
    """Run a call on copies of its operands, and copy back what it writes."""
    copies: dict[int, _Copy] = {}

    def fetch(tensor: Tensor) -> Tensor:
        if tensor.device == device:
            return tensor
        if id(tensor) not in copies:
            copy = move(tensor, device)
            copies[id(tensor)] = _Copy(tensor, copy, _torch_private.version_of(copy))
            policy.move_log.add(call.name, tensor.device, device, _size(tensor))
        return copies[id(tensor)].tensor

    result = call.run(fetch)
    written = set(map(id, call.written()))
    originals = {}
    for original, copy, version in copies.values():
        # A new version also betrays a write that nothing announced.
        if id(original) in written or _torch_private.version_of(copy) != version:
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            original.copy_(move(copy, original.device))
            policy.move_log.add(call.name, device, original.device, _size(copy))
            originals[id(copy)] = original
    if originals and isinstance(result, tuple):
        return type(result)([originals.get(id(item), item) for item in result])
    return originals.get(id(result), result)


def _plan_element(element: Call, policy: Policy) -> torch.device | None:
    """Return where one element of a list operation is to run, or None if it can run as it is."""
    # A step count or a scale may be on the CPU.
    operands = [t for key, t in element.operands() if key == 0 or t.dim() or not t.is_cpu]
    if not is_mixed(operands) or (_has_meta(element) and _needs_no_meta_values(element)):
        return None
    return _plan(element, policy)


def _repair_elements(call: Call, elements: list[Call], policy: Policy) -> Any:
    devices = [_plan_element(element, policy) for element in elements]
    if all(device is None for device in devices):
        return call.run()
    results = [
        element.run() if device is None else _run_on(element, device, policy)
        for element, device in zip(elements, devices, strict=True)
    ]
    if call.name.endswith("_"):
        return None if results[0] is None else call.args[0]
    return type(results[0])(result[0] for result in results)


def send_to(policy: Policy, name: str, value: Any, device: torch.device | None) -> Any:
    """Move a result that must be on ``device``, such as a gradient, if the policy repairs."""
    if not policy.align or policy.strict or device is None:
        return value
    if not isinstance(value, Tensor) or device_of(value) == device:
        return value
    policy.move_log.add(name, value.device, device, _size(value))
    return move(value, device)


def repair(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Any:
    """Run a call whose operands are on several devices: as it is if torch can, or else on one."""
    call = Call(func, args, kwargs)
    if call.is_left_alone:
        return call.run()
    elements = call.by_element()
    if elements is not None:
        return _repair_elements(call, elements, policy)
    if not is_mixed(call.tensors()):
        return call.run()
    if _has_meta(call):
        return _run_with_meta(call, policy)
    if _may_be_legal(call, policy):
        # torch checks devices before it writes. A subclass may do that with an assertion.
        try:
            return call.run()
        except (RuntimeError, AssertionError, ValueError) as error:
            if not _ABOUT_DEVICES.search(str(error)):
                raise
    return _run_on(call, _plan(call, policy), policy)
