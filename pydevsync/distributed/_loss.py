"""``sharded_cross_entropy`` with one shard a rank.

A rank needs its shard's offset before it can find its labels, and that takes the lengths of the
others. So it assumes those of the last call, and sends its own length beside its statistics. Only
if the assumption turns out wrong is there a second round.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from pydevsync._backends import CPU, memory
from pydevsync._collectives.operands import without
from pydevsync._devices import DeviceLike
from pydevsync._errors import dtype_name
from pydevsync._loss import operands, ops, rows
from pydevsync._loss.options import Options, check_options, deliver
from pydevsync._loss.sharded import batch_part
from pydevsync._loss.vocabulary import Finish, Slice, slice_of
from pydevsync._tracing import eager
from pydevsync._transport.links import move
from pydevsync.distributed._team import Team
from pydevsync.distributed._transfer import with_length

_LABELS = "the labels"


class _Note(NamedTuple):
    terms: dict[str, Any]  # on which all ranks must agree
    length: int
    values: NDArray[Any] | Exception  # for the lengths that were assumed
    assumes: bool


class _SliceLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        part: Slice,
        stats: Tensor,
        weight: Any,
        finish: Finish,
        inplace: bool,
    ) -> Tensor:
        loss, divisor, saved = ops.finish_rows(stats, rows.labels_in(part.target), weight, *finish)
        ctx.save_for_backward(logits, part.target, part.weight, saved, divisor)
        ctx.spec, ctx.mean, ctx.inplace = part.spec, finish.reduction == "mean", inplace
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("distributed.sharded_cross_entropy has no second derivative.")
        logits, *others, divisor = ctx.saved_tensors
        small = upstream, divisor if ctx.mean else None
        return rows.gradient(logits, ctx.inplace, *others, *small, *ctx.spec), *[None] * 5


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().to(CPU).contiguous().numpy()


def _digest(tensor: Tensor | None) -> str | None:
    return (
        None
        if tensor is None
        else hashlib.sha256(_array(tensor.double()).tobytes()).hexdigest()[:12]
    )


class _Shard:
    """This rank's part of the loss."""

    def __init__(
        self,
        shard: Tensor,
        target: Tensor,
        weight: Tensor | None,
        dim: int,
        class_dim: int,
        inplace: bool,
        options: Options,
    ) -> None:
        who = options.who
        check_options(options)
        operands.check_tensors(
            who, {"shard": shard, "target": target} | operands.extra_tensors(weight, options)
        )
        operands.check_floating(who, "shard", shard)
        if not memory.is_plain(shard) or rows.wants_target_gradient(target, weight):
            raise TypeError(
                f"{who}: shard must be a plain tensor, and the only one to need a gradient."
            )
        self.dim = operands.resolve_dim(who, "dim", dim, shard.shape)
        self.class_dim = operands.resolve_class_dim(who, class_dim, shard.shape)
        self.shard, self.target, self.weight, self.options = shard, target, weight, options
        self.inplace = inplace and rows.may_overwrite(shard)
        self.by_class, self.length = self.dim == self.class_dim, shard.shape[self.dim]
        self.row_dim = self.dim - (self.dim > self.class_dim)
        # With its own rows' target, a shard needs nothing of the others.
        own = shard.shape if target.is_floating_point() else without(shard.shape, self.class_dim)
        crosses = options.shift and self.row_dim == shard.dim() - 2
        self.assumes = self.by_class or crosses or list(target.shape) != list(own)

    def terms(self) -> dict[str, Any]:
        options = self.options._replace(output_device=None)._asdict()
        if (normalizer := self.options.normalizer) is not None:
            options["normalizer"] = float(normalizer)
        labels = rows.labels_in(self.target) if self.assumes else None
        shape = without(self.shard.shape, self.dim)
        if not self.by_class and self.options.reduction != "none":  # each may pad to its own length
            shape = [self.shard.shape[self.class_dim]]
        return options | {
            "dim and class_dim": (self.dim, self.class_dim),
            "the shard's dtype": dtype_name(self.shard.dtype),
            "the shard's shape, apart from dim": shape,
            "the kind of target": self.target.is_floating_point() and dtype_name(self.target.dtype),
            _LABELS: _digest(labels),
            "the class weights": _digest(self.weight),
        }

    def compute(self, lengths: Sequence[int], rank: int) -> Tensor:
        """What the other ranks need: four numbers a row, a loss for each row, or two sums."""
        shard, options, device = self.shard, self.options, self.shard.device
        start, total = (sum(lengths[:rank]), sum(lengths)) if self.assumes else (0, self.length)
        shape = with_length(shard.shape, self.dim, total)
        operands.check_target(self.target, shape, self.class_dim, options)
        classes = shape[self.class_dim]
        self.dtype = operands.check_dtypes(
            shard.dtype, device, self.target, self.weight, classes, options.who
        )
        target = operands.prepare_target(self.target, self.class_dim, classes, device, options)
        self.wide_weight = weight = operands.prepare_weight(self.weight, device, self.dtype)
        logits = operands.classes_last(shard, self.class_dim, self.dtype)
        if self.by_class:
            logits = logits[..., :-1, :] if target.is_floating_point() and options.shift else logits
            self.rows = logits.shape[:-1]
            self.part = slice_of(logits, target, weight, options.spec(classes, start))
            return ops.row_stats(self.part.logits.detach(), *self.part[1:3], *self.part.spec)
        losses = batch_part(logits, target, weight, self.row_dim, start, self.inplace, options)
        if options.reduction != "none":
            return losses
        return operands.with_last_position(losses, without(shard.shape, self.class_dim))

    def finish(self, parts: list[Tensor], lengths: Sequence[int]) -> Tensor:
        options, shape = self.options, without(self.shard.shape, self.class_dim)
        reduction = options.kernel_reduction()
        if not self.by_class:
            return (
                torch.cat(parts, self.row_dim)
                if reduction == "none"
                else rows.total_of(parts, reduction)
            )
        finish = Finish(sum(lengths), int(options.ignore_index), float(options.z_loss), reduction)
        loss = _SliceLoss.apply(
            self.part.logits, self.part, torch.stack(parts), self.wide_weight, finish, self.inplace
        )
        return (
            operands.with_last_position(loss.view(self.rows), shape)
            if reduction == "none"
            else loss
        )


