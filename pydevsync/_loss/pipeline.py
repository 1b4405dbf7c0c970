"""The steps that every loss takes: validate, place, compute each block of rows, and combine them.

Three independent parts say which loss it is. A source supplies logits, an objective is the
mathematics of a row, and a group says how shards meet.
"""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import formulas, memory
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._loss import placement, validation
from pydevsync._loss.function import (
    BlockLoss,
    LossFunction,
    block_tensors,
    reference_loss,
    requires_grad,
)
from pydevsync._loss.groups import Group
from pydevsync._loss.inplace import permit_overwrites
from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._loss.objectives import Objective, Outputs
from pydevsync._loss.placement import Block, Layout
from pydevsync._loss.sources import Logits, Source
from pydevsync._loss.teacher import Teacher
from pydevsync._transport.links import move

Normalizer = Tensor | float | None


def _validate(
    objective: Objective,
    sources: Sequence[Source],
    group: Group,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Normalizer,
    options: LossOptions,
) -> Layout:
    caller = options.caller
    operands = {name: value for source in sources for name, value in source.operands().items()}
    operands["target"] = target
    if weight is not None:
        operands["weight"] = weight
    if isinstance(normalizer, Tensor):
        operands["normalizer"] = normalizer
    validation.check_tensors(caller, operands)
    shards = [source.check(options) for source in sources]
    whole = shards[0]
    dim = None
    starts = [0]
    if group.dim is not None:
        dim = validation.resolve_dim(caller, "dim", group.dim, whole.shape)
        validation.check_shards(caller, shards, dim)
        starts, length = group.locate(shards, dim, options)
        whole = whole._replace(shape=(*whole.shape[:dim], length, *whole.shape[dim + 1 :]))
    objective.check(whole, target, options)
    if weight is not None:
        validation.check_weight(caller, weight, target, whole)
    return Layout(whole, shards, dim, starts, validation.loss_dtype(whole, target, weight))


def _lazy_logits_of(source: Source) -> LazyTensor | None:
    if isinstance(source, Logits) and isinstance(source.values, LazyTensor):
        return source.values
    return None


def _without_lazy_logits(
    sources: Sequence[Source], options: LossOptions, *, can_take_head: bool
) -> tuple[Sequence[Source], LossOptions]:
    """Replace logits that are built when read by their head, or else build them."""
    found: list[Source] = []
    for source in sources:
        logits = _lazy_logits_of(source)
        if logits is None:
            found.append(source)
        elif can_take_head and (fused := logits.as_source(options)) is not None:
            head, options = fused
            found.append(head)
        else:
            found.append(Logits(logits.plain(options.caller)))
    # Whoever holds the lazy logits can still read them.
    return found, options._replace(inplace=False)


def _with_overwrites(
    sources: Sequence[Source], others: Sequence[object], options: LossOptions
) -> Sequence[Source]:
    """Permit stored logits to be overwritten, where the caller allows it and it is safe."""
    stored = [source for source in sources if isinstance(source, Logits)]
    if not options.inplace or len(stored) < len(sources):
        return sources
    overwrites = permit_overwrites([source.values for source in stored], others, options)
    pairs = zip(stored, overwrites, strict=True)
    return [Logits(source.values, source.name, overwrite) for source, overwrite in pairs]


def _needs_reference(block: Block) -> bool:
    """Whether only ordinary torch operations can serve these operands."""
    if _torch_private.is_transforming() or _torch_private.is_recording_graph():
        return True
    for tensor in block_tensors(block):
        if tensor is None or memory.is_dense(tensor):
            continue
        if not _torch_private.stands_for_plain(tensor):
            return True
    # The kernels differentiate the logits only.
    return requires_grad([block.weight, *[target.values for _, target in block.shards]])


