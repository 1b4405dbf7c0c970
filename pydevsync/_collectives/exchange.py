"""Runs a plan as one autograd node, whose backward pass is the adjoint plan."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._backends.reference_bulk import accumulator_dtype
from pydevsync._collectives.execution import execute
from pydevsync._collectives.plan import Plan, formula
from pydevsync._transport.copies import pick
from pydevsync._transport.streams import backward_on, current_streams

Item = TypeVar("Item")
Gradients = Sequence[Sequence[Tensor | None]]


def rows_of(flat: Sequence[Item], width: int) -> list[Sequence[Item]]:
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _adjoint(plan: Plan, inputs: Sequence[Tensors]) -> Plan:
    sizes: list[list[list[int]]] = []
    for output in range(len(plan.targets)) if plan.join is not None else ():
        sizes.append([])
        for leaf, column in enumerate(zip(*inputs, strict=True)):
            assert plan.join is not None
            if plan.cut is not None and (plan.cut - plan.join) % column[0].dim() == 0:
                sizes[-1].append([row[leaf][output] for row in plan.sizes])
            else:
                sizes[-1].append([tensor.shape[plan.join] for tensor in column])
    dtypes = None if plan.dtypes is None else memory.dtypes(inputs[0])
    return Plan(plan.targets, plan.sources, plan.join, sizes, plan.cut, dtypes=dtypes)


def _linear_backward(ctx: Any, upstream: Gradients, used: list[int]) -> Sequence[Tensors]:
    def zeros(output: int, leaf: int) -> Tensor:
        other = next(row[leaf] for row in upstream if row[leaf] is not None)
        assert other is not None
        shape, device = ctx.shapes[output][leaf], ctx.plan.targets[output][leaf]
        return torch.zeros(shape, dtype=other.dtype, device=device, layout=other.layout)

    filled = [
        [zeros(output, leaf) if (given := row[leaf]) is None else given for leaf in used]
        for output, row in enumerate(upstream)
    ]
    run = _by_formula if _torch_private.is_batched_gradient(filled[0][0]) else exchange
    results = run(filled, ctx.adjoint.only(used))
    if ctx.plan.op == "mean":
        return [[gradient / len(results) for gradient in row] for row in results]
    return results


def _formula_backward(ctx: Any, upstream: Gradients, used: list[int]) -> Sequence[Tensors]:
    inputs, columns = rows_of(ctx.saved_tensors, len(upstream[0])), []
    again = torch.is_grad_enabled()
    for leaf in used:
        wide = accumulator_dtype(inputs[0][leaf].dtype)
        with torch.enable_grad():
            # A new tensor for each term, since one that is listed twice has two gradients.
            terms = [row[leaf].to(wide).view_as(row[leaf]).requires_grad_() for row in inputs]
            outputs = formula(terms, ctx.plan, leaf)
        given = {i: g.to(wide) for i, row in enumerate(upstream) if (g := row[leaf]) is not None}
        reached = [outputs[index] for index in given]
        columns.append(
            torch.autograd.grad(reached, terms, list(given.values()), create_graph=again)
        )
    return list(zip(*columns, strict=True))


class _Exchange(torch.autograd.Function):
    """The inputs and outputs are flat: all leaves of the first, then all of the second.

    An empty anchor on the first input's device comes before the outputs. Autograd gives a node the
    stream of its first output on an accelerator, and torch 2.11 warns if a parameter gets its
    gradient from a node with another stream than its own.
    """

    @staticmethod
    def forward(ctx: Any, plan: Plan, *flat: Tensor) -> tuple[Tensor, ...]:
        width = len(plan.sources[0])
        inputs = list(map(memory.Row, rows_of(flat, width)))
        memory.shapes(inputs[0])  # outputs of the same shapes then need not be asked
        outputs = execute(inputs, plan)
        ctx.plan, ctx.adjoint = plan, None
        if plan.op in ("sum", "mean"):
            ctx.adjoint, ctx.shapes = _adjoint(plan, inputs), list(map(memory.shapes, outputs))
        else:
            ctx.save_for_backward(*flat)
        anchor = torch.empty(0, dtype=torch.float32, device=flat[0].device)
        ctx.streams = current_streams(
            itertools.chain([anchor.device], *plan.targets, *plan.sources)
        )
        ctx.set_materialize_grads(False)
        return anchor, *itertools.chain(*outputs)

    @staticmethod
    def backward(ctx: Any, _anchor: None, *flat: Tensor | None) -> tuple[Tensor | None, ...]:
        width = len(ctx.plan.sources[0])
        used = sorted({index % width for index, given in enumerate(flat) if given is not None})
        results: list[Tensor | None] = [None] * (width * len(ctx.plan.sources))
        if used:
            with backward_on(ctx.streams):
                differentiate = _linear_backward if ctx.adjoint else _formula_backward
                rows = differentiate(ctx, rows_of(flat, width), used)
            for start, row in zip(range(0, len(results), width), rows, strict=True):
                for leaf, gradient in zip(used, row, strict=True):
                    results[start + leaf] = gradient
        return None, *results


def _with_node(inputs: Sequence[Tensors], plan: Plan) -> Sequence[Tensors]:
    _anchor, *outputs = _Exchange.apply(plan, *itertools.chain(*inputs))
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
    ordinary = all(map(memory.are_ordinary, inputs))
    learning = torch.is_grad_enabled() and any(map(memory.any_requires_grad, inputs))
    if ordinary and not learning:
        return _without_node(inputs, plan)

    groups: dict[Any, list[int]] = {}
    for leaf, column in enumerate(zip(*inputs, strict=True)):
        if not (ordinary or memory.are_ordinary(column)):
            groups.setdefault(_by_formula, []).append(leaf)
        else:
            learns = learning and memory.any_requires_grad(column)
            groups.setdefault(_with_node if learns else _without_node, []).append(leaf)
    if len(groups) == 1:
        return next(iter(groups))(inputs, plan)
    return _in_groups(inputs, plan, groups.items())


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
