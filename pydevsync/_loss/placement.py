"""Brings to each shard of the logits its part of the target and of the class weights."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._collectives.operands import without_dim
from pydevsync._loss import ops
from pydevsync._loss.sources import Source, Target
from pydevsync._loss.teacher import Teacher
from pydevsync._loss.validation import LogitsInfo, check_labels
from pydevsync._transport.links import move


# It is no named tuple, since torch 2.10 cannot compile the properties of one.
@dataclasses.dataclass
class Layout:
    """How the shards of one call lie in the whole logits.

    Attributes:
        whole: Describes the concatenation of all the shards, on the device of our first.
        shards: Describes the shards of this process.
        dim: The dimension along which the logits are split, or None. It is not negative.
        starts: Where each of our shards starts along that dimension.
        dtype: The dtype that torch's loss would have for these operands.
    """

    whole: LogitsInfo
    shards: Sequence[LogitsInfo]
    dim: int | None
    starts: Sequence[int]
    dtype: torch.dtype

    @property
    def classes(self) -> int:
        return self.whole.shape[self.whole.class_dim]

    @property
    def row_dim(self) -> int | None:
        """The dimension of the rows along which the batch is split, or None if it is not."""
        if self.dim is None or self.dim == self.whole.class_dim:
            return None
        # Without the classes, later dimensions move down.
        return self.dim - 1 if self.dim > self.whole.class_dim else self.dim


class Shard(NamedTuple):
    """A piece of the logits, with what it is scored against."""

    source: Source
    target: Target


class Block(NamedTuple):
    """Shards that hold the same rows, and between them all of the classes.

    Attributes:
        weight: The weights of all the classes, on the first shard's device.
        shape: The shape of the rows that are scored.
        padded_shape: The same, but with the last position, which shifted probabilities lack.
    """

    shards: list[Shard]
    weight: Tensor | None
    shape: Sequence[int]
    padded_shape: Sequence[int]


def _check_cpu_labels(labels: Tensor, classes: int, options: LossOptions) -> Tensor:
    """Check the labels if they are on the CPU, and return the tensor to go on with.

    For labels on an accelerator the host would have to wait, so there the kernels give NaN.
    """
    if not labels.is_cpu:
        return labels
    if torch.compiler.is_compiling():
        if not _torch_private.is_transforming():
            return ops.checked_labels(labels, classes, options=options)
    elif memory.is_dense(labels):
        _torch_private.outside_transforms(check_labels, labels, classes, options)
    return labels


def prepare_target(target: Tensor, layout: Layout, options: LossOptions) -> Tensor:
    """Return int64 labels shaped like the rows, or probabilities with their classes last.

    Under ``shift`` the last label is ignored, while probabilities lack their last position.
    """
    whole = layout.whole
    if target.is_floating_point():
        target = target.movedim(whole.class_dim, -1)
        return target[..., 1:, :] if options.shift else target
    # Labels that must come to the CPU anyway are checked there.
    if whole.device.type == "cpu":
        target = move(target, whole.device)
    labels = _check_cpu_labels(target.long().contiguous(), layout.classes, options)
    if options.shift:
        last = torch.full_like(labels[..., :1], options.ignore_index)
        return torch.cat([labels[..., 1:], last], -1)
    return labels.reshape(()) if len(whole.shape) == 1 else labels


def prepare_weight(weight: Tensor | None, layout: Layout) -> Tensor | None:
    """Return the class weights in the compute dtype, on the first shard's device."""
    if weight is None:
        return None
    return move(weight, layout.whole.device).to(compute_dtype_for(layout.dtype)).contiguous()


def place(
    sources: Sequence[Source],
    layout: Layout,
    *,
    target: Tensor,
    weight: Tensor | None,
    teacher: Teacher | None,
    options: LossOptions,
) -> list[Block]:
    """Return a block for each shard of the batch, or else one for all shards of the classes.

    The target and the weights have been prepared. Logits that have a teacher are not split.
    """
    located_sources = zip(sources, layout.shards, layout.starts, strict=True)
    row_dim = layout.row_dim
    if row_dim is not None:
        blocks = []
        for source, info, start in located_sources:
            end = start + without_dim(info.shape, info.class_dim)[row_dim]
            # Unlike narrow(), a slice may run past the end of shifted probabilities.
            index = (slice(None),) * row_dim + (slice(start, end),)
            own_target = Target(target[index], weight, first_class=0, total_classes=layout.classes)
            shard = _place_shard(source, info, own_target, layout, options)
            blocks.append(_make_block([shard], info, own_target.values, shard.target.weight))
        return blocks

    shards = []
    for source, info, start in located_sources:
        own_values = target
        own_weight = weight
        if layout.dim is not None:
            own_classes = slice(start, start + info.shape[info.class_dim])
            if target.is_floating_point():
                own_values = target[..., own_classes]
            if weight is not None:
                own_weight = weight[own_classes]
        own_target = Target(
            own_values, own_weight, first_class=start, total_classes=layout.classes, teacher=teacher
        )
        shards.append(_place_shard(source, info, own_target, layout, options))
    return [_make_block(shards, layout.shards[0], target, weight)]


def _place_shard(
    source: Source, info: LogitsInfo, target: Target, layout: Layout, options: LossOptions
) -> Shard:
    """Put a source's classes last, and bring its target and its class weights to its device."""
    source, values = source.place(target.values, info, layout.dtype, options)
    weight = None if target.weight is None else move(target.weight, info.device)
    teacher = None if target.teacher is None else target.teacher.place(values.shape)
    return Shard(source, Target(values, weight, target.first_class, target.total_classes, teacher))


def _make_block(
    shards: list[Shard], info: LogitsInfo, target: Tensor, weight: Tensor | None
) -> Block:
    shape = target.shape[:-1] if target.is_floating_point() else target.shape
    return Block(shards, weight, shape, padded_shape=without_dim(info.shape, info.class_dim))
