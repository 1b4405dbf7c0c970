"""Leads the gradients of the replicas' weights back to the model's."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange, rows_of
from pydevsync._collectives.plan import Plan, formula
from pydevsync._transport.streams import backward_on, current_streams


def _with_zeros(gradients: Sequence[Tensor | None], devices: Sequence[torch.device]) -> Tensors:
    """Return one weight's gradients, with zeros for the replicas that did not use it."""
    given = next(gradient for gradient in gradients if gradient is not None)
    terms = []
    for gradient, device in zip(gradients, devices, strict=True):
        if gradient is None:
            zeros = torch.zeros(given.shape, dtype=given.dtype, device=device, layout=given.layout)
            terms.append(zeros)
        else:
            terms.append(gradient)
    return terms


def _sum_each(terms_by_weight: Sequence[Tensors], devices: Sequence[torch.device]) -> Tensors:
    """Return each weight's sum on ``devices[0]``. Its terms are on the other devices."""
    count = len(terms_by_weight)
    primary_device, *others = devices
    plan = Plan([[device] * count for device in others], [[primary_device] * count])
    if _torch_private.is_batched_gradient(terms_by_weight[0][0]):
        return [formula(terms, plan, index)[0] for index, terms in enumerate(terms_by_weight)]
    return exchange(list(zip(*terms_by_weight, strict=True)), plan)[0]


class _Broadcast(torch.autograd.Function):
    """Declares that tensors which exist already are copies of the weights.

    An empty anchor comes before them, so that autograd gives the node the stream of the weights.
    """

    @staticmethod
    def forward(
        ctx: Any, copies: Sequence[Tensors], devices: Sequence[torch.device], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.devices = devices
        ctx.streams = current_streams(devices)
        ctx.set_materialize_grads(False)
        anchor = torch.empty(0, dtype=torch.float32, device=devices[0])
        return anchor, *itertools.chain.from_iterable(copies)

    @staticmethod
    def backward(ctx: Any, _anchor: None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        count = len(gradients) // (len(ctx.devices) - 1)
        used = sorted({index % count for index, given in enumerate(gradients) if given is not None})
        results: list[Tensor | None] = [None] * count
        if used:
            with backward_on(ctx.streams):
                terms = [_with_zeros(gradients[index::count], ctx.devices[1:]) for index in used]
                sums = _sum_each(terms, ctx.devices)
            for index, total in zip(used, sums, strict=True):
                results[index] = total
        return None, None, *results


def attach(
    copies: Sequence[Tensors], weights: Tensors, devices: Sequence[torch.device]
) -> Sequence[Tensors]:
    """Return the copies as functions of the weights, through one autograd node.

    Args:
        copies: For each device but the first, new tensors with the weights' values and no graph.
        weights: They are on the first device.
    """
    _anchor, *outputs = _torch_private.bare_apply(_Broadcast)(copies, devices, *weights)
    return rows_of(outputs, len(weights))
