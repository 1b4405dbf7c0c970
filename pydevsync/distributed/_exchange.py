"""Runs a route as one autograd node. Its gradient is that of the sum of all ranks' losses."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives import functions
from pydevsync._transport.streams import backward_on, current_streams
from pydevsync.distributed._route import Route, Shape
from pydevsync.distributed._team import Team
from pydevsync.distributed._transfer import Transfer, with_length


class Job(NamedTuple):
    """The same on every rank. A rank that sends nothing passes stand-ins of any shape."""

    route: Route
    shapes: Sequence[Sequence[Shape]]  # [rank][leaf]
    cuts: Sequence[Sequence[Sequence[int]]]  # as Plan.sizes
    learns: Sequence[bool]  # [leaf]: on any rank
    accelerated: bool


def _nothing(tensor: Tensor, join: int | None) -> Tensor:
    """What a rank gets that is not the receiver."""
    return tensor.new_empty((0,) if join is None else with_length(tensor.shape, join, 0))


def _carry_out(team: Team, job: Job, tensors: Tensors) -> list[Tensor]:
    route, transfer = job.route, Transfer(team, team.wire(job.accelerated))
    with _torch_private.unobserved():
        if not memory.are_ordinary(tensors):
            tensors = list(map(memory.in_memory, tensors))
        if route.src is route.cut is route.join is None:
            outputs = transfer.all_reduce(tensors, route.op)
        else:
            outputs = transfer.deliver(
                route, tensors, memory.devices(tensors), job.shapes, job.cuts
            )
    if route.dst in (None, team.rank):
        return outputs
    return [_nothing(tensor, route.join) for tensor in tensors]


def _adjoint(job: Job, leaves: Sequence[int]) -> Job:
    route, ranks = job.route, range(len(job.shapes))
    senders = [i for i in ranks if route.src in (None, i)]

    def piece(sender: int, receiver: int, leaf: int) -> Shape:
        shape = job.shapes[sender][leaf]
        return (
            shape
            if route.cut is None
            else with_length(shape, route.cut, job.cuts[sender][leaf][receiver])
        )

    shapes = [[piece(senders[0], j, leaf) for leaf in leaves] for j in ranks]
    cuts = []
    if (dim := route.join) is not None:
        cuts = [[[piece(i, j, leaf)[dim] for i in ranks] for leaf in leaves] for j in ranks]
        shapes = [
            [with_length(s, dim, sum(c)) for s, c in zip(shapes[j], cuts[j], strict=True)]
            for j in ranks
        ]
    back = Route(route.dst, route.src, route.join, route.cut)
    return Job(back, shapes, cuts, [True] * len(leaves), job.accelerated)


class _Exchange(torch.autograd.Function):
    """The anchor keeps a rank in the graph although its own tensors need no gradient."""

    @staticmethod
    def forward(ctx: Any, team: Team, job: Job, anchor: Tensor, *tensors: Tensor) -> Any:
        outputs = _carry_out(team, job, tensors)
        ctx.mark_non_differentiable(
            *(t for t, on in zip(outputs, job.learns, strict=True) if not on)
        )
        ctx.team, ctx.job, ctx.call = team, job, team.memory.calls
        ctx.shapes, ctx.streams = memory.shapes(tensors), current_streams(memory.devices(tensors))
        ctx.zeros = [
            functools.partial(torch.zeros, t.shape, dtype=t.dtype, device=t.device) for t in outputs
        ]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        job, team = ctx.job, Team(f"the backward pass of {ctx.team.who}", ctx.team.group)
        results: list[Tensor | None] = [None] * len(upstream)
        given = {leaf: g.to_dense() for leaf, g in enumerate(upstream) if g is not None}
        with backward_on(ctx.streams):
            # A leaf that no rank has used gets no gradient.
            used = team.share(f"{team.who}, call {ctx.call} of the group", lambda: list(given))
            leaves = sorted(set(itertools.chain(*used)))
            filled = [given[leaf] if leaf in given else ctx.zeros[leaf]() for leaf in leaves]
            for leaf, gradient in zip(
                leaves, exchange(team, _adjoint(job, leaves), filled), strict=True
            ):
                if job.route.src not in (None, team.rank):  # zeros, tied to the graph
                    gradient = gradient.sum().expand(ctx.shapes[leaf])
                results[leaf] = gradient / team.size if job.route.op == "mean" else gradient
        return None, None, None, *results


def _through_all_terms(team: Team, job: Job, tensors: Tensors) -> Tensors:
    """The gradient of a maximum, minimum or product depends on every rank's term."""
    route = job.route
    shapes = [[(1, *shape) for shape in row] for row in job.shapes]
    piles = exchange(
        team, job._replace(route=Route(join=0), shapes=shapes), [t[None] for t in tensors]
    )
    totals = functions.reduce([[pile[i] for pile in piles] for i in range(team.size)], op=route.op)
    if route.cut is not None:
        pairs = zip(totals, job.cuts[0], strict=True)
        return [
            total.split_with_sizes(sizes, route.cut)[team.rank].clone() for total, sizes in pairs
        ]
    return totals if route.dst in (None, team.rank) else [t.flatten()[:0].clone() for t in totals]


def exchange(team: Team, job: Job, tensors: Tensors) -> Tensors:
    if not tensors:
        return []
    if not (any(job.learns) and torch.is_grad_enabled()):
        return _carry_out(team, job, tensors)
    if job.route.op not in ("sum", "mean"):
        return _through_all_terms(team, job, tensors)
    return _Exchange.apply(team, job, torch.empty(0, device="cpu", requires_grad=True), *tensors)
