"""The one autograd function of the losses, and the autograd helpers that its users share."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from pydevsync import _torch_private

OptionalTensors = Sequence[Tensor | None]


class Context(Protocol):
    """The ``ctx`` of ``LossFunction``.

    Attributes:
        computation: What the function runs.
        unscaled_gradients: The gradients that the forward pass has computed, if it has.
        has_logits: Whether the saved tensors still give the logits, and not their gradient.
        streams: The streams that were current in the forward pass, if it had several shards.
    """

    computation: "Computation"
    unscaled_gradients: OptionalTensors | None
    has_logits: bool
    streams: list[torch.Stream]

    # The rest are torch's.
    saved_tensors: tuple[Any, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class Computation(Protocol):
    """The two passes of a loss. It holds no tensor: those are the arguments of ``LossFunction``.

    Each computation has its own order of tensors, and its own places where one may be None.
    """

    def forward(self, ctx: Context, tensors: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
        """Return the outputs."""

    def backward(self, ctx: Context, grad_outputs: OptionalTensors) -> OptionalTensors:
        """Return a gradient, or None, for each of the tensors."""


class LossFunction(torch.autograd.Function):
    """Runs the two passes of the ``Computation`` that is its first argument."""

    @staticmethod
    def forward(
        ctx: Context, computation: Computation, *tensors: Tensor | None
    ) -> Tensor | tuple[Tensor, ...]:
        ctx.computation = computation
        return computation.forward(ctx, tensors)

    @staticmethod
    def backward(ctx: Context, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.computation.backward(ctx, grad_outputs)


def requires_grad(tensors: OptionalTensors) -> bool:
    """Return whether grad mode is on, and any of the tensors requires a gradient."""
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)


def backward_needs_reference(grad_output: Tensor) -> bool:
    """Return whether this backward pass will be differentiated, or stands for a batch of them."""
    if torch.compiler.is_compiling():
        return False
    return (
        torch.is_grad_enabled()
        or _torch_private.is_batched_gradient(grad_output)
        or _torch_private.is_transforming()
    )


def differentiate(
    function: Callable[[OptionalTensors], tuple[Tensor, ...]],
    tensors: OptionalTensors,
    *,
    needs_grad: Sequence[bool],
    grad_outputs: OptionalTensors,
) -> OptionalTensors:
    """Return the gradients of ``function(tensors)`` by autograd, with a graph in grad mode."""
    create_graph = torch.is_grad_enabled()
    inputs = list(tensors)
    differentiated = {}
    with torch.enable_grad():
        for index, tensor in enumerate(tensors):
            if tensor is not None and needs_grad[index]:
                # A view, since one input may come from another, as features do from a tied weight.
                view = tensor.view_as(tensor)
                inputs[index] = view
                differentiated[index] = view
        outputs = function(inputs)
    used_outputs = [index for index, gradient in enumerate(grad_outputs) if gradient is not None]
    gradients = torch.autograd.grad(
        [outputs[index] for index in used_outputs],
        list(differentiated.values()),
        [grad_outputs[index] for index in used_outputs],
        create_graph=create_graph,
    )
    gradient_by_index = dict(zip(differentiated, gradients, strict=True))
    return [gradient_by_index.get(index) for index in range(len(tensors))]
