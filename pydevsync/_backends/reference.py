"""The back end in plain torch, for any device. It never makes the host wait.

It takes the logits in slices of whole rows, which bounds its temporaries, and works on those in
place. formulas.py defines the names of the mathematics, such as z.

It does not use exp2. That is faster than exp on some processors, but its bits depend on where a
thread's share of the values ends.
"""

import math

import torch
from torch import Tensor

from pydevsync._backends import formulas
from pydevsync._backends.interface import (
    SAVED_WIDTH,
    STATS_WIDTH,
    Backend,
    LossOptions,
    Rows,
    compute_dtype_for,
    labels_in,
)
from pydevsync._backends.reference_bulk import ReferenceBulk
from pydevsync._backends.reference_tokens import ReferenceTokens
from pydevsync._backends.slices import row_slices, slice_elements, slices_of


def _transform(logits: Tensor, options: LossOptions) -> Tensor:
    """Apply the scale and the soft cap. Without them, the next subtraction does the widening."""
    if options.softcap or options.logit_scale != 1:
        return formulas.transform(logits, options)
    return logits


def _subtract(z: Tensor, pivot: Tensor) -> Tensor:
    """Return ``z - pivot`` as a new tensor of the pivot's dtype."""
    if z.is_cpu and z.dtype != pivot.dtype:
        # The CPU would widen z into a second temporary.
        return z.to(pivot.dtype).sub_(pivot)
    return z - pivot


def _sum_without_largest_(exponentials: Tensor) -> Tensor:
    """Return the sum of each row without its largest value, which is 1. This overwrites them."""
    total = formulas.sum_in_order(exponentials)
    # A total below 2 holds a single 1, which is the only value that frac() changes.
    fractions = formulas.sum_in_order(exponentials.frac_())
    return fractions.where(total < 2, total - 1)


def _stats_of_slice(rows: Rows, options: LossOptions) -> Tensor:
    """Return the fields of ``formulas.RowStats``, stacked along the last dimension."""
    z = _transform(rows.logits, options)
    if z.is_cpu:
        # Here, finding the maximum's position would take longer than all the exponentials.
        maximum = z.amax(-1, keepdim=True)
        position = None
    else:
        maximum, position = z.max(-1, keepdim=True)
    maximum = maximum.to(compute_dtype_for(z.dtype))
    below = _subtract(z, formulas.pivot_of(maximum))
    spread, mass = formulas.spread_and_mass(below, rows, options)
    if position is None:
        rest = _sum_without_largest_(below.exp_())
    else:
        rest = below.exp_().scatter_(-1, position, 0).sum(-1)
    return torch.stack([maximum.squeeze(-1), rest, spread, mass], -1)


def _saved_rows(
    stats: formulas.RowStats, labels: Tensor | None, classes: int, options: LossOptions
) -> Tensor:
    """Return the maximum, gain and correction of each row, as SavedRow in csrc/common/loss.h."""
    total = 1 + stats.rest
    is_confident = stats.rest < 1
    gain = stats.mass
    correction = -stats.mass * stats.rest
    if options.z_loss:
        from_z_loss = 2 * options.z_loss * (stats.max + stats.rest.log1p())
        gain = gain + from_z_loss
        correction = correction + from_z_loss
    gain = stats.mass.where(is_confident, gain / total)
    gain = gain * formulas.one_or_nan(stats, labels, classes)
    correction = (correction / total).where(is_confident, 0)
    return torch.stack([stats.max, gain, correction], -1)


def _gradient_of_slice(rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
    """Return the gradient in the compute dtype. ``factor`` has a last dimension of 1."""
    maximum, gain, correction = saved.split(1, -1)
    z = _transform(rows.logits, options)
    exponentials = _subtract(z, maximum).exp_()
    class_mass = formulas.mass_of_each_class(rows, options)
    if rows.target.is_floating_point():
        assert class_mass is not None
        gradient = (exponentials * gain).sub_(class_mass).addcmul_(exponentials, correction)
        gradient *= factor
    else:
        label = formulas.find_label(rows, options)
        at_label = exponentials.gather(-1, label.position)
        label_mass = label.mass if class_mass is None else label.mass + class_mass[label.position]
        label_gradient = (gain * at_label - label_mass + correction * at_label) * factor
        gradient = exponentials.mul_((gain + correction) * factor)
        if class_mass is not None:
            gradient.addcmul_(class_mass, factor, value=-1)
        gradient.scatter_(-1, label.position, label_gradient)
    if options.softcap:
        # The derivative of the cap is 1 - (z / softcap)^2.
        gradient *= z.div_(options.softcap).square_().neg_().add_(1)
    return gradient


def zero_rows_(values: Tensor, is_selected: Tensor) -> Tensor:
    """Fill the selected rows with zeros, whatever they hold."""
    if values.is_cpu and values.dim() > 1:
        # This writes the selected rows alone. On an accelerator it would wait to count them.
        values[is_selected.nonzero(as_tuple=True)] = 0
        return values
    return values.masked_fill_(is_selected.unsqueeze(-1), 0)


def stats_then_gradient(
    backend: Backend, rows: Rows, factor: Tensor, options: LossOptions
) -> Tensor:
    """Do the work of ``row_stats_and_gradient`` with two reads of the logits."""
    stats = backend.row_stats(rows, options)
    labels = labels_in(rows.target)
    _, _, saved = backend.finish_rows(stats[None], labels, rows.weight, rows.total_classes, options)
    backend.row_gradient(rows.logits, rows, saved, factor, options)
    return stats


class ReferenceBackend(ReferenceBulk, ReferenceTokens):
    """The ``Backend`` for a device that has no native kernels."""

    name = "reference"

    def row_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        logits = rows.logits
        stats = logits.new_zeros(
            (*logits.shape[:-1], STATS_WIDTH), dtype=compute_dtype_for(logits.dtype)
        )
        if logits.shape[-1] == 0:
            stats[..., 0] = -math.inf  # the maximum of no values
        else:
            for index, part in slices_of(rows, slice_elements(rows.logits)):
                stats[index] = _stats_of_slice(part, options)
        return stats.view(-1, STATS_WIDTH)

    def finish_rows(
        self,
        stats: Tensor,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        merged = formulas.merge([formulas.RowStats(*part.unbind(-1)) for part in stats.unbind()])
        if labels is not None:
            labels = labels.view(-1)
        loss, divisor = formulas.finish(merged, labels, weight, classes, options)
        return loss, divisor, _saved_rows(merged, labels, classes, options)

    def row_gradient(
        self, out: Tensor, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if not out.numel():
            return
        row_shape = out.shape[:-1]
        saved = saved.view(*row_shape, SAVED_WIDTH)
        factor = (factor * options.logit_scale).expand(math.prod(row_shape)).view(*row_shape, 1)
        for index, part in slices_of(rows, slice_elements(rows.logits)):
            gradient = _gradient_of_slice(part, saved[index], factor[index], options)
            if not part.target.is_floating_point():
                zero_rows_(gradient, part.target == options.ignore_index)
            out[index] = gradient

    def row_stats_and_gradient(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        return stats_then_gradient(self, rows, factor, options)

    def scale(self, values: Tensor, factor: Tensor) -> None:
        if values.is_cpu and factor == 1:
            return
        for index in row_slices(values):
            part = values[index]
            is_zero = part == 0
            # A factor with a dimension is not first rounded to a 16-bit dtype.
            part.mul_(factor.view(1)).masked_fill_(is_zero, 0)


REFERENCE = ReferenceBackend()
