"""The one autograd function of the losses, and what it runs for a block of shards."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions
from pydevsync._loss.groups import Group
from pydevsync._loss.objectives import Objective, Outputs
from pydevsync._loss.placement import Block, Shard
from pydevsync._loss.sources import Logits, OptionalTensors, Target
from pydevsync._loss.teacher import Teacher
from pydevsync._transport.links import move
from pydevsync._transport.streams import backward_on, current_streams


class Computation(Protocol):
    """The two passes of a loss. It holds no tensor: those are the arguments of the function."""

    def forward(self, ctx: Any, tensors: OptionalTensors) -> Any: ...

    def backward(self, ctx: Any, grad_outputs: OptionalTensors) -> OptionalTensors: ...


class LossFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computation: Computation, *tensors: Tensor | None) -> Any:
        ctx.computation = computation
        return computation.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.computation.backward(ctx, grad_outputs)


def backward_needs_reference(grad_output: Tensor) -> bool:
    """Whether this backward pass will be differentiated, or stands for a batch of them."""
    if torch.compiler.is_compiling():
        return False
    return (
        torch.is_grad_enabled()
        or _torch_private.is_batched_gradient(grad_output)
        or _torch_private.is_transforming()
    )


def differentiate(
    function: Callable[[OptionalTensors], Outputs],
    tensors: OptionalTensors,
    needs_grad: Sequence[bool],
    grad_outputs: OptionalTensors,
) -> OptionalTensors:
    """Return the gradients of ``function(tensors)`` by autograd, with a graph in grad mode."""
    create_graph = torch.is_grad_enabled()
    inputs = list(tensors)
    wanted = {}
    with torch.enable_grad():
        for index, tensor in enumerate(tensors):
            if tensor is not None and needs_grad[index]:
                # A view, since one input may come from another, as features do from a tied weight.
                inputs[index] = wanted[index] = tensor.view_as(tensor)
        outputs = function(inputs)
    reached = [index for index, gradient in enumerate(grad_outputs) if gradient is not None]
    found = torch.autograd.grad(
        [outputs[index] for index in reached],
        list(wanted.values()),
        [grad_outputs[index] for index in reached],
        create_graph=create_graph,
    )
    gradients = dict(zip(wanted, found, strict=True))
    return [gradients.get(index) for index in range(len(tensors))]


def requires_grad(tensors: OptionalTensors) -> bool:
    """Whether autograd is recording, and will want a gradient for any of the tensors."""
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)


def _target_tensors(target: Target) -> list[Tensor | None]:
    teacher = () if target.teacher is None else target.teacher
    return [target.values, target.weight, *teacher]


def block_tensors(block: Block) -> list[Tensor | None]:
    """Return all the tensors of a block in one list, which ``BlockLoss`` can take apart again."""
    tensors = [block.weight]
    for source, target in block.shards:
        tensors += [*_target_tensors(target), *source.tensors()]
    return tensors


def reference_loss(
    objective: Objective, shards: Sequence[Shard], weight: Tensor | None, options: LossOptions
) -> tuple[Outputs, Tensor]:
    """Return the outputs and the mean's divisor, by torch operations that autograd can follow."""
    slices = []
    for source, target in shards:
        rows = target.rows(source.logits(target.values, options))
        if target.teacher is not None:
            rows = rows._replace(teacher=target.teacher.whole_logits(rows.logits.device))
        slices.append(rows)
    return objective.reference(slices, weight, options)


