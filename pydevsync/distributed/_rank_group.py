"""Lets the shards of a loss meet when each is on a rank of its own.

A rank needs its shard's offset before it can find its labels, and that takes the lengths of the
others. So it assumes those of the last call, starts its device, and only then sends its own length
in its message. If the assumption turns out wrong, the call is repeated.

The statistics stay where they are, and travel in one all-gather. Operands that must be the same on
every rank are compared by their checksums: in the message for those on the host, and beside the
statistics for those on an accelerator. A *subject* is the phrase that names such an operand, or a
setting, in an error.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _settings
from pydevsync._backends.interface import LossOptions
from pydevsync._collectives.operands import without_dim
from pydevsync._errors import dtype_name
from pydevsync._loss.validation import LogitsInfo
from pydevsync._transport.links import move
from pydevsync.distributed._checksum import checksum
from pydevsync.distributed._group import Failure, Group, failure_of
from pydevsync.distributed._messages import Message, make_message
from pydevsync.distributed._transfer import bytes_of

# These may come from wrongly assumed lengths alone, so they count only once the lengths are known.
_ERRORS_OF_LENGTHS = (IndexError, TypeError, ValueError)
_CHECKSUM_BYTES = 8


class _LengthsChanged(Exception):
    """The shards' lengths were not as assumed. They are known now, so the call can be repeated."""


class _ShardDescription(NamedTuple):
    """What a rank says about its shard.

    Attributes:
        settings: What all ranks must agree on, by subject.
        host_checksums: Those of the operands on the host, by subject.
        device_subjects: The subjects of the operands whose checksums are on an accelerator.
        length: That of the shard, along the dimension that was split.
        assumes_lengths: Whether the rank's work depends on the other shards' lengths.
        uses_accelerator: Whether the shard is on one.
        failure: An error that the rank met while it assumed those lengths.
        result_shape: That of the tensor that the rank brings to ``gather``.
    """

    settings: dict[str, object]
    host_checksums: dict[str, int]
    device_subjects: Sequence[str]
    length: int
    assumes_lengths: bool
    uses_accelerator: bool
    failure: Failure | None = None
    result_shape: Sequence[int] = ()

    def to_message(self, call: str) -> Message:
        """Return the message, with all that changes from step to step among its numbers."""
        content = self._replace(
            host_checksums=dict.fromkeys(self.host_checksums, 0), length=0, result_shape=()
        )
        numbers = [self.length, *self.host_checksums.values(), *self.result_shape]
        return make_message(call, content, numbers)

    def has_checksum(self, subject: str) -> bool:
        return subject in self.host_checksums or subject in self.device_subjects


def _description_in(message: Message) -> _ShardDescription:
    """Return the description from which ``to_message`` made a message."""
    content: _ShardDescription = message.content
    numbers = iter(message.numbers)
    length = next(numbers)
    checksums = {subject: next(numbers) for subject in content.host_checksums}
    return content._replace(host_checksums=checksums, length=length, result_shape=list(numbers))


def _checksums_agree(
    checksums: Tensor, subjects: Sequence[str], shards: Sequence[_ShardDescription]
) -> Tensor:
    """Return whether each subject has one checksum on all ranks that have any, as a tensor.

    Args:
        checksums: A matrix with one row for each rank, and one column for each subject.
    """
    matches = []
    for column, subject in zip(checksums.unbind(1), subjects, strict=True):
        holders = [member for member, shard in enumerate(shards) if shard.has_checksum(subject)]
        if len(holders) < len(shards):
            column = torch.stack([column[member] for member in holders])
        matches.append(column == column[0])
    return torch.cat(matches).all()


