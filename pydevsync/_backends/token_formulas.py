"""The mathematics of csrc/common/token_statistics.h and divergence.h in torch operations.

As in formulas.py, they can be differentiated any number of times, and never make the host wait.
The *depth* of a class is how far its z is below the row's maximum. In a divergence, p is the
student's probabilities, q the teacher's, and m their mixture ``beta * q + (1 - beta) * p``.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends.formulas import below_maximum, sum_in_order, transform
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for

# kDeepest in csrc/common/tokens.h. At this depth the probability is 0 in every dtype.
_MAX_DEPTH = 10_000.0


class Softmax(NamedTuple):
    """The softmax of each row. Each field has a last dimension, of the classes or of 1."""

    z: Tensor  # the logits after the scale and the soft cap
    max: Tensor
    top: Tensor  # the first class that holds the maximum
    below: Tensor  # z less its maximum
    others: Tensor  # the exponentials of that, with 0 at the top class
    rest: Tensor  # their sum, or NaN for a row that has no finite maximum

    def log_sum(self) -> Tensor:
        """Return the logarithm of the sum of ``exp(below)``."""
        return self.rest.log1p()


class Pair(NamedTuple):
    """The probabilities p and q of each class, in a form that keeps the digits of their ratio."""

    is_student_larger: Tensor
    larger: Tensor  # max(p, q)
    log_smaller_ratio: Tensor  # log(min(p, q) / max(p, q))


class Mixture(NamedTuple):
    """The probabilities p and q of each class, and their log ratios to the mixture m."""

    p: Tensor
    q: Tensor
    log_p_over_m: Tensor
    log_q_over_m: Tensor


def clamp_depth(below: Tensor) -> Tensor:
    """Limit differences from the maximum, so that a probability of 0 times one makes no NaN."""
    return below.clamp(min=-_MAX_DEPTH)


def is_counted(rows: Rows, options: LossOptions) -> Tensor:
    """Return whether each row counts, with a last dimension of 1."""
    return rows.target.unsqueeze(-1) != options.ignore_index


def _softmax(logits: Tensor, counted: Tensor, options: LossOptions) -> Softmax:
    z = transform(logits.where(counted, 0), options)
    maximum, top, below = below_maximum(z)
    maximum = maximum.unsqueeze(-1)
    others = below.exp().scatter(-1, top, 0)
    zero_or_nan = (maximum - maximum).detach()
    rest = sum_in_order(others).unsqueeze(-1) + zero_or_nan
    return Softmax(z, maximum, top, below, others, rest)


def student_softmax(rows: Rows, options: LossOptions) -> Softmax:
    """Return the softmax of the logits. An ignored row counts as a row of zeros."""
    return _softmax(rows.logits, is_counted(rows, options), options)


def teacher_softmax(rows: Rows, options: LossOptions) -> Softmax:
    """Return the softmax of the teacher's logits, in the student's compute dtype."""
    assert rows.teacher is not None
    logits = rows.teacher.to(compute_dtype_for(rows.logits.dtype))
    teacher_options = LossOptions(
        logit_scale=options.teacher_logit_scale, softcap=options.teacher_softcap
    )
    return _softmax(logits, is_counted(rows, options), teacher_options)


def weighted_depth(softmax: Softmax) -> Tensor:
    """Return the sum of ``exp(below) * below`` for each row, which is never positive."""
    return sum_in_order(softmax.others * clamp_depth(softmax.below)).unsqueeze(-1)


def sum_of_squares(softmax: Softmax) -> Tensor:
    """Return the sum of ``exp(below) ** 2`` for each row, without the top class."""
    return sum_in_order(softmax.others.square()).unsqueeze(-1)


def one_or_nan(rows: Rows, options: LossOptions) -> Tensor:
    """Return 1 for each row, but NaN where its label is neither a class nor ignored."""
    labels = rows.target.unsqueeze(-1)
    is_class = (labels >= 0) & (labels < rows.logits.shape[-1])
    ones = torch.ones_like(labels, dtype=compute_dtype_for(rows.logits.dtype))
    return ones.where(is_class | ~is_counted(rows, options), math.nan)


def label_indices(rows: Rows) -> Tensor:
    """Return the labels as indices that are safe to use, with a last dimension of 1."""
    return rows.target.unsqueeze(-1).clamp(0, rows.logits.shape[-1] - 1)


def token_statistics(
    softmax: Softmax, rows: Rows, fields: Collection[str], options: LossOptions
) -> dict[str, Tensor]:
    """Return the statistics that are asked for, shaped like the rows."""
    log_sum = softmax.log_sum()
    statistics = {}
    if "log_prob" in fields:
        statistics["log_prob"] = softmax.below.gather(-1, label_indices(rows)) - log_sum
    if "entropy" in fields:
        statistics["entropy"] = log_sum - weighted_depth(softmax) / (1 + softmax.rest)
    if "logsumexp" in fields:
        statistics["logsumexp"] = softmax.max + log_sum
    if "mean_logit" in fields:
        statistics["mean_logit"] = sum_in_order(softmax.z / softmax.z.shape[-1]).unsqueeze(-1)
    if "log_sum_squares" in fields:
        statistics["log_sum_squares"] = sum_of_squares(softmax).log1p() - 2 * log_sum
    validity = one_or_nan(rows, options)
    statistics = {name: value * validity for name, value in statistics.items()}
    if "argmax" in fields:
        statistics["argmax"] = softmax.top
    counted = is_counted(rows, options)
    return {name: value.where(counted, 0).squeeze(-1) for name, value in statistics.items()}


def kl_factors(first: Softmax, second: Softmax) -> tuple[Tensor, Tensor]:
    """Return the two factors of each term of KL(first || second).

    They are the first's probabilities, and their log ratios to the second's. Where a probability is
    0, its log ratio is kept finite, so that their product is 0.
    """
    probabilities = (first.below - first.log_sum()).exp()
    differences = (first.below - second.below).where(probabilities != 0, 0)
    return probabilities, differences - (first.log_sum() - second.log_sum())


def compare(student: Softmax, teacher: Softmax) -> Pair:
    """Find the larger of the two probabilities of each class, and their ratio."""
    student_below = clamp_depth(student.below)
    teacher_below = clamp_depth(teacher.below)
    log_ratio = (student_below - teacher_below) - (student.log_sum() - teacher.log_sum())
    is_student_larger = log_ratio > 0
    log_larger = torch.where(
        is_student_larger, student_below - student.log_sum(), teacher_below - teacher.log_sum()
    )
    return Pair(
        is_student_larger=is_student_larger,
        larger=log_larger.exp(),
        log_smaller_ratio=torch.where(is_student_larger, -log_ratio, log_ratio),
    )


def mix(pair: Pair, beta: float) -> Mixture:
    """Compare both probabilities of each class with their mixture."""
    is_student_larger = pair.is_student_larger
    student_weight = pair.larger.new_full((), 1 - beta)
    teacher_weight = pair.larger.new_full((), beta)
    larger_weight = torch.where(is_student_larger, student_weight, teacher_weight)
    smaller_weight = torch.where(is_student_larger, teacher_weight, student_weight)
    ratio = pair.log_smaller_ratio.exp()
    # ``total`` is m / larger, and ``excess`` is that less 1.
    excess = smaller_weight * pair.log_smaller_ratio.expm1()
    total = (larger_weight + smaller_weight * ratio).clamp(min=torch.finfo(ratio.dtype).tiny)
    # log1p keeps the digits of a total near 1, and log those of one near 0. The clamps keep the
    # branch that is not taken finite, since its NaN would still reach the gradient.
    log_m_over_larger = torch.where(excess > -0.5, excess.clamp(min=-0.75).log1p(), total.log())
    smaller = pair.larger * ratio
    return Mixture(
        p=torch.where(is_student_larger, pair.larger, smaller),
        q=torch.where(is_student_larger, smaller, pair.larger),
        log_p_over_m=torch.where(is_student_larger, 0, pair.log_smaller_ratio) - log_m_over_larger,
        log_q_over_m=torch.where(is_student_larger, pair.log_smaller_ratio, 0) - log_m_over_larger,
    )


def divergence(rows: Rows, options: LossOptions) -> Tensor:
    """Return the divergence of each row, shaped like the rows."""
    student = student_softmax(rows, options)
    teacher = teacher_softmax(rows, options)
    beta = options.beta
    if beta in (0, 1):
        first, second = (student, teacher) if beta == 1 else (teacher, student)
        probabilities, log_ratios = kl_factors(first, second)
        terms = probabilities * log_ratios
    else:
        mixture = mix(compare(student, teacher), beta)
        terms = (
            beta * mixture.q * mixture.log_q_over_m + (1 - beta) * mixture.p * mixture.log_p_over_m
        )
    values = sum_in_order(terms)
    # Rounding can leave a value just below zero. Raising it must not change its gradient.
    values = values - values.detach().clamp(max=0)
    return values.where(rows.target != options.ignore_index, 0)
