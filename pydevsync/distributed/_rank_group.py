"""How the shards of a loss meet when each is on a rank of its own.

A rank needs its shard's offset before it can find its labels, and that takes the lengths of the
others. So it assumes those of the last call, starts its device, and only then sends its own length
in its message. If the assumption turns out wrong, the call is repeated.

The statistics stay where they are, and travel in one all-gather. Operands that must be the same on
every rank are compared by their checksums: in the message for those on the host, and beside the
statistics for those on an accelerator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _settings
from pydevsync._backends.interface import LossOptions
from pydevsync._collectives.operands import without
from pydevsync._errors import dtype_name
from pydevsync._loss.validation import LogitsInfo
from pydevsync._transport.links import move
from pydevsync.distributed._checksum import checksum
from pydevsync.distributed._group import Failure, Group, failure_of
from pydevsync.distributed._messages import Message, make_message

# These may come from wrong lengths alone, so they count only once the lengths are known.
_ERRORS_OF_LENGTHS = (IndexError, TypeError, ValueError)
_CHECKSUM_BYTES = 8


class _LengthsChanged(Exception):
    """The shards' lengths were not as assumed. They are known now, so the call can be repeated."""


class _ShardDescription(NamedTuple):
    """What a rank says about its shard."""

    settings: dict[str, object]  # on which all ranks must agree
    host_checksums: dict[str, int]
    device_checksums: Sequence[str]  # their subjects
    length: int
    assumes_lengths: bool
    accelerated: bool
    failure: Failure | None = None
    shape: Sequence[int] = ()  # of the shard's results

    def to_message(self, call: str) -> Message:
        """Return the message, with all that changes from step to step among its numbers."""
        lasting = self._replace(
            host_checksums=dict.fromkeys(self.host_checksums, 0), length=0, shape=()
        )
        numbers = [self.length, *self.host_checksums.values(), *self.shape]
        return make_message(call, lasting, numbers)

    def has_checksum(self, subject: str) -> bool:
        return subject in self.host_checksums or subject in self.device_checksums


