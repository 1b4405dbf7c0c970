"""How the shards of a loss meet when each is on a rank of its own.

A rank needs its shard's offset before it can find its labels, and that takes the lengths of the
others. So it assumes those of the last call, and sends its own length with its message. Only if
the assumption turns out wrong is there a second round.

On the CPU that one message also carries the shard's results, and a checksum of each operand that
must be the same everywhere. What is on an accelerator stays there, and goes in a second collective.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._collectives.operands import without
from pydevsync._errors import dtype_name
from pydevsync._loss.validation import LogitsInfo
from pydevsync._transport.links import move
from pydevsync.distributed._checksum import checksum
from pydevsync.distributed._team import Team

# These may come from wrong lengths alone, so they count only once the lengths are known.
_ERRORS_OF_LENGTHS = (IndexError, TypeError, ValueError)


class _LengthsChanged(Exception):
    """The shards' lengths were not as assumed. They are known now, so the call can be repeated."""


class _Message(NamedTuple):
    settings: dict[str, object]  # on which all ranks must agree
    checksums: dict[str, int | None]  # None for an operand on an accelerator
    length: int
    assumes_lengths: bool
    error: Exception | None = None
    shape: Sequence[int] = ()  # of the shard's results
    values: NDArray[Any] | None = None  # None for results on an accelerator

    def needs_device(self) -> bool:
        return self.values is None or None in self.checksums.values()


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)


