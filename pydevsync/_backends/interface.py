"""What a back end computes. reference.py, cpu.py and cuda.py each do it in their own way."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on a floating ``dtype`` is done."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class RowSpec(NamedTuple):
    """How to read logits whose last dimension holds some, or all, of the classes."""

    first_class: int
    total_classes: int
    ignore_index: int
    smoothing: float
    scale: float
    softcap: float  # 0 for none


class Backend(Protocol):
    """All tensors of one call are on one device. csrc/common/loss.h gives the mathematics.

    ``target`` is int64 labels, one a row, or soft targets shaped like the logits. ``weight`` has
    the wide dtype, as have all results but the gradient.
    """

    name: str

    def empty_like(self, tensor: Tensor) -> Tensor:
        """An output that the caller is about to fill."""

    def row_stats(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec
    ) -> Tensor:
        """The (rows, 4) statistics of the logits. ``weight`` covers their classes only."""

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
        """From (parts, rows, 4) statistics: the loss, the mean's divisor, and (rows, 2) to save."""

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
        """Write the gradient to ``out``, which may be ``logits``. ``upstream`` is () or (rows,)."""
