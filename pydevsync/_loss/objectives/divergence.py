"""The objective of ``divergence`` and ``linear_divergence``."""

from collections.abc import Sequence

from torch import Tensor

from pydevsync._backends import formulas, token_formulas
from pydevsync._backends.interface import DIVERGENCE_WIDTH, LossOptions, Rows
from pydevsync._loss import token_ops
from pydevsync._loss.objectives.objective import BlockResult, KernelObjective
from pydevsync._loss.validation import LogitsInfo, check_token_labels


class Divergence(KernelObjective):
    """The divergence between a student's softmax and its teacher's. Its one output is the loss.

    It takes whole rows, whose labels only say whether they count.
    """

    name = "divergence"
    stats_width = DIVERGENCE_WIDTH

    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        check_token_labels(target, logits, options)

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        assert rows.teacher is not None
        return token_ops.divergence_stats(rows.logits, rows.target, rows.teacher, options=options)

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[BlockResult, Tensor]:
        saved = stats[0]  # whole rows are one slice
        # A row's first statistic is its divergence. It is copied, since the caller may change it.
        losses = saved[:, 0].clone()
        loss, divisor = formulas.reduce_losses(losses, target, None, options)
        return BlockResult((loss,), divisor), saved

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        assert rows.teacher is not None
        return token_ops.divergence_gradient(
            rows.logits, rows.target, rows.teacher, saved, factor, options=options
        )

    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        return token_ops.run_divergence(rows, options, out=out, factor=factor)

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> BlockResult:
        (rows,) = slices
        losses = token_formulas.divergence(rows, options).flatten()
        loss, divisor = formulas.reduce_losses(losses, rows.target, None, options)
        return BlockResult((loss,), divisor)
