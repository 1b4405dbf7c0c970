"""``SyncBatchNorm`` for ranks on the CPU, where torch has no kernels for it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from pydevsync._align.missing import log


class _Statistics(NamedTuple):
    """The statistics of all ranks' batches. The mean and the biased variance are in float64."""

    values_per_channel: int
    mean: Tensor
    variance: Tensor


class _Context(Protocol):
    """What ``_Normalize`` keeps for its backward pass."""

    values_per_channel: int
    group: "dist.ProcessGroup | None"
    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


def _compute_dtype(input: Tensor) -> torch.dtype:
    return torch.promote_types(input.dtype, torch.float32)


def _batch_dims(input: Tensor) -> list[int]:
    """Return every dimension but that of the channels."""
    return [0, *range(2, input.dim())]


def _per_channel(values: Tensor, input: Tensor) -> Tensor:
    """Return one value for each channel, shaped to broadcast against ``input``."""
    spatial_shape = [1] * (input.dim() - 2)
    return values.to(_compute_dtype(input)).view(-1, *spatial_shape)


def _gather_statistics(input: Tensor, group: "dist.ProcessGroup | None") -> _Statistics:
    """Merge the ranks' means and variances. A sum of squares would cancel for a large mean."""
    channels = input.shape[1]
    # Its rows are this rank's count, mean and variance.
    local = input.new_zeros(3, channels, dtype=torch.float64)
    if input.numel() > 0:
        values = input.detach().to(_compute_dtype(input))
        variance, mean = torch.var_mean(values, _batch_dims(input), correction=0)
        local[0] = input.numel() // channels
        local[1] = mean
        local[2] = variance
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, local, group)

    counts, means, variances = torch.stack(gathered, dim=1)
    count = int(counts[:, 0].sum())
    shares = counts / max(count, 1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    return _Statistics(count, mean, variance)


class _Normalize(torch.autograd.Function):
    """Normalizes a rank's share of the batch, with the gradient through the batch's statistics."""

    @staticmethod
    def forward(
        ctx: _Context,
        input: Tensor,
        statistics: _Statistics,
        eps: float,
        group: "dist.ProcessGroup | None",
    ) -> Tensor:
        inverse_std = _per_channel((statistics.variance + eps).rsqrt(), input)
        normalized = (input - _per_channel(statistics.mean, input)).mul_(inverse_std)
        ctx.save_for_backward(normalized, inverse_std)
        ctx.values_per_channel = statistics.values_per_channel
        ctx.group = group
        return normalized

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        normalized, inverse_std = ctx.saved_tensors
        dims = _batch_dims(normalized)
        grad_sum = grad_output.sum(dims)
        projection_sum = (grad_output * normalized).sum(dims)
        sums = torch.stack([grad_sum, projection_sum]).double()
        dist.all_reduce(sums, group=ctx.group)
        mean_grad, mean_projection = sums / max(ctx.values_per_channel, 1)
        grad_input = grad_output - _per_channel(mean_grad, normalized)
        grad_input.addcmul_(normalized, _per_channel(mean_projection, normalized), value=-1)
        return grad_input.mul_(inverse_std), None, None, None


def _update_running_statistics(layer: nn.SyncBatchNorm, statistics: _Statistics) -> None:
    momentum = layer.momentum
    if layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if momentum is None:  # That asks for the plain average of all batches.
            momentum = 1 / int(layer.num_batches_tracked)
    if momentum is None:
        momentum = 0.0
    count = statistics.values_per_channel
    if count == 0 or layer.running_mean is None or layer.running_var is None:
        return
    unbiased_variance = statistics.variance * count / (count - 1)
    layer.running_mean.copy_(layer.running_mean.double().lerp(statistics.mean, momentum))
    layer.running_var.copy_(layer.running_var.double().lerp(unbiased_variance, momentum))


def forward(torch_forward: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Run the layer. On the CPU each rank gets its share of the whole batch's batch norm."""
    needs_sync = layer.training and dist.is_initialized()
    if not needs_sync or not input.is_cpu:
        return torch_forward(layer, input)
    if input.dim() < 2 or input.shape[1] == 0:
        return torch_forward(layer, input)  # It has its own errors for these.
    log.announce("torch's SyncBatchNorm needs a GPU; using one for the CPU")
    group = layer.process_group or dist.group.WORLD
    if dist.get_world_size(group) <= 1:
        return nn.BatchNorm1d.forward(layer, input)
    has_state = layer.weight is not None or layer.running_mean is not None
    if has_state and input.shape[1] != layer.num_features:
        raise RuntimeError(
            f"SyncBatchNorm: the input has {input.shape[1]} channels, but the layer has "
            f"{layer.num_features}."
        )

    statistics = _gather_statistics(input, group)
    if statistics.values_per_channel == 1:
        raise ValueError("Expected more than 1 value per channel when training, over all ranks")
    if layer.track_running_stats:
        _update_running_statistics(layer, statistics)

    output = _Normalize.apply(input, statistics, layer.eps, group)
    if layer.weight is None:
        # A copy, since the next layer may write to it, and backward needs it as it is.
        return output.to(input.dtype, copy=True)
    output = output * _per_channel(layer.weight, input)
    if layer.bias is not None:
        output = output.add_(_per_channel(layer.bias, input))
    return output.to(input.dtype)
