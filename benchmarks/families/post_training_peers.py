"""The token statistics and divergences of torch, TRL and Liger. Each returns the loss to time."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The weight of the entropy in a loss that takes both statistics.
ENTROPY_BONUS = 0.01
# What TRL's trainers pass for the classes in a tile.
_TRL_TILE_CLASSES = 32_768


class Head(NamedTuple):
    """The input and the weight of a language model's last linear layer."""

    features: Tensor
    weight: Tensor


def policy_loss(log_prob: Tensor, entropy: Tensor) -> Tensor:
    """Return a loss whose gradient passes through both statistics of every token."""
    return -(log_prob + ENTROPY_BONUS * entropy).mean()


def eager_policy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    log_prob = log_p.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    entropy = -(log_p.exp() * log_p).sum(-1)
    return policy_loss(log_prob, entropy)


def eager_divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """Return the forward KL for a ``beta`` of 0, the reverse KL for 1, and else the JSD."""

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        """Return KL(a || b), whose operands ``F.kl_div`` takes in the other order."""
        return F.kl_div(log_b, log_a, log_target=True, reduction="batchmean")

    log_student = F.log_softmax(logits, -1, dtype=torch.float32)
    log_teacher = F.log_softmax(teacher_logits, -1, dtype=torch.float32)
    if beta == 0:
        return kl(log_teacher, log_student)
    if beta == 1:
        return kl(log_student, log_teacher)
    log_mixture = torch.logaddexp(log_teacher + math.log(beta), log_student + math.log(1 - beta))
    return beta * kl(log_teacher, log_mixture) + (1 - beta) * kl(log_student, log_mixture)


def trl_policy_loss(head: Head, labels: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    # An autograd function takes no keywords, so these are passed in their order.
    arguments = {
        "hidden": head.features,
        "weight": head.weight,
        "bias": None,
        "targets": labels,
        "temperature": 1.0,
        "chunk_size": _TRL_TILE_CLASSES,
        "final_logit_softcapping": None,
        "logit_scale": 1.0,
        "outputs": ("entropy",),
        "support_ids": None,
        "score_ids": None,
    }
    log_prob, entropy, *_ = ChunkedLogProbFunction.apply(*arguments.values())
    return policy_loss(log_prob, entropy)


def trl_divergence(student: Head, teacher: Head, beta: float) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    # An autograd function takes no keywords, so these are passed in their order.
    arguments = {
        "student_hidden": student.features,
        "student_weight": student.weight,
        "student_bias": None,
        "teacher_hidden": teacher.features,
        "teacher_weight": teacher.weight,
        "teacher_bias": None,
        "beta": beta,
        "temperature": 1.0,
        "student_logit_scale": 1.0,
        "student_final_logit_softcapping": None,
        "teacher_logit_scale": 1.0,
        "teacher_final_logit_softcapping": None,
    }
    losses, _entropy = ChunkedDivergenceFunction.apply(*arguments.values())
    return losses.mean()


def liger_divergence(student: Head, teacher: Head, beta: float) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(*student, *teacher, jsd_beta=beta)
