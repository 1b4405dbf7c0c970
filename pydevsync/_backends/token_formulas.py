"""The mathematics of csrc/common/token_statistics.h and divergence.h in torch operations.

As in formulas.py, they can be differentiated any number of times, and never make the host wait.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends.formulas import below_maximum, sum_in_order, transform
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for

# kDeepest in csrc/common/tokens.h.
DEEPEST = 10_000.0


class Softmax(NamedTuple):
    """The softmax of each row. Each field has a last dimension, of the classes or of 1."""

    z: Tensor
    max: Tensor
    top: Tensor  # the first class that holds the maximum
    below: Tensor  # z less its maximum
    others: Tensor  # the exponentials of that, with 0 at the top class
    rest: Tensor  # their sum, or NaN for a row that has no finite maximum

    def log_sum(self) -> Tensor:
        return self.rest.log1p()


class Pair(NamedTuple):
    """A student's probabilities p and a teacher's q, by the larger and their ratio."""

    student_leads: Tensor
    larger: Tensor
    log_smaller_ratio: Tensor


class Mixed(NamedTuple):
    """The probabilities, and their log ratios to the mixture M."""

    p: Tensor
    q: Tensor
    log_p_over_m: Tensor
    log_q_over_m: Tensor


def not_too_deep(below: Tensor) -> Tensor:
    """Limit differences from the maximum, so that a probability of 0 times one makes no NaN."""
    return below.clamp(min=-DEEPEST)


def is_counted(rows: Rows, options: LossOptions) -> Tensor:
    """Return whether each row counts, with a last dimension of 1."""
    return rows.target.unsqueeze(-1) != options.ignore_index


def _softmax(logits: Tensor, counted: Tensor, options: LossOptions) -> Softmax:
    z = transform(logits.where(counted, 0), options)
    maximum, top, below = below_maximum(z)
    maximum = maximum.unsqueeze(-1)
    others = below.exp().scatter(-1, top, 0)
    rest = sum_in_order(others).unsqueeze(-1) + (maximum - maximum).detach()
    return Softmax(z, maximum, top, below, others, rest)


def student_softmax(rows: Rows, options: LossOptions) -> Softmax:
    """Return the softmax of the logits. An ignored row counts as a row of zeros."""
    return _softmax(rows.logits, is_counted(rows, options), options)


def teacher_softmax(rows: Rows, options: LossOptions) -> Softmax:
    """Return the softmax of the teacher's logits, in the student's wide dtype."""
    assert rows.teacher is not None
    logits = rows.teacher.to(compute_dtype_for(rows.logits.dtype))
    own = LossOptions(logit_scale=options.teacher_logit_scale, softcap=options.teacher_softcap)
    return _softmax(logits, is_counted(rows, options), own)


def depth_of(softmax: Softmax) -> Tensor:
    return sum_in_order(softmax.others * not_too_deep(softmax.below)).unsqueeze(-1)


def squares_of(softmax: Softmax) -> Tensor:
    return sum_in_order(softmax.others.square()).unsqueeze(-1)


def label_poison(rows: Rows, options: LossOptions) -> Tensor:
    """Return 1 for each row, but NaN where its label is neither a class nor ignored."""
    labels = rows.target.unsqueeze(-1)
    is_class = (labels >= 0) & (labels < rows.logits.shape[-1])
    ones = torch.ones_like(labels, dtype=compute_dtype_for(rows.logits.dtype))
    return ones.where(is_class | ~is_counted(rows, options), math.nan)


def label_places(rows: Rows) -> Tensor:
    """Return the labels as indices that are safe to use, with a last dimension of 1."""
    return rows.target.unsqueeze(-1).clamp(0, rows.logits.shape[-1] - 1)


def token_statistics(
    softmax: Softmax, rows: Rows, fields: Collection[str], options: LossOptions
) -> dict[str, Tensor]:
    """Return the statistics that are asked for, shaped like the rows."""
    log_sum = softmax.log_sum()
    found = {}
    if "log_prob" in fields:
        found["log_prob"] = softmax.below.gather(-1, label_places(rows)) - log_sum
    if "entropy" in fields:
        found["entropy"] = log_sum - depth_of(softmax) / (1 + softmax.rest)
    if "logsumexp" in fields:
        found["logsumexp"] = softmax.max + log_sum
    if "mean_logit" in fields:
        found["mean_logit"] = sum_in_order(softmax.z / softmax.z.shape[-1]).unsqueeze(-1)
    if "log_sum_squares" in fields:
        found["log_sum_squares"] = squares_of(softmax).log1p() - 2 * log_sum
    poison = label_poison(rows, options)
    found = {name: value * poison for name, value in found.items()}
    if "argmax" in fields:
        found["argmax"] = softmax.top
    counted = is_counted(rows, options)
    return {name: value.where(counted, 0).squeeze(-1) for name, value in found.items()}


def kl_terms(first: Softmax, second: Softmax) -> tuple[Tensor, Tensor]:
    """Return the first's probabilities, and their log ratios to the second's, or 0 beside a 0."""
    probabilities = (first.below - first.log_sum()).exp()
    differences = (first.below - second.below).where(probabilities != 0, 0)
    return probabilities, differences - (first.log_sum() - second.log_sum())


def pair_of(student: Softmax, teacher: Softmax) -> Pair:
    student_below = not_too_deep(student.below)
    teacher_below = not_too_deep(teacher.below)
    log_ratio = (student_below - teacher_below) - (student.log_sum() - teacher.log_sum())
    student_leads = log_ratio > 0
    log_larger = torch.where(
        student_leads, student_below - student.log_sum(), teacher_below - teacher.log_sum()
    )
    return Pair(student_leads, log_larger.exp(), torch.where(student_leads, -log_ratio, log_ratio))


def mixed_of(pair: Pair, beta: float) -> Mixed:
    leads = pair.student_leads
    student_weight = pair.larger.new_full((), 1 - beta)
    teacher_weight = pair.larger.new_full((), beta)
    larger_weight = torch.where(leads, student_weight, teacher_weight)
    smaller_weight = torch.where(leads, teacher_weight, student_weight)
    ratio = pair.log_smaller_ratio.exp()
    excess = smaller_weight * pair.log_smaller_ratio.expm1()
    total = (larger_weight + smaller_weight * ratio).clamp(min=torch.finfo(ratio.dtype).tiny)
    # Each way keeps the digits that the other would lose.
    log_m_over_larger = torch.where(excess > -0.5, excess.clamp(min=-0.75).log1p(), total.log())
    smaller = pair.larger * ratio
    return Mixed(
        p=torch.where(leads, pair.larger, smaller),
        q=torch.where(leads, smaller, pair.larger),
        log_p_over_m=torch.where(leads, 0, pair.log_smaller_ratio) - log_m_over_larger,
        log_q_over_m=torch.where(leads, pair.log_smaller_ratio, 0) - log_m_over_larger,
    )


def divergence(rows: Rows, options: LossOptions) -> Tensor:
    """Return the divergence of each row, shaped like the rows."""
    student = student_softmax(rows, options)
    teacher = teacher_softmax(rows, options)
    beta = options.beta
    if beta in (0, 1):
        first, second = (student, teacher) if beta == 1 else (teacher, student)
        probabilities, log_ratios = kl_terms(first, second)
        terms = probabilities * log_ratios
    else:
        mixed = mixed_of(pair_of(student, teacher), beta)
        terms = beta * mixed.q * mixed.log_q_over_m + (1 - beta) * mixed.p * mixed.log_p_over_m
    values = sum_in_order(terms)
    # Rounding can leave a value just below zero. Raising it must not change its gradient.
    values = values - values.detach().clamp(max=0)
    return values.where(rows.target != options.ignore_index, 0)
