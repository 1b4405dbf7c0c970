"""The steps that every loss takes: validate, place, compute each block of rows, and combine them.

Three independent parts say which loss it is. A source supplies logits, an objective is the
mathematics of a row, and a group says how shards exchange their results. Start with ``run``.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import formulas, memory
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._loss import placement, validation
from pydevsync._loss.block import BlockLoss, flatten_block, reference_loss
from pydevsync._loss.function import LossFunction, requires_grad
from pydevsync._loss.groups import Group
from pydevsync._loss.inplace import permit_overwrites
from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._loss.objectives import BlockResult, KernelObjective, Objective, Outputs
from pydevsync._loss.placement import Block, Layout
from pydevsync._loss.sources import Logits, Source
from pydevsync._loss.teacher import Teacher
from pydevsync._transport.links import move

Normalizer = Tensor | float | None


class _Operands(NamedTuple):
    """The operands of a loss other than its logits."""

    target: Tensor
    weight: Tensor | None
    normalizer: Normalizer
    teacher: Teacher | None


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
    """Return the objective's outputs. Every error is raised before anything is written.

    Args:
        sources: One for each shard of the logits that this process has.
        weight: The class weights.
        normalizer: Replaces the divisor of the mean.
    """
    operands = _Operands(target, weight, normalizer, teacher)
    if not _torch_private.is_jit_tracing():
        return _run(objective, sources, group, operands, options)
    with warnings.catch_warnings():
        # The tracer warns at each check of a shape, though no result depends on one.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        return _run(objective, sources, group, operands, options)


def _run(
    objective: Objective,
    sources: Sequence[Source],
    group: Group,
    operands: _Operands,
    options: LossOptions,
) -> Outputs:
    layout = _validate(objective, sources, group, operands, options)
    if any(_lazy_logits_of(source) is not None for source in sources):
        # The outputs' dtype follows the logits as they are by now, and not their head.
        output_dtype = options.output_dtype or objective.default_dtype(layout.dtype)
        options = options._replace(output_dtype=output_dtype)
        can_fuse = operands.teacher is None and group.dim is None
        sources, options = _replace_lazy_logits(sources, options, can_fuse=can_fuse)
        if can_fuse:
            layout = _validate(objective, sources, group, operands, options)
    sources = _permit_overwrites(sources, operands, options)

    target = placement.prepare_target(operands.target, layout, options)
    weight = placement.prepare_weight(operands.weight, layout)
    blocks = placement.place(
        sources, layout, target=target, weight=weight, teacher=operands.teacher, options=options
    )

    call = _Call(
        objective,
        group,
        layout,
        target=target,
        weight=weight,
        normalizer=operands.normalizer,
        options=options,
    )
    results = [call.compute(block) for block in blocks]
    outputs = []
    for output_index in range(len(results[0].outputs)):
        outputs.append(call.finalize(call.combine(blocks, results, output_index)))
    return tuple(outputs)


def _validate(
    objective: Objective,
    sources: Sequence[Source],
    group: Group,
    operands: _Operands,
    options: LossOptions,
) -> Layout:
    """Check that all the operands fit together, and return how the shards lie in the logits."""
    caller = options.caller
    target, weight, normalizer, teacher = operands
    by_name = {name: value for source in sources for name, value in source.operands().items()}
    by_name["target"] = target
    if weight is not None:
        by_name["weight"] = weight
    if isinstance(normalizer, Tensor):
        by_name["normalizer"] = normalizer
    validation.check_tensors(caller, by_name)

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
    if teacher is not None:
        teacher.check(whole, options)
    return Layout(whole, shards, dim, starts, dtype=validation.loss_dtype(whole, target, weight))


def _lazy_logits_of(source: Source) -> LazyTensor | None:
    if isinstance(source, Logits) and isinstance(source.values, LazyTensor):
        return source.values
    return None


def _replace_lazy_logits(
    sources: Sequence[Source], options: LossOptions, *, can_fuse: bool
) -> tuple[Sequence[Source], LossOptions]:
    """Replace lazy logits by the head that gives them, or else build them.

    The options are returned too, since they take over a head's scale and cap.
    """
    replaced: list[Source] = []
    for source in sources:
        logits = _lazy_logits_of(source)
        if logits is None:
            replaced.append(source)
            continue
        fused = logits.as_source(options) if can_fuse else None
        if fused is None:
            replaced.append(Logits(logits.as_ordinary(options.caller)))
        else:
            head, options = fused
            replaced.append(head)
    # Whoever holds the lazy logits can still read them, so they must not be overwritten.
    return replaced, options._replace(inplace=False)


def _permit_overwrites(
    sources: Sequence[Source], operands: _Operands, options: LossOptions
) -> Sequence[Source]:
    """Permit stored logits to be overwritten, where the caller allows it and it is safe."""
    stored = [source for source in sources if isinstance(source, Logits)]
    if not options.inplace or len(stored) < len(sources):
        return sources
    overwrites = permit_overwrites(
        [source.values for source in stored],
        other_operands=[operands.target, operands.weight, operands.normalizer],
        options=options,
    )
    pairs = zip(stored, overwrites, strict=True)
    return [Logits(source.values, source.name, overwrite) for source, overwrite in pairs]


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
        self._divides_by_count = options.reduction == "mean" and normalizer is None
        # If the divisor is the normalizer, or counts other blocks too, a block only sums its rows.
        self._block_options = options
        if options.reduction == "mean" and (normalizer is not None or layout.row_dim is not None):
            self._block_options = options._replace(reduction="sum")

    def compute(self, block: Block) -> BlockResult:
        """Compute the result of one block, by the fastest route that is right."""
        objective = self._objective
        options = self._block_options
        source, target = block.shards[0]
        splits_classes = self._layout.dim == self._layout.whole.class_dim
        has_whole_rows = len(block.shards) == 1 and (self._group.is_local or not splits_classes)

        if has_whole_rows and isinstance(source, Logits):
            rows = target.with_logits(source.values)
            result = objective.try_torch_loss(rows, self._output_dtype, options)
            if result is not None:
                return result

        if not isinstance(objective, KernelObjective) or _needs_reference(block):
            if not (has_whole_rows or self._group.is_local):
                raise TypeError(
                    f"{options.caller}: shards of the classes cannot be traced or transformed."
                )
            return reference_loss(objective, block.shards, block.weight, options)

        group = None if has_whole_rows else self._group
        if requires_grad(flatten_block(block)):
            return self._compute_with_autograd(objective, block, group)
        computation = BlockLoss(objective, block, group, options)
        result, _ = computation.evaluate(block.shards, block.weight)
        return result

    def _compute_with_autograd(
        self, objective: KernelObjective, block: Block, group: Group | None
    ) -> BlockResult:
        """Run the kernels inside an autograd node. ``group`` is None if a shard has whole rows."""
        computation = BlockLoss(objective, block, group, self._block_options)
        first_shard = block.shards[0]
        gradients_in_forward = (
            group is None
            and self._group.is_local
            and self._options.reduction != "none"
            and first_shard.source.prefers_gradients_in_forward(first_shard.target)
        )
        forward_factor = None
        forward_divisor = None
        if gradients_in_forward:
            forward_factor, forward_divisor = self._predict_factor(objective, block)
        tensors = [*flatten_block(block), forward_factor, forward_divisor]
        if torch.compiler.is_compiling():
            # Shards may share an operand, and torch.compile takes no tensor twice.
            tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]

        *outputs, divisor = LossFunction.apply(computation, *tensors)

        if not gradients_in_forward:
            for source, _ in block.shards:
                if isinstance(source, Logits) and source.overwrite is not None:
                    source.overwrite.delay_backward(outputs[0].grad_fn)
        return BlockResult(tuple(outputs), divisor)

    def _predict_factor(self, objective: KernelObjective, block: Block) -> tuple[Tensor, Tensor]:
        """Return the factor that ``loss.backward()`` will bring a block, and the divisor in it."""
        target = block.shards[0].target
        dtype = compute_dtype_for(self._layout.dtype)
        with torch.no_grad():
            one = target.values.new_ones((), dtype=dtype)
            grad_output = _divide(one, self._normalizer)
            divisor = one
            if self._block_options.reduction == "mean":
                divisor = _mean_divisor(target.values, block.weight, dtype, self._options)
            elif self._divides_by_count:
                count = _mean_divisor(self._target, self._weight, dtype, self._options)
                grad_output = _divide(one, count)
            factor = objective.factor([grad_output], divisor, self._block_options)
            # Backward divides by this factor, so it must not be 0.
            return factor.where(factor != 0, 1), divisor

    def combine(
        self, blocks: Sequence[Block], results: Sequence[BlockResult], output_index: int
    ) -> Tensor:
        """Return one of the objective's outputs for all the rows, from the result of each block."""
        row_dim = self._layout.row_dim
        if self._options.reduction == "none":
            pieces = [
                _reshape_like_rows(result.outputs[output_index], block)
                for block, result in zip(blocks, results, strict=True)
            ]
            if row_dim is None:
                return pieces[0]
            return torch.cat(self._group.gather(pieces), row_dim)
        if row_dim is None:
            return results[0].outputs[output_index]
        # Each block's sum travels in one tensor with its divisor.
        pairs = [torch.stack([result.outputs[output_index], result.divisor]) for result in results]
        totals = torch.stack(self._group.gather(pairs)).sum(0)
        total = totals[0]
        if not self._divides_by_count:
            return total
        count = totals[1]
        return total / count

    def finalize(self, output: Tensor) -> Tensor:
        """Divide an output by the normalizer, and give it its final dtype and device."""
        if output.is_floating_point():
            output = self._group.confirm(output)
            output = _divide(output, self._normalizer).to(self._output_dtype)
        device = self._options.output_device
        return output if device is None else move(output, device)


def _needs_reference(block: Block) -> bool:
    """Return whether the kernels cannot take these operands, so that the reference must."""
    if _torch_private.is_transforming() or _torch_private.is_recording_graph():
        return True
    for tensor in flatten_block(block):
        if tensor is None or memory.is_dense(tensor):
            continue
        if not _torch_private.stands_for_plain(tensor):
            return True
    # The kernels differentiate the logits only.
    targets = [target.values for _, target in block.shards]
    return requires_grad([block.weight, *targets])


def _divide(loss: Tensor, normalizer: Normalizer) -> Tensor:
    """Divide by a number, or by a tensor of one element on any device. None changes nothing."""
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


def _reshape_like_rows(losses: Tensor, block: Block) -> Tensor:
    """Shape the losses like the rows, with 0 at the position that shifted probabilities lack."""
    losses = losses.reshape(block.shape)
    if block.shape and block.shape[-1] != block.padded_shape[-1]:
        return F.pad(losses, (0, block.padded_shape[-1] - block.shape[-1]))
    return losses
