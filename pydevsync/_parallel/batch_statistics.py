"""Batch norm of one chunk with the statistics of all chunks.

The statistics are differentiable functions of every chunk. So autograd carries the gradient between
the devices by itself, to any order, and no thread waits for another in the backward pass.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan


class Statistics(NamedTuple):
    """A value for each channel of the whole batch, in at least float32."""

    mean: Tensor
    variance: Tensor
    unbiased_variance: Tensor


def values_per_channel(input: Tensor) -> int:
    return len(input) * math.prod(input.shape[2:])


class _Moments(torch.autograd.Function):
    """``torch.var_mean`` would keep a float32 copy of a 16-bit input for its backward pass."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        dtype = torch.promote_types(input.dtype, torch.float32)
        count = values_per_channel(input)
        if count:
            dims = [0, *range(2, input.dim())]
            variance, mean = torch.var_mean(input.to(dtype), dims, correction=0)
            moments = torch.stack([mean, variance, torch.full_like(mean, count)])
        else:
            moments = input.new_zeros(3, input.shape[1], dtype=dtype)
        ctx.save_for_backward(input, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        input, moments = ctx.saved_tensors
        by_channel = (3, input.shape[1], *[1] * (input.dim() - 2))
        mean = moments.view(by_channel)[0]
        grad_mean, grad_variance, _ = grad_output.reshape(by_channel) / values_per_channel(input)
        return torch.addcmul(grad_mean, input - mean, grad_variance, value=2).to(input.dtype)


def moments_of(input: Tensor) -> Tensor:
    """Return a chunk's mean, biased variance and count of values, as (3, channels)."""
    return _Moments.apply(input)


def merge(
    moments: Sequence[Tensor], count: int, targets: Sequence[torch.device]
) -> list[Statistics]:
    """Return the statistics of all the chunks on each target. ``count`` is their sum of counts.

    Means and variances are merged, since a sum of squares would cancel for a large mean.
    """
    device = moments[0].device
    gather = Plan([[chunk.device] for chunk in moments], [[device]], join=0)
    ((joined,),) = exchange([[chunk] for chunk in moments], gather)
    means, variances, counts = joined.view(len(moments), 3, -1).unbind(1)
    shares = counts.detach() / max(count, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    whole = [mean, variance, variance * (count / (count - 1) if count else math.nan)]
    broadcast = Plan([[device] * len(whole)], [[target] * len(whole) for target in targets])
    return [Statistics(*copies) for copies in exchange([whole], broadcast)]


def normalize(layer: nn.SyncBatchNorm, input: Tensor, statistics: Statistics) -> Tensor:
    """Run torch's fused kernel for fixed statistics, with a gradient for these all the same.

    The kernel gets the statistics as constants, and a weight and bias in which the constants cancel
    and the true statistics take their place.
    """
    mean, variance, _ = statistics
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
def update_running_statistics(layer: nn.SyncBatchNorm, statistics: Statistics, count: int) -> None:
    """Do as torch's layer does, which leaves the versions of the statistics as they are."""
    if not (layer.training and layer.track_running_stats):
        return
    momentum: Any = layer.momentum or 0.0
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if layer.momentum is None:
            momentum = layer.num_batches_tracked.to(statistics.mean.dtype).reciprocal()
    if not count:
        return
    for running, value in [
        (layer.running_mean, statistics.mean),
        (layer.running_var, statistics.unbiased_variance),
    ]:
        if running is not None:
            running.data.copy_(running.to(value.dtype).lerp(value, momentum))