def _loss(team: Team, *arguments: Any) -> Tensor:
    shards: list[_Shard] = []
    results: list[Tensor] = []
    assumed: list[int] = []

    def prepare() -> _Note:
        if not shards:
            shards.append(_Shard(*arguments))
            team.adopt([shards[0].shard.device])
            assumed.extend(
                team.memory.shard_lengths.get(shards[0].by_class) or [shards[0].length] * team.size
            )
        shard, values = shards[0], Exception()
        try:
            if not shard.assumes or assumed[team.rank] == shard.length:
                results.append(shard.compute(assumed, team.rank))
                return _Note(shard.terms(), shard.length, _array(results[-1]), shard.assumes)
        except (IndexError, TypeError, ValueError) as error:  # perhaps only for these lengths
            values = error
        return _Note(shard.terms(), shard.length, values, shard.assumes)

    notes = team.share(team.who, prepare, grow=True)
    for index, note in enumerate(notes):
        for subject, value in notes[0].terms.items():
            # Labels are compared only where they are those of the whole batch.
            own_labels = subject == _LABELS and None in (value, note.terms[subject])
            if note.terms[subject] != value and not own_labels:
                raise team.disagreement(subject, index, value, note.terms[subject])
    shard, lengths = shards[0], [note.length for note in notes]
    expected = team.memory.shard_lengths.get(shard.by_class)
    team.memory.shard_lengths[shard.by_class] = lengths
    if any(note.assumes for note in notes) and lengths != (expected or lengths[:1] * team.size):
        assumed[:] = lengths
        notes = team.share(team.who, prepare, grow=True)
    parts = []
    for rank, note in zip(team.ranks, notes, strict=True):
        if isinstance(note.values, Exception):
            raise type(note.values)(f"{note.values} (on rank {rank})")
        parts.append(torch.from_numpy(note.values))
    parts = [move(part, shard.shard.device) for part in parts]
    parts[team.rank] = results[-1]
    return deliver(shard.finish(parts, lengths), shard.dtype, shard.options)


def sharded_cross_entropy(
    shard: Tensor,
    target: Tensor,
    *,
    dim: int,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_dim: int = 1,
    inplace: bool = False,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    output_dtype: torch.dtype | None = None,
    output_device: DeviceLike | None = None,
    group: Any = None,
) -> Tensor:
    """``pydevsync.sharded_cross_entropy`` of all ranks' shards, in rank order.

    Every rank gets the same loss, and its shard gets the gradient of that one loss. Forward takes
    one small collective, or more when the shards' sizes have changed; backward takes none.

    DistributedDataParallel averages gradients over the ranks, while these must be added. So under
    it, with shards of the batch, multiply the loss by the size of the group before ``backward``.

    Args:
        shard: This rank's slice of the logits along ``dim``. Slices may be uneven or empty.
        target: For the whole of the logits. With slices of the batch it may be this rank's own.
    """
    team = Team("distributed.sharded_cross_entropy", group)
    extras = shift, logit_scale, softcap, z_loss, normalizer, output_dtype, output_device
    options = Options(team.who, ignore_index, reduction, label_smoothing, *extras)
    return eager(_loss)(team, shard, target, weight, dim, class_dim, inplace, options)
