"""What a back end computes. reference.py, cpu.py and cuda.py each do it in their own way.

A *row* is the logits of one sample or token, with a value for each class. Arithmetic on a row is
done in its *compute dtype*, which is float64 for float64 logits and float32 for all others.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Inplace = bool | Literal["forward"]
# The reductions, in the order of Op in csrc/common/bulk.h.
OPS = ("sum", "mean", "max", "min", "prod")
# How many numbers there are in a RowStats and in a SavedRow of csrc/common/loss.h.
STATS_WIDTH = 4
SAVED_WIDTH = 3
# A TokenRow of csrc/common/token_statistics.h has TOKEN_WIDTH numbers, and begins with these
# fields. The first TOKEN_FACTORS of them have a gradient.
TOKEN_FIELDS = ("log_prob", "entropy", "logsumexp", "mean_logit", "log_sum_squares", "argmax")
TOKEN_FACTORS = 5
TOKEN_WIDTH = 10
# A DivergenceRow of csrc/common/divergence.h has this many numbers. The first is the divergence.
DIVERGENCE_WIDTH = 7
# A row's argmax is held in the compute dtype, where larger numbers would be rounded.
MOST_TOKEN_CLASSES = 1 << 24


def compute_dtype_for(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which arithmetic on a floating ``dtype`` is done."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class LossOptions(NamedTuple):
    """The settings of one call of a loss, after they have been checked. It holds no tensor."""

    caller: str = "cross_entropy"  # the function that errors name
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    z_loss: float = 0.0
    class_dim: int = 1
    shift: bool = False
    inplace: Inplace = False
    output_dtype: torch.dtype | None = None
    output_device: torch.device | None = None
    # For the token statistics and the divergences. Their scales and caps include the temperature.
    all_statistics: bool = False  # whether mean_logit or log_sum_squares is needed
    beta: float = 0.0
    teacher_logit_scale: float = 1.0
    teacher_softcap: float = 0.0


class Rows(NamedTuple):
    """Logits whose last dimension holds some or all of the classes, with their target.

    Attributes:
        target: int64 labels, one for each row, or probabilities shaped like the logits.
        weight: The weights of the classes of these logits only, in the compute dtype.
        first_class: The class to which the first logit of each row belongs.
        total_classes: The number of classes in a whole row.
        teacher: For a divergence, the teacher's logits, of the same shape.
    """

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    first_class: int
    total_classes: int
    teacher: Tensor | None = None


def labels_in(target: Tensor) -> Tensor | None:
    """Return the target if it holds labels, and None if it holds probabilities."""
    return None if target.is_floating_point() else target


class Packet(NamedTuple):
    """Tensors side by side in one buffer of bytes, each in row-major order.

    Attributes:
        offsets: The byte at which each tensor starts.
        dtypes: The dtype that each tensor has in the buffer.
    """

    buffer: Tensor
    offsets: list[int]
    dtypes: Sequence[torch.dtype]


class Backend(Protocol):
    """The operations of a back end. csrc/common/loss.h gives the mathematics of the first ones.

    All tensors of one call are on one device, unless a method says otherwise. Every result of a
    loss but the gradient has the compute dtype. So has a ``factor``, which multiplies the
    gradient of each row's loss, and is one value or one for each row.
    """

    name: str

    def advise_huge_pages(self, output: Tensor) -> Tensor:
        """Prepare a new tensor for its first write, and return it."""

    def row_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        """Return the statistics of the logits, as (rows, STATS_WIDTH)."""

    def finish_rows(
        self,
        stats: Tensor,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the loss, the mean's divisor, and (rows, SAVED_WIDTH) numbers for the gradient.

        ``stats`` has the statistics of each slice of the classes, as (slices, rows, STATS_WIDTH).
        """

    def row_gradient(
        self, out: Tensor, rows: Rows, saved: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        """Write the gradient to ``out``, which may be the logits."""

    def row_stats_and_gradient(self, rows: Rows, factor: Tensor, options: LossOptions) -> Tensor:
        """Return the statistics of whole rows, and write the gradient over the logits."""

    def scale(self, values: Tensor, factor: Tensor) -> None:
        """Multiply in place by one value. Zeros stay zeros, even if that value is not finite."""

    # The next four take whole rows with labels, and at least one class. A teacher must have the
    # same compute dtype as the logits. So must ``out``, which may be the logits.

    def token_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        """Return (rows, TOKEN_WIDTH) numbers, as in csrc/common/token_statistics.h."""

    def token_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        """Write the gradient of the token statistics. ``factor`` is (rows, TOKEN_FACTORS)."""

    def divergence_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        """Return (rows, DIVERGENCE_WIDTH) numbers, as in csrc/common/divergence.h."""

    def divergence_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        """Write the gradient of the divergence for the student's logits."""

    # The rest take lists that are not empty, of tensors that pass ``memory.are_materialized``.
    # Tensors that correspond have one shape and any strides. No output overlaps another tensor.

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        """Copy each source to its target, with a cast if their dtypes differ."""

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        """Copy from this back end's accelerator straight to another, without a cast."""

    def pack(self, packet: Packet, sources: Tensors) -> None:
        """Copy each source into the packet, with a cast to its dtype there."""

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        """Copy each tensor of the packet to its target, with a cast to the target's dtype."""

    def reduce_many(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors], op: str) -> None:
        """Combine the lists in ``inputs`` from first to last, into each list in ``outputs``."""

    def fingerprint_many(self, tensors: Tensors) -> Tensor:
        """Return an int64 for each tensor, which sums up its bytes in row-major order.

        csrc/common/fingerprint.h defines it. Every back end gives the same value.
        """
