"""The loss of logits that lie whole on one device, with their classes last."""

from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory, reference
from pydevsync._backends.interface import RowSpec
from pydevsync._loss import ops
from pydevsync._loss.operands import needs_formula


def labels_in(target: Tensor) -> Tensor | None:
    return None if target.is_floating_point() else target


def formula(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    spec: RowSpec,
    z_loss: float,
    reduction: str,
) -> tuple[Tensor, Tensor]:
    """``row_loss`` in ordinary torch operations."""
    stats = reference.stats_of(logits, target, weight, spec).unsqueeze(0)
    loss, divisor, _ = reference.REFERENCE.finish_rows(
        stats, labels_in(target), weight, spec.total_classes, spec.ignore_index, z_loss, reduction
    )
    return loss, divisor


def wants_target_gradient(target: Tensor, weight: Tensor | None) -> bool:
    """The kernels differentiate the logits only."""
    learned = target.requires_grad or (weight is not None and weight.requires_grad)
    return learned and torch.is_grad_enabled()


def within_rank(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """With no more dimensions than the kernels take."""
    if logits.dim() <= memory.MAX_ROW_DIMS + 1:
        return logits, target
    return logits.flatten(0, -2), target.flatten(0, -2) if target.is_floating_point() else target


def may_overwrite(logits: Tensor) -> bool:
    """Whether the gradient can take the logits' place, and any later use of them would raise."""
    return (
        not torch.compiler.is_compiling()
        and not _torch_private.has_saved_tensor_hooks()
        and memory.has_one_address_each(logits)
    )


def gradient(logits: Tensor, inplace: bool, *others: Any) -> Tensor:
    """``ops.row_gradient``, over the logits if ``inplace``."""
    if not inplace:
        return ops.row_gradient(logits, *others)
    ops.row_gradient_(logits, *others)
    torch.autograd.graph.increment_version(logits)
    return logits.detach()


def _forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    spec: RowSpec,
    z_loss: float,
    reduction: str,
) -> tuple[Tensor, Tensor, Tensor]:
    stats = ops.row_stats(logits, target, weight, *spec).unsqueeze(0)
    return ops.finish_rows(
        stats, labels_in(target), weight, spec.total_classes, spec.ignore_index, z_loss, reduction
    )


class _RowLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        spec: RowSpec,
        z_loss: float,
        reduction: str,
        inplace: bool,
    ) -> tuple[Tensor, Tensor]:
        loss, divisor, saved = _forward(logits, target, weight, spec, z_loss, reduction)
        ctx.save_for_backward(logits, target, weight, saved, divisor)
        ctx.mark_non_differentiable(divisor)
        ctx.set_materialize_grads(False)
        ctx.spec, ctx.z_loss, ctx.reduction, ctx.inplace = spec, z_loss, reduction, inplace
        return loss, divisor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, target, weight, saved, divisor = ctx.saved_tensors
        if upstream is None:
            result = None
        elif torch.is_grad_enabled():
            loss, _ = formula(logits, target, weight, ctx.spec, ctx.z_loss, ctx.reduction)
            (result,) = torch.autograd.grad(loss, logits, upstream, create_graph=True)
        else:
            divisor = divisor if ctx.reduction == "mean" else None
            result = gradient(
                logits, ctx.inplace, target, weight, saved, upstream, divisor, *ctx.spec
            )
        return result, None, None, None, None, None, None


def row_loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    spec: RowSpec,
    z_loss: float,
    reduction: str,
    inplace: bool,
) -> tuple[Tensor, Tensor]:
    """The loss, flat if not reduced, and the mean's divisor; both of the wide dtype.

    The operands are checked, on one device, and as ``Backend`` describes them.
    """
    logits, target = within_rank(logits, target)
    if needs_formula(logits, target, weight) or wants_target_gradient(target, weight):
        return formula(logits, target, weight, spec, z_loss, reduction)
    if logits.requires_grad and torch.is_grad_enabled():
        inplace = inplace and may_overwrite(logits)
        return _RowLoss.apply(logits, target, weight, spec, z_loss, reduction, inplace)
    return _forward(logits, target, weight, spec, z_loss, reduction)[:2]


def total_of(parts: list[Tensor], reduction: str) -> Tensor:
    """Each part is the sum of some rows' losses, and its divisor."""
    sums, divisors = torch.stack(parts).unbind(1)
    return sums.sum() / divisors.sum() if reduction == "mean" else sums.sum()