class RankGroup:
    """The group of one attempt at a loss, with the interface of ``_loss.groups.Group``.

    The pipeline calls ``locate``, ``gather`` and ``confirm``, in that order. The ranks meet once,
    normally in ``gather``.
    """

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
        # These are set by locate.
        self._splits_classes = False
        self._checksums: dict[str, Tensor] = {}
        self._own: _ShardDescription | None = None
        # These are set when the ranks meet.
        self._has_met = False
        self._operands_agree: Tensor | None = None

    def _shared_settings(
        self, shard: LogitsInfo, dim: int, options: LossOptions
    ) -> dict[str, object]:
        """Return what must be the same on every rank, by subject."""
        shape = without_dim(shard.shape, dim)
        if not self._splits_classes and options.reduction != "none":
            shape = [shard.shape[shard.class_dim]]  # Each rank may pad to its own length.
        soft_target_dtype: str | bool = False
        if self._target.is_floating_point():
            soft_target_dtype = dtype_name(self._target.dtype)
        shared = options._replace(class_dim=shard.class_dim, inplace=False, output_device=None)
        return shared._asdict() | {
            "dim": dim,
            "the shard's dtype": dtype_name(shard.dtype),
            "the shard's shape, apart from dim": shape,
            "the kind of target": soft_target_dtype,
            "whether there are class weights": self._weight is not None,
            "whether there is a normalizer": self._normalizer is not None,
        }

    def _shared_operands(self, *, assumes_lengths: bool) -> dict[str, Tensor]:
        """Return the operands that must have the same values on every rank that has them."""
        operands = {}
        if self._target.is_floating_point():
            if self._splits_classes:
                operands["the probabilities"] = self._target
        elif assumes_lengths:
            operands["the labels"] = self._target
        if self._weight is not None:
            operands["the class weights"] = self._weight.float()
        normalizer = self._normalizer
        if normalizer is not None:
            if not isinstance(normalizer, Tensor):
                normalizer = torch.tensor(float(normalizer), device="cpu")
            operands["the normalizer"] = normalizer.float()
        return operands

    def _needs_lengths(self, shard: LogitsInfo, dim: int, options: LossOptions) -> bool:
        """Return whether this rank must know where its shard lies within the whole logits.

        It need not if the shard has whole rows, and the target is for those rows alone.
        """
        if self._splits_classes:
            return True
        row_dims = without_dim(range(len(shard.shape)), shard.class_dim)
        if options.shift and dim == row_dims[-1]:
            return True  # The label of this shard's last token belongs to the next shard.
        if self._target.is_floating_point():
            own_target_shape = list(shard.shape)
        else:
            own_target_shape = without_dim(shard.shape, shard.class_dim)
        return list(self._target.shape) != own_target_shape

    def _assumed_lengths(self, default_length: int) -> list[int]:
        """Return the lengths of the last such call, or for the first one equal lengths."""
        default = [default_length] * self._group.size
        return self._group.state.shard_lengths.get(self._splits_classes, default)

    def locate(
        self, shards: Sequence[LogitsInfo], dim: int, options: LossOptions
    ) -> tuple[list[int], int]:
        """Describe this rank's shard, and return its assumed start and the whole's length."""
        (shard,) = shards
        group = self._group
        length = shard.shape[dim]
        group.note_accelerator([shard.device])
        self._splits_classes = dim == shard.class_dim
        assumes_lengths = self._needs_lengths(shard, dim, options)

        if _settings.check_ranks():
            for subject, operand in self._shared_operands(assumes_lengths=assumes_lengths).items():
                self._checksums[subject] = checksum(operand)
        checksums = self._checksums.items()
        self._own = _ShardDescription(
            settings=self._shared_settings(shard, dim, options),
            host_checksums={subject: int(value) for subject, value in checksums if value.is_cpu},
            device_subjects=[subject for subject, value in checksums if not value.is_cpu],
            length=length,
            assumes_lengths=assumes_lengths,
            uses_accelerator=shard.device.type != "cpu",
        )
        if not assumes_lengths:
            return [0], length
        lengths = self._assumed_lengths(length)
        if lengths[group.rank] != length:
            self._meet(self._own)  # This raises, since the assumption is wrong.
        start = sum(lengths[: group.rank])
        return [start], sum(lengths)

    def _check_agreement(self, shards: Sequence[_ShardDescription]) -> None:
        """Raise unless all ranks have the same settings, and the same checksums on the host."""
        group = self._group
        for member, shard in enumerate(shards):
            for subject, value in shards[0].settings.items():
                if shard.settings[subject] != value:
                    raise group.disagreement(subject, member, value, shard.settings[subject])
        first_holders: dict[str, int] = {}
        for member, shard in enumerate(shards):
            for subject, own_checksum in shard.host_checksums.items():
                first = first_holders.setdefault(subject, member)
                if own_checksum != shards[first].host_checksums[subject]:
                    raise ValueError(
                        f"{group.caller}: the ranks disagree on {subject}: the values on rank "
                        f"{group.ranks[member]} are not those on rank {group.ranks[first]}."
                    )

    def _meet(self, own: _ShardDescription) -> list[_ShardDescription]:
        """Return every rank's description, or raise the same error on all of them."""
        group = self._group
        self._has_met = True
        messages = group.agree(own.to_message(group.caller))
        shards = list(map(_description_in, messages))
        self._check_agreement(shards)

        lengths = [shard.length for shard in shards]
        assumed_lengths = self._assumed_lengths(lengths[0])
        group.state.shard_lengths[self._splits_classes] = lengths
        if lengths != assumed_lengths and any(shard.assumes_lengths for shard in shards):
            raise _LengthsChanged
        for rank, shard in zip(group.ranks, shards, strict=True):
            if shard.failure is not None:
                raise shard.failure.error_type(f"{shard.failure.text} (on rank {rank})")
        return shards

    def _pack(self, result: Tensor, subjects: Sequence[str], padding_bytes: int) -> Tensor:
        """Return the bytes that this rank sends: its checksums, its result, and padding."""
        parts = []
        for subject in subjects:
            value = self._checksums.get(subject)
            if value is None:
                value = result.new_zeros((), dtype=torch.int64)
            parts.append(bytes_of(move(value, result.device)))
        parts.append(bytes_of(result.detach().contiguous()))
        if padding_bytes:
            parts.append(result.new_zeros(padding_bytes, dtype=torch.uint8))
        return torch.cat(parts)

    def gather(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """Meet the other ranks, and return the result of every shard, given this rank's."""
        assert self._own is not None
        group = self._group
        (result,) = parts
        shards = self._meet(self._own._replace(result_shape=tuple(result.shape)))

        # Each rank sends one row of a matrix. Its width keeps the checksums of all rows aligned.
        subjects = sorted({subject for shard in shards for subject in shard.device_subjects})
        result_bytes = [math.prod(shard.result_shape) * result.itemsize for shard in shards]
        result_start = len(subjects) * _CHECKSUM_BYTES
        longest = max(*result_bytes, 1)
        width = result_start + math.ceil(longest / _CHECKSUM_BYTES) * _CHECKSUM_BYTES
        row = self._pack(result, subjects, padding_bytes=width - result_start - result.nbytes)
        uses_accelerator = any(shard.uses_accelerator for shard in shards)
        sent = move(row, group.comm_device(uses_accelerator=uses_accelerator))
        received = sent.new_empty(group.size * width)
        group.all_gather(received, sent)
        matrix = move(received, result.device).view(group.size, width)

        if subjects:
            checksums = matrix[:, :result_start].view(torch.int64)
            self._operands_agree = _checksums_agree(checksums, subjects, shards)
        results = []
        for member, shard in enumerate(shards):
            if member == group.rank:
                results.append(result)
            else:
                values = matrix[member, result_start : result_start + result_bytes[member]]
                results.append(values.view(result.dtype).view(tuple(shard.result_shape)))
        return results

    def confirm(self, loss: Tensor) -> Tensor:
        """Return the loss, or NaN if the checksums on the devices differ. No host waits for it."""
        if self._operands_agree is None:
            return loss
        one_or_nan = loss.new_ones(()).where(self._operands_agree, math.nan)
        return loss * one_or_nan

    def attempt(self, compute: Callable[["RankGroup"], Tensor]) -> Tensor:
        """Return ``compute(self)``. If it fails before the ranks have met, they all raise."""
        try:
            return compute(self)
        except Exception as error:
            if self._has_met:
                raise
            if self._own is not None and isinstance(error, _ERRORS_OF_LENGTHS):
                # This raises: the failure if the lengths were right, or else _LengthsChanged.
                self._meet(self._own._replace(failure=failure_of(error)))
            self._group.report_error(error)
            raise


def run_on_ranks(
    compute: Callable[[RankGroup], Tensor],
    caller: str,
    process_group: dist.ProcessGroup | None,
    *,
    dim: int,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | float | None,
) -> Tensor:
    """Run a loss with a ``RankGroup`` for these operands, and again if the lengths have changed."""
    group = Group(caller, process_group)

    def attempt() -> Tensor:
        rank_group = RankGroup(group, dim=dim, target=target, weight=weight, normalizer=normalizer)
        return rank_group.attempt(compute)

    with contextlib.suppress(_LengthsChanged):
        return attempt()
    return attempt()
