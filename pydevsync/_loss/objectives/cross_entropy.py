"""The objective of all the cross-entropy losses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import formulas
from pydevsync._backends.interface import STATS_WIDTH, LossOptions, Rows, labels_in
from pydevsync._loss import cross_entropy_ops, torch_loss
from pydevsync._loss.objectives.objective import BlockResult, KernelObjective
from pydevsync._loss.validation import LogitsInfo, check_target
from pydevsync._transport.links import move


def _flatten(rows: Rows) -> tuple[Tensor, Tensor, Tensor | None, int, int]:
    """Return the rows in the form that the operators take."""
    return rows.logits, rows.target, rows.weight, rows.first_class, rows.total_classes


class CrossEntropy(KernelObjective):
    """Cross-entropy against labels or probabilities. Its one output is the loss."""

    name = "cross_entropy"
    stats_width = STATS_WIDTH

    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        check_target(target, logits, options)

    def default_dtype(self, loss_dtype: torch.dtype) -> torch.dtype:
        return loss_dtype

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return cross_entropy_ops.row_stats(*_flatten(rows), options=options)

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[BlockResult, Tensor]:
        labels = labels_in(target)
        loss, divisor, saved = cross_entropy_ops.finish_rows(
            stats, labels, weight, classes, options=options
        )
        return BlockResult((loss,), divisor), saved

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        return cross_entropy_ops.logits_gradient(saved, factor, *_flatten(rows), options=options)

    def gradient_over_logits(
        self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> Tensor:
        cross_entropy_ops.logits_gradient_(saved, factor, *_flatten(rows), options=options)
        torch.autograd.graph.increment_version(rows.logits)
        return rows.logits.detach()

    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        assert out is rows.logits
        return cross_entropy_ops.stats_and_gradient_(factor, *_flatten(rows), options=options)

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> BlockResult:
        first = slices[0]
        slice_stats = []
        for rows in slices:
            stats = formulas.row_stats(rows, options)
            moved = [move(statistic, first.logits.device) for statistic in stats]
            slice_stats.append(formulas.RowStats(*moved))
        labels = labels_in(first.target)
        merged = formulas.merge(slice_stats)
        loss, divisor = formulas.finish(merged, labels, weight, first.total_classes, options)
        return BlockResult((loss,), divisor)

    def try_torch_loss(
        self, rows: Rows, output_dtype: torch.dtype, options: LossOptions
    ) -> BlockResult | None:
        if not torch_loss.serves(rows, options):
            return None
        losses = torch_loss.row_losses(rows, output_dtype, options)
        loss, divisor = formulas.reduce_losses(losses, labels_in(rows.target), rows.weight, options)
        return BlockResult((loss,), divisor)
