"""The token statistics and the divergences in plain torch, for any device.

They take the logits in slices of whole rows, which bounds their temporaries. Only the results in
a row of statistics are filled in, since the gradient starts again from the logits.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pydevsync._backends import token_formulas
from pydevsync._backends.formulas import sum_in_order
from pydevsync._backends.interface import (
    DIVERGENCE_WIDTH,
    TOKEN_FACTORS,
    TOKEN_FIELDS,
    TOKEN_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._backends.slices import Index, slice_elements, slices_of
from pydevsync._backends.token_formulas import Softmax

# The formulas hold many more temporaries than those of cross-entropy do.
_SLICE_DIVISOR = 8

# Takes the student's softmax, the rows, their factors and the options.
_GradientForZ = Callable[[Softmax, Rows, Tensor, LossOptions], Tensor]


def _slices(rows: Rows) -> Iterator[tuple[Index, Rows]]:
    return slices_of(rows, slice_elements(rows.logits) // _SLICE_DIVISOR)


def _new_stats(rows: Rows, width: int) -> Tensor:
    logits = rows.logits
    return logits.new_zeros((*logits.shape[:-1], width), dtype=compute_dtype_for(logits.dtype))


def _token_gradient(softmax: Softmax, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
    """Return the gradient for z. TokenGradient in csrc/common/token_statistics.h explains it."""
    factor = factor * token_formulas.one_or_nan(rows, options)
    # The incoming gradient of each statistic, in the order of TOKEN_FIELDS.
    grad_label, grad_entropy, grad_logsumexp, grad_mean, grad_squares = factor.split(1, -1)
    top_probability = 1 / (1 + softmax.rest)
    squares = token_formulas.sum_of_squares(softmax)
    from_others = (
        grad_logsumexp + grad_entropy * token_formulas.weighted_depth(softmax) * top_probability
    )
    per_exp = 2 * grad_squares / (1 + squares)

    # First every class but the top one, for which ``softmax.others`` is 0.
    gradient = token_formulas.clamp_depth(softmax.below).mul_(-grad_entropy * top_probability)
    gradient.add_((from_others - grad_label - 2 * grad_squares) * top_probability)
    gradient.addcmul_(softmax.others, per_exp).mul_(softmax.others)
    labels = token_formulas.label_indices(rows)
    gradient.scatter_(-1, labels, gradient.gather(-1, labels) + grad_label)

    # The top class has a formula of its own, which subtracts no two numbers near 1.
    from_label = grad_label * softmax.rest.where(labels == softmax.top, -1)
    at_top = (from_label + from_others + per_exp * (softmax.rest - squares)) * top_probability
    return gradient.scatter_(-1, softmax.top, at_top).add_(grad_mean / gradient.shape[-1])


def _divergence_gradient(
    student: Softmax, rows: Rows, factor: Tensor, options: LossOptions
) -> Tensor:
    """Return the gradient for z. csrc/common/divergence.h gives the formulas."""
    teacher = token_formulas.teacher_softmax(rows, options)
    if options.beta == 0:
        pair = token_formulas.compare(student, teacher)
        difference = pair.larger * pair.log_smaller_ratio.expm1()
        return torch.where(pair.is_student_larger, -difference, difference).mul_(factor)
    if options.beta == 1:
        p, log_ratios = token_formulas.kl_factors(student, teacher)
    else:
        mixture = token_formulas.mix(token_formulas.compare(student, teacher), options.beta)
        p = mixture.p
        log_ratios = mixture.log_p_over_m
        factor = factor * (1 - options.beta)
    center = sum_in_order(p * log_ratios).unsqueeze(-1)
    return (p * (log_ratios - center)).where(p != 0, 0).mul_(factor)


def _write_gradient(
    out: Tensor,
    rows: Rows,
    factor: Tensor,
    gradient_for_z: _GradientForZ,
    options: LossOptions,
) -> None:
    """Write the gradient for the logits to ``out``, by taking that for z back through the cap.

    ``factor`` has the shape of the rows, and one more dimension.
    """
    factor = factor * options.logit_scale
    for index, part in _slices(rows):
        softmax = token_formulas.student_softmax(part, options)
        gradient = gradient_for_z(softmax, part, factor[index], options)
        if options.softcap:
            gradient *= 1 - (softmax.z / options.softcap).square()
        out[index] = gradient.where(token_formulas.is_counted(part, options), 0)


class ReferenceTokens:
    """The part of the reference back end that computes the token statistics and divergences."""

    def token_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        stats = _new_stats(rows, TOKEN_WIDTH)
        for index, part in _slices(rows):
            softmax = token_formulas.student_softmax(part, options)
            statistics = token_formulas.token_statistics(softmax, part, TOKEN_FIELDS, options)
            columns = [statistics[name].to(stats.dtype) for name in TOKEN_FIELDS]
            stats[index][..., : len(columns)] = torch.stack(columns, -1)
        return stats.view(-1, TOKEN_WIDTH)

    def token_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        factor = factor.view(*out.shape[:-1], TOKEN_FACTORS)
        _write_gradient(out, rows, factor, _token_gradient, options)

    def divergence_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        stats = _new_stats(rows, DIVERGENCE_WIDTH)
        for index, part in _slices(rows):
            stats[index][..., 0] = token_formulas.divergence(part, options)
        return stats.view(-1, DIVERGENCE_WIDTH)

    def divergence_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        row_shape = out.shape[:-1]
        factor = factor.expand(math.prod(row_shape)).view(*row_shape, 1)
        _write_gradient(out, rows, factor, _divergence_gradient, options)
