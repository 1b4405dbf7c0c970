"""What the CPU and CUDA back ends share: tensors become the tuples of csrc/common/arguments.h."""

import abc
import math

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import RowSpec, wide_dtype
from pydevsync._backends.native_bulk import Arguments, NativeBulk

_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}


def _loss_arguments(
    logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec, rows: int
) -> Arguments:
    device, view = logits.device, memory.view(logits, logits)
    if target.is_floating_point():
        soft, labels = memory.view(target, logits), 0
    else:
        soft, labels = (0, *view[1:]), memory.array(target, device, torch.int64, rows)
    weights = memory.array(weight, device, wide_dtype(logits.dtype), logits.shape[-1])
    return logits.shape, view, soft, labels, weights, spec


class NativeBackend(NativeBulk):
    name: str

    @abc.abstractmethod
    def _run_stats(self, device: torch.device, loss: Arguments, stats: int) -> None: ...

    @abc.abstractmethod
    def _run_finish(self, device: torch.device, rows: int, finish: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_gradient(self, device: torch.device, loss: Arguments, gradient: Arguments) -> None: ...

    def row_stats(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec
    ) -> Tensor:
        device, rows = logits.device, math.prod(logits.shape[:-1])
        loss = _loss_arguments(logits, target, weight, spec, rows)
        stats = logits.new_empty((rows, 4), dtype=wide_dtype(logits.dtype))
        if rows:
            self._run_stats(device, loss, memory.address(stats, device))
        return stats

    def finish_rows(
        self,
        stats: Tensor,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
        ignore_index: int,
        z_loss: float,
        reduction: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        device, wide, (parts, rows, _) = stats.device, wide_dtype(stats.dtype), stats.shape
        loss = stats.new_empty((rows,) if reduction == "none" else ())
        results = loss, stats.new_empty(()), stats.new_empty((rows, 2))
        finish = (
            memory.DTYPE_CODES[wide],
            rows,
            parts,
            memory.array(stats, device, wide, parts * rows * 4),
            memory.array(labels, device, torch.int64, rows),
            memory.array(weight, device, wide, classes),
            classes,
            ignore_index,
            z_loss,
            _REDUCTION_CODES[reduction],
            *[memory.address(result, device) for result in results],
        )
        self._run_finish(device, rows, finish)
        return results

    def row_gradient(
        self,
        out: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        saved: Tensor,
        upstream: Tensor,
        divisor: Tensor | None,
        spec: RowSpec,
    ) -> None:
        if not logits.numel():
            return
        device, wide, rows = logits.device, wide_dtype(logits.dtype), saved.shape[0]
        gradient = (
            memory.view(out, logits),
            memory.array(saved, device, wide, 2 * logits.numel() // logits.shape[-1]),
            memory.array(upstream, device, wide, rows if upstream.dim() else 1),
            upstream.dim(),
            memory.array(divisor, device, wide, 1),
        )
        self._run_gradient(device, _loss_arguments(logits, target, weight, spec, rows), gradient)
