"""What a back end computes. reference.py, cpu.py and cuda.py each do it in their own way."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
OPS = ("sum", "mean", "max", "min", "prod")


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


class Packet(NamedTuple):
    """Tensors side by side in one buffer of bytes, each in row-major order."""

    buffer: Tensor
    offsets: list[int]
    dtypes: Sequence[torch.dtype]


class Backend(Protocol):
    """All tensors of one call are on one device. csrc/common/loss.h gives the mathematics.

    ``target`` is int64 labels, one a row, or soft targets shaped like the logits. ``weight`` has
    the wide dtype, as have all results but the gradient.
    """

    name: str

    def fresh(self, output: Tensor) -> Tensor:
        """Prepare a new tensor for its first write, and return it."""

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

    # The rest take lists that are not empty, of tensors that pass ``memory.are_ordinary``.
    # Tensors that correspond have one shape and any strides. No output overlaps another tensor.

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        """Copy each source to its target, with a cast if their dtypes differ."""

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        """The same without a cast, from this back end's accelerator straight to another."""

    def pack(self, packet: Packet, sources: Tensors) -> None:
        """Fill the packet."""

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        """Fill the targets."""

    def reduce_many(self, outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
        """Combine the lists in ``terms`` from first to last, into each list in ``outputs``."""
