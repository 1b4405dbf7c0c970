"""Makes each device take its micro-batches in one fixed order in the backward pass.

Of the nodes that are ready on a device, autograd runs the one with the highest sequence number,
and which are ready depends on timing. So every gradient arrives on a device at a node of ours.
Those are chained: each waits for the one that the forward pass made after it. They also have the
lowest number, so the next one runs only when all that the last has started is queued.

No device then waits for a later micro-batch ahead of an earlier one, and gradients are added in
the same order in every run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory


class _Arrival(torch.autograd.Function):
    """Returns tensors unchanged, and then an empty link for the next such node to depend on."""

    @staticmethod
    def forward(ctx: Any, _link: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return *map(Tensor.detach, tensors), tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients[:-1]


def spend_lowest_number() -> None:
    """Keep the number 0 from the model's nodes, since each new thread counts from there."""
    if _torch_private.next_sequence_number() == 0:
        with torch.inference_mode(False), torch.enable_grad():
            torch.empty(0, device="cpu", requires_grad=True).view(0)


class Arrivals:
    """The chains of one call.

    Attributes:
        checkpoints_that_stay: The reentrant ones in which a micro-batch has not changed its device.
    """

    def __init__(self) -> None:
        self.checkpoints_that_stay: set[int] = set()
        self._last_links: dict[torch.device, Tensor] = {}

    def chained(self, values: Sequence[Any]) -> list[Any]:
        """Return values that are about to leave their devices, with a place in those chains."""
        results = list(values)
        if not torch.is_grad_enabled():
            return results
        by_device: dict[torch.device, list[int]] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and value.requires_grad and memory.is_dense(value):
                by_device.setdefault(value.device, []).append(index)
        for device, indices in by_device.items():
            tensors = [values[index] for index in indices]
            *tensors, link = _Arrival.apply(self._last_links.get(device), *tensors)
            _torch_private.set_sequence_number(link.grad_fn, 0)
            self._last_links[device] = link
            for index, tensor in zip(indices, tensors, strict=True):
                results[index] = tensor
        return results