def _divide(loss: Tensor, normalizer: Normalizer) -> Tensor:
    if normalizer is None:
        return loss
    if not isinstance(normalizer, Tensor):
        return loss / float(normalizer)
    normalizer = normalizer.reshape(())
    # Any device takes a 0-dim CPU tensor as a number.
    if not normalizer.is_cpu:
        normalizer = move(normalizer, loss.device)
    return loss / normalizer.to(loss.dtype)


def _mean_divisor(
    target: Tensor, weight: Tensor | None, dtype: torch.dtype, options: LossOptions
) -> Tensor:
    """Return the divisor of the mean from the prepared target alone, on the target's device."""
    if target.is_floating_point():
        return target.new_full((), math.prod(target.shape[:-1]), dtype=dtype)
    weight = None if weight is None else move(weight, target.device)
    return formulas.mean_divisor(target, weight, dtype, options)


class _Call:
    """One call of a loss, after its operands have been checked and its target prepared."""

    def __init__(
        self,
        objective: Objective,
        group: Group,
        layout: Layout,
        *,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Normalizer,
        options: LossOptions,
    ) -> None:
        self._objective = objective
        self._group = group
        self._layout = layout
        self._target = target
        self._weight = weight
        self._normalizer = normalizer
        self._options = options
        self._output_dtype = options.output_dtype or objective.default_dtype(layout.dtype)
        self._is_mean = options.reduction == "mean" and normalizer is None
        # A block only sums its rows if the divisor is not its own.
        self._block_options = options
        if options.reduction == "mean" and (normalizer is not None or layout.row_dim is not None):
            self._block_options = options._replace(reduction="sum")

    def _forward_factor(self, block: Block) -> list[Tensor]:
        """Return the factor that a plain ``loss.backward()`` will bring, and the divisor in it."""
        target = block.shards[0].target
        dtype = compute_dtype_for(self._layout.dtype)
        with torch.no_grad():
            one = target.values.new_ones((), dtype=dtype)
            grad_output = _divide(one, self._normalizer)
            divisor = one
            if self._block_options.reduction == "mean":
                divisor = _mean_divisor(target.values, block.weight, dtype, self._options)
            elif self._is_mean:
                total = _mean_divisor(self._target, self._weight, dtype, self._options)
                grad_output = _divide(one, total)
            factor = self._objective.factor([grad_output], divisor, self._block_options)
            return [factor.where(factor != 0, 1), divisor]

    def _differentiable_loss(self, block: Block, group: Group | None) -> tuple[Outputs, Tensor]:
        computation = BlockLoss(self._objective, block, group, self._block_options)
        in_forward = (
            group is None
            and self._group.is_local
            and self._options.reduction != "none"
            and block.shards[0].source.gains_by_gradients_in_forward(block.shards[0].target)
        )
        tensors = block_tensors(block)
        tensors += self._forward_factor(block) if in_forward else [None, None]
        if torch.compiler.is_compiling():
            # Shards may share an operand, and torch.compile takes no tensor twice.
            tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        *outputs, divisor = LossFunction.apply(computation, *tensors)
        for source, _ in block.shards:
            if isinstance(source, Logits) and source.overwrite is not None and not in_forward:
                source.overwrite.delay(outputs[0].grad_fn)
        return tuple(outputs), divisor

    def compute(self, block: Block) -> tuple[Outputs, Tensor]:
        """Return a block's outputs and the mean's divisor, by the fastest route that is right."""
        objective, options = self._objective, self._block_options
        source, target = block.shards[0]
        cuts_classes = self._layout.dim == self._layout.whole.class_dim
        has_whole_rows = len(block.shards) == 1 and (self._group.is_local or not cuts_classes)
        if has_whole_rows and isinstance(source, Logits):
            result = objective.with_torch(target.rows(source.values), self._output_dtype, options)
            if result is not None:
                return result
        if _needs_reference(block):
            if not (has_whole_rows or self._group.is_local):
                raise TypeError(
                    f"{options.caller}: shards of the classes cannot be traced or transformed."
                )
            return reference_loss(objective, block.shards, block.weight, options)
        group = None if has_whole_rows else self._group
        if requires_grad(block_tensors(block)):
            return self._differentiable_loss(block, group)
        computation = BlockLoss(objective, block, group, options)
        outputs, divisor, _ = computation.evaluate(block.shards, block.weight)
        return outputs, divisor

    def combine(self, blocks: Sequence[Block], parts: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        """Return one output for all rows, from that output and the divisor of each block."""
        row_dim = self._layout.row_dim
        if self._options.reduction == "none":
            pairs = zip(blocks, parts, strict=True)
            losses = [_in_shape_of_rows(output, block) for block, (output, _) in pairs]
            return losses[0] if row_dim is None else torch.cat(self._group.gather(losses), row_dim)
        if row_dim is None:
            return parts[0][0]
        sums = torch.stack(self._group.gather([torch.stack(part) for part in parts])).sum(0)
        return sums[0] / sums[1] if self._is_mean else sums[0]

    def finalize(self, output: Tensor) -> Tensor:
        """Apply the normalizer to an output of the wide dtype, and give it its dtype and device."""
        if output.is_floating_point():
            output = _divide(self._group.confirm(output), self._normalizer).to(self._output_dtype)
        device = self._options.output_device
        return output if device is None else move(output, device)


def _in_shape_of_rows(losses: Tensor, block: Block) -> Tensor:
    """Shape the losses like the rows, with 0 at the position that shifted probabilities lack."""
    losses = losses.reshape(block.shape)
    if block.shape and block.shape[-1] != block.padded_shape[-1]:
        return torch.nn.functional.pad(losses, (0, block.padded_shape[-1] - block.shape[-1]))
    return losses


def _run(
    objective: Objective,
    sources: Sequence[Source],
    group: Group,
    target: Tensor,
    teacher: Teacher | None,
    weight: Tensor | None,
    normalizer: Normalizer,
    options: LossOptions,
) -> Outputs:
    layout = _validate(objective, sources, group, target, weight, normalizer, options)
    if teacher is not None:
        teacher.check(layout.whole, options)
    if any(_lazy_logits_of(source) is not None for source in sources):
        # The outputs' dtype follows the logits as they are by now, and not their head.
        dtype = options.output_dtype or objective.default_dtype(layout.dtype)
        can_take_head = teacher is None and group.dim is None
        sources, options = _without_lazy_logits(
            sources, options._replace(output_dtype=dtype), can_take_head=can_take_head
        )
        if can_take_head:
            layout = _validate(objective, sources, group, target, weight, normalizer, options)
    sources = _with_overwrites(sources, [target, weight, normalizer], options)
    target = placement.prepare_target(target, layout, options)
    weight = placement.prepare_weight(weight, layout)
    blocks = placement.place(sources, target, weight, teacher, layout, options)
    call = _Call(
        objective,
        group,
        layout,
        target=target,
        weight=weight,
        normalizer=normalizer,
        options=options,
    )
    results = [call.compute(block) for block in blocks]
    finalized = []
    for index in range(len(results[0][0])):
        parts = [(outputs[index], divisor) for outputs, divisor in results]
        finalized.append(call.finalize(call.combine(blocks, parts)))
    return tuple(finalized)


def run(
    objective: Objective,
    sources: Sequence[Source],
    group: Group,
    *,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Normalizer,
    options: LossOptions,
    teacher: Teacher | None = None,
) -> Outputs:
    """Return the objective's outputs for the logits of ``sources``, which are our shards.

    Every error is raised before anything is written.
    """
    if not _torch_private.is_jit_tracing():
        return _run(objective, sources, group, target, teacher, weight, normalizer, options)
    with warnings.catch_warnings():
        # It warns at each check of a shape, though no result depends on one.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        return _run(objective, sources, group, target, teacher, weight, normalizer, options)
