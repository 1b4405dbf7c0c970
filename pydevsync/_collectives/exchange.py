"""Runs a plan as one autograd node, whose backward pass is the adjoint plan.

Between devices this process has all the inputs and outputs. Between ranks it has one of each, a
transport carries the plan out, and the gradient is that of the sum of all ranks' losses.

Lists of tensors are indexed by the input or output, and then by the leaf. In a backward pass, the
*used* leaves are those for which some output has a gradient. The other leaves get none.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._backends.reference_bulk import accumulator_dtype
from pydevsync._collectives.execution import execute
from pydevsync._collectives.plan import Plan, Ranks, Shapes, reference_outputs
from pydevsync._transport.copies import pick
from pydevsync._transport.streams import backward_on, current_streams

Item = TypeVar("Item")
Gradients = Sequence[Sequence[Tensor | None]]
# A way to run a plan between devices. It takes the inputs, and returns the outputs.
Runner = Callable[[Sequence[Tensors], Plan], Sequence[Tensors]]

_LINEAR_OPS = ("sum", "mean")


class RankTransport(Protocol):
    """Carries out the plan of one call between the ranks of a group."""

    def execute(self, tensors: Tensors, plan: Plan) -> Tensors:
        """Return this rank's outputs, which are empty if it is no receiver.

        A rank that is no sender passes placeholders of any shape, with the right dtypes.
        """

    def agree_on_gradients(self, gradients: Sequence[Tensor | None], plan: Plan) -> list[int]:
        """Return the leaves that have a gradient on any rank, given this rank's gradients."""

    def for_backward(self) -> "RankTransport":
        """Return the transport for one more call, within the backward pass of this one."""


class _Context(Protocol):
    """The autograd context of ``_Exchange``. The shapes are those of this process's tensors."""

    plan: Plan
    transport: RankTransport  # None between devices, where it is never read
    input_count: int
    input_dtypes: Sequence[torch.dtype]
    input_shapes: Shapes  # only the first input's, unless the plan concatenates
    output_shapes: Shapes
    streams: Sequence[torch.Stream]
    saved_tensors: Tensors

    def save_for_backward(self, *tensors: Tensor) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


def split_evenly(flat: Sequence[Item], width: int) -> list[Sequence[Item]]:
    """Split a flat sequence into consecutive parts of ``width`` items."""
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _fill_with_zeros(ctx: _Context, grad_outputs: Gradients, used: Sequence[int]) -> list[Tensors]:
    """Return the gradients of the used leaves, with zeros for each output that has none."""
    dtypes = ctx.plan.dtypes or ctx.input_dtypes

    def zeros(output: int, leaf: int) -> Tensor:
        # Where another output has a sparse gradient, the zeros are sparse too.
        of_leaf = [gradients[leaf] for gradients in grad_outputs]
        layouts = (gradient.layout for gradient in of_leaf if gradient is not None)
        return torch.zeros(
            ctx.output_shapes[output][leaf],
            dtype=dtypes[leaf],
            device=ctx.plan.targets[output][leaf],
            layout=next(layouts, torch.strided),
        )

    return [
        [
            zeros(output, leaf) if gradient is None else gradient
            for leaf, gradient in zip(used, pick(gradients, used), strict=True)
        ]
        for output, gradients in enumerate(grad_outputs)
    ]


def _adjoint_between_ranks(
    ctx: _Context, ranks: Ranks, gradients: Tensors, used: Sequence[int]
) -> Tensors:
    """Return the gradients of this rank's input, given those of its output."""
    adjoint = ctx.plan.adjoint(ranks.shapes, ctx.input_dtypes).only(used)
    dense = [gradient.to_dense() for gradient in gradients]
    received = exchange_between_ranks(dense, adjoint, ctx.transport.for_backward())
    if ranks.own in ranks.senders:
        return received
    # This rank has received empty tensors. Their sums are zeros, which keep the rank in the graph
    # of a second derivative.
    shapes = pick(ctx.input_shapes[0], used)
    return [empty.sum().expand(shape) for empty, shape in zip(received, shapes, strict=True)]


def _linear_backward(
    ctx: _Context, grad_outputs: Gradients, used: Sequence[int]
) -> Sequence[Tensors]:
    """Return each input's gradients for a copy, sum or mean, by running the adjoint plan."""
    plan = ctx.plan
    filled = _fill_with_zeros(ctx, grad_outputs, used)
    grad_inputs: Sequence[Tensors]
    if plan.ranks is not None:
        grad_inputs = [_adjoint_between_ranks(ctx, plan.ranks, filled[0], used)]
    else:
        adjoint = plan.adjoint(ctx.input_shapes, ctx.input_dtypes).only(used)
        if _torch_private.is_batched_gradient(filled[0][0]):
            grad_inputs = _run_reference(filled, adjoint)
        else:
            grad_inputs = exchange(filled, adjoint)
    if plan.op == "mean":
        count = len(plan.sources)
        return [[gradient / count for gradient in gradients] for gradients in grad_inputs]
    return grad_inputs


