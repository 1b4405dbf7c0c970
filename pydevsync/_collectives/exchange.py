"""Runs a plan as one autograd node, whose backward pass is the adjoint plan.

Between devices this process has all the inputs and outputs. Between ranks it has one of each, a
transport carries the plan out, and the gradient is that of the sum of all ranks' losses.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._backends.reference_bulk import accumulator_dtype
from pydevsync._collectives.execution import execute
from pydevsync._collectives.plan import Plan, Ranks, formula
from pydevsync._transport.copies import pick
from pydevsync._transport.streams import backward_on, current_streams

Item = TypeVar("Item")
Gradients = Sequence[Sequence[Tensor | None]]

_LINEAR_OPS = ("sum", "mean")


class RankTransport(Protocol):
    """Carries out the plan of one call between the ranks of a group."""

    def execute(self, tensors: Tensors, plan: Plan) -> Tensors:
        """Return this rank's outputs, which are empty if it is no receiver.

        A rank that is no sender passes stand-ins of any shape, with the right dtypes.
        """

    def agree_on_gradients(self, gradients: Sequence[Tensor | None], plan: Plan) -> list[int]:
        """Return the leaves that have a gradient on any rank, given this rank's gradients."""

    def for_backward(self) -> "RankTransport":
        """Return the transport for one more call, within the backward pass of this one."""


def rows_of(flat: Sequence[Item], width: int) -> list[Sequence[Item]]:
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _fill_with_zeros(ctx: Any, upstream: Gradients, used: Sequence[int]) -> list[Tensors]:
    """Return the gradients of the used leaves, with zeros for each output that has none."""

    def zeros(output: int, leaf: int) -> Tensor:
        layouts = (given.layout for row in upstream if (given := row[leaf]) is not None)
        return torch.zeros(
            ctx.output_shapes[output][leaf],
            dtype=(ctx.plan.dtypes or ctx.input_dtypes)[leaf],
            device=ctx.plan.targets[output][leaf],
            layout=next(layouts, torch.strided),
        )

    return [
        [zeros(output, leaf) if (given := row[leaf]) is None else given for leaf in used]
        for output, row in enumerate(upstream)
    ]


def _linear_backward(ctx: Any, upstream: Gradients, used: Sequence[int]) -> Sequence[Tensors]:
    plan: Plan = ctx.plan
    filled = _fill_with_zeros(ctx, upstream, used)
    shapes = ctx.input_shapes if plan.ranks is None else plan.ranks.shapes
    adjoint = plan.adjoint(shapes, ctx.input_dtypes).only(used)
    results: Sequence[Tensors]
    if plan.ranks is not None:
        dense = [gradient.to_dense() for gradient in filled[0]]
        own = exchange_between_ranks(dense, adjoint, ctx.transport.for_backward())
        if plan.ranks.own not in plan.ranks.senders:
            # These are zeros, which keep the rank in the graph of a second derivative.
            pairs = zip(own, pick(ctx.input_shapes[0], used), strict=True)
            own = [empty.sum().expand(shape) for empty, shape in pairs]
        results = [own]
    elif _torch_private.is_batched_gradient(filled[0][0]):
        results = _by_formula(filled, adjoint)
    else:
        results = exchange(filled, adjoint)
    if plan.op == "mean":
        return [[gradient / len(plan.sources) for gradient in row] for row in results]
    return results


def _differentiate_formula(
    inputs: Sequence[Tensors], plan: Plan, upstream: Gradients, used: Sequence[int]
) -> Sequence[Tensors]:
    columns = []
    create_graph = torch.is_grad_enabled()
    for leaf in used:
        wide = accumulator_dtype(inputs[0][leaf].dtype)
        with torch.enable_grad():
            # A new tensor for each term, since one that is listed twice has two gradients.
            terms = [row[leaf].to(wide).view_as(row[leaf]).requires_grad_() for row in inputs]
            outputs = formula(terms, plan, leaf)
        given = {i: g.to(wide) for i, row in enumerate(upstream) if (g := row[leaf]) is not None}
        reached = [outputs[index] for index in given]
        columns.append(
            torch.autograd.grad(reached, terms, list(given.values()), create_graph=create_graph)
        )
    return list(zip(*columns, strict=True))


def _terms_of_all_ranks(tensors: Tensors, plan: Plan, transport: RankTransport) -> list[Tensors]:
    """Return the inputs of a reduction between ranks, given this rank's."""
    assert plan.ranks is not None
    senders = plan.ranks.senders
    rows = [tensor.unsqueeze(0) for tensor in tensors]
    ranks = Ranks(
        own=plan.ranks.own,
        senders=senders,
        receivers=senders,
        shapes=[memory.shapes(rows)] * len(senders),
        requires_grad=plan.ranks.requires_grad,
    )
    all_gather = Plan(plan.sources, plan.sources, join=0, ranks=ranks)
    stacks = exchange_between_ranks(rows, all_gather, transport)
    return list(zip(*[stack.unbind() for stack in stacks], strict=True))


def _nonlinear_backward(ctx: Any, upstream: Gradients, used: Sequence[int]) -> Sequence[Tensors]:
    """The gradient of a maximum, minimum or product depends on every term."""
    plan: Plan = ctx.plan
    inputs = rows_of(ctx.saved_tensors, len(upstream[0]))
    if plan.ranks is None:
        return _differentiate_formula(inputs, plan, upstream, used)
    # Each rank gets the gradient of the whole result and all the terms, and then needs no other.
    totals = _linear_backward(ctx, upstream, used)
    part = plan.only(used)
    terms = _terms_of_all_ranks(pick(inputs[0], used), part, ctx.transport.for_backward())
    reduce = Plan(part.sources, part.sources[:1], op=plan.op)
    gradients = _differentiate_formula(terms, reduce, totals, range(len(used)))
    return [gradients[plan.ranks.own]]


