"""The public collectives. One thread calls each with the trees of all devices."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydevsync._backends import memory
from pydevsync._collectives import non_tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.operands import NonTensorLeaves, Operands, resolve_devices
from pydevsync._collectives.plan import Plan
from pydevsync._collectives.writing import Out, check_writable, write_back
from pydevsync._devices import DeviceLike

Tree = TypeVar("Tree")


def _non_tensor_outputs(
    operands: Operands, plan: Plan, sizes: Sequence[int] | None = None
) -> list[NonTensorLeaves]:
    """Return, for each output, the leaves that are no tensors and are split or concatenated."""
    operands.warn_of_hidden_tensors()
    receiver_count = len(plan.targets)
    keeps_shapes = plan.split_dim is None and plan.join is None
    if keeps_shapes or not operands.others():
        return [()] * receiver_count
    sent = [operands.others(tree) for tree in range(len(operands.rows))]
    return [
        non_tensors.received_by(
            receiver,
            operands,
            sent,
            receiver_count=receiver_count,
            split_dim=plan.split_dim,
            cat_dim=plan.join,
            sizes=sizes,
        )
        for receiver in range(receiver_count)
    ]


def _run(operands: Operands, plan: Plan, sizes: Sequence[int] | None = None) -> list[Any]:
    """Return a tree for each output of the plan. ``sizes`` is the argument of ``scatter``."""
    non_tensor_outputs = _non_tensor_outputs(operands, plan, sizes)
    outputs = exchange(operands.rows, plan)
    return [
        operands.tree(tensors, leaves)
        for tensors, leaves in zip(outputs, non_tensor_outputs, strict=True)
    ]


def _run_with_one_output(
    operands: Operands,
    device: DeviceLike | None,
    out: object,
    *,
    cat_dim: int | None = None,
    op: str = "sum",
) -> Any:
    """Return the result of ``gather`` or ``reduce``, in ``out`` if that is given."""
    if out is None:
        plan = Plan(operands.devices, operands.single_target(device), join=cat_dim, op=op)
        (result,) = _run(operands, plan)
        return result
    target = Out(out, operands, device, cat_dim)
    plan = Plan(operands.devices, [memory.devices(target.tensors)], join=cat_dim, op=op)
    (non_tensor_output,) = _non_tensor_outputs(operands, plan)
    target.fill(plan)
    if operands.others():
        return operands.tree(target.tensors, non_tensor_output)
    return out


def _operands_to_reduce(
    caller: str, trees: Sequence[object], op: str, *, batched: bool = False
) -> Operands:
    operands = Operands(caller, trees, batched=batched)
    operands.check_alike()
    operands.check_op(op)
    return operands


def _operands_to_cat(caller: str, trees: Sequence[object], dim_name: str, dim: int) -> Operands:
    operands = Operands(caller, trees, batched=True)
    operands.check_dim(dim_name, dim)
    operands.check_alike(dim)
    return operands


def broadcast(tree: Tree, devices: Sequence[DeviceLike]) -> list[Tree]:
    """Return a copy of ``tree`` on each device.

    A tree is a tensor or any nest of them. Like every collective, this is differentiable twice,
    queues its work on each device's current stream, and returns tensors that share no memory with
    the inputs or each other. Bad input raises before anything is written, and names the leaf.
    """
    operands = Operands("broadcast", [tree], single=True)
    targets = operands.to(resolve_devices(devices, "broadcast"))
    return _run(operands, Plan(operands.devices, targets))


def scatter(
    tree: Tree, devices: Sequence[DeviceLike], *, dim: int = 0, sizes: Sequence[int] | None = None
) -> list[Tree]:
    """Split every tensor along ``dim``, and put one piece on each device.

    Args:
        sizes: One length for each device. By default they differ by at most one, longest first.
    """
    operands = Operands("scatter", [tree], single=True, batched=True)
    targets = operands.to(resolve_devices(devices, "scatter"))
    operands.check_dim("dim", dim)
    split_sizes = operands.split_sizes(dim, len(targets), sizes)
    plan = Plan(operands.devices, targets, split_dim=dim, split_sizes=split_sizes)
    return _run(operands, plan, sizes)


def gather(
    trees: Sequence[Tree],
    device: DeviceLike | None = None,
    *,
    dim: int = 0,
    out: Tree | None = None,
) -> Tree:
    """Concatenate the trees along ``dim``, on ``device`` or else where the first one is.

    Args:
        out: A tree like the result, on any devices, whose tensors are filled in place of new ones.
            It is returned, unless the trees have leaves that are no tensors: then a new tree holds
            those and its tensors. As in torch, such a call is not differentiable.
    """
    operands = _operands_to_cat("gather", trees, "dim", dim)
    return _run_with_one_output(operands, device, out, cat_dim=dim)


def reduce(
    trees: Sequence[Tree],
    device: DeviceLike | None = None,
    *,
    op: str = "sum",
    out: Tree | None = None,
) -> Tree:
    """Combine the trees element by element, on ``device`` or else where the first one is.

    Args:
        op: ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"prod"``. 16-bit tensors are combined
            in float32, from first to last.
        out: As in :func:`gather`. It may be one of the trees.
    """
    operands = _operands_to_reduce("reduce", trees, op)
    return _run_with_one_output(operands, device, out, op=op)


def all_reduce(trees: Sequence[Tree], *, op: str = "sum") -> list[Tree]:
    """Return the result of :func:`reduce` on each tree's devices, with the same bits everywhere."""
    operands = _operands_to_reduce("all_reduce", trees, op)
    return _run(operands, Plan(operands.devices, operands.devices, op=op))


