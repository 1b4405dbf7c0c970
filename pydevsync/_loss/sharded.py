"""``sharded_cross_entropy``."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.operands import without
from pydevsync._devices import DeviceLike
from pydevsync._errors import describe
from pydevsync._loss import operands
from pydevsync._loss.options import Options, check_options, deliver
from pydevsync._loss.rows import row_loss, total_of
from pydevsync._loss.vocabulary import Finish, slice_of, vocabulary_loss
from pydevsync._transport.links import move


def _check_shards(who: str, shards: Tensors, dim: int) -> list[int]:
    """Returns the shape of the whole."""
    first = shards[0]
    for index, shard in enumerate(shards):
        operands.check_floating(who, f"shards[{index}]", shard)
        fits = shard.dim() == first.dim() and without(shard.shape, dim) == without(first.shape, dim)
        if not fits or shard.dtype != first.dtype:
            raise ValueError(
                f"{who}: shards[{index}] is {describe(shard)}, but shards[0] is {describe(first)}. "
                f"All must have one dtype and one shape, apart from dimension {dim}."
            )
    shape = list(first.shape)
    shape[dim] = sum(shard.shape[dim] for shard in shards)
    return shape


def batch_part(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int,
    start: int,
    inplace: bool,
    options: Options,
) -> Tensor:
    """For the rows from ``start`` along ``dim``: their losses, or else their sum and its divisor.

    The classes are last, and ``target`` is prepared for the whole batch.
    """
    own = target[(slice(None),) * dim + (slice(start, start + logits.shape[dim]),)]
    if own.is_floating_point() and options.shift:
        logits = logits[..., : own.shape[-2], :]
    own = move(own if own.is_floating_point() else own.contiguous(), logits.device)
    weight = None if weight is None else move(weight, logits.device)
    spec, reduction = (
        options.spec(logits.shape[-1]),
        "none" if options.reduction == "none" else "sum",
    )
    loss, divisor = row_loss(logits, own, weight, spec, float(options.z_loss), reduction, inplace)
    return loss.view(logits.shape[:-1]) if reduction == "none" else torch.stack([loss, divisor])


def sharded_cross_entropy(
    shards: Sequence[Tensor],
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
) -> Tensor:
    """:func:`cross_entropy` of ``torch.cat(shards, dim)``, with each shard left where it is.

    Only the labels and a few numbers a row travel, and the loss is on the first shard's device.
    :func:`cross_entropy` explains the other keywords, and the errors.

    Args:
        shards: Pieces of the logits, on any devices. They may be uneven or empty.
        target: For the whole of the logits, as is ``weight``.
        dim: The dimension that was cut: ``class_dim`` for a split head, else a batch dimension.
    """
    who = "sharded_cross_entropy"
    extras = shift, logit_scale, softcap, z_loss, normalizer, output_dtype, output_device
    options = Options(who, ignore_index, reduction, label_smoothing, *extras)
    check_options(options)
    if not isinstance(shards, (list, tuple)):
        raise TypeError(f"{who}: shards is {describe(shards)}, but must be a list of tensors.")
    if not shards:
        raise ValueError(f"{who}: shards is empty, but must hold at least one tensor.")
    given: dict[str, object] = {f"shards[{index}]": shard for index, shard in enumerate(shards)}
    operands.check_tensors(
        who, given | {"target": target} | operands.extra_tensors(weight, options)
    )
    first = shards[0]
    dim = operands.resolve_dim(who, "dim", dim, first.shape)
    class_dim = operands.resolve_class_dim(who, class_dim, first.shape)
    shape = _check_shards(who, shards, dim)
    operands.check_target(target, shape, class_dim, options)
    classes, home = shape[class_dim], first.device
    dtype = operands.check_dtypes(first.dtype, home, target, weight, classes, who)

    target = operands.prepare_target(target, class_dim, classes, home, options)
    weight = operands.prepare_weight(weight, home, dtype)
    inplace = inplace and not torch.compiler.is_compiling() and not memory.share_storage(shards)
    starts = list(itertools.accumulate([0, *[shard.shape[dim] for shard in shards[:-1]]]))
    shards = [operands.classes_last(shard, class_dim, dtype) for shard in shards]
    if dim != class_dim:
        dim -= dim > class_dim
        parts = [
            batch_part(shard, target, weight, dim, start, inplace, options)
            for shard, start in zip(shards, starts, strict=True)
        ]
        parts = [move(part, home) for part in parts]
        loss = (
            torch.cat(parts, dim)
            if reduction == "none"
            else total_of(parts, options.kernel_reduction())
        )
    else:
        if target.is_floating_point() and shift:
            shards = [shard[..., :-1, :] for shard in shards]
        slices = [
            slice_of(shard, target, weight, options.spec(classes, start))
            for shard, start in zip(shards, starts, strict=True)
        ]
        finish = Finish(classes, int(ignore_index), float(z_loss), options.kernel_reduction())
        loss = vocabulary_loss(slices, weight, finish, inplace)
        loss = loss.view(shards[0].shape[:-1]) if reduction == "none" else loss
    if reduction == "none":
        loss = operands.with_last_position(loss, without(shape, class_dim))
    return deliver(loss, dtype, options)
