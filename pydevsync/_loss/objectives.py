"""The mathematics of a row: what a loss computes from logits, wherever they come from."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from pydevsync._backends import formulas
from pydevsync._backends.interface import STATS_WIDTH, LossOptions, Rows, labels_in
from pydevsync._loss import ops, torch_loss
from pydevsync._transport.links import move

Outputs = tuple[Tensor, ...]


class Objective(Protocol):
    """Reduces each row to a few statistics, finishes them to outputs, and differentiates those.

    All results but the gradient have the wide dtype.

    Attributes:
        name: Stands for the objective among the arguments of an operator.
        stats_width: How many statistics a row has.
    """

    name: str
    stats_width: int

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        """Return (rows, stats_width) numbers, from some or all of the classes."""

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Outputs, Tensor, Tensor]:
        """Return the outputs, the mean's divisor, and what ``gradient`` needs of each row.

        ``stats`` has a first dimension for the slices of the classes.
        """

    def factor(
        self, grad_outputs: Sequence[Tensor], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return what the gradient of each row is multiplied by, in the form the kernels take."""

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        """Return the gradient of the logits."""

    def gradient_(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> None:
        """Write the gradient over the logits."""

    def stats_and_gradient_(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        """Return the statistics of whole rows, and write the gradient over the logits."""

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> tuple[Outputs, Tensor]:
        """Return the outputs and the divisor in differentiable torch operations.

        The slices of the classes may be on any devices. ``weight`` is on the first one's.
        """

    def with_torch(
        self, rows: Rows, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Outputs, Tensor] | None:
        """Return the same for whole rows from a function of torch's, if that serves them best."""


class CrossEntropy:
    """The objective of all the cross-entropy losses. Its one output is the loss."""

    name = "cross_entropy"
    stats_width = STATS_WIDTH

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return ops.row_stats(*rows, options=options)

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

    def factor(
        self, grad_outputs: Sequence[Tensor], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        (grad_output,) = grad_outputs
        return grad_output / divisor if options.reduction == "mean" else grad_output.contiguous()

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        return ops.logits_gradient(saved, factor, *rows, options=options)

    def gradient_(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> None:
        ops.logits_gradient_(saved, factor, *rows, options=options)

    def stats_and_gradient_(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        return ops.stats_and_gradient_(factor, *rows, options=options)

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


CROSS_ENTROPY = CrossEntropy()
OBJECTIVES: dict[str, Objective] = {CROSS_ENTROPY.name: CROSS_ENTROPY}
