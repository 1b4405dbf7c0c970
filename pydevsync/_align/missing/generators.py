"""Draws random numbers on a generator's device, for a tensor that is on another."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from pydevsync._align.calls import Call
from pydevsync._align.missing import devices, log


def _result_device(call: Call) -> torch.device | None:
    """Return where the call's result belongs, or None if that is for alignment to settle."""
    if call.kwargs.get("device") is not None:
        return torch.device(call.kwargs["device"])
    tensors = call.written() or [tensor for _, tensor in call.operands()]
    if not tensors:
        return torch.empty(0).device
    if len({tensor.device for tensor in tensors}) > 1:
        return None
    return tensors[0].device


def other_device(call: Call, generator: torch.Generator) -> torch.device | None:
    """Return the device of the call's result, if ``generator`` cannot draw for it."""
    device = _result_device(call)
    if device is None or device.type == generator.device.type:
        return None
    # The meta device, for one, takes any generator.
    return device if device.type in ("cpu", "cuda", devices.accelerator_type()) else None


def draw_for(device: torch.device, call: Call, generator: torch.Generator) -> Any:
    """Run ``call`` on the generator's device, and send what it makes or writes to ``device``."""
    log.announce(
        f"a {generator.device.type} generator cannot fill a {device.type} tensor; "
        "drawing on the generator's device and copying",
        "a generator is on another device",
    )
    written = call.written()
    copies = {}

    def fetch(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in written):
            return tensor.to(generator.device)
        # The numbers depend on the strides, so the copy keeps them.
        copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), device=generator.device)
        copies[tensor] = copy.copy_(tensor)
        return copy

    kwargs = dict(call.kwargs)
    requires_grad = kwargs.pop("requires_grad", False)
    if "device" in kwargs or not call.operands():
        kwargs["device"] = generator.device
    # These functions turn grad mode off themselves, and so may write to a parameter.
    initializes = getattr(call.func, "__module__", None) == "torch.nn.init"
    with torch.no_grad() if initializes else contextlib.nullcontext():
        result = Call(call.func, call.args, kwargs).run(fetch)
        for tensor, copy in copies.items():
            if tensor.shape != copy.shape:
                tensor.resize_(copy.shape)
            tensor.copy_(copy)
            if result is copy:
                result = tensor
    result = result.to(device)
    return result.requires_grad_() if requires_grad else result