def _differentiate_reference(
    inputs: Sequence[Tensors], plan: Plan, grad_outputs: Gradients, used: Sequence[int]
) -> Sequence[Tensors]:
    """Return each input's gradients, by running the plan in torch's operations under autograd."""
    create_graph = torch.is_grad_enabled()
    gradients_by_leaf = []
    for leaf in used:
        compute_dtype = accumulator_dtype(inputs[0][leaf].dtype)
        with torch.enable_grad():
            # Each input becomes a new tensor, since one that is listed twice has two gradients.
            leaf_inputs = [
                tensors[leaf].to(compute_dtype).view_as(tensors[leaf]).requires_grad_()
                for tensors in inputs
            ]
            leaf_outputs = reference_outputs(leaf_inputs, plan, leaf)
        used_outputs = []
        used_gradients = []
        for output, gradients in zip(leaf_outputs, grad_outputs, strict=True):
            gradient = gradients[leaf]
            if gradient is not None:
                used_outputs.append(output)
                used_gradients.append(gradient.to(compute_dtype))
        gradients_by_leaf.append(
            torch.autograd.grad(
                used_outputs, leaf_inputs, used_gradients, create_graph=create_graph
            )
        )
    return list(zip(*gradients_by_leaf, strict=True))


def _inputs_of_all_ranks(tensors: Tensors, plan: Plan, transport: RankTransport) -> list[Tensors]:
    """Return the inputs of a reduction between ranks, given this rank's."""
    assert plan.ranks is not None
    senders = plan.ranks.senders
    unsqueezed = [tensor.unsqueeze(0) for tensor in tensors]
    ranks = Ranks(
        own=plan.ranks.own,
        senders=senders,
        receivers=senders,
        shapes=[memory.shapes(unsqueezed)] * len(senders),
        requires_grad=plan.ranks.requires_grad,
    )
    all_gather = Plan(plan.sources, plan.sources, join=0, ranks=ranks)
    stacks = exchange_between_ranks(unsqueezed, all_gather, transport)
    return list(zip(*[stack.unbind() for stack in stacks], strict=True))


def _nonlinear_backward(
    ctx: _Context, grad_outputs: Gradients, used: Sequence[int]
) -> Sequence[Tensors]:
    """Return each input's gradients for a maximum, minimum or product, which take all inputs."""
    plan = ctx.plan
    leaf_count = len(grad_outputs[0])
    inputs = split_evenly(ctx.saved_tensors, leaf_count)
    if plan.ranks is None:
        return _differentiate_reference(inputs, plan, grad_outputs, used)

    # Each rank fetches the gradient of the whole result and every rank's input. It can then
    # differentiate the reduction by itself.
    grad_result = _linear_backward(ctx, grad_outputs, used)
    used_plan = plan.only(used)
    own_input = pick(inputs[0], used)
    all_inputs = _inputs_of_all_ranks(own_input, used_plan, ctx.transport.for_backward())
    reduce = Plan(used_plan.sources, used_plan.sources[:1], op=plan.op)
    grad_inputs = _differentiate_reference(all_inputs, reduce, grad_result, range(len(used)))
    return [grad_inputs[plan.ranks.own]]


class _Exchange(torch.autograd.Function):
    """Runs a plan. Its inputs and outputs are flat: all leaves of the first, then of the second.

    An *anchor*, an empty tensor on the first input's device, comes before the outputs. Autograd
    gives a node the stream of its first output on an accelerator, and torch 2.11 warns if a
    parameter gets its gradient from a node with another stream than its own.

    Between ranks an anchor also comes before the inputs. It keeps a rank in the graph although its
    own tensors need no gradient.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        plan: Plan,
        transport: RankTransport,
        _anchor: Tensor | None,
        *flat_inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        leaf_count = len(plan.sources[0])
        inputs = list(map(memory.TensorList, split_evenly(flat_inputs, leaf_count)))
        ctx.plan = plan
        ctx.transport = transport
        ctx.input_count = len(flat_inputs)
        ctx.input_dtypes = memory.dtypes(inputs[0])
        ctx.input_shapes = [memory.shapes(inputs[0])]
        outputs: Sequence[Tensors]
        if plan.ranks is None:
            if plan.join is not None:
                ctx.input_shapes = list(map(memory.shapes, inputs))
            outputs = execute(inputs, plan)
        else:
            outputs = [transport.execute(inputs[0], plan)]
            constants = [
                output
                for output, requires_grad in zip(outputs[0], plan.ranks.requires_grad, strict=True)
                if not requires_grad
            ]
            ctx.mark_non_differentiable(*constants)
        ctx.output_shapes = list(map(memory.shapes, outputs))
        if plan.op not in _LINEAR_OPS:
            ctx.save_for_backward(*flat_inputs)
        anchor = torch.empty(0, dtype=torch.float32, device=flat_inputs[0].device)
        ctx.streams = current_streams(
            itertools.chain([anchor.device], *plan.targets, *plan.sources)
        )
        ctx.set_materialize_grads(False)
        return anchor, *itertools.chain(*outputs)

    @staticmethod
    def backward(
        ctx: _Context, _anchor: None, *flat_grad_outputs: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        leaf_count = len(plan.sources[0])
        if plan.ranks is None:
            used_leaves = {
                index % leaf_count
                for index, gradient in enumerate(flat_grad_outputs)
                if gradient is not None
            }
            used = sorted(used_leaves)
        else:
            used = ctx.transport.agree_on_gradients(flat_grad_outputs, plan)

        flat_grad_inputs: list[Tensor | None] = [None] * ctx.input_count
        if used:
            differentiate = _linear_backward if plan.op in _LINEAR_OPS else _nonlinear_backward
            with backward_on(ctx.streams):
                grad_inputs = differentiate(ctx, split_evenly(flat_grad_outputs, leaf_count), used)
            starts = range(0, ctx.input_count, leaf_count)
            for start, gradients in zip(starts, grad_inputs, strict=True):
                for leaf, gradient in zip(used, gradients, strict=True):
                    flat_grad_inputs[start + leaf] = gradient
        return None, None, None, *flat_grad_inputs


def _run_with_autograd(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    transport = None
    input_anchor = None
    _anchor, *outputs = _Exchange.apply(plan, transport, input_anchor, *itertools.chain(*inputs))
    return split_evenly(outputs, len(inputs[0]))


def _run_without_autograd(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    with _torch_private.without_function_modes():
        return execute(inputs, plan)


def _run_reference(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    """Run a plan in torch's operations, one leaf at a time."""
    inputs_by_leaf = zip(*inputs, strict=True)
    outputs_by_leaf = [
        reference_outputs(tensors, plan, leaf) for leaf, tensors in enumerate(inputs_by_leaf)
    ]
    return list(zip(*outputs_by_leaf, strict=True))


