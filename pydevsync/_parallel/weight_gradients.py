"""Leads the gradients of the replicas' weights back to the model's."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange, split_evenly
from pydevsync._collectives.plan import Plan, reference_outputs
from pydevsync._transport.streams import backward_on, current_streams


def _fill_with_zeros(
    gradients: Sequence[Tensor | None], devices: Sequence[torch.device]
) -> Tensors:
    """Return one weight's gradients, with zeros for the replicas that did not use it."""
    like = next(gradient for gradient in gradients if gradient is not None)
    filled = []
    for gradient, device in zip(gradients, devices, strict=True):
        if gradient is None:
            gradient = torch.zeros(like.shape, dtype=like.dtype, device=device, layout=like.layout)
        filled.append(gradient)
    return filled


def _sum_over_replicas(
    gradients_by_weight: Sequence[Tensors], devices: Sequence[torch.device]
) -> Tensors:
    """Return, on the first device, the sum of each weight's gradients on the other devices."""
    weight_count = len(gradients_by_weight)
    primary_device, *other_devices = devices
    reduce = Plan(
        sources=[[device] * weight_count for device in other_devices],
        targets=[[primary_device] * weight_count],
    )
    if _torch_private.is_batched_gradient(gradients_by_weight[0][0]):
        # Only torch's own operators can read the gradients of ``is_grads_batched``.
        return [
            reference_outputs(gradients, reduce, index)[0]
            for index, gradients in enumerate(gradients_by_weight)
        ]
    gradients_by_replica = list(zip(*gradients_by_weight, strict=True))
    (sums,) = exchange(gradients_by_replica, reduce)
    return sums


class _Context(Protocol):
    """The ``ctx`` of ``_Broadcast``."""

    devices: Sequence[torch.device]
    streams: list[torch.Stream]

    def set_materialize_grads(self, value: bool) -> None: ...


class _Broadcast(torch.autograd.Function):
    """Declares that tensors which exist already are copies of the weights.

    The outputs are the copies of one replica after another. An empty *anchor* on the primary device
    comes before them, so that autograd gives the node the stream of the weights.
    """

    @staticmethod
    def forward(
        ctx: _Context, copies: Sequence[Tensors], devices: Sequence[torch.device], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.devices = devices
        ctx.streams = current_streams(devices)
        ctx.set_materialize_grads(False)
        anchor = torch.empty(0, dtype=torch.float32, device=devices[0])
        return anchor, *itertools.chain.from_iterable(copies)

    @staticmethod
    def backward(
        ctx: _Context, _grad_anchor: None, *grad_copies: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        replica_devices = ctx.devices[1:]
        weight_count = len(grad_copies) // len(replica_devices)
        used_indices = sorted(
            {index % weight_count for index, grad in enumerate(grad_copies) if grad is not None}
        )
        grad_weights: list[Tensor | None] = [None] * weight_count
        if used_indices:
            with backward_on(ctx.streams):
                gradients_by_weight = [
                    _fill_with_zeros(grad_copies[index::weight_count], replica_devices)
                    for index in used_indices
                ]
                sums = _sum_over_replicas(gradients_by_weight, ctx.devices)
            for index, total in zip(used_indices, sums, strict=True):
                grad_weights[index] = total
        return None, None, *grad_weights


def attach(
    copies: Sequence[Tensors], weights: Tensors, devices: Sequence[torch.device]
) -> Sequence[Tensors]:
    """Return the copies as functions of the weights, through one autograd node.

    Args:
        copies: For each device but the first, new tensors with the weights' values and no graph.
        weights: They are on the first device.
    """
    _anchor, *outputs = _torch_private.bare_apply(_Broadcast)(copies, devices, *weights)
    return split_evenly(outputs, len(weights))
