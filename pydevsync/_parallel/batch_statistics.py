"""Batch norm of one chunk with the statistics of all chunks.

A chunk's *moments* are its mean, its biased variance and its count of values, for each channel, in
one tensor of shape (3, channels). The statistics of the batch are merged from those.

The statistics are differentiable functions of every chunk. So autograd carries the gradient between
the devices by itself, to any order, and no thread waits for another in the backward pass.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan


class Statistics(NamedTuple):
    """Those of the whole batch. Each tensor has a value for each channel, in at least float32."""

    mean: Tensor
    variance: Tensor
    unbiased_variance: Tensor
    value_count: int  # for each channel


def values_per_channel(input: Tensor) -> int:
    return len(input) * math.prod(input.shape[2:])


class _Context(Protocol):
    """The ``ctx`` of ``_Moments``."""

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]: ...

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class _Moments(torch.autograd.Function):
    """Computes a chunk's moments.

    Under autograd, ``torch.var_mean`` would keep a float32 copy of a 16-bit input.
    """

    @staticmethod
    def forward(ctx: _Context, input: Tensor) -> Tensor:
        compute_dtype = torch.promote_types(input.dtype, torch.float32)
        count = values_per_channel(input)
        if count > 0:
            all_but_channels = [0, *range(2, input.dim())]
            variance, mean = torch.var_mean(input.to(compute_dtype), all_but_channels, correction=0)
            moments = torch.stack([mean, variance, torch.full_like(mean, count)])
        else:
            moments = input.new_zeros(3, input.shape[1], dtype=compute_dtype)
        ctx.save_for_backward(input, moments)
        return moments

    @staticmethod
    def backward(ctx: _Context, grad_moments: Tensor) -> Tensor:
        input, moments = ctx.saved_tensors
        # In this shape, each of the three broadcasts against the input.
        shape = [3, input.shape[1]] + [1] * (input.dim() - 2)
        mean = moments.view(shape)[0]
        grad_mean, grad_variance, _ = grad_moments.reshape(shape) / values_per_channel(input)
        return torch.addcmul(grad_mean, input - mean, grad_variance, value=2).to(input.dtype)


def moments_of(input: Tensor) -> Tensor:
    """Return a chunk's moments, as a differentiable function of it."""
    return _Moments.apply(input)


def merge(
    moments_by_chunk: Sequence[Tensor], count: int, targets: Sequence[torch.device]
) -> list[Statistics]:
    """Return the statistics of all the chunks on each target. ``count`` is their sum of counts.

    Means and variances are merged, since a sum of squares would cancel for a large mean.
    """
    device = moments_by_chunk[0].device
    sources = [[moments.device] for moments in moments_by_chunk]
    gather = Plan(sources=sources, targets=[[device]], join=0)
    ((gathered,),) = exchange([[moments] for moments in moments_by_chunk], gather)
    means, variances, counts = gathered.view(len(moments_by_chunk), 3, -1).unbind(dim=1)

    shares = counts.detach() / max(count, 1)
    mean = (shares * means).sum(dim=0)
    variance = (shares * (variances + (means - mean).square())).sum(dim=0)
    bessel_correction = count / (count - 1) if count > 0 else math.nan
    results = [mean, variance, variance * bessel_correction]

    broadcast = Plan(
        sources=[[device] * len(results)], targets=[[target] * len(results) for target in targets]
    )
    return [
        Statistics(mean, variance, unbiased_variance, count)
        for mean, variance, unbiased_variance in exchange([results], broadcast)
    ]


def normalize(layer: nn.SyncBatchNorm, input: Tensor, statistics: Statistics) -> Tensor:
    """Run torch's fused kernel for fixed statistics, with a gradient for these all the same.

    The kernel gets the statistics as constants, and a weight and bias in which the constants cancel
    and the true statistics take their place.
    """
    mean = statistics.mean
    variance = statistics.variance
    inverse_std = (variance + layer.eps).rsqrt()
    scale = inverse_std
    if layer.weight is not None:
        scale = scale * layer.weight.to(mean.dtype)
    bias = (mean.detach() - mean) * scale
    if layer.bias is not None:
        bias = bias + layer.bias.to(mean.dtype)
    weight = scale / inverse_std.detach()
    return F.batch_norm(input, mean.detach(), variance.detach(), weight, bias, eps=layer.eps)


@torch.no_grad()
def update_running_statistics(layer: nn.SyncBatchNorm, statistics: Statistics) -> None:
    """Move a layer's running statistics towards those of a batch, as torch's layer does."""
    if not (layer.training and layer.track_running_stats):
        return
    momentum: Tensor | float = 0.0 if layer.momentum is None else layer.momentum
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:  # a cumulative average
            momentum = layer.num_batches_tracked.to(statistics.mean.dtype).reciprocal()
    if statistics.value_count == 0:
        return
    if layer.running_mean is not None:
        _move_towards(layer.running_mean, statistics.mean, momentum)
    if layer.running_var is not None:
        _move_towards(layer.running_var, statistics.unbiased_variance, momentum)


def _move_towards(running: Tensor, value: Tensor, momentum: Tensor | float) -> None:
    # Like torch's kernel, a write through ``.data`` leaves the version as it is.
    running.data.copy_(running.to(value.dtype).lerp(value, momentum))
