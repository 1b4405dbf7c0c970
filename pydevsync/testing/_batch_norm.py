"""The operators behind ``nn.SyncBatchNorm``, for which torch has only CUDA kernels.

Like those, they keep their statistics in at least float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _to_compute_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _dims_except_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _along_channels(values: Tensor, input: Tensor) -> Tensor:
    """Return a view of one value for each channel that broadcasts against ``input``."""
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and inverse standard deviation."""
    variance, mean = torch.var_mean(
        _to_compute_dtype(input), _dims_except_channels(input), correction=0
    )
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
    squared_deviations = ((variances + (means - mean).square()) * counts).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
    if running_var is not None:
        update = momentum * squared_deviations / (total - 1)
        running_var.copy_((1 - momentum) * running_var + update)
    return mean, (squared_deviations / total + eps).rsqrt()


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
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    *needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return two sums for the input's gradient, then the gradients of the weight and the bias."""
    dims = _dims_except_channels(input)
    grad_sum = _to_compute_dtype(grad_output).sum(dims)
    centred_sum = (grad_output * (input - _along_channels(mean, input))).sum(dims)
    dtype = mean.dtype if weight is None else weight.dtype
    grad_weight = (centred_sum * invstd).to(dtype)
    grad_bias = grad_sum.to(dtype, copy=True)
    return grad_sum, centred_sum, grad_weight, grad_bias


def _backward_input(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    centred_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    """Return the input's gradient, from the sums of ``_backward_reduce`` over all ranks."""
    total = counts.sum()
    centred = input - _along_channels(mean, input)
    slope = _along_channels(centred_sum / total * invstd.square(), input)
    result = grad_output - _along_channels(grad_sum / total, input) - centred * slope
    scale = invstd if weight is None else invstd * weight
    return (result * _along_channels(scale, input)).to(input.dtype)


KERNELS: dict[str, Callable[..., object]] = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats_with_counts,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_input,
}
