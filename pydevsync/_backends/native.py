"""The base class of the CPU and CUDA back ends, and their cross-entropy.

Here tensors are checked and become the tuples of csrc/common/arguments.h. A subclass only passes
those tuples to its native module.
"""

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.arguments import (
    Address,
    ContiguousArgs,
    DtypeCode,
    FinishArgs,
    GradientArgs,
    LossArgs,
    OptionArgs,
    ScaleArgs,
)
from pydevsync._backends.interface import (
    SAVED_WIDTH,
    STATS_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._backends.native_bulk import NativeBulk
from pydevsync._backends.native_tokens import NativeTokens
from pydevsync._backends.reference import stats_then_gradient

# Reduction in csrc/common/loss.h.
_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def _option_args(options: LossOptions) -> OptionArgs:
    return (
        options.ignore_index,
        options.label_smoothing,
        options.logit_scale,
        options.softcap,
        options.z_loss,
        _REDUCTION_CODES[options.reduction],
    )


def _row_count(rows: Rows) -> int:
    return math.prod(rows.logits.shape[:-1])


def _loss_args(rows: Rows, options: LossOptions) -> LossArgs:
    logits = rows.logits
    device = logits.device
    logits_view = memory.view_args(logits, logits)
    if rows.target.is_floating_point():
        soft_targets = memory.view_args(rows.target, logits)
        labels = 0
    else:
        # An operand that is absent has a null address, but still needs a dtype and strides.
        _, dtype_code, strides = logits_view
        soft_targets = (0, dtype_code, strides)
        labels = memory.array_address(rows.target, device, torch.int64, _row_count(rows))
    weight = memory.array_address(
        rows.weight, device, compute_dtype_for(logits.dtype), logits.shape[-1]
    )
    return (
        logits.shape,
        logits_view,
        soft_targets,
        labels,
        weight,
        rows.first_class,
        rows.total_classes,
        _option_args(options),
    )


def _gradient_args(out: Tensor, rows: Rows, saved: Tensor | None, factor: Tensor) -> GradientArgs:
    device = rows.logits.device
    dtype = compute_dtype_for(rows.logits.dtype)
    row_count = _row_count(rows)
    factor_step = factor.dim()  # 0 for one factor, and 1 for a factor for each row
    factor_count = row_count if factor_step else 1
    return (
        memory.view_args(out, rows.logits),
        memory.array_address(saved, device, dtype, row_count * SAVED_WIDTH),
        memory.array_address(factor, device, dtype, factor_count),
        factor_step,
    )


class ContiguousProblem(NamedTuple):
    """The arguments of a loss of contiguous logits with labels. One tuple serves both passes."""

    logits: Address
    dtype: DtypeCode
    rows: int
    classes: int
    labels: Address
    options: OptionArgs
    loss_dtype: DtypeCode
    saved: Address  # SAVED_WIDTH numbers for each row, and then the mean's divisor

    def describes(self, logits: Tensor, labels: Tensor, saved: Tensor) -> bool:
        """Return whether the tensors are still where they were. Setting ``.data`` can move one."""
        return (
            memory.is_array_at(logits, self.logits, self.rows * self.classes)
            and memory.is_array_at(labels, self.labels, self.rows)
            and memory.is_array_at(saved, self.saved, self.rows * SAVED_WIDTH + 1)
            and memory.DTYPE_CODES.get(logits.dtype) == self.dtype
        )


def _new_stats(rows: Rows) -> Tensor:
    dtype = compute_dtype_for(rows.logits.dtype)
    return rows.logits.new_empty((_row_count(rows), STATS_WIDTH), dtype=dtype)


class NativeBackend(NativeBulk, NativeTokens):
    """A ``Backend`` with native kernels. Each ``_run`` method calls one of them."""

    name: str

    @abc.abstractmethod
    def _run_stats(self, device: torch.device, loss: LossArgs, stats: Address) -> None: ...

    @abc.abstractmethod
    def _run_finish(self, device: torch.device, rows: int, finish: FinishArgs) -> None: ...

    @abc.abstractmethod
    def _run_gradient(
        self, device: torch.device, loss: LossArgs, gradient: GradientArgs
    ) -> None: ...

    @abc.abstractmethod
    def _can_read_once(self, loss: LossArgs) -> bool:
        """Return whether ``_run_stats_and_gradient`` takes these operands."""

    @abc.abstractmethod
    def _run_stats_and_gradient(
        self, device: torch.device, loss: LossArgs, gradient: GradientArgs, stats: Address
    ) -> None: ...

    @abc.abstractmethod
    def _run_scale(self, device: torch.device, scale: ScaleArgs) -> None: ...

    @abc.abstractmethod
    def _run_contiguous_loss(self, logits: Tensor, problem: ContiguousArgs, loss: Address) -> bool:
        """Compute the loss. Return False, having computed nothing, if a bad label is found."""

    @abc.abstractmethod
    def _run_contiguous_gradient(
        self, device: torch.device, problem: ContiguousArgs, grad_output: Address, out: Address
    ) -> None: ...

    def row_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        loss = _loss_args(rows, options)
        stats = _new_stats(rows)
        if stats.numel():
            self._run_stats(stats.device, loss, memory.new_address(stats))
        return stats

    def finish_rows(
        self,
        stats: Tensor,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device = stats.device
        dtype = compute_dtype_for(stats.dtype)
        parts, rows, _ = stats.shape
        loss = stats.new_empty((rows,) if options.reduction == "none" else ())
        divisor = stats.new_empty(())
        saved = stats.new_empty((rows, SAVED_WIDTH))
        finish = (
            memory.DTYPE_CODES[dtype],
            rows,
            parts,
            memory.array_address(stats, device, dtype, parts * rows * STATS_WIDTH),
            memory.array_address(labels, device, torch.int64, rows),
            memory.array_address(weight, device, dtype, classes),
            classes,
            _option_args(options),
            memory.new_address(loss),
            memory.new_address(divisor),
            memory.new_address(saved),
        )
        self._run_finish(device, rows, finish)
        return loss, divisor, saved

    def row_gradient(
        self, out: Tensor, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if out.numel():
            gradient = _gradient_args(out, rows, saved, factor)
            self._run_gradient(out.device, _loss_args(rows, options), gradient)

    def row_stats_and_gradient(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        loss = _loss_args(rows, options)
        if not (rows.logits.numel() and self._can_read_once(loss)):
            return stats_then_gradient(self, rows, factor, options)
        stats = _new_stats(rows)
        gradient = _gradient_args(rows.logits, rows, saved=None, factor=factor)
        self._run_stats_and_gradient(stats.device, loss, gradient, memory.new_address(stats))
        return stats

    def scale(self, values: Tensor, factor: Tensor) -> None:
        if not values.numel():
            return
        device = values.device
        # The order of the elements does not matter, so the kernel gets them as they are in memory.
        values = values.permute(memory.dim_order(values))
        if values.is_contiguous():
            values = values.view(-1)
        factor_address = memory.array_address(factor, device, compute_dtype_for(values.dtype), 1)
        self._run_scale(device, (values.shape, memory.view_args(values, values), factor_address))

    def contiguous_loss(
        self, logits: Tensor, labels: Tensor, loss_dtype: torch.dtype, options: LossOptions
    ) -> tuple[Tensor, Tensor, ContiguousProblem] | None:
        """Return the loss and what its gradient needs, or None for a bad label on the CPU.

        Both operands are materialized, contiguous, not empty and on one device, and there is one
        int64 label for each row.
        """
        rows = labels.numel()
        dtype = logits.dtype
        saved = logits.new_empty(rows * SAVED_WIDTH + 1, dtype=compute_dtype_for(dtype))
        shape = labels.shape if options.reduction == "none" else ()
        loss = logits.new_empty(shape, dtype=loss_dtype)
        # By position, since keywords would slow down the loss of small logits.
        problem = ContiguousProblem(
            memory.materialized_address(logits),
            memory.DTYPE_CODES[dtype],
            rows,
            logits.shape[-1],
            memory.materialized_address(labels),
            _option_args(options),
            memory.DTYPE_CODES[loss_dtype],
            memory.new_address(saved),
        )
        if self._run_contiguous_loss(logits, problem, memory.new_address(loss)):
            return loss, saved, problem
        return None

    def contiguous_gradient(
        self, out: Tensor, problem: ContiguousProblem, grad_output: Tensor
    ) -> None:
        """Write the gradient of ``contiguous_loss`` to a new tensor like the logits.

        ``grad_output`` is materialized and contiguous, with the loss's shape, dtype and device.
        """
        self._run_contiguous_gradient(
            out.device, problem, memory.materialized_address(grad_output), memory.new_address(out)
        )
