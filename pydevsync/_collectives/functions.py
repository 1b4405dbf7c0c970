"""The eight collectives. One thread calls each with the trees of all devices."""

from collections.abc import Sequence
from typing import Any

from pydevsync._backends import memory
from pydevsync._collectives import non_tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.operands import Operands, resolve_devices
from pydevsync._collectives.plan import Devices, Plan
from pydevsync._collectives.writing import Out, check_writable, write_back
from pydevsync._devices import DeviceLike


def _other_leaves(
    operands: Operands, plan: Plan, stated_sizes: Sequence[int] | None = None
) -> list[non_tensors.Leaves]:
    """Return, for each target, the leaves that are no tensors and are cut or joined."""
    operands.warn_of_hidden_tensors()
    receivers = len(plan.targets)
    if (plan.cut is None and plan.join is None) or not operands.others():
        return [()] * receivers
    sent = [operands.others(tree) for tree in range(len(operands.rows))]
    return [
        non_tensors.received_by(
            receiver,
            operands,
            sent,
            receivers=receivers,
            cut=plan.cut,
            join=plan.join,
            sizes=stated_sizes,
        )
        for receiver in range(receivers)
    ]


def _run(
    operands: Operands, targets: Devices, *, stated_sizes: Sequence[int] | None = None, **how: Any
) -> list[Any]:
    """Return a tree for each target. ``how`` holds the fields of the plan."""
    plan = Plan(operands.devices, targets, **how)
    others = _other_leaves(operands, plan, stated_sizes)
    outputs = exchange(operands.rows, plan)
    return [operands.tree(row, leaves) for row, leaves in zip(outputs, others, strict=True)]


def _run_to_one(operands: Operands, device: DeviceLike | None, out: Any, **how: Any) -> Any:
    if out is None:
        return _run(operands, operands.to_one(device), **how)[0]
    target = Out(out, operands, device, how.get("join"))
    plan = Plan(operands.devices, [memory.devices(target.tensors)], **how)
    (others,) = _other_leaves(operands, plan)
    target.fill(plan)
    return operands.tree(target.tensors, others) if operands.others() else out


def _terms(caller: str, trees: Sequence[Any], op: str, *, batched: bool = False) -> Operands:
    operands = Operands(caller, trees, batched=batched)
    operands.check_alike()
    operands.check_op(op)
    return operands


def _pieces(caller: str, trees: Sequence[Any], name: str, dim: int) -> Operands:
    operands = Operands(caller, trees, batched=True)
    operands.check_dim(name, dim)
    operands.check_alike(dim)
    return operands


def broadcast(tree: Any, devices: Sequence[DeviceLike]) -> list[Any]:
    """A copy of ``tree`` on each device.

    A tree is a tensor or any nest of them. Like every collective, this is differentiable twice,
    queues its work on each device's current stream, and returns tensors that share no memory with
    the inputs or each other. Bad input raises before anything is written, and names the leaf.
    """
    operands = Operands("broadcast", [tree], single=True)
    return _run(operands, operands.to(resolve_devices(devices, "broadcast")))


def scatter(
    tree: Any, devices: Sequence[DeviceLike], *, dim: int = 0, sizes: Sequence[int] | None = None
) -> list[Any]:
    """Cut every tensor along ``dim``, and put one piece on each device.

    Args:
        sizes: One length for each device. By default they differ by at most one, longest first.
    """
    operands = Operands("scatter", [tree], single=True, batched=True)
    targets = operands.to(resolve_devices(devices, "scatter"))
    operands.check_dim("dim", dim)
    lengths = operands.lengths(dim, len(targets), sizes)
    return _run(operands, targets, stated_sizes=sizes, cut=dim, sizes=lengths)


def gather(
    trees: Sequence[Any], device: DeviceLike | None = None, *, dim: int = 0, out: Any = None
) -> Any:
    """Concatenate the trees along ``dim``, on ``device`` or else where the first one is.

    Args:
        out: A tree like the result, on any devices, whose tensors are filled in place of new ones.
            It is returned, unless the trees have leaves that are no tensors: then a new tree holds
            those and its tensors. As in torch, such a call is not differentiable.
    """
    operands = _pieces("gather", trees, "dim", dim)
    return _run_to_one(operands, device, out, join=dim)


def reduce(
    trees: Sequence[Any], device: DeviceLike | None = None, *, op: str = "sum", out: Any = None
) -> Any:
    """Combine the trees element by element, on ``device`` or else where the first one is.

    Args:
        op: ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"prod"``. 16-bit terms are combined in
            float32, from first to last.
        out: As in :func:`gather`. It may be one of the trees.
    """
    operands = _terms("reduce", trees, op)
    return _run_to_one(operands, device, out, op=op)


def all_reduce(trees: Sequence[Any], *, op: str = "sum") -> list[Any]:
    """The result of :func:`reduce` beside each tree, with the same bits everywhere."""
    operands = _terms("all_reduce", trees, op)
    return _run(operands, operands.devices, op=op)


def all_reduce_(trees: Sequence[Any], *, op: str = "sum") -> None:
    """Write the result of :func:`all_reduce` over the trees. It is not differentiable.

    Nothing is written until the whole result exists, so a tensor may be listed twice.
    """
    operands = _terms("all_reduce_", trees, op)
    check_writable(operands)
    operands.warn_of_hidden_tensors()
    results = exchange(operands.rows, Plan(operands.devices, operands.devices, op=op))
    write_back([t for row in operands.rows for t in row], [t for row in results for t in row])


def all_gather(trees: Sequence[Any], *, dim: int = 0) -> list[Any]:
    """The result of :func:`gather` beside each tree."""
    operands = _pieces("all_gather", trees, "dim", dim)
    return _run(operands, operands.devices, join=dim)


def reduce_scatter(trees: Sequence[Any], *, dim: int = 0, op: str = "sum") -> list[Any]:
    """Piece i of the result of :func:`reduce`, cut as :func:`scatter` cuts, beside tree i."""
    operands = _terms("reduce_scatter", trees, op, batched=True)
    operands.check_dim("dim", dim)
    return _run(operands, operands.devices, cut=dim, sizes=operands.lengths(dim, len(trees)), op=op)


def all_to_all(trees: Sequence[Any], *, split_dim: int = 0, cat_dim: int = 0) -> list[Any]:
    """Cut each tree along ``split_dim``; beside tree i, join every piece i along ``cat_dim``."""
    operands = _pieces("all_to_all", trees, "cat_dim", cat_dim)
    operands.check_dim("split_dim", split_dim)
    sizes = operands.lengths(split_dim, len(trees))
    return _run(operands, operands.devices, cut=split_dim, sizes=sizes, join=cat_dim)
