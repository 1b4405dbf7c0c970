"""Draws random numbers on a generator's device, for a tensor that is on another."""

import contextlib

import torch
from torch import Tensor

from pydevsync._align.calls import Call
from pydevsync._align.missing import devices, log


def _result_device(call: Call) -> torch.device | None:
    """Return where the call's result belongs, or None if that is for alignment to settle."""
    if call.kwargs.get("device") is not None:
        return torch.device(call.kwargs["device"])
    tensors = call.written_tensors()
    if not tensors:
        tensors = call.tensors()
    if not tensors:
        default_device = torch.empty(0).device
        return default_device
    if len({tensor.device for tensor in tensors}) > 1:
        return None
    return tensors[0].device


def find_mismatched_device(call: Call, generator: torch.Generator) -> torch.device | None:
    """Return the device of the call's result if ``generator`` cannot draw for it, or else None."""
    device = _result_device(call)
    if device is None or device.type == generator.device.type:
        return None
    # The meta device, for one, takes any generator.
    needs_own_generator = device.type in ("cpu", "cuda", devices.accelerator_type())
    return device if needs_own_generator else None


def draw_and_copy(call: Call, generator: torch.Generator, device: torch.device) -> Tensor:
    """Run ``call`` on the generator's device, and send what it makes or writes to ``device``."""
    log.announce(
        f"a {generator.device.type} generator cannot fill a {device.type} tensor; "
        "drawing on the generator's device and copying",
        category="a generator is on another device",
    )
    written = call.written_tensors()
    copies_of_written: dict[Tensor, Tensor] = {}

    def move_to_generator(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in written):
            return tensor.to(generator.device)
        # The numbers depend on the strides, so the copy keeps them.
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), device=generator.device)
        copy.copy_(tensor)
        copies_of_written[tensor] = copy
        return copy

    kwargs = dict(call.kwargs)
    # It is set after the copy to ``device``, so that the result is a leaf.
    requires_grad = kwargs.pop("requires_grad", False)
    if "device" in kwargs or not call.operands():
        kwargs["device"] = generator.device
    # These functions turn grad mode off themselves, and so may write to a parameter.
    is_initializer = getattr(call.func, "__module__", None) == "torch.nn.init"
    with torch.no_grad() if is_initializer else contextlib.nullcontext():
        result = Call(call.func, call.args, kwargs).run_with(move_to_generator)
        for original, copy in copies_of_written.items():
            if original.shape != copy.shape:
                original.resize_(copy.shape)
            original.copy_(copy)
            if result is copy:
                result = original
    result = result.to(device)
    if requires_grad:
        result.requires_grad_()
    return result