def _run_in_groups(
    inputs: Sequence[Tensors], plan: Plan, groups: Iterable[tuple[Runner, list[int]]]
) -> Sequence[Tensors]:
    """Run each group of leaves with its own runner. Every leaf is in exactly one group."""
    # The first input's tensors only hold the places, and each is replaced.
    outputs = [list(inputs[0]) for _ in plan.targets]
    for run, leaves in groups:
        group_outputs = run([pick(tensors, leaves) for tensors in inputs], plan.only(leaves))
        for output, group_output in zip(outputs, group_outputs, strict=True):
            for leaf, tensor in zip(leaves, group_output, strict=True):
                output[leaf] = tensor
    return outputs


def exchange(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    """Return the outputs of a plan between devices, whose inputs have been checked already.

    The outputs share no memory with the inputs or each other.
    """
    if not inputs[0]:
        return [[] for _ in plan.targets]
    if _torch_private.is_traced():
        return _run_reference(inputs, plan)
    all_materialized = all(map(memory.are_materialized, inputs))
    needs_grad = torch.is_grad_enabled() and any(map(memory.any_requires_grad, inputs))
    if all_materialized and not needs_grad:
        return _run_without_autograd(inputs, plan)

    leaves_by_runner: dict[Runner, list[int]] = {}
    run: Runner
    for leaf, tensors in enumerate(zip(*inputs, strict=True)):
        if not (all_materialized or memory.are_materialized(tensors)):
            run = _run_reference
        elif needs_grad and memory.any_requires_grad(tensors):
            run = _run_with_autograd
        else:
            run = _run_without_autograd
        leaves_by_runner.setdefault(run, []).append(leaf)
    if len(leaves_by_runner) == 1:
        (run,) = leaves_by_runner
        return run(inputs, plan)
    return _run_in_groups(inputs, plan, leaves_by_runner.items())


def exchange_between_ranks(tensors: Tensors, plan: Plan, transport: RankTransport) -> Tensors:
    """Return this rank's outputs of a plan on which all ranks have agreed.

    All leaves travel together and share one node, so that every rank makes the same calls.
    """
    assert plan.ranks is not None
    if not tensors:
        return []
    if not (any(plan.ranks.requires_grad) and torch.is_grad_enabled()):
        return transport.execute(tensors, plan)
    if plan.op not in _LINEAR_OPS:
        # These are saved. A later write to an input would end the backward pass on one rank alone.
        tensors = [tensor.clone() for tensor in tensors]
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    _anchor, *outputs = _Exchange.apply(plan, transport, anchor, *tensors)
    return outputs


def copy_with_separate_nodes(tensors: Tensors, plan: Plan) -> Sequence[Tensors]:
    """Run a plan with one input, and give each tensor that has a graph behind it its own node.

    With one node for two graphs, a backward pass through either would run, and free, both.
    """
    with_graph = []
    if torch.is_grad_enabled() and memory.any_requires_grad(tensors):
        with_graph = [index for index, tensor in enumerate(tensors) if not tensor.is_leaf]
    if not with_graph:
        return exchange([tensors], plan)
    without_graph = sorted(set(range(len(tensors))).difference(with_graph))
    groups = [without_graph] + [[index] for index in with_graph]
    return _run_in_groups([tensors], plan, [(exchange, group) for group in groups])
