"""Makes each device take its micro-batches in one fixed order in the backward pass.

Of the nodes that are ready on a device, autograd runs the one with the highest sequence number,
and which are ready depends on timing. So every gradient arrives on a device at a node of ours.
Those form a *chain* on each device: each waits for the one that the forward pass made after it.
They also have the lowest number, so the next one runs only when all that the last has started is
queued.

No device then waits for a later micro-batch ahead of an earlier one, and gradients are added in
the same order in every run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from pydevsync import _torch_private
from pydevsync._backends import memory

_LOWEST_SEQUENCE_NUMBER = 0


class _ChainNode(torch.autograd.Function):
    """Returns tensors unchanged, and then an empty *link*, which is the next node's input.

    The link carries no gradient. It only makes this node wait for that one in the backward pass.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, _previous_link: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        link = tensors[0].new_empty(0)
        return *map(Tensor.detach, tensors), link

    @staticmethod
    def backward(ctx: FunctionCtx, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        *gradients, _link_gradient = grad_outputs
        return None, *gradients


def reserve_lowest_sequence_number() -> None:
    """Use up the lowest number on a new thread, so that none of the model's nodes gets it."""
    if _torch_private.next_sequence_number() == _LOWEST_SEQUENCE_NUMBER:
        with torch.inference_mode(False), torch.enable_grad():
            torch.empty(0, device="cpu", requires_grad=True).view(0)


class BackwardOrder:
    """The chains of one call.

    Attributes:
        single_device_checkpoints: The indices of the reentrant checkpoints in which a micro-batch
            has not changed its device. The later micro-batches need no node there.
    """

    def __init__(self) -> None:
        self.single_device_checkpoints: set[int] = set()
        self._last_links: dict[torch.device, Tensor] = {}

    def append(self, values: Sequence[object]) -> list[Any]:
        """Add a node to the chain of each device that these values are about to leave.

        Return the values, with that node's outputs in place of the tensors that need a gradient.
        """
        results = list(values)
        if not torch.is_grad_enabled():
            return results
        tensors_by_device: dict[torch.device, dict[int, Tensor]] = {}
        for index, value in enumerate(values):
            if isinstance(value, Tensor) and value.requires_grad and memory.is_dense(value):
                tensors_by_device.setdefault(value.device, {})[index] = value
        for device, tensors in tensors_by_device.items():
            *outputs, link = _ChainNode.apply(self._last_links.get(device), *tensors.values())
            _torch_private.set_sequence_number(link.grad_fn, _LOWEST_SEQUENCE_NUMBER)
            self._last_links[device] = link
            for index, output in zip(tensors, outputs, strict=True):
                results[index] = output
        return results
