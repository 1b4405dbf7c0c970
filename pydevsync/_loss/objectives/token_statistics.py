"""The objective of ``token_statistics`` and ``linear_token_statistics``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import backend_for, token_formulas
from pydevsync._backends.interface import (
    TOKEN_FACTORS,
    TOKEN_FIELDS,
    TOKEN_WIDTH,
    LossOptions,
    Rows,
)
from pydevsync._loss import token_ops
from pydevsync._loss.objectives.objective import Objective, Outputs
from pydevsync._loss.validation import LogitsInfo, check_token_labels


class TokenFields(Objective):
    """Has an output for each of ``fields``. It takes whole rows, and reduces nothing."""

    name = "token_statistics"
    stats_width = TOKEN_WIDTH

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields = fields

    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        check_token_labels(target, logits, options)

    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return token_ops.token_stats(rows.logits, rows.target, options=options)

    def finish(
        self,
        stats: Tensor,
        target: Tensor,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Outputs, Tensor, Tensor]:
        saved = stats[0]
        outputs = []
        for name in self.fields:
            column = saved[:, TOKEN_FIELDS.index(name)]
            outputs.append(column.long() if name == "argmax" else column.clone())
        return tuple(outputs), saved.new_ones(()), saved

    def factor(
        self, grad_outputs: Sequence[Tensor | None], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        given = {}
        for name, grad_output in zip(self.fields, grad_outputs, strict=True):
            if grad_output is not None and name != "argmax":
                given[name] = grad_output
        zeros = torch.zeros_like(next(iter(given.values())))
        return torch.stack([given.get(name, zeros) for name in TOKEN_FIELDS[:TOKEN_FACTORS]], -1)

    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        return token_ops.token_gradient(rows.logits, rows.target, saved, factor, options=options)

    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        stats = self.stats(rows, options)
        backend_for(out.device).token_gradient(out, rows, stats, factor, options)
        return stats

    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> tuple[Outputs, Tensor]:
        (rows,) = slices
        softmax = token_formulas.student_softmax(rows, options)
        found = token_formulas.token_statistics(softmax, rows, self.fields, options)
        outputs = tuple(found[name].flatten() for name in self.fields)
        return outputs, softmax.rest.new_ones(())
