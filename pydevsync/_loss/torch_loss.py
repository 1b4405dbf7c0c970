"""Gives a cross-entropy to torch's own kernels, where they do it better than we could.

Without our kernels, torch's fused softmax beats any sequence of ordinary operators. And a tensor
subclass such as DTensor may know how to take torch's loss, and nothing else that is as good.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._backends.reference import REFERENCE, zero_rows_

# On the CPU, slices that stay in the cache overtake torch's loss at about this many logits.
_LARGEST_ON_CPU = 1 << 21


def _has_own_operators(logits: Tensor) -> bool:
    """Return whether the logits are of a subclass that carries out their operators itself."""
    if memory.is_dense(logits) or _torch_private.stands_for_plain(logits):
        return False
    return _torch_private.has_own_dispatch(logits)


def serves(rows: Rows, options: LossOptions) -> bool:
    """Return whether torch should take the loss of these whole rows."""
    logits = rows.logits
    if options.softcap or options.z_loss or options.logit_scale != 1 or logits.numel() == 0:
        return False
    if _has_own_operators(logits):
        return True
    if options.inplace or _torch_private.is_traced() or not memory.is_dense(logits):
        return False
    if logits.is_meta or backend_for(logits.device) is not REFERENCE:
        return False
    if rows.weight is not None and rows.weight.requires_grad:
        return False
    return not logits.is_cpu or logits.numel() <= _LARGEST_ON_CPU


def _call_torch(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Tensor:
    """Return the loss of each row, with the classes where torch can use them without a copy."""
    row_shape = logits.shape[:-1]
    has_probabilities = target.is_floating_point()
    if logits.dim() > 2 and logits.stride(-1) != 1:
        logits = logits.movedim(-1, 1)
        target = target.movedim(-1, 1) if has_probabilities else target
    elif logits.dim() > 2:
        logits = logits.flatten(0, -2)
        target = target.flatten(0, -2) if has_probabilities else target.flatten()
    losses = F.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=options.ignore_index,
        reduction="none",
        label_smoothing=options.label_smoothing,
    )
    return losses if losses.shape == row_shape else losses.reshape(row_shape)


def _losses_of_subclass(rows: Rows, options: LossOptions) -> Tensor:
    """Return the loss of each row of a tensor subclass, with ignored rows zeroed if possible."""
    logits = rows.logits
    target = rows.target
    # Under loss_parallel the labels may be of no subclass, and only torch's loss takes that mix.
    if not target.is_floating_point() and type(target) is type(logits):
        logits = logits.where(target.unsqueeze(-1) != options.ignore_index, 0)
    return _call_torch(logits, target, rows.weight, options)


def _losses_of_labels(rows: Rows, options: LossOptions) -> Tensor:
    """Return the loss of each row against its label, by our rules where torch's differ.

    A bad label gives NaN and no device assertion, and an ignored row gets no gradient.
    """
    labels = rows.target
    is_ignored = labels == options.ignore_index
    safe_labels = labels.where(is_ignored, labels.clamp(0, rows.total_classes - 1))
    logits = rows.logits.view_as(rows.logits)
    if logits.requires_grad:
        # The gradient is the softmax's own new tensor, so it may be changed in place.
        logits.register_hook(lambda grad: None if grad is None else zero_rows_(grad, is_ignored))
    losses = _call_torch(logits, safe_labels, rows.weight, options)
    one_or_nan = torch.ones_like(losses).masked_fill_(safe_labels != labels, math.nan)
    return losses * one_or_nan


def row_losses(rows: Rows, output_dtype: torch.dtype, options: LossOptions) -> Tensor:
    """Return the loss of each row in the compute dtype. It will be cast to ``output_dtype``."""
    logits = rows.logits
    compute_dtype = compute_dtype_for(logits.dtype)
    has_probabilities = rows.target.is_floating_point()
    # In 16 bits torch's CPU loss overflows, and on any device it takes no wider operand.
    if (
        logits.is_cpu
        or output_dtype != logits.dtype
        or has_probabilities
        or rows.weight is not None
    ):
        rows = rows._replace(logits=logits.to(compute_dtype))
    if has_probabilities:
        return _call_torch(rows.logits, rows.target.to(compute_dtype), rows.weight, options)
    if _has_own_operators(logits):
        return _losses_of_subclass(rows, options).to(compute_dtype)
    return _losses_of_labels(rows, options).to(compute_dtype)
