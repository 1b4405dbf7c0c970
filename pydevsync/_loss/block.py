"""Computes the loss of one block of shards: on the kernels, or by the reference."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions
from pydevsync._loss.function import (
    Context,
    OptionalTensors,
    backward_needs_reference,
    differentiate,
    requires_grad,
)
from pydevsync._loss.groups import Group
from pydevsync._loss.objectives import BlockResult, KernelObjective, Objective, Outputs
from pydevsync._loss.placement import Block, Shard
from pydevsync._loss.sources import Logits, Target
from pydevsync._loss.teacher import Teacher
from pydevsync._transport.links import move
from pydevsync._transport.streams import backward_on, current_streams


def reference_loss(
    objective: Objective, shards: Sequence[Shard], weight: Tensor | None, options: LossOptions
) -> BlockResult:
    """Compute a block's result by torch operations that autograd can follow."""
    slices = []
    for source, target in shards:
        rows = target.with_logits(source.whole_logits(target.values, options))
        if target.teacher is not None:
            rows = rows._replace(teacher=target.teacher.whole_logits(rows.logits.device))
        slices.append(rows)
    return objective.reference(slices, weight, options)


def _flatten_target(target: Target) -> list[Tensor | None]:
    tensors = [target.values, target.weight]
    if target.teacher is not None:
        tensors += [target.teacher.values, target.teacher.weight, target.teacher.bias]
    return tensors


def flatten_block(block: Block) -> list[Tensor | None]:
    """Return all the tensors of a block in one list, since autograd looks into no container."""
    tensors = [block.weight]
    for source, target in block.shards:
        tensors += [*_flatten_target(target), *source.tensors()]
    return tensors


class _Inputs(NamedTuple):
    """The tensors of a ``BlockLoss``, which its docstring explains."""

    weight: Tensor | None
    shards: list[Shard]
    forward_factor: Tensor | None
    forward_divisor: Tensor | None


