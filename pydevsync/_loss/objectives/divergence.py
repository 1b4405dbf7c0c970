"""The objective of ``divergence`` and ``linear_divergence``."""

from collections.abc import Sequence

from torch import Tensor

from pydevsync._backends import formulas, token_formulas
from pydevsync._backends.interface import DIVERGENCE_WIDTH, LossOptions, Rows
from pydevsync._loss import token_ops
from pydevsync._loss.objectives.objective import Objective, Outputs
from pydevsync._loss.validation import LogitsInfo, check_token_labels


class Divergence(Objective):
    """Its one output is the loss. It takes whole rows, whose labels only say if they count."""

    name = "divergence"
    stats_width = DIVERGENCE_WIDTH

    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        check_token_labels(target, logits, options)

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return token_ops.divergence_stats(rows.logits, rows.target, rows.teacher, options=options)

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Outputs, Tensor, Tensor]:
        saved = stats[0]
        loss, divisor = formulas.reduce_losses(saved[:, 0].clone(), target, None, options)
        return (loss,), divisor, saved

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        return token_ops.divergence_gradient(
            rows.logits, rows.target, rows.teacher, saved, factor, options=options
        )

    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        return token_ops.divergence_pass(rows, options, out=out, factor=factor)

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> tuple[Outputs, Tensor]:
        (rows,) = slices
        losses = token_formulas.divergence(rows, options).flatten()
        loss, divisor = formulas.reduce_losses(losses, rows.target, None, options)
        return (loss,), divisor
