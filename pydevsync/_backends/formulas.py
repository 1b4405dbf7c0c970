"""The mathematics of csrc/common/loss.h in torch operations that can be differentiated.

They can be differentiated any number of times, so together they are the loss for double backward,
``torch.func``, tracers and tensor subclasses. None of them makes the host wait.

The names are those of the header. ``z`` is the logits after the scale and the soft cap, and
``below`` is z less its row's maximum. The *mass* that a target puts on a class is its probability
there, after label smoothing, times the class's weight. A row's loss is then
``mass * log1p(rest) + spread``, in the fields of ``RowStats``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for

# torch sums fewer than 32,768 values on one thread, and so in one order.
_MAX_ORDERED_SUM = 1 << 14


class RowStats(NamedTuple):
    """The statistics of csrc/common/loss.h. Each has one value for each row."""

    max: Tensor
    rest: Tensor  # the sum of exp(below), without the maximum's own 1
    spread: Tensor  # the sum of -below, with each class weighted by its mass
    mass: Tensor  # the sum of the masses


class Label(NamedTuple):
    """Each row's label in a slice of the classes. Each field has a last dimension of 1."""

    position: Tensor  # 0 where it is not in the slice
    is_present: Tensor
    mass: Tensor


def pivot_of(maximum: Tensor) -> Tensor:
    """Raise a maximum of -inf to the lowest finite value, so that subtracting it makes no NaN."""
    # clamp would do, but newer torch passes no gradient where a value equals its bound.
    return maximum.nan_to_num(nan=math.nan, posinf=math.inf)


def transform(logits: Tensor, options: LossOptions) -> Tensor:
    """Apply the scale and the soft cap, in the compute dtype."""
    z = logits.to(compute_dtype_for(logits.dtype))
    if options.softcap:
        return torch.tanh(z * (options.logit_scale / options.softcap)) * options.softcap
    if options.logit_scale != 1:
        return z * options.logit_scale
    return z


def mass_of_each_class(rows: Rows, options: LossOptions) -> Tensor | None:
    """Return the target's mass on each class, without a label's own, or None if there is none."""
    dtype = compute_dtype_for(rows.logits.dtype)
    smoothing_mass = options.label_smoothing / max(rows.total_classes, 1)
    if rows.target.is_floating_point():
        mass = rows.target.to(dtype) * (1 - options.label_smoothing) + smoothing_mass
    elif options.label_smoothing:
        mass = rows.logits.new_ones(rows.logits.shape[-1:], dtype=dtype) * smoothing_mass
    else:
        return None
    return mass if rows.weight is None else mass * rows.weight


def find_label(rows: Rows, options: LossOptions) -> Label:
    """Locate each row's label among the classes of these logits."""
    position = rows.target.unsqueeze(-1) - rows.first_class
    is_present = (position >= 0) & (position < rows.logits.shape[-1])
    position = position.where(is_present, 0)
    mass = is_present.to(compute_dtype_for(rows.logits.dtype))
    if options.label_smoothing:
        mass = mass * (1 - options.label_smoothing)
    if rows.weight is not None:
        mass = mass * rows.weight[position]
    return Label(position, is_present, mass)