def _description_in(message: Message) -> _ShardDescription:
    lasting: _ShardDescription = message.content
    length, *numbers = message.numbers
    checksums = dict(zip(lasting.host_checksums, numbers, strict=False))
    return lasting._replace(
        host_checksums=checksums, length=length, shape=numbers[len(checksums) :]
    )


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class RankGroup:
    """The ``Group`` of one attempt at a loss. The ranks meet once, in ``gather``."""

    is_local = False

    def __init__(
        self,
        group: Group,
        *,
        dim: int,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | float | None,
    ) -> None:
        self.dim: int | None = dim
        self._group = group
        self._target = target
        self._weight = weight
        self._normalizer = normalizer
        self._own: _ShardDescription | None = None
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
        normalizer = self._normalizer
        if normalizer is not None:
            if not isinstance(normalizer, Tensor):
                normalizer = torch.tensor(float(normalizer), device="cpu")
            operands["the normalizer"] = normalizer.float()
        return operands

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        (shard,) = shards
        group = self._group
        length = shard.shape[dim]
        group.adopt([shard.device])
        self._cuts_classes = dim == shard.class_dim
        # With its own rows' target, a shard needs nothing of the others.
        row_dims = without(range(len(shard.shape)), shard.class_dim)
        shift_crosses = options.shift and [dim] == row_dims[-1:]
        rows = without(shard.shape, shard.class_dim)
        own_shape = list(shard.shape) if self._target.is_floating_point() else rows
        assumes = self._cuts_classes or shift_crosses or list(self._target.shape) != own_shape

        if _settings.check_ranks():
            for subject, operand in self._shared_operands(assumes).items():
                self._checksums[subject] = checksum(operand)
        checksums = self._checksums.items()
        self._own = _ShardDescription(
            settings=self._settings(shard, dim, options),
            host_checksums={subject: int(value) for subject, value in checksums if value.is_cpu},
            device_checksums=[subject for subject, value in checksums if not value.is_cpu],
            length=length,
            assumes_lengths=assumes,
            accelerated=shard.device.type != "cpu",
        )
        if not assumes:
            return [0], length
        lengths = group.state.shard_lengths.get(self._cuts_classes) or [length] * group.size
        if lengths[group.rank] != length:
            self._meet(self._own)  # this raises, since the assumption is wrong
        return [sum(lengths[: group.rank])], sum(lengths)

    def _check_agreement(self, shards: Sequence[_ShardDescription]) -> None:
        group = self._group
        for index, shard in enumerate(shards):
            for subject, value in shards[0].settings.items():
                if shard.settings[subject] != value:
                    raise group.disagreement(subject, index, value, shard.settings[subject])
        first_seen: dict[str, tuple[int, int]] = {}
        for index, shard in enumerate(shards):
            for subject, own in shard.host_checksums.items():
                first, value = first_seen.setdefault(subject, (index, own))
                if own != value:
                    raise ValueError(
                        f"{group.caller}: the ranks disagree on {subject}: the values on rank "
                        f"{group.ranks[index]} are not those on rank {group.ranks[first]}."
                    )

    def _meet(self, own: _ShardDescription) -> list[_ShardDescription]:
        """Return every rank's description, or raise the same error on all of them."""
        group = self._group
        self._has_met = True
        shards = list(map(_description_in, group.agree(own.to_message(group.caller))))
        self._check_agreement(shards)
        lengths = [shard.length for shard in shards]
        assumed = group.state.shard_lengths.get(self._cuts_classes) or lengths[:1] * group.size
        group.state.shard_lengths[self._cuts_classes] = lengths
        if lengths != assumed and any(shard.assumes_lengths for shard in shards):
            raise _LengthsChanged
        for rank, shard in zip(group.ranks, shards, strict=True):
            if shard.failure is not None:
                raise shard.failure.kind(f"{shard.failure.text} (on rank {rank})")
        return shards

    def _compare_on_device(
        self, checksums: Tensor, subjects: Sequence[str], shards: Sequence[_ShardDescription]
    ) -> Tensor:
        """Return whether each column of checksums is the same for all ranks that have one."""
        columns = []
        for column, subject in zip(checksums.unbind(1), subjects, strict=True):
            holders = [index for index, shard in enumerate(shards) if shard.has_checksum(subject)]
            if len(holders) < len(shards):
                column = torch.stack([column[index] for index in holders])
            columns.append(column == column[0])
        return torch.cat(columns).all()

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        assert self._own is not None
        group = self._group
        (own,) = parts
        shards = self._meet(self._own._replace(shape=tuple(own.shape)))

        # Each rank sends one row of a matrix: its checksums, its results, and padding to align.
        subjects = sorted({subject for shard in shards for subject in shard.device_checksums})
        sizes = [math.prod(shard.shape) * own.itemsize for shard in shards]
        start = len(subjects) * _CHECKSUM_BYTES
        width = start + max(*sizes, 1) + -max(*sizes, 1) % _CHECKSUM_BYTES
        row = []
        for subject in subjects:
            value = self._checksums.get(subject)
            if value is None:
                value = own.new_zeros((), dtype=torch.int64)
            row.append(_as_bytes(move(value, own.device)))
        row.append(_as_bytes(own.detach()))
        if start + own.nbytes < width:
            row.append(own.new_zeros(width - start - own.nbytes, dtype=torch.uint8))
        device = group.comm_device(any(shard.accelerated for shard in shards))
        sent = move(torch.cat(row), device)
        received = sent.new_empty(group.size * width)
        group.all_gather(received, sent)
        matrix = move(received, own.device).view(group.size, width)

        if subjects:
            checksums = matrix[:, :start].view(torch.int64)
            self._operands_agree = self._compare_on_device(checksums, subjects, shards)
        gathered = []
        for index, (shard, size) in enumerate(zip(shards, sizes, strict=True)):
            if index == group.rank:
                gathered.append(own)
            else:
                values = matrix[index, start : start + size]
                gathered.append(values.view(own.dtype).view(tuple(shard.shape)))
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
            if self._own is not None and isinstance(error, _ERRORS_OF_LENGTHS):
                self._meet(self._own._replace(failure=failure_of(error)))
            self._group.report(error)
            raise


def run_on_ranks(
    compute: Callable[[RankGroup], Tensor], caller: str, process_group: Any, **operands: Any
) -> Tensor:
    """Run a loss with a ``RankGroup`` for these operands, and again if the lengths have changed."""
    group = Group(caller, process_group)
    try:
        return RankGroup(group, **operands).attempt(compute)
    except _LengthsChanged:
        pass
    return RankGroup(group, **operands).attempt(compute)
