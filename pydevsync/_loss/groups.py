"""How the shards of a loss exchange their results.

Here all of them are in this process. ``distributed`` has the group for shards on ranks.
"""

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
        dim: The dimension along which the logits are split, as the caller gave it, or None.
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
        """Take a small tensor from each of our shards, and return one from every shard.

        The results are on the device of the first tensor that was given.
        """

    def confirm(self, loss: Tensor) -> Tensor:
        """Return the loss, or NaN if a device found that the shards' shared operands differ."""


class LocalGroup:
    """Shards on any devices of this process. Logits that are not split are one shard."""

    is_local = True

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        lengths = [shard.shape[dim] for shard in shards]
        *starts, total = itertools.accumulate([0, *lengths])
        return starts, total

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        device = parts[0].device
        return [move(part, device) for part in parts]

    def confirm(self, loss: Tensor) -> Tensor:
        return loss