class RankGroup:
    """The ``Group`` of one attempt at a loss. The ranks meet once, in ``gather``."""

    is_local = False

    def __init__(
        self,
        team: Team,
        *,
        dim: int,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | float | None,
    ) -> None:
        self.dim: int | None = dim
        self._team = team
        self._target = target
        self._weight = weight
        self._normalizer = normalizer
        self._message: _Message | None = None
        self._has_met = False
        self._checksums: dict[str, Tensor] = {}
        self._operands_agree: Tensor | None = None

    def _settings(self, shard: LogitsInfo, dim: int, options: LossOptions) -> dict[str, object]:
        target, normalizer = self._target, self._normalizer
        shape = without(shard.shape, dim)
        if not self._cuts_classes and options.reduction != "none":
            shape = [shard.shape[shard.class_dim]]  # each may pad to its own length
        shared = options._replace(class_dim=shard.class_dim, inplace=False, output_device=None)
        return shared._asdict() | {
            "dim": dim,
            "the shard's dtype": dtype_name(shard.dtype),
            "the shard's shape, apart from dim": shape,
            "the kind of target": target.is_floating_point() and dtype_name(target.dtype),
            "whether there are class weights": self._weight is not None,
            "whether there is a normalizer": normalizer is not None,
        }

    def _shared_operands(self, assumes_lengths: bool) -> dict[str, Tensor]:
        """Return the operands that must have the same values on every rank that has them."""
        operands = {}
        if not self._target.is_floating_point():
            if assumes_lengths:
                operands["the labels"] = self._target
        elif self._cuts_classes:
            operands["the probabilities"] = self._target
        if self._weight is not None:
            operands["the class weights"] = self._weight.float()
        if self._normalizer is not None:
            operands["the normalizer"] = torch.as_tensor(self._normalizer).float()
        return operands

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        (shard,) = shards
        team, length = self._team, shard.shape[dim]
        team.adopt([shard.device])
        self._cuts_classes = dim == shard.class_dim
        # With its own rows' target, a shard needs nothing of the others.
        row_dims = without(range(len(shard.shape)), shard.class_dim)
        shift_crosses = options.shift and [dim] == row_dims[-1:]
        rows = without(shard.shape, shard.class_dim)
        own_shape = list(shard.shape) if self._target.is_floating_point() else rows
        assumes = self._cuts_classes or shift_crosses or list(self._target.shape) != own_shape

        for subject, operand in self._shared_operands(assumes).items():
            self._checksums[subject] = checksum(operand)
        known = {s: int(value) if value.is_cpu else None for s, value in self._checksums.items()}
        self._message = _Message(self._settings(shard, dim, options), known, length, assumes)
        if not assumes:
            return [0], length
        lengths = team.memory.shard_lengths.get(self._cuts_classes) or [length] * team.size
        if lengths[team.rank] != length:
            self._meet(self._message)  # this raises, since the assumption is wrong
        return [sum(lengths[: team.rank])], sum(lengths)

    def _check_agreement(self, messages: Sequence[_Message]) -> None:
        for index, message in enumerate(messages):
            for subject, value in messages[0].settings.items():
                if message.settings[subject] != value:
                    raise self._team.disagreement(subject, index, value, message.settings[subject])
        first_seen: dict[str, tuple[int, int]] = {}
        for index, message in enumerate(messages):
            for subject, own in message.checksums.items():
                if own is None:
                    continue
                first, value = first_seen.setdefault(subject, (index, own))
                if own != value:
                    ranks = self._team.ranks
                    raise ValueError(
                        f"{self._team.who}: the ranks disagree on {subject}: the values on rank "
                        f"{ranks[index]} are not those on rank {ranks[first]}."
                    )

    def _meet(self, own: _Message) -> list[_Message]:
        """Return every rank's message, or raise the same error on all of them."""
        team = self._team
        self._has_met = True
        messages = team.share(team.who, lambda: own, grow=True)
        self._check_agreement(messages)
        lengths = [message.length for message in messages]
        assumed = team.memory.shard_lengths.get(self._cuts_classes) or lengths[:1] * team.size
        team.memory.shard_lengths[self._cuts_classes] = lengths
        if lengths != assumed and any(message.assumes_lengths for message in messages):
            raise _LengthsChanged
        for rank, message in zip(team.ranks, messages, strict=True):
            if message.error is not None:
                raise type(message.error)(f"{message.error} (on rank {rank})")
        return messages

    def _gather_on_devices(self, own: Tensor, messages: Sequence[_Message]) -> list[Tensor]:
        """Exchange the results with the checksums behind them, and compare those on the device."""
        subjects = sorted({subject for message in messages for subject in message.checksums})
        zero = own.new_zeros((), dtype=torch.int64)
        checksums = [move(self._checksums.get(subject, zero), own.device) for subject in subjects]
        header = _as_bytes(torch.stack([zero, *checksums]))
        sizes = [math.prod(message.shape) * own.itemsize for message in messages]
        # Each rank's bytes are one row of a matrix, and must stay aligned there.
        padding = header.new_zeros(max(sizes) + -max(sizes) % 8 - own.nbytes)
        sent = move(torch.cat([header, _as_bytes(own), padding]), self._team.wire(True))
        received = [move(part, own.device) for part in self._team.gather_bytes(sent)]

        headers = torch.stack([part[: len(header)] for part in received]).view(torch.int64)
        agreements = [zero == 0]
        for column, subject in enumerate(subjects, start=1):
            holders = [index for index, m in enumerate(messages) if subject in m.checksums]
            values = torch.stack([headers[index, column] for index in holders])
            agreements.append((values == values[0]).all())
        self._operands_agree = torch.stack(agreements).all()
        parts = zip(received, sizes, messages, strict=True)
        return [
            part[len(header) : len(header) + size].view(own.dtype).view(message.shape)
            for part, size, message in parts
        ]

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        assert self._message is not None
        (own,) = parts
        values = own.detach().contiguous().numpy() if own.is_cpu else None
        messages = self._meet(self._message._replace(shape=tuple(own.shape), values=values))
        if any(message.needs_device() for message in messages):
            gathered = self._gather_on_devices(own.detach(), messages)
        else:
            gathered = [torch.from_numpy(message.values) for message in messages]
        gathered[self._team.rank] = own
        return gathered

    def confirm(self, loss: Tensor) -> Tensor:
        if self._operands_agree is None:
            return loss
        return loss * loss.new_ones(()).where(self._operands_agree, math.nan)

    def attempt(self, compute: Callable[["RankGroup"], Tensor]) -> Tensor:
        """Return ``compute(self)``. If it fails before the ranks have met, they all raise."""
        try:
            return compute(self)
        except Exception as error:
            if self._has_met:
                raise
            if self._message is not None and isinstance(error, _ERRORS_OF_LENGTHS):
                self._meet(self._message._replace(error=error))
            self._team.share(self._team.who, functools.partial(_raise, error), grow=True)
            raise


def _raise(error: Exception) -> None:
    raise error


def run_on_ranks(compute: Callable[[RankGroup], Tensor], team: Team, **operands: Any) -> Tensor:
    """Run a loss with a ``RankGroup`` for these operands, and again if the lengths have changed."""
    try:
        return RankGroup(team, **operands).attempt(compute)
    except _LengthsChanged:
        pass
    return RankGroup(team, **operands).attempt(compute)
