"""The back ends' cross-entropy as torch operators. ``ops.py`` explains why.

An operator takes the fields of a ``Rows`` as five operands.
"""

import torch
from torch import Tensor

from pydevsync._backends import backend_for
from pydevsync._backends.interface import SAVED_WIDTH, STATS_WIDTH, LossOptions, Rows
from pydevsync._loss import ops
from pydevsync._loss.buffers import prepare_buffer

# The fields of LossOptions that the kernels read for each row.
ROW_OPTIONS = ("ignore_index", "label_smoothing", "logit_scale", "softcap")
_TARGET_OPERANDS = "Tensor target, Tensor? weight, SymInt first_class, SymInt total_classes"


def _row_stats(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    first_class: int,
    total_classes: int,
    *,
    options: LossOptions,
) -> Tensor:
    rows = Rows(logits, target, weight, first_class, total_classes)
    return backend_for(logits.device).row_stats(rows, options)


row_stats = ops.define(
    "row_stats",
    operands=f"Tensor logits, {_TARGET_OPERANDS}",
    fields=ROW_OPTIONS,
    results="Tensor",
    kernel=_row_stats,
    fake=lambda logits, *others, options: ops.new_stats(logits, STATS_WIDTH),
)


def _finish_rows(
    stats: Tensor, labels: Tensor | None, weight: Tensor | None, classes: int, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    return backend_for(stats.device).finish_rows(stats, labels, weight, classes, options)


def _fake_finish_rows(
    stats: Tensor, labels: Tensor | None, weight: Tensor | None, classes: int, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    rows = stats.shape[1]
    loss = stats.new_empty((rows,) if options.reduction == "none" else ())
    divisor = stats.new_empty(())
    saved = stats.new_empty((rows, SAVED_WIDTH))
    return loss, divisor, saved


finish_rows = ops.define(
    "finish_rows",
    operands="Tensor stats, Tensor? labels, Tensor? weight, SymInt classes",
    fields=("ignore_index", "z_loss", "reduction"),
    results="(Tensor, Tensor, Tensor)",
    kernel=_finish_rows,
    fake=_fake_finish_rows,
)


def _logits_gradient(
    saved: Tensor,
    factor: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    first_class: int,
    total_classes: int,
    *,
    options: LossOptions,
) -> Tensor:
    rows = Rows(logits, target, weight, first_class, total_classes)
    out = prepare_buffer(torch.empty_like(logits))
    backend_for(out.device).row_gradient(out, rows, saved, factor, options)
    return out


logits_gradient = ops.define(
    "logits_gradient",
    operands=f"Tensor saved, Tensor factor, Tensor logits, {_TARGET_OPERANDS}",
    fields=ROW_OPTIONS,
    results="Tensor",
    kernel=_logits_gradient,
    fake=lambda saved, factor, logits, *others, options: torch.empty_like(logits),
)

# The rest write over the logits. Like any raw write, they leave the version to the caller.


def _logits_gradient_(
    saved: Tensor,
    factor: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    first_class: int,
    total_classes: int,
    *,
    options: LossOptions,
) -> None:
    rows = Rows(logits, target, weight, first_class, total_classes)
    backend_for(logits.device).row_gradient(logits, rows, saved, factor, options)


logits_gradient_ = ops.define(
    "logits_gradient_",
    operands=f"Tensor saved, Tensor factor, Tensor(a!) logits, {_TARGET_OPERANDS}",
    fields=ROW_OPTIONS,
    results="()",
    kernel=_logits_gradient_,
    fake=lambda *operands, options: None,
)


def _stats_and_gradient_(
    factor: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    first_class: int,
    total_classes: int,
    *,
    options: LossOptions,
) -> Tensor:
    rows = Rows(logits, target, weight, first_class, total_classes)
    return backend_for(logits.device).row_stats_and_gradient(rows, factor, options)


stats_and_gradient_ = ops.define(
    "stats_and_gradient_",
    operands=f"Tensor factor, Tensor(a!) logits, {_TARGET_OPERANDS}",
    fields=(*ROW_OPTIONS, "z_loss"),
    results="Tensor",
    kernel=_stats_and_gradient_,
    fake=lambda factor, logits, *others, options: ops.new_stats(logits, STATS_WIDTH),
)