def all_reduce_(trees: Sequence[object], *, op: str = "sum") -> None:
    """Write the result of :func:`all_reduce` over the trees. It is not differentiable.

    Nothing is written until the whole result exists, so a tensor may be listed twice.
    """
    operands = _operands_to_reduce("all_reduce_", trees, op)
    check_writable(operands)
    operands.warn_of_hidden_tensors()
    outputs = exchange(operands.rows, Plan(operands.devices, operands.devices, op=op))
    write_back(
        targets=[tensor for tensors in operands.rows for tensor in tensors],
        sources=[tensor for tensors in outputs for tensor in tensors],
    )


def all_gather(trees: Sequence[Tree], *, dim: int = 0) -> list[Tree]:
    """Return the result of :func:`gather` on each tree's devices."""
    operands = _operands_to_cat("all_gather", trees, "dim", dim)
    return _run(operands, Plan(operands.devices, operands.devices, join=dim))


def reduce_scatter(trees: Sequence[Tree], *, dim: int = 0, op: str = "sum") -> list[Tree]:
    """Reduce the trees, split the result as :func:`scatter` does, and put piece i beside tree i."""
    operands = _operands_to_reduce("reduce_scatter", trees, op, batched=True)
    operands.check_dim("dim", dim)
    split_sizes = operands.split_sizes(dim, len(trees))
    plan = Plan(operands.devices, operands.devices, split_dim=dim, split_sizes=split_sizes, op=op)
    return _run(operands, plan)


def all_to_all(trees: Sequence[Tree], *, split_dim: int = 0, cat_dim: int = 0) -> list[Tree]:
    """Split each tree along ``split_dim``, and send piece i to the devices of tree i.

    The pieces that arrive there are concatenated along ``cat_dim``.
    """
    operands = _operands_to_cat("all_to_all", trees, "cat_dim", cat_dim)
    operands.check_dim("split_dim", split_dim)
    plan = Plan(
        sources=operands.devices,
        targets=operands.devices,
        split_dim=split_dim,
        split_sizes=operands.split_sizes(split_dim, len(trees)),
        join=cat_dim,
    )
    return _run(operands, plan)