class BlockLoss:
    """The ``Computation`` that runs the kernels on one block.

    Each shard is reduced to a few numbers a row on its own device. Those are gathered on one
    device, and a few numbers a row go back for the gradient.

    Its tensors are those of ``flatten_block``, and then two that are usually None. If they are
    given, the block has one shard, which computes its gradients in the forward pass. They are the
    factor to compute them with, and the divisor that went into that factor. So backward arrives at
    the very same factor, unless its ``grad_output`` is not the expected one.

    Its outputs are the objective's, and then the mean's divisor.

    Args:
        group: Gathers the statistics of all the shards, or is None if there is only one.
    """

    def __init__(
        self, objective: KernelObjective, block: Block, group: Group | None, options: LossOptions
    ) -> None:
        self._objective = objective
        self._group = group
        self._options = options
        # A computation holds no tensor, so these have None in the place of each.
        self._empty_sources = [
            source.with_tensors([None] * len(source.tensors())) for source, _ in block.shards
        ]
        self._needs_grad = [requires_grad(source.tensors()) for source, _ in block.shards]
        self._first_classes = [target.first_class for _, target in block.shards]
        first_target = block.shards[0].target
        self._classes = first_target.total_classes
        self._has_teacher = first_target.teacher is not None
        self._tensors_per_target = len(_flatten_target(first_target))

    def _unflatten(self, tensors: Sequence[Any]) -> _Inputs:
        weight, *remaining = tensors
        shards = []
        for source, first_class in zip(self._empty_sources, self._first_classes, strict=True):
            target_values, shard_weight, *remaining = remaining
            teacher = None
            if self._has_teacher:
                teacher_values, teacher_weight, teacher_bias, *remaining = remaining
                teacher = Teacher(teacher_values, teacher_weight, teacher_bias)
            target = Target(target_values, shard_weight, first_class, self._classes, teacher)
            count = len(source.tensors())
            shards.append(Shard(source.with_tensors(remaining[:count]), target))
            remaining = remaining[count:]
        forward_factor, forward_divisor = remaining
        return _Inputs(weight, shards, forward_factor, forward_divisor)

    def _gather_and_finish(
        self, shard_stats: list[Tensor], target: Target, weight: Tensor | None
    ) -> tuple[BlockResult, Tensor]:
        if self._group is None:
            stats = shard_stats[0].unsqueeze(0)
        else:
            stats = torch.stack(self._group.gather(shard_stats))
        return self._objective.finish(stats, target.values, weight, self._classes, self._options)

    def evaluate(
        self, shards: Sequence[Shard], weight: Tensor | None
    ) -> tuple[BlockResult, Tensor]:
        """Return the block's result, and the numbers that the gradient needs of each row."""
        # Every device starts before any is asked for its result.
        stats = [source.stats(self._objective, target, self._options) for source, target in shards]
        return self._gather_and_finish(stats, shards[0].target, weight)

    def forward(self, ctx: Context, tensors: OptionalTensors) -> Outputs:
        inputs = self._unflatten(tensors)
        ctx.unscaled_gradients = None
        ctx.has_logits = True
        if inputs.forward_factor is None:
            result, saved = self.evaluate(inputs.shards, inputs.weight)
        else:
            source, target = inputs.shards[0]
            stats, ctx.unscaled_gradients = source.stats_and_gradients(
                self._objective, target, inputs.forward_factor, self._options
            )
            result, saved = self._gather_and_finish([stats], target, inputs.weight)
            if isinstance(source, Logits) and source.overwrite is not None:
                # The logits hold their gradient now, which has no history.
                ctx.has_logits = False
                tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        ctx.save_for_backward(saved, result.divisor, *tensors)
        ctx.mark_non_differentiable(result.divisor)
        ctx.set_materialize_grads(False)
        ctx.streams = []
        if len(inputs.shards) > 1 and not torch.compiler.is_compiling():
            ctx.streams = current_streams(target.values.device for _, target in inputs.shards)
        return *result.outputs, result.divisor

    def backward(self, ctx: Context, grad_outputs: OptionalTensors) -> OptionalTensors:
        saved, divisor, *tensors = ctx.saved_tensors
        *grad_outputs, _ = grad_outputs  # the last is the divisor's
        present = [grad_output for grad_output in grad_outputs if grad_output is not None]
        if not present:
            return [None] * len(tensors)
        if not torch.compiler.is_compiling():
            grad_outputs = [
                None if grad_output is None else memory.materialize(grad_output)
                for grad_output in grad_outputs
            ]

        with backward_on(ctx.streams) if ctx.streams else contextlib.nullcontext():
            if ctx.has_logits and any(backward_needs_reference(gradient) for gradient in present):
                _, *needs_grad = ctx.needs_input_grad  # the first is the computation's
                return self._reference_gradients(tensors, needs_grad, grad_outputs)
            inputs = self._unflatten(tensors)
            if inputs.forward_divisor is not None:
                divisor = inputs.forward_divisor
            factor = self._objective.factor(grad_outputs, divisor, self._options)
            if ctx.unscaled_gradients is None:
                source_gradients = self._kernel_gradients(inputs.shards, saved, factor)
            else:
                assert inputs.forward_factor is not None
                source, target = inputs.shards[0]
                scale = factor / inputs.forward_factor
                source_gradients = [
                    source.scale_gradients(ctx.unscaled_gradients, target, scale, self._options)
                ]
                if ctx.has_logits and not torch.compiler.is_compiling():
                    # They are used up, so a second backward pass computes them again.
                    ctx.unscaled_gradients = None
        return self._flatten_gradients(source_gradients)

    def _flatten_gradients(self, source_gradients: Sequence[OptionalTensors]) -> OptionalTensors:
        """Put the sources' gradients in the order of the tensors, with None for all the others."""
        gradients: list[Tensor | None] = [None]  # for the class weights
        for gradients_of_source in source_gradients:
            gradients += [None] * self._tensors_per_target
            gradients += list(gradients_of_source)
        return [*gradients, None, None]  # for the forward pass's factor and divisor

    def _kernel_gradients(
        self, shards: Sequence[Shard], saved: Tensor, factor: Tensor
    ) -> list[OptionalTensors]:
        """Return the gradients of each shard's source."""
        # Every device gets its numbers before any starts.
        saved_by_shard = {}
        factor_by_shard = {}
        for index, (_, target) in enumerate(shards):
            if self._needs_grad[index]:
                saved_by_shard[index] = move(saved, target.values.device)
                factor_by_shard[index] = move(factor, target.values.device)

        source_gradients = []
        for index, (source, target) in enumerate(shards):
            if self._needs_grad[index]:
                gradients = source.gradients(
                    self._objective,
                    target,
                    saved=saved_by_shard[index],
                    factor=factor_by_shard[index],
                    options=self._options,
                )
            else:
                gradients = [None] * len(source.tensors())
            source_gradients.append(gradients)
        return source_gradients

    def _reference_gradients(
        self, tensors: OptionalTensors, needs_grad: Sequence[bool], grad_outputs: OptionalTensors
    ) -> OptionalTensors:
        """Return the gradients of all the tensors, by differentiating the reference."""
        if self._group is not None and not self._group.is_local:
            raise RuntimeError(
                f"{self._options.caller} has no second derivative, and takes no batch of "
                "gradients, for shards of the classes."
            )

        def compute_outputs(views: OptionalTensors) -> Outputs:
            inputs = self._unflatten(views)
            result = reference_loss(self._objective, inputs.shards, inputs.weight, self._options)
            return result.outputs

        return differentiate(
            compute_outputs, tensors, needs_grad=needs_grad, grad_outputs=grad_outputs
        )
