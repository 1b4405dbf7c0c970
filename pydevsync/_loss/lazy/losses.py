"""Takes ``F.cross_entropy`` or ``log_softmax`` of a formula, without building its logits."""

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.lazy.formula import Formula, TensorChange
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options
from pydevsync._loss.token_statistics import compute_statistics
from pydevsync._loss.validation import LogitsInfo, loss_dtype

# An ignore_index that no label has, since gather() ignores none.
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

    It takes torch's arguments, and then ours. ``LinearHead`` explains the last two, where ``count``
    is called ``label_count``.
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
    fused = formula.as_source(options, label_count=count, skip_ignored=skip_ignored)
    if fused is None:
        return None
    head, options = fused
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
    """Stands for ``sign * logits.log_softmax(-1)``, where the logits are a formula.

    To pick one class of each token, or to sum over the classes, needs no logits. That is how DPO
    scores its tokens, and how the Trainer of transformers smooths its labels.
    """

    def __init__(self, formula: Formula, sign: int = 1) -> None:
        self._formula = formula
        self._sign = sign
        # The sum over the classes that came with the last gather, by whether grad mode was on.
        self._sums: dict[bool, Tensor] = {}

    def negate(self) -> "LogSoftmax":
        return LogSoftmax(self._formula, -self._sign)

    def map_tensors(self, change: TensorChange) -> "LogSoftmax":
        """Return the same with each of the formula's tensors changed."""
        return LogSoftmax(self._formula.map_tensors(change), self._sign)

    def _evaluate_at(self, labels: Tensor) -> Tensor | None:
        """Return the value at each token's label, and keep the sum, which costs nothing more."""
        options = LossOptions("log_softmax", ignore_index=_NO_LABEL, reduction="none", class_dim=-1)
        fused = self._formula.as_source(options)
        if fused is None:
            return None
        head, options = fused
        fields = ("log_prob", "logsumexp", "mean_logit")
        statistics = compute_statistics(head, labels, fields, options)
        assert statistics.log_prob is not None
        assert statistics.mean_logit is not None and statistics.logsumexp is not None
        mean_log_prob = statistics.mean_logit - statistics.logsumexp
        classes = self._formula.shape[-1]
        self._sums[torch.is_grad_enabled()] = mean_log_prob * (self._sign * classes)
        return statistics.log_prob * self._sign

    def gather(self, dim: object, index: Tensor, **others: object) -> Tensor | None:
        """Return ``Tensor.gather`` for these arguments, or None if that needs the logits."""
        formula = self._formula
        picks_one_class = index.shape == (*formula.shape[:-1], 1) and index.dtype == torch.int64
        if others or not _is_class_dim(dim, formula) or not picks_one_class:
            return None
        values = self._evaluate_at(index.squeeze(-1))
        return None if values is None else values.unsqueeze(-1).to(formula.dtype)

    def sum(
        self,
        dim: object = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        **others: object,
    ) -> Tensor | None:
        """Return ``Tensor.sum`` for these arguments, or None if that needs the logits."""
        formula = self._formula
        if others or not _is_class_dim(dim, formula):
            return None
        grad_enabled = torch.is_grad_enabled()
        if grad_enabled not in self._sums:
            # Any labels give the sum.
            self._evaluate_at(formula.weight.new_zeros(formula.shape[:-1], dtype=torch.int64))
        total = self._sums.pop(grad_enabled, None)
        if total is None:
            return None
        if keepdim:
            total = total.unsqueeze(-1)
        return total.to(dtype or formula.dtype)


def _is_class_dim(dim: object, formula: Formula) -> bool:
    return dim in (-1, len(formula.shape) - 1)


def is_over_classes(
    formula: Formula, dim: object = None, dtype: object = None, **others: object
) -> bool:
    """Return whether a ``LogSoftmax`` can stand for a ``log_softmax`` with these arguments."""
    return _is_class_dim(dim, formula) and set(others) <= {"_stacklevel"}
