"""What the CPU and CUDA back ends share: tensors become the tuples of csrc/common/arguments.h."""

import abc
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import (
    SAVED_WIDTH,
    STATS_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._backends.native_bulk import Arguments, NativeBulk
from pydevsync._backends.native_tokens import NativeTokens
from pydevsync._backends.reference import stats_then_gradient

_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def _option_arguments(options: LossOptions) -> Arguments:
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


def _loss_arguments(rows: Rows, options: LossOptions) -> Arguments:
    logits = rows.logits
    view = memory.view(logits, logits)
    if rows.target.is_floating_point():
        soft = memory.view(rows.target, logits)
        labels = 0
    else:
        soft = (0, view[1], view[2])
        labels = memory.array(rows.target, logits.device, torch.int64, _row_count(rows))
    weight = memory.array(
        rows.weight, logits.device, compute_dtype_for(logits.dtype), logits.shape[-1]
    )
    classes = rows.first_class, rows.total_classes
    return logits.shape, view, soft, labels, weight, *classes, _option_arguments(options)


def _gradient_arguments(out: Tensor, rows: Rows, saved: Tensor | None, factor: Tensor) -> Arguments:
    device = rows.logits.device
    dtype = compute_dtype_for(rows.logits.dtype)
    count = _row_count(rows)
    return (
        memory.view(out, rows.logits),
        memory.array(saved, device, dtype, count * SAVED_WIDTH),
        memory.array(factor, device, dtype, count if factor.dim() else 1),
        factor.dim(),
    )


class ContiguousProblem(NamedTuple):
    """ContiguousArgs of csrc/common/arguments.h. The same one serves both passes."""

    logits: int
    dtype: int
    rows: int
    classes: int
    labels: int
    options: Arguments
    loss_dtype: int
    saved: int

    def describes(self, logits: Tensor, labels: Tensor, saved: Tensor) -> bool:
        """Whether these tensors still lie as they did. A write to ``.data`` can move one."""
        return (
            memory.lies_at(logits, self.logits, self.rows * self.classes)
            and memory.lies_at(labels, self.labels, self.rows)
            and memory.lies_at(saved, self.saved, self.rows * SAVED_WIDTH + 1)
            and memory.DTYPE_CODES.get(logits.dtype) == self.dtype
        )


def _new_stats(rows: Rows) -> Tensor:
    dtype = compute_dtype_for(rows.logits.dtype)
    return rows.logits.new_empty((_row_count(rows), STATS_WIDTH), dtype=dtype)


class NativeBackend(NativeBulk, NativeTokens):
    name: str

    @abc.abstractmethod
    def _run_stats(self, device: torch.device, loss: Arguments, stats: int) -> None: ...

    @abc.abstractmethod
    def _run_finish(self, device: torch.device, rows: int, finish: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_gradient(self, device: torch.device, loss: Arguments, gradient: Arguments) -> None: ...

    @abc.abstractmethod
    def _reads_once(self, loss: Arguments) -> bool: ...

    @abc.abstractmethod
    def _run_stats_and_gradient(
        self, device: torch.device, loss: Arguments, gradient: Arguments, stats: int
    ) -> None: ...

    @abc.abstractmethod
    def _run_scale(self, device: torch.device, scale: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_contiguous_loss(self, logits: Tensor, problem: Arguments, loss: int) -> bool: ...

    @abc.abstractmethod
    def _run_contiguous_gradient(
        self, device: torch.device, problem: Arguments, grad_output: int, out: int
    ) -> None: ...

    def row_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        loss = _loss_arguments(rows, options)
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
            memory.array(stats, device, dtype, parts * rows * STATS_WIDTH),
            memory.array(labels, device, torch.int64, rows),
            memory.array(weight, device, dtype, classes),
            classes,
            _option_arguments(options),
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
            gradient = _gradient_arguments(out, rows, saved, factor)
            self._run_gradient(out.device, _loss_arguments(rows, options), gradient)

    def row_stats_and_gradient(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        loss = _loss_arguments(rows, options)
        if not (rows.logits.numel() and self._reads_once(loss)):
            return stats_then_gradient(self, rows, factor, options)
        stats = _new_stats(rows)
        gradient = _gradient_arguments(rows.logits, rows, None, factor)
        self._run_stats_and_gradient(stats.device, loss, gradient, memory.new_address(stats))
        return stats

    def scale(self, values: Tensor, factor: Tensor) -> None:
        if not values.numel():
            return
        device = values.device
        values = values.permute(memory.order_of(values))
        if values.is_contiguous():
            values = values.view(-1)
        factor_address = memory.array(factor, device, compute_dtype_for(values.dtype), 1)
        self._run_scale(device, (values.shape, memory.view(values, values), factor_address))

    def contiguous_loss(
        self, logits: Tensor, labels: Tensor, loss_dtype: torch.dtype, options: LossOptions
    ) -> tuple[Tensor, Tensor, ContiguousProblem] | None:
        """Return the loss and what its gradient needs, or None for a bad label on the CPU.

        Both operands are ordinary, contiguous, not empty and on one device, and there is one int64
        label for each row.
        """
        rows = labels.numel()
        dtype = logits.dtype
        saved = logits.new_empty(rows * SAVED_WIDTH + 1, dtype=compute_dtype_for(dtype))
        shape = labels.shape if options.reduction == "none" else ()
        loss = logits.new_empty(shape, dtype=loss_dtype)
        problem = ContiguousProblem(
            memory.materialized_address(logits),
            memory.DTYPE_CODES[dtype],
            rows,
            logits.shape[-1],
            memory.materialized_address(labels),
            _option_arguments(options),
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

        ``grad_output`` is ordinary and contiguous, with the loss's shape, dtype and device.
        """
        self._run_contiguous_gradient(
            out.device, problem, memory.materialized_address(grad_output), memory.new_address(out)
        )
