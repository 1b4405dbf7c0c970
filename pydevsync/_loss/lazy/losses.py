"""Torch's own ways to take a loss of logits, for logits that are a formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.lazy.formula import Formula
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options
from pydevsync._loss.token_statistics import statistics_of
from pydevsync._loss.validation import LogitsInfo, loss_dtype

# No index of gather() is ignored.
_NO_LABEL = -(2**63)


def fused_cross_entropy(
    formula: Formula,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    output_dtype: torch.dtype | None = None,
    count: Tensor | None = None,
    skip_ignored: bool | None = None,
) -> Tensor | None:
    """Return ``F.cross_entropy`` without the logits, or None if it needs them.

    It takes torch's arguments, and then ours. ``LinearHead`` explains the last two.
    """
    if size_average is not None or reduce is not None or label_smoothing < 0:
        return None
    logits = LogitsInfo(formula.shape, formula.dtype, formula.device, class_dim=1)
    options = loss_options(
        "linear_cross_entropy",
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=1,
        inplace=False,
        shift=False,
        logit_scale=1.0,
        softcap=None,
        z_loss=0.0,
        normalizer=None,
        output_dtype=output_dtype or loss_dtype(logits, target, weight),
        output_device=None,
    )
    found = formula.as_source(options, count=count, skip_ignored=skip_ignored)
    if found is None:
        return None
    head, options = found
    (loss,) = pipeline.run(
        CROSS_ENTROPY,
        [head],
        LocalGroup(),
        target=target,
        weight=weight,
        normalizer=None,
        options=options,
    )
    return loss


class LogSoftmax:
    """``sign * logits.log_softmax(-1)``. One class of each token, or their sum, needs no logits.

    That is how DPO scores its tokens, and how the Trainer of transformers smooths its labels.
    """

    def __init__(self, formula: Formula, sign: int = 1) -> None:
        self._formula = formula
        self._sign = sign
        # By whether autograd was on, the sum that came with the last gathered class.
        self._sums: dict[bool, Tensor] = {}

    def negated(self) -> "LogSoftmax":
        return LogSoftmax(self._formula, -self._sign)

    def with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> "LogSoftmax":
        return LogSoftmax(self._formula.with_each_tensor(change), self._sign)

    def _at(self, labels: Tensor) -> Tensor | None:
        """Return the value at each token's label, and keep the sum, which costs nothing more."""
        options = LossOptions("log_softmax", ignore_index=_NO_LABEL, reduction="none", class_dim=-1)
        found = self._formula.as_source(options)
        if found is None:
            return None
        head, options = found
        fields = "log_prob", "logsumexp", "mean_logit"
        statistics: Any = statistics_of(head, labels, fields, options)
        mean = statistics.mean_logit - statistics.logsumexp
        self._sums[torch.is_grad_enabled()] = mean * (self._sign * self._formula.shape[-1])
        return statistics.log_prob * self._sign

    def gather(self, dim: Any, index: Tensor, **others: Any) -> Tensor | None:
        """Take the arguments of ``Tensor.gather``. Return None if they need the logits."""
        formula = self._formula
        is_one_each = index.shape == (*formula.shape[:-1], 1) and index.dtype == torch.int64
        if others or not _is_last(dim, formula) or not is_one_each:
            return None
        values = self._at(index.squeeze(-1))
        return None if values is None else values.unsqueeze(-1).to(formula.dtype)

    def sum(
        self, dim: Any = None, keepdim: bool = False, dtype: Any = None, **others: Any
    ) -> Tensor | None:
        """Take the arguments of ``Tensor.sum``. Return None if they need the logits."""
        formula = self._formula
        if others or not _is_last(dim, formula):
            return None
        if torch.is_grad_enabled() not in self._sums:
            self._at(formula.weight.new_zeros(formula.shape[:-1], dtype=torch.int64))
        total = self._sums.pop(torch.is_grad_enabled(), None)
        if total is None:
            return None
        return (total.unsqueeze(-1) if keepdim else total).to(dtype or formula.dtype)


def _is_last(dim: Any, formula: Formula) -> bool:
    return dim in (-1, len(formula.shape) - 1)


def is_over_classes(formula: Formula, dim: Any = None, dtype: Any = None, **others: Any) -> bool:
    """Take the arguments of any of torch's ``log_softmax``, and say if a LogSoftmax serves."""
    return _is_last(dim, formula) and set(others) <= {"_stacklevel"}