def spread_and_mass(below: Tensor, rows: Rows, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return the two statistics that depend on the target."""
    zeros = torch.zeros_like(below[..., 0])
    spread = zeros
    mass = zeros
    class_mass = mass_of_each_class(rows, options)
    if class_mass is not None:
        spread = -sum_in_order(class_mass * below)
        mass = mass + sum_in_order(class_mass)
    if not rows.target.is_floating_point():
        label = find_label(rows, options)
        label_below = below.gather(-1, label.position).where(label.is_present, 0)
        spread = spread - (label.mass * label_below).squeeze(-1)
        mass = mass + label.mass.squeeze(-1)
    return spread, mass


def sum_in_order(values: Tensor) -> Tensor:
    """Sum along the last dimension, in an order that does not depend on the number of threads."""
    if torch.compiler.is_compiling() or _torch_private.is_jit_tracing() or not values.is_cpu:
        return values.sum(-1)
    # torch gives each thread whole rows, but shares a single long row among its threads. So such a
    # row is summed as several short ones.
    while _MAX_ORDERED_SUM < values.shape[-1] == values.numel():
        padded = torch.nn.functional.pad(values, (0, -values.numel() % _MAX_ORDERED_SUM))
        values = padded.unflatten(-1, (-1, _MAX_ORDERED_SUM)).sum(-1)
    return values.sum(-1)


def below_maximum(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the maximum along the last dimension, its position, and the values less it.

    The maximum's own difference is a constant. Its gradient is therefore the negated sum of the
    others', and never the difference of two numbers near 1.
    """
    position = values.detach().argmax(-1, keepdim=True)
    maximum = values.gather(-1, position)
    pivot = pivot_of(maximum)
    below = (values - pivot).scatter(-1, position, (maximum - pivot).detach())
    return maximum.squeeze(-1), position, below


def row_stats(rows: Rows, options: LossOptions) -> RowStats:
    """Return the statistics of logits. Labels must be shaped like the rows."""
    logits = rows.logits
    if not rows.target.is_floating_point():
        logits = logits.where(rows.target.unsqueeze(-1) != options.ignore_index, 0)
    z = transform(logits, options)
    if z.shape[-1] == 0:
        zero = z.sum(-1)
        return RowStats(max=zero - math.inf, rest=zero, spread=zero, mass=zero)
    maximum, position, below = below_maximum(z)
    rest = sum_in_order(below.exp().scatter(-1, position, 0))
    spread, mass = spread_and_mass(below, rows, options)
    return RowStats(maximum, rest, spread, mass)


def merge(parts: Sequence[RowStats]) -> RowStats:
    """Combine the statistics of several slices of the classes."""
    if len(parts) == 1:
        return parts[0]
    stacked = RowStats(*[torch.stack(column, -1) for column in zip(*parts, strict=True)])
    maximum, position, below = below_maximum(stacked.max)
    # Each part's sums are relative to its own maximum, and must become relative to the row's.
    scales = below.exp()
    rest = stacked.rest * scales + scales.scatter(-1, position, 0)
    gaps = (pivot_of(maximum).unsqueeze(-1) - pivot_of(stacked.max)).scatter(-1, position, 0)
    spread = stacked.spread + stacked.mass * gaps.clamp(max=torch.finfo(gaps.dtype).max)
    return RowStats(maximum, rest.sum(-1), spread.sum(-1), stacked.mass.sum(-1))


def one_or_nan(stats: RowStats, labels: Tensor | None, classes: int) -> Tensor:
    """Return 1 for each row, but NaN where it has no finite maximum or its label is no class."""
    ones = (stats.max - stats.max).detach() + 1
    if labels is None:
        return ones
    return ones.where((labels >= 0) & (labels < classes), math.nan)


def mean_divisor(
    labels: Tensor, weight: Tensor | None, dtype: torch.dtype, options: LossOptions
) -> Tensor:
    """Return the number of counted labels, or the sum of their class weights."""
    is_counted = labels != options.ignore_index
    if weight is None or not weight.shape[0]:
        return is_counted.sum().to(dtype)
    label_weights = weight[labels.clamp(0, weight.shape[0] - 1)].where(is_counted, 0)
    return sum_in_order(label_weights.flatten())


def reduce_losses(
    losses: Tensor, labels: Tensor | None, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """Return the rows' losses after the reduction, and the mean's divisor."""
    if labels is None:
        divisor = torch.ones_like(losses, dtype=torch.bool).sum().to(losses.dtype)
    else:
        divisor = mean_divisor(labels, weight, losses.dtype, options)
    if options.reduction == "none":
        return losses, divisor
    total = sum_in_order(losses.flatten())
    if options.reduction == "mean":
        return total / divisor, divisor
    return total, divisor


def finish(
    stats: RowStats,
    labels: Tensor | None,
    weight: Tensor | None,
    classes: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the mean's divisor, from the statistics of whole rows."""
    if labels is None and classes == 0:
        # As in torch, probabilities of no classes count as ignored rows do.
        labels = torch.full_like(stats.max, options.ignore_index, dtype=torch.int64)
    log_sum = stats.rest.log1p()
    losses = stats.mass * log_sum + stats.spread
    if options.z_loss:
        losses = losses + options.z_loss * (pivot_of(stats.max) + log_sum).square()
    validity = one_or_nan(stats, labels, classes)
    if labels is None:
        return reduce_losses(losses * validity, None, weight, options)
    # The first mask keeps an ignored row's NaN out of the gradient, and the second out of the loss.
    is_counted = labels != options.ignore_index
    losses = (losses * validity.where(is_counted, 0)).where(is_counted, 0)
    return reduce_losses(losses, labels, weight, options)
