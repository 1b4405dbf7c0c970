"""The operators behind ``nn.SyncBatchNorm``, for which torch has only CUDA kernels.

Like those, they keep their statistics in at least float32.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _along_channels(values: Tensor, input: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats_with_counts(
    input: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the whole batch's statistics, from a row of them for each rank."""
    counts = counts.to(means.dtype).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = invstds.pow(-2) - eps
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
    if running_var is not None:
        running_var.copy_((1 - momentum) * running_var + momentum * squares / (total - 1))
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    output = (input - _along_channels(mean, input)) * _along_channels(scale, input)
    if bias is not None:
        output += _along_channels(bias, input)
    return output.to(input.dtype)


def _backward_reduce(
    grad: Tensor, input: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return two sums for the input's gradient, then the gradients of the weight and the bias."""
    dims = _all_but_channels(input)
    grad_sum = _wide(grad).sum(dims)
    centred_sum = (grad * (input - _along_channels(mean, input))).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    return grad_sum, centred_sum, (centred_sum * invstd).to(dtype), grad_sum.to(dtype, copy=True)


def _backward_input(
    grad: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    centred = input - _along_channels(mean, input)
    slope = _along_channels(centred_sum / total * invstd.square(), input)
    result = grad - _along_channels(grad_sum / total, input) - centred * slope
    scale = invstd if weight is None else invstd * weight
    return (result * _along_channels(scale, input)).to(input.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_input,
}
