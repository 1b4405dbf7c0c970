"""Chooses the device on which a mixed call runs, and checks that its operands can go there."""

import torch
from torch import Tensor

from pydevsync._align.calls import Call, can_move, size_in_bytes
from pydevsync._align.mismatches import NO_META_VALUES, mismatch_error
from pydevsync._align.policy import Policy
from pydevsync._backends import CPU
from pydevsync._errors import describe


def choose_device(call: Call, policy: Policy) -> torch.device:
    """Return the device on which a mixed call is to run.

    Raises:
        DeviceMismatch: The policy is strict, or an operand cannot or may not be moved there.
    """
    device = _best_device(call, policy.max_bytes)
    _check_moves(call, device, policy)
    return device


def _best_device(call: Call, max_bytes: int) -> torch.device:
    """Return the device that the first applicable rule gives. docs/api.md lists the rules."""
    written = call.written_tensors()
    if written:
        return max(written, key=_priority_to_stay).device

    generator = call.kwargs.get("generator")
    if isinstance(generator, torch.Generator):
        # A generator's device may lack its index, and a tensor's never does.
        return torch.empty(0, device=generator.device).device

    tensors = call.tensors()
    for tensor in tensors:
        if not can_move(tensor):
            return tensor.device

    # The result of indexing may be a view, which must stay a view of the original.
    if call.name == "__getitem__":
        return tensors[0].device

    layer_device = _device_of_layer(call, max_bytes)
    if layer_device is not None:
        return layer_device
    return _accelerator_with_most_bytes(tensors)


def _priority_to_stay(tensor: Tensor) -> tuple[bool, bool, int]:
    """Return a sort key for written operands. The one with the highest is not moved."""
    return not can_move(tensor), tensor.requires_grad, size_in_bytes(tensor)


def _device_of_layer(call: Call, max_bytes: int) -> torch.device | None:
    """Return the accelerator that holds a layer's weight, if the other operands may go there."""
    weight = call.layer_weight()
    if weight is None or weight.is_cpu:
        return None
    to_move = [tensor for tensor in call.tensors() if tensor.device != weight.device]
    if any(size_in_bytes(tensor) > max_bytes for tensor in to_move):
        return None
    return weight.device


def _accelerator_with_most_bytes(tensors: list[Tensor]) -> torch.device:
    """Return the accelerator that holds most of the tensors' bytes, or the CPU if none has any."""
    bytes_held: dict[torch.device, int] = {}
    for tensor in tensors:
        if not tensor.is_cpu:
            bytes_held[tensor.device] = bytes_held.get(tensor.device, 0) + size_in_bytes(tensor)
    return max(bytes_held, key=bytes_held.__getitem__, default=CPU)


def _check_moves(call: Call, device: torch.device, policy: Policy) -> None:
    """Raise ``DeviceMismatch`` unless every operand can and may be moved to ``device``."""
    written = call.written_tensors()
    to_move = [tensor for tensor in call.tensors() if tensor.device != device]
    if device.type == "meta" or any(tensor.is_meta for tensor in to_move):
        raise mismatch_error(call, NO_META_VALUES)
    if policy.strict:
        advice = f'Move the operands on {to_move[0].device} with .to("{device}").'
        raise mismatch_error(call, advice)
    for tensor in to_move:
        if not can_move(tensor):
            problem = f"A {type(tensor).__name__} cannot be moved safely to {device}."
            raise mismatch_error(call, problem)
        nbytes = size_in_bytes(tensor)
        if nbytes > policy.max_bytes:
            raise mismatch_error(
                call,
                f"Moving {describe(tensor)} to {device} would copy {nbytes:,} bytes at each "
                f"call, and max_bytes is {policy.max_bytes:,}. Move it there once, or raise the "
                "limit with auto_align(max_bytes=), install(max_bytes=) or "
                "`pydevsync run --max-bytes`.",
            )
        is_written = any(tensor is other for other in written)
        if is_written and not _can_write_back(tensor):
            problem = f"It writes to {describe(tensor)}, which cannot be written back."
            raise mismatch_error(call, problem)


def _can_write_back(tensor: Tensor) -> bool:
    """Return whether torch would let ``copy_`` overwrite this tensor."""
    is_trained_leaf = tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
    is_expanded = tensor.numel() > 1 and 0 in tensor.stride()
    return not (is_trained_leaf or is_expanded)
