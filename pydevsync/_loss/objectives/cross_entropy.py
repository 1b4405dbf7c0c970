"""The objective of all the cross-entropy losses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import formulas
from pydevsync._backends.interface import STATS_WIDTH, LossOptions, Rows, labels_in
from pydevsync._loss import ops, torch_loss
from pydevsync._loss.objectives.objective import Objective, Outputs
from pydevsync._loss.validation import LogitsInfo, check_target
from pydevsync._transport.links import move


def _operands(rows: Rows) -> tuple[Tensor, Tensor, Tensor | None, int, int]:
    return rows.logits, rows.target, rows.weight, rows.first_class, rows.total_classes


class CrossEntropy(Objective):
    """Its one output is the loss."""

    name = "cross_entropy"
    stats_width = STATS_WIDTH

    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        check_target(target, logits, options)

    def default_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return ops.row_stats(*_operands(rows), options=options)

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Outputs, Tensor, Tensor]:
        labels = labels_in(target)
        loss, divisor, saved = ops.finish_rows(stats, labels, weight, classes, options=options)
        return (loss,), divisor, saved

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        return ops.logits_gradient(saved, factor, *_operands(rows), options=options)

    def gradient_over_logits(
        self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> Tensor:
        ops.logits_gradient_(saved, factor, *_operands(rows), options=options)
        torch.autograd.graph.increment_version(rows.logits)
        return rows.logits.detach()

    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        assert out is rows.logits
        return ops.stats_and_gradient_(factor, *_operands(rows), options=options)

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> tuple[Outputs, Tensor]:
        first = slices[0]
        parts = []
        for rows in slices:
            stats = formulas.row_stats(rows, options)
            parts.append(formulas.RowStats(*[move(each, first.logits.device) for each in stats]))
        labels = labels_in(first.target)
        merged = formulas.merge(parts)
        loss, divisor = formulas.finish(merged, labels, weight, first.total_classes, options)
        return (loss,), divisor

    def with_torch(
        self, rows: Rows, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Outputs, Tensor] | None:
        if not torch_loss.serves(rows, options):
            return None
        losses = torch_loss.row_losses(rows, dtype, options)
        loss, divisor = formulas.reduce_losses(losses, labels_in(rows.target), rows.weight, options)
        return (loss,), divisor
