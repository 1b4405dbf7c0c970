"""What the pipeline asks of an objective."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._loss.validation import LogitsInfo

Outputs = tuple[Tensor, ...]


class Objective(abc.ABC):
    """Reduces each row to a few statistics, finishes them to outputs, and differentiates those.

    All floating results but the gradient have the wide dtype.

    Attributes:
        name: Stands for the objective among the arguments of an operator.
        stats_width: How many statistics a row has.
    """

    name: str
    stats_width: int

    @abc.abstractmethod
    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        """Raise if these logits cannot be scored against this target."""

    def default_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the outputs, for operands that give torch's loss this dtype."""
        return compute_dtype_for(dtype)

    @abc.abstractmethod
    def stats(self, rows: Rows, options: LossOptions) -> Tensor:
        """Return (rows, stats_width) numbers, from some or all of the classes."""

    @abc.abstractmethod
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
        self, grad_outputs: Sequence[Tensor | None], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return what the gradient of each row is multiplied by, in the form the kernels take.

        An output that no gradient has reached has None. This default serves a single output.
        """
        (grad_output,) = grad_outputs
        assert grad_output is not None
        return grad_output / divisor if options.reduction == "mean" else grad_output.contiguous()

    @abc.abstractmethod
    def gradient(self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions) -> Tensor:
        """Return the gradient of the logits."""

    def gradient_over_logits(
        self, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return the gradient of logits that the caller has given up. It may use their memory."""
        return self.gradient(rows, saved, factor, options)

    @abc.abstractmethod
    def stats_and_gradient_(
        self, out: Tensor, rows: Rows, factor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return the statistics of whole rows, and write the gradient to ``out``.

        That is the logits, unless they have a teacher, or come from a head's wide products.
        """

    @abc.abstractmethod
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
        return None
