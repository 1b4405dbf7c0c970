"""How the shards of a loss meet. Here all are in this process; in ``distributed``, on ranks."""

import itertools
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss.validation import LogitsInfo
from pydevsync._transport.links import move


class Group(Protocol):
    """All the shards of one call. The pipeline works on those that this process has.

    Attributes:
        dim: The dimension along which the logits are cut, as the caller gave it, or None.
        is_local: Whether this process has every shard. If not, another may yet refuse the call,
            so nothing is written during it, and autograd cannot follow what ``gather`` returns.
    """

    dim: int | None
    is_local: bool

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        """Return where each of our shards starts along ``dim``, and the length of the whole."""

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Given a small tensor from each of our shards, return every shard's, beside our first."""

    def confirm(self, loss: Tensor) -> Tensor:
        """Return the loss, or NaN if a device found that the shards were given unlike operands."""


class LocalGroup:
    """Shards on any devices of this process. Logits that are not cut are one shard."""

    is_local = True

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        *starts, total = itertools.accumulate([0, *[shard.shape[dim] for shard in shards]])
        return starts, total

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        device = parts[0].device
        return [move(part, device) for part in parts]

    def confirm(self, loss: Tensor) -> Tensor:
        return loss
