"""The back end in plain torch, for any device. It never makes the host wait.

``stats_of`` and ``finish_rows`` can be differentiated any number of times, so together they are
also the loss for double backward and ``torch.func``.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pydevsync._backends.interface import RowSpec, wide_dtype
from pydevsync._backends.reference_bulk import ReferenceBulk

# Temporaries hold about this many elements, however large the logits are.
_SLICE_ELEMENTS = 1 << 22
# torch sums fewer than 32,768 values on one thread, and so in one order.
_ORDERED_SUM = 1 << 14


def _transform(logits: Tensor, spec: RowSpec) -> Tensor:
    z = logits.to(wide_dtype(logits.dtype))
    if spec.softcap:
        return torch.tanh(z * (spec.scale / spec.softcap)) * spec.softcap
    return z if spec.scale == 1 else z * spec.scale


def _dense_mass(z: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec) -> Tensor | None:
    """The target's mass on each class, leaving out a label's own share."""
    floor = spec.smoothing / max(spec.total_classes, 1)
    if target.is_floating_point():
        mass = target.to(z.dtype) * (1 - spec.smoothing) + floor
    elif floor:
        mass = z.new_full(z.shape[-1:], floor)
    else:
        return None
    return mass if weight is None else mass * weight


def _label_mass(
    z: Tensor, labels: Tensor, weight: Tensor | None, spec: RowSpec
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: a safe index of its label in this slice, whether it is there, and its mass."""
    index = labels.reshape(*z.shape[:-1], 1) - spec.first_class
    present = (index >= 0) & (index < z.shape[-1])
    index = index.where(present, 0)
    mass = present.to(z.dtype) * (1 - spec.smoothing)
    return index, present, mass if weight is None else mass * weight[index]


def _counted(logits: Tensor, labels: Tensor, spec: RowSpec) -> Tensor:
    return labels.reshape(*logits.shape[:-1], 1) != spec.ignore_index


def stats_of(logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec) -> Tensor:
    """``row_stats`` in one piece."""
    soft = target.is_floating_point()
    z = _transform(logits if soft else logits.where(_counted(logits, target, spec), 0), spec)
    lowest = torch.finfo(z.dtype).min
    rows = math.prod(z.shape[:-1])
    if z.shape[-1] == 0:
        zero = z.sum(-1).reshape(rows)
        return torch.stack([zero.detach() + lowest, zero, zero, zero], -1)
    top = z.detach().amax(-1, keepdim=True).clamp(min=lowest)
    below = z - top
    spread = mass = torch.zeros_like(top)
    if (dense := _dense_mass(z, target, weight, spec)) is not None:
        spread = -(dense * below).sum(-1, keepdim=True)
        mass = mass + dense.sum(-1, keepdim=True)
    if not soft:
        index, present, own = _label_mass(z, target, weight, spec)
        spread = spread - own * below.gather(-1, index).where(present, 0)
        mass = mass + own
    return torch.cat([top, below.exp().sum(-1, keepdim=True), spread, mass], -1).reshape(rows, 4)


def _merge(stats: Tensor) -> Tensor:
    if stats.shape[0] == 1:
        return stats[0]
    tops, sums, spreads, masses = stats.unbind(-1)
    tops = tops.detach()
    top = tops.amax(0)
    gaps = (top - tops).clamp(max=torch.finfo(top.dtype).max)
    parts = [sums * (-gaps).exp(), spreads + masses * gaps, masses]
    return torch.stack([top, *(part.sum(0) for part in parts)], -1)


def _sum_in_order(values: Tensor) -> Tensor:
    while values.numel() > _ORDERED_SUM:
        padded = torch.nn.functional.pad(values, (0, -values.numel() % _ORDERED_SUM))
        values = padded.view(-1, _ORDERED_SUM).sum(1)
    return values.sum()


def _slices(
    logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec
) -> Iterator[tuple[slice, Tensor, Tensor | None, RowSpec]]:
    rows = max(math.prod(logits.shape[:-1]), 1)
    width = min(max(_SLICE_ELEMENTS // rows, 32), _ORDERED_SUM)
    for first in range(0, max(logits.shape[-1], 1), width):
        classes = slice(first, first + width)
        yield (
            classes,
            target[..., classes] if target.is_floating_point() else target,
            None if weight is None else weight[classes],
            spec._replace(first_class=spec.first_class + first),
        )


class ReferenceBackend(ReferenceBulk):
    name = "reference"

    def row_stats(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec
    ) -> Tensor:
        parts = (
            stats_of(logits[..., classes], part, part_weight, part_spec)
            for classes, part, part_weight, part_spec in _slices(logits, target, weight, spec)
        )
        stats = next(parts)
        for part in parts:
            stats = _merge(torch.stack([stats, part]))
        return stats

    def finish_rows(
        self,
        stats: Tensor,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
        ignore_index: int,
        z_loss: float,
        reduction: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        top, total, spread, mass = _merge(stats).unbind(-1)
        losses = mass * total.log() + spread
        if z_loss:
            lse = top + total.log()
            losses = losses + z_loss * lse * lse
            mass = mass + 2 * z_loss * lse
        gain, shares = mass / total, torch.ones_like(total)
        if labels is not None:
            labels = labels.reshape(-1)
            counted, valid = labels != ignore_index, (labels >= 0) & (labels < classes)
            poison = shares.where(valid | ~counted, math.nan)
            losses, gain = (losses * poison).where(counted, 0), gain * poison
            if weight is not None and classes:
                shares = weight[labels.where(valid, 0)]
            shares = shares.where(counted, 0)
        divisor = _sum_in_order(shares)
        if reduction != "none":
            losses = _sum_in_order(losses)
        loss = losses / divisor if reduction == "mean" else losses
        return loss, divisor, torch.stack([top, gain], -1)

    def row_gradient(
        self,
        out: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        saved: Tensor,
        upstream: Tensor,
        divisor: Tensor | None,
        spec: RowSpec,
    ) -> None:
        if not logits.numel():
            return
        column = (*logits.shape[:-1], 1)
        top, gain = (values.reshape(column) for values in saved.unbind(-1))
        factor = upstream.reshape(column) if upstream.dim() else upstream
        factor = (factor if divisor is None else factor / divisor) * spec.scale
        for classes, part, part_weight, part_spec in _slices(logits, target, weight, spec):
            z = _transform(logits[..., classes], spec)
            gradient = (z - top).exp_().mul_(gain)
            if (dense := _dense_mass(z, part, part_weight, part_spec)) is not None:
                gradient -= dense
            if not target.is_floating_point():
                index, _, own = _label_mass(z, target, part_weight, part_spec)
                gradient.scatter_(-1, index, gradient.gather(-1, index) - own)
            if spec.softcap:
                gradient *= 1 - (z / spec.softcap).square()
            gradient *= factor
            if not target.is_floating_point():
                gradient = gradient.where(_counted(logits, target, spec), 0)
            out[..., classes] = gradient


REFERENCE = ReferenceBackend()
