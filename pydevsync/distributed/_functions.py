"""The eight collectives. Every rank of the group calls each, with its own tree.

``src`` and ``dst`` are global ranks, and by default the group's first.
"""

from collections.abc import Sequence
from typing import Any

import torch

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._backends.interface import Tensors
from pydevsync._collectives import non_tensors
from pydevsync._collectives.functions import check_writable, write_back
from pydevsync._collectives.operands import Operands, even_sizes
from pydevsync._devices import current_device
from pydevsync._tracing import eager
from pydevsync.distributed._exchange import Job, exchange
from pydevsync.distributed._route import Outline, Route, check_agreement, outline_of
from pydevsync.distributed._team import Team


def _stand_in(
    team: Team, source: int, operands: Operands, outline: Outline, *, batched: bool
) -> Operands:
    """For ranks that passed None: the sender's tree, with empty tensors."""

    def template() -> Any:
        if team.rank != source:
            return None
        return operands.tree(
            [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in operands.rows[0]]
        )

    received = team.share("the structure", template)[source]
    leaves, shape = _tree.flatten(received, team.who, "tree")
    if operands.shape is not None or operands.rows[0]:
        return operands
    device = (team.memory.device or current_device()) if outline.accelerated else CPU
    leaves = [
        torch.empty((), dtype=v.dtype, device=device).expand(v.shape)
        if isinstance(v, torch.Tensor)
        else v
        for v in leaves
    ]
    return Operands(team.who, [_tree.unflatten(shape, leaves)], single=True, batched=batched)


def _collective(name: str, tree: Any, group: Any, **options: Any) -> tuple[Operands, Tensors]:
    """``options`` are the fields of ``Route`` that apply, with global ranks, and ``sizes``."""
    team = Team(f"distributed.{name}", group)
    sizes, made = options.pop("sizes", None), []
    batched = "cut" in options or "join" in options

    def prepare() -> tuple[Outline | None, Any]:
        ends: dict[str, Any] = {
            key: team.member(key, options[key]) for key in ("src", "dst") if key in options
        }
        route = Route(**options | ends)
        operands = Operands(team.who, [tree], single=True, batched=batched)
        operands.warn_of_hidden_tensors()
        team.adopt(set(operands.devices[0]))
        made.append((route, operands))
        if tree is None and route.src not in (None, team.rank):
            return None, sizes
        for key in {"cut", "join"} & options.keys():
            operands.check_dim("the dimension", options[key])
        operands.check_op(route.op)
        if sizes is not None and route.src == team.rank:
            operands.lengths(options["cut"], team.size, sizes)
        if name == "all_reduce_":
            check_writable(operands)
        return outline_of(operands), sizes

    words = {
        key: team.ranks[0] if v is None and key in ("src", "dst") else v
        for key, v in options.items()
    }
    notes = team.share(f"{name} with {words}", prepare)
    route, operands = made[0]
    lead, lead_sizes = notes[route.src or 0]
    assert lead is not None
    outlines = [outline or lead for outline, _ in notes]
    if any(outline is None for outline, _ in notes):
        operands = _stand_in(team, route.src or 0, operands, lead, batched=batched)
    for index, (_, own) in enumerate(notes):
        if own is not None and list(own) != list(lead_sizes or ()):
            raise team.disagreement("sizes", index, notes[0][1], own)
    free_dim = route.join if route.src is None else route.cut
    check_agreement(team, outlines, operands, free_dim, others=route.src is None, batched=batched)

    if route.src is not None:
        outlines = [lead._replace(accelerated=any(o.accelerated for o in outlines))] * team.size
        operands.set_others(lead.others)
    if batched:
        senders = outlines if route.src is None else [lead]
        operands.set_others(
            non_tensors.received_by(
                team.rank,
                operands,
                [outline.others for outline in senders],
                receivers=team.size,
                cut=route.cut,
                join=route.join,
                sizes=lead_sizes,
            )
        )
    shapes = [outline.shapes for outline in outlines]
    cuts = []
    if (dim := route.cut) is not None:
        cuts = [
            [lead_sizes or even_sizes(shape[dim], team.size) for shape in row] for row in shapes
        ]
    learns = list(map(any, zip(*(outline.learns for outline in outlines), strict=True)))
    job = Job(route, shapes, cuts, learns, any(outline.accelerated for outline in outlines))
    return operands, exchange(team, job, operands.rows[0])


def _run(name: str, tree: Any, group: Any, **options: Any) -> Any:
    operands, outputs = eager(_collective)(name, tree, group, **options)
    return operands.tree(outputs)


def broadcast(tree: Any, *, src: int | None = None, group: Any = None) -> Any:
    """A copy of the tree of rank ``src``. The others pass None, or a tree like it.

    Like every collective here, this returns a new tree on the devices of the rank's own, and is
    differentiable as the sum of all ranks' losses, so every rank must run the backward pass. Ranks
    that disagree on the operation, structure, shapes or dtypes all get a ValueError.
    """
    return _run("broadcast", tree, group, src=src)


def scatter(
    tree: Any,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    src: int | None = None,
    group: Any = None,
) -> Any:
    """This rank's piece of the tree of rank ``src``. The others pass None, or a tree like it."""
    return _run("scatter", tree, group, src=src, cut=dim, sizes=sizes)


def gather(tree: Any, *, dim: int = 0, dst: int | None = None, group: Any = None) -> Any:
    """On rank ``dst``, all trees joined along ``dim``. The others get empty tensors."""
    return _run("gather", tree, group, dst=dst, join=dim)


def reduce(tree: Any, *, op: str = "sum", dst: int | None = None, group: Any = None) -> Any:
    """On rank ``dst``, all trees combined. The others get empty tensors."""
    return _run("reduce", tree, group, dst=dst, op=op)


def all_reduce(tree: Any, *, op: str = "sum", group: Any = None) -> Any:
    """All trees combined by ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"prod"``."""
    return _run("all_reduce", tree, group, op=op)


def all_reduce_(tree: Any, *, op: str = "sum", group: Any = None) -> None:
    """Write the result of :func:`all_reduce` over the tree. It is not differentiable."""
    operands, outputs = eager(_collective)("all_reduce_", tree, group, op=op)
    write_back(operands.rows[0], outputs)


def all_gather(tree: Any, *, dim: int = 0, group: Any = None) -> Any:
    """All trees joined along ``dim``, in which their lengths may differ."""
    return _run("all_gather", tree, group, join=dim)


def reduce_scatter(tree: Any, *, dim: int = 0, op: str = "sum", group: Any = None) -> Any:
    """This rank's piece, along ``dim``, of all trees combined."""
    return _run("reduce_scatter", tree, group, cut=dim, op=op)


def all_to_all(tree: Any, *, split_dim: int = 0, cat_dim: int = 0, group: Any = None) -> Any:
    """Every tree's piece for this rank, cut along ``split_dim`` and joined along ``cat_dim``."""
    return _run("all_to_all", tree, group, cut=split_dim, join=cat_dim)
