"""The token statistics and divergences of torch, TRL and Liger. Each returns the loss to time."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The weight of the entropy in a loss that takes both statistics.
ENTROPY_BONUS = 0.01
# What TRL's trainers pass for the classes in a tile.
_TRL_TILE_CLASSES = 32_768


def policy_loss(log_prob: Tensor, entropy: Tensor) -> Tensor:
    return -(log_prob + ENTROPY_BONUS * entropy).mean()


def eager_policy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    log_prob = log_p.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    return policy_loss(log_prob, -(log_p.exp() * log_p).sum(-1))


def eager_divergence(logits: Tensor, teacher: Tensor, beta: float) -> Tensor:
    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return F.kl_div(log_b, log_a, log_target=True, reduction="batchmean")

    log_p = F.log_softmax(logits, -1, dtype=torch.float32)
    log_q = F.log_softmax(teacher, -1, dtype=torch.float32)
    if beta == 0:
        return kl(log_q, log_p)
    if beta == 1:
        return kl(log_p, log_q)
    log_m = torch.logaddexp(log_q + math.log(beta), log_p + math.log(1 - beta))
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


def trl_policy_loss(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    arguments = features, weight, None, labels, 1.0, _TRL_TILE_CLASSES, None, 1.0, ("entropy",)
    log_prob, entropy, *_ = ChunkedLogProbFunction.apply(*arguments, None, None)
    return policy_loss(log_prob, entropy)


def trl_divergence(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    heads = features, weight, None, teacher_features, teacher_weight, None
    return ChunkedDivergenceFunction.apply(*heads, beta, 1.0, 1.0, None, 1.0, None)[0].mean()


def liger_divergence(
    features: Tensor, weight: Tensor, teacher_features: Tensor, teacher_weight: Tensor, beta: float
) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(features, weight, teacher_features, teacher_weight, jsd_beta=beta)
