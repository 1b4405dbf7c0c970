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
from pydevsync._loss.objectives.objective import BlockResult, KernelObjective
from pydevsync._loss.validation import LogitsInfo, check_token_labels


class TokenFields(KernelObjective):
    """The statistics of each token, with an output for each of ``fields``.

    It takes whole rows, and reduces nothing, so its divisor is 1.
    """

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
    ) -> tuple[BlockResult, Tensor]:
        saved = stats[0]  # whole rows are one slice
        outputs = []
        for name in self.fields:
            column = saved[:, TOKEN_FIELDS.index(name)]
            # Each output is a copy, since the caller may change it.
            outputs.append(column.long() if name == "argmax" else column.clone())
        return BlockResult(tuple(outputs), saved.new_ones(())), saved

    def factor(
        self, grad_outputs: Sequence[Tensor | None], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return a column of ``grad_output``, or of zeros, for each differentiable field."""
        by_field = {}
        for name, grad_output in zip(self.fields, grad_outputs, strict=True):
            if grad_output is not None and name != "argmax":
                by_field[name] = grad_output
        any_grad_output = next(iter(by_field.values()))
        zeros = torch.zeros_like(any_grad_output)
        differentiable_fields = TOKEN_FIELDS[:TOKEN_FACTORS]
        return torch.stack([by_field.get(name, zeros) for name in differentiable_fields], -1)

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
    ) -> BlockResult:
        (rows,) = slices
        softmax = token_formulas.student_softmax(rows, options)
        by_field = token_formulas.token_statistics(softmax, rows, self.fields, options)
        outputs = tuple(by_field[name].flatten() for name in self.fields)
        return BlockResult(outputs, softmax.rest.new_ones(()))
