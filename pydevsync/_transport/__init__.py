"""How bytes go from one device to another."""

import torch
from torch import Tensor


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """A differentiable copy on ``device``. The host waits only if the result is on the host."""
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or torch.compiler.is_compiling():
        return tensor.to(device)
    # Through pinned memory of our own, so that the caller may change the tensor at once.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)
