"""The loss of logits whose classes lie in slices on several devices.

Each slice is reduced to four numbers a row where it lies. Those meet on one device, and two
numbers a row go back for the gradient.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import reference
from pydevsync._backends.interface import RowSpec, Tensors
from pydevsync._loss import ops, rows
from pydevsync._loss.operands import needs_formula
from pydevsync._transport.links import move
from pydevsync._transport.streams import backward_on, current_streams


class Slice(NamedTuple):
    """The arguments of ``row_stats`` for one slice, all on its device."""

    logits: Tensor
    target: Tensor
    weight: Tensor | None
    spec: RowSpec


class Finish(NamedTuple):
    """The last arguments of ``finish_rows``."""

    classes: int
    ignore_index: int
    z_loss: float
    reduction: str


def _formula(slices: Sequence[Slice], weight: Tensor | None, finish: Finish) -> Tensor:
    home = slices[0].logits.device
    stats = torch.stack([move(reference.stats_of(*part), home) for part in slices])
    labels = rows.labels_in(slices[0].target)
    return reference.REFERENCE.finish_rows(stats, labels, weight, *finish)[0]


def _slices_of(flat: Sequence[Any], specs: Sequence[RowSpec]) -> list[Slice]:
    return [Slice(flat[3 * i], flat[3 * i + 1], flat[3 * i + 2], s) for i, s in enumerate(specs)]


class _VocabularyLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, specs: list[RowSpec], finish: Finish, inplace: bool, weight: Any, *flat: Any
    ) -> Tensor:
        slices, home = _slices_of(flat, specs), flat[0].device
        # Every device starts before any is asked for its result.
        parts = [ops.row_stats(*part[:3], *part.spec) for part in slices]
        stats = torch.stack([move(part, home) for part in parts])
        loss, divisor, saved = ops.finish_rows(stats, rows.labels_in(flat[1]), weight, *finish)
        ctx.save_for_backward(weight, divisor, saved, *flat)
        ctx.specs, ctx.finish, ctx.inplace = specs, finish, inplace
        compiling = torch.compiler.is_compiling()
        ctx.streams = [] if compiling else current_streams(part.logits.device for part in slices)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, divisor, saved, *flat = ctx.saved_tensors
        slices = _slices_of(flat, ctx.specs)
        learned = [i for i in range(len(slices)) if ctx.needs_input_grad[4 + 3 * i]]
        found: Tensors
        with backward_on(ctx.streams) if ctx.streams else contextlib.nullcontext():
            if torch.is_grad_enabled():
                slices = [part._replace(logits=part.logits.view_as(part.logits)) for part in slices]
                loss, logits = (
                    _formula(slices, weight, ctx.finish),
                    [slices[i].logits for i in learned],
                )
                found = torch.autograd.grad(loss, logits, upstream, create_graph=True)
            else:
                factor = upstream / divisor if ctx.finish.reduction == "mean" else upstream
                parts = [slices[index] for index in learned]
                sent = [[move(t, part.logits.device) for t in (saved, factor)] for part in parts]
                found = [
                    rows.gradient(part.logits, ctx.inplace, *part[1:3], *small, None, *part.spec)
                    for part, small in zip(parts, sent, strict=True)
                ]
        results: list[Tensor | None] = [None] * (4 + len(flat))
        for index, gradient in zip(learned, found, strict=True):
            results[4 + 3 * index] = gradient
        return tuple(results)


def slice_of(logits: Tensor, target: Tensor, weight: Tensor | None, spec: RowSpec) -> Slice:
    """Bring to the logits their part of the whole target and class weights."""
    device, classes = logits.device, slice(spec.first_class, spec.first_class + logits.shape[-1])
    target = move(target[..., classes] if target.is_floating_point() else target, device)
    logits, target = rows.within_rank(logits, target)
    return Slice(logits, target, None if weight is None else move(weight[classes], device), spec)


def vocabulary_loss(
    slices: Sequence[Slice], weight: Tensor | None, finish: Finish, inplace: bool
) -> Tensor:
    """As ``row_loss``, on the first slice's device, where ``weight`` must be."""
    if any(needs_formula(*p[:3]) or rows.wants_target_gradient(*p[1:3]) for p in slices):
        return _formula(slices, weight, finish)
    inplace = inplace and all(rows.may_overwrite(part.logits) for part in slices)
    # Slices on one device share their labels, and torch.compile takes no tensor twice.
    flat = [t for p in slices for t in (p.logits, p.target.view_as(p.target), p.weight)]
    return _VocabularyLoss.apply([part.spec for part in slices], finish, inplace, weight, *flat)
