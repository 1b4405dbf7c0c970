"""Runs one call whose operands are on several devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align import meta
from pydevsync._align.arguments import Args, Kwargs, TorchFunction
from pydevsync._align.calls import Call, device_of, has_own_operations, is_mixed, size_in_bytes
from pydevsync._align.device_choice import choose_device
from pydevsync._align.mismatches import is_about_devices
from pydevsync._align.policy import Policy
from pydevsync._transport.links import move


def repair(func: TorchFunction, args: Args, kwargs: Kwargs, policy: Policy) -> object:
    """Run a mixed call: as it is if torch accepts it, and otherwise on one device."""
    call = Call(func, args, kwargs)
    if call.is_never_aligned:
        return call.run()
    elements = call.split_by_element()
    if elements is not None:
        return _repair_elements(call, elements, policy)
    # The only operands on another device may be those that belong on the CPU.
    if not is_mixed(call.tensors()):
        return call.run()
    if meta.has_meta_operand(call):
        return meta.run_with_meta_operands(call, policy)
    if _torch_may_accept(call, policy):
        # Trying is safe, since torch checks devices before it writes. A subclass may do that with
        # an assertion.
        try:
            return call.run()
        except (RuntimeError, AssertionError, ValueError) as error:
            if not is_about_devices(error):
                raise
    return _run_on(call, choose_device(call, policy), policy)


def _torch_may_accept(call: Call, policy: Policy) -> bool:
    """Return whether a mixed call is worth trying as it is.

    In many places torch takes a scalar from any device, and indices or lengths from the CPU.
    """
    tensors = call.tensors()
    if call.name == "__setitem__" or any(map(has_own_operations, tensors)):
        return True
    if call.would_fail_in_backward() and not policy.strict:
        return False
    must_share_a_device = []
    for tensor in tensors:
        may_be_indices = tensor.is_cpu and not tensor.is_floating_point()
        if tensor.dim() > 0 and not may_be_indices:
            must_share_a_device.append(tensor)
    return not is_mixed(must_share_a_device)


class _MovedOperand(NamedTuple):
    original: Tensor
    copy: Tensor
    version_before_call: int


def _run_on(call: Call, device: torch.device, policy: Policy) -> Any:
    """Run a call on copies of its operands, and copy back what it writes."""
    moved: dict[int, _MovedOperand] = {}  # by the id of the original

    def move_once(tensor: Tensor) -> Tensor:
        if tensor.device == device:
            return tensor
        if id(tensor) not in moved:
            copy = move(tensor, device)
            moved[id(tensor)] = _MovedOperand(tensor, copy, _torch_private.version_of(copy))
            policy.move_log.add(call.name, tensor.device, device, size_in_bytes(tensor))
        return moved[id(tensor)].copy

    result = call.run_with(move_once)

    written_ids = set(map(id, call.written_tensors()))
    written_back: dict[int, Tensor] = {}  # the originals, by the id of the copy
    for original, copy, version_before_call in moved.values():
        # A new version also betrays a write that nothing declared.
        if id(original) in written_ids or _torch_private.version_of(copy) != version_before_call:
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            original.copy_(move(copy, original.device))
            policy.move_log.add(call.name, device, original.device, size_in_bytes(copy))
            written_back[id(copy)] = original

    # A call that returns what it has written to must return the caller's own tensor.
    if written_back and isinstance(result, tuple):
        return type(result)([written_back.get(id(item), item) for item in result])
    return written_back.get(id(result), result)


def _choose_element_device(element: Call, policy: Policy) -> torch.device | None:
    """Return where one element of a list operation is to run, or None if it can run as it is."""
    must_share_a_device = []
    for key, tensor in element.operands():
        # Outside the first list, a step count or a scale may be on the CPU.
        is_cpu_scalar = tensor.is_cpu and tensor.dim() == 0
        if key == 0 or not is_cpu_scalar:
            must_share_a_device.append(tensor)
    if not is_mixed(must_share_a_device):
        return None
    if meta.has_meta_operand(element) and meta.has_meta_result(element):
        return None
    return choose_device(element, policy)


def _repair_elements(call: Call, elements: list[Call], policy: Policy) -> object:
    """Run a foreach or fused operator, with each position in its lists on a device of its own."""
    # All devices are chosen first, so that a refusal comes before any write.
    devices = [_choose_element_device(element, policy) for element in elements]
    if all(device is None for device in devices):
        return call.run()
    results = [
        element.run() if device is None else _run_on(element, device, policy)
        for element, device in zip(elements, devices, strict=True)
    ]
    is_in_place = call.name.endswith("_")
    if is_in_place:
        # Such an operator returns either nothing or its first list.
        return None if results[0] is None else call.args[0]
    # Each result is a list or a tuple of one tensor.
    sequence_type = type(results[0])
    return sequence_type(result[0] for result in results)


def move_result(
    policy: Policy, operator: str, value: object, device: torch.device | None
) -> object:
    """Return a value that must be on ``device``, such as a gradient, moved if the policy allows.

    Args:
        operator: The name under which the move is logged.
        value: Anything. Only a tensor is moved.
        device: None if the value may stay where it is.
    """
    if not policy.align or policy.strict or device is None:
        return value
    if not isinstance(value, Tensor) or device_of(value) == device:
        return value
    policy.move_log.add(operator, value.device, device, size_in_bytes(value))
    return move(value, device)


def move_gradients(
    policy: Policy,
    operator: str,
    gradients: Sequence[object],
    devices: Sequence[torch.device | None],
) -> list[object]:
    """Do as :func:`move_result` for each gradient. Any surplus ones are left for torch to judge."""
    moved = [
        move_result(policy, operator, gradient, device)
        for gradient, device in zip(gradients, devices, strict=False)
    ]
    return [*moved, *gradients[len(moved) :]]