class _Exchange(torch.autograd.Function):
    """The inputs and outputs are flat: all leaves of the first, then all of the second.

    An empty anchor on the first input's device comes before the outputs. Autograd gives a node the
    stream of its first output on an accelerator, and torch 2.11 warns if a parameter gets its
    gradient from a node with another stream than its own.

    Between ranks an anchor also comes before the inputs. It keeps a rank in the graph although its
    own tensors need no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: Plan, transport: RankTransport, _anchor: Tensor | None, *flat: Tensor
    ) -> tuple[Tensor, ...]:
        width = len(plan.sources[0])
        inputs = list(map(memory.TensorList, rows_of(flat, width)))
        ctx.plan = plan
        ctx.transport = transport
        ctx.input_count = len(flat)
        ctx.input_dtypes = memory.dtypes(inputs[0])
        ctx.input_shapes = [memory.shapes(inputs[0])]
        outputs: Sequence[Tensors]
        if plan.ranks is None:
            if plan.join is not None:
                ctx.input_shapes = list(map(memory.shapes, inputs))
            outputs = execute(inputs, plan)
        else:
            outputs = [transport.execute(inputs[0], plan)]
            pairs = zip(outputs[0], plan.ranks.requires_grad, strict=True)
            ctx.mark_non_differentiable(*[output for output, needed in pairs if not needed])
        ctx.output_shapes = list(map(memory.shapes, outputs))
        if plan.op not in _LINEAR_OPS:
            ctx.save_for_backward(*flat)
        anchor = torch.empty(0, dtype=torch.float32, device=flat[0].device)
        ctx.streams = current_streams(
            itertools.chain([anchor.device], *plan.targets, *plan.sources)
        )
        ctx.set_materialize_grads(False)
        return anchor, *itertools.chain(*outputs)

    @staticmethod
    def backward(ctx: Any, _anchor: None, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        plan: Plan = ctx.plan
        width = len(plan.sources[0])
        if plan.ranks is None:
            used = sorted({index % width for index, given in enumerate(flat) if given is not None})
        else:
            used = ctx.transport.agree_on_gradients(flat, plan)
        results: list[Tensor | None] = [None] * ctx.input_count
        if used:
            differentiate = _linear_backward if plan.op in _LINEAR_OPS else _nonlinear_backward
            with backward_on(ctx.streams):
                rows = differentiate(ctx, rows_of(flat, width), used)
            for start, row in zip(range(0, len(results), width), rows, strict=True):
                for leaf, gradient in zip(used, row, strict=True):
                    results[start + leaf] = gradient
        return None, None, None, *results


def _with_node(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    _anchor, *outputs = _Exchange.apply(plan, None, None, *itertools.chain(*inputs))
    return rows_of(outputs, len(inputs[0]))


def _by_formula(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    columns = [formula(terms, plan, leaf) for leaf, terms in enumerate(zip(*inputs, strict=True))]
    return list(zip(*columns, strict=True))


def _without_node(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    with _torch_private.without_function_modes():
        return execute(inputs, plan)


def _in_groups(
    inputs: Sequence[Tensors], plan: Plan, groups: Iterable[tuple[Any, list[int]]]
) -> Sequence[Tensors]:
    """Each group is a function like ``exchange``, and the leaves that it is to take."""
    outputs: list[list[Any]] = [[None] * len(inputs[0]) for _ in plan.targets]
    for run, leaves in groups:
        parts = run([pick(row, leaves) for row in inputs], plan.only(leaves))
        for row, part in zip(outputs, parts, strict=True):
            for leaf, tensor in zip(leaves, part, strict=True):
                row[leaf] = tensor
    return outputs


def exchange(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    """The outputs, which share no memory with the inputs or each other. All is checked already."""
    if not inputs[0]:
        return [[] for _ in plan.targets]
    if _torch_private.is_traced():
        return _by_formula(inputs, plan)
    ordinary = all(map(memory.are_materialized, inputs))
    learning = torch.is_grad_enabled() and any(map(memory.any_requires_grad, inputs))
    if ordinary and not learning:
        return _without_node(inputs, plan)

    groups: dict[Any, list[int]] = {}
    for leaf, column in enumerate(zip(*inputs, strict=True)):
        if not (ordinary or memory.are_materialized(column)):
            groups.setdefault(_by_formula, []).append(leaf)
        else:
            learns = learning and memory.any_requires_grad(column)
            groups.setdefault(_with_node if learns else _without_node, []).append(leaf)
    if len(groups) == 1:
        return next(iter(groups))(inputs, plan)
    return _in_groups(inputs, plan, groups.items())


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
        # A later write to an input would end the backward pass on that rank alone.
        tensors = [tensor.clone() for tensor in tensors]
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    _anchor, *outputs = _Exchange.apply(plan, transport, anchor, *tensors)
    return outputs


def copy_apart(tensors: Tensors, plan: Plan) -> Sequence[Tensors]:
    """``exchange`` of one input, in which a tensor that has a graph behind it gets its own node.

    With one node for two graphs, a backward pass through either would run, and free, both.
    """
    learning = torch.is_grad_enabled() and memory.any_requires_grad(tensors)
    inner = [i for i, tensor in enumerate(tensors) if not tensor.is_leaf] if learning else []
    if not inner:
        return exchange([tensors], plan)
    leaves = sorted(set(range(len(tensors))).difference(inner))
    return _in_groups([tensors], plan, [(exchange, g) for g in (leaves, *([i] for i in inner))])
