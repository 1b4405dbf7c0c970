"""What the pipeline asks of an objective: a reference, and optionally kernels."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._loss.validation import LogitsInfo

Outputs = tuple[Tensor, ...]


class BlockResult(NamedTuple):
    """What an objective gives for some rows.

    Attributes:
        outputs: Each has been reduced as the options say, or else has one value for each row. Those
            that are floating have the compute dtype.
        divisor: The divisor of the mean for these rows, also if the reduction is another.
    """

    outputs: Outputs
    divisor: Tensor


class Objective(abc.ABC):
    """The mathematics of a row, in ordinary torch operations.

    ``check`` and ``reference`` are all that a loss needs. Autograd then takes its gradient, and a
    linear head computes its whole logits for it. ``KernelObjective`` adds the fast routes.
    """

    @abc.abstractmethod
    def check(self, logits: LogitsInfo, target: Tensor, options: LossOptions) -> None:
        """Raise if these logits cannot be scored against this target."""

    @abc.abstractmethod
    def reference(
        self, slices: Sequence[Rows], weight: Tensor | None, options: LossOptions
    ) -> BlockResult:
        """Compute the result by differentiable torch operations.

        Args:
            slices: The same rows, split by class, on any devices. There is only one unless the
                group splits the classes.
            weight: The weights of all the classes, on the first slice's device.
        """

    def default_dtype(self, loss_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the outputs, for operands that give torch's loss ``loss_dtype``."""
        return compute_dtype_for(loss_dtype)

    def try_torch_loss(
        self, rows: Rows, output_dtype: torch.dtype, options: LossOptions
    ) -> BlockResult | None:
        """Compute the result of whole rows with a loss of torch's, or return None to decline."""
        return None


class KernelObjective(Objective):
    """An objective that also has kernels, which keep only a few numbers for each row.

    The forward pass reduces each row to its ``stats``, and ``finish`` turns those into the outputs
    and into ``saved``, the numbers that the gradient needs of each row. The backward pass turns the
    outputs' gradients into a ``factor``, by which ``gradient`` multiplies each row's gradient. All
    three have the compute dtype, while the gradient has that of the logits.

    Attributes:
        name: Stands for the objective among the arguments of an operator.
        stats_width: How many statistics a row has.
    """

    name: str
    stats_width: int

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
    ) -> tuple[BlockResult, Tensor]:
        """Return the result, and ``saved`` for the backward pass.

        ``stats`` is (slices, rows, stats_width), with an entry for each slice of the classes.
        """

    def factor(
        self, grad_outputs: Sequence[Tensor | None], divisor: Tensor, options: LossOptions
    ) -> Tensor:
        """Return what the gradient of each row is multiplied by, in the form the kernels take.

        An output that no gradient has reached has None. This default is for a single output.
        """
        (grad_output,) = grad_outputs
        assert grad_output is not None
        if options.reduction == "mean":
            return grad_output / divisor
        return grad_output.contiguous()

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
        """Return the statistics of whole rows, and write their gradient to ``out``.

        ``out`` is the logits themselves, unless they have a teacher, or come from a head with
        ``wide_products``.
        """