class BlockLoss:
    """The loss of one block, on the kernels.

    Each shard is reduced to a few numbers a row where it lies. Those meet on one device, and a few
    numbers a row go back for the gradient.

    Its tensors are those of ``block_tensors``, and then two that are usually None. If they are
    given, the one shard makes its gradients in the forward pass. They are the factor to make them
    with, and the divisor that went into it, so that backward finds the very same factor unless
    another gradient arrives. Its outputs are the objective's, and then the mean's divisor.

    Args:
        group: Gathers the statistics of all the shards, or is None if there is only one.
    """

    def __init__(
        self, objective: Objective, block: Block, group: Group | None, options: LossOptions
    ) -> None:
        self._objective = objective
        self._group = group
        self._options = options
        self._sources = [
            source.with_tensors([None] * len(source.tensors())) for source, _ in block.shards
        ]
        self._needs_grad = [requires_grad(source.tensors()) for source, _ in block.shards]
        self._first_classes = [target.first_class for _, target in block.shards]
        self._classes = block.shards[0].target.total_classes
        self._target_count = len(_target_tensors(block.shards[0].target))

    def _shards(self, tensors: Sequence[Any]) -> list[Shard]:
        shards = []
        start = 1
        for source, first_class in zip(self._sources, self._first_classes, strict=True):
            middle = start + self._target_count
            end = middle + len(source.tensors())
            values, weight, *of_teacher = tensors[start:middle]
            teacher = Teacher(*of_teacher) if of_teacher else None
            target = Target(values, weight, first_class, self._classes, teacher)
            shards.append(Shard(source.with_tensors(tensors[middle:end]), target))
            start = end
        return shards

    def _finish(
        self, parts: list[Tensor], target: Target, weight: Tensor | None
    ) -> tuple[Outputs, Tensor, Tensor]:
        if self._group is None:
            stats = parts[0].unsqueeze(0)
        else:
            stats = torch.stack(self._group.gather(parts))
        return self._objective.finish(stats, target.values, weight, self._classes, self._options)

    def evaluate(
        self, shards: Sequence[Shard], weight: Tensor | None
    ) -> tuple[Outputs, Tensor, Tensor]:
        """Return the outputs, the mean's divisor, and what the gradient needs of each row."""
        # Every device starts before any is asked for its result.
        parts = [source.stats(self._objective, target, self._options) for source, target in shards]
        return self._finish(parts, shards[0].target, weight)

    def forward(self, ctx: Any, tensors: OptionalTensors) -> Outputs:
        weight = tensors[0]
        forward_factor = tensors[-2]
        shards = self._shards(tensors)
        ctx.held = None
        ctx.has_logits = True
        if forward_factor is None:
            outputs, divisor, saved = self.evaluate(shards, weight)
        else:
            source, target = shards[0]
            stats, ctx.held = source.stats_and_gradients(
                self._objective, target, forward_factor, self._options
            )
            outputs, divisor, saved = self._finish([stats], target, weight)
            if isinstance(source, Logits) and source.overwrite is not None:
                # They hold their gradient now, which has no history.
                ctx.has_logits = False
                tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        ctx.save_for_backward(saved, divisor, *tensors)
        ctx.mark_non_differentiable(divisor)
        ctx.set_materialize_grads(False)
        ctx.streams = []
        if len(shards) > 1 and not torch.compiler.is_compiling():
            ctx.streams = current_streams(target.values.device for _, target in shards)
        return *outputs, divisor

    def backward(self, ctx: Any, grad_outputs: OptionalTensors) -> OptionalTensors:
        saved, divisor, *tensors = ctx.saved_tensors
        given = list(grad_outputs[:-1])
        present = [grad_output for grad_output in given if grad_output is not None]
        if not present:
            return [None] * len(tensors)
        if not torch.compiler.is_compiling():
            given = [None if gradient is None else memory.in_memory(gradient) for gradient in given]
        with backward_on(ctx.streams) if ctx.streams else contextlib.nullcontext():
            if ctx.has_logits and any(backward_needs_reference(each) for each in present):
                return self._reference_gradients(tensors, ctx.needs_input_grad[1:], given)
            forward_factor, forward_divisor = tensors[-2:]
            divisor = divisor if forward_divisor is None else forward_divisor
            factor = self._objective.factor(given, divisor, self._options)
            shards = self._shards(tensors)
            if ctx.held is None:
                of_shards = self._gradients(shards, saved, factor)
            else:
                source, target = shards[0]
                scale = factor / forward_factor
                of_shards = [source.scaled_gradients(ctx.held, target, scale, self._options)]
                if ctx.has_logits and not torch.compiler.is_compiling():
                    ctx.held = None  # they are used up, so a second pass makes them again
        gradients: list[Tensor | None] = [None]
        for of_shard in of_shards:
            gradients += [*[None] * self._target_count, *of_shard]
        return [*gradients, None, None]

    def _gradients(
        self, shards: Sequence[Shard], saved: Tensor, factor: Tensor
    ) -> list[OptionalTensors]:
        # Every device gets its numbers before any starts.
        sent = {}
        for index, (_, target) in enumerate(shards):
            if self._needs_grad[index]:
                sent[index] = move(saved, target.values.device), move(factor, target.values.device)
        gradients: list[OptionalTensors] = []
        for index, (source, target) in enumerate(shards):
            if index in sent:
                gradients.append(
                    source.gradients(self._objective, target, *sent[index], self._options)
                )
            else:
                gradients.append([None] * len(source.tensors()))
        return gradients

    def _reference_gradients(
        self, tensors: OptionalTensors, needs_grad: Sequence[bool], grad_outputs: OptionalTensors
    ) -> OptionalTensors:
        if self._group is not None and not self._group.is_local:
            raise RuntimeError(
                f"{self._options.caller} has no second derivative, and takes no batch of "
                "gradients, for shards of the classes."
            )

        def outputs_of(inputs: OptionalTensors) -> Outputs:
            shards = self._shards(inputs)
            return reference_loss(self._objective, shards, inputs[0], self._options)[0]

        return differentiate(outputs_of, tensors, needs_grad, grad_outputs)
