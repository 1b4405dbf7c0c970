"""The eight collectives. One thread calls each with the trees of all devices."""

from collections.abc import Sequence
from typing import Any

import torch

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives import non_tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.operands import Operands, resolve_devices
from pydevsync._collectives.plan import Places, Plan
from pydevsync._devices import DeviceLike
from pydevsync._transport.copies import copy_all


def _run(
    operands: Operands, targets: Places, *, stated_sizes: Sequence[int] | None = None, **how: Any
) -> list[Any]:
    """Return a tree for each target. ``how`` holds the fields of the plan."""
    operands.warn_of_hidden_tensors()
    others: list[non_tensors.Leaves] = [()] * len(targets)
    if ("cut" in how or "join" in how) and operands.others():
        sent = [operands.others(tree) for tree in range(len(operands.rows))]
        for index in range(len(targets)):
            others[index] = non_tensors.received_by(
                index,
                operands,
                sent,
                receivers=len(targets),
                cut=how.get("cut"),
                join=how.get("join"),
                sizes=stated_sizes,
            )
    outputs = exchange(operands.rows, Plan(operands.devices, targets, **how))
    return [operands.tree(row, leaves) for row, leaves in zip(outputs, others, strict=True)]


def _terms(who: str, trees: Sequence[Any], op: str, *, batched: bool = False) -> Operands:
    operands = Operands(who, trees, batched=batched)
    operands.check_alike()
    operands.check_op(op)
    return operands


def _pieces(who: str, trees: Sequence[Any], name: str, dim: int) -> Operands:
    operands = Operands(who, trees, batched=True)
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


def gather(trees: Sequence[Any], device: DeviceLike | None = None, *, dim: int = 0) -> Any:
    """Concatenate the trees along ``dim``, on ``device`` or else where the first one is."""
    operands = _pieces("gather", trees, "dim", dim)
    return _run(operands, operands.to_one(device), join=dim)[0]


def reduce(trees: Sequence[Any], device: DeviceLike | None = None, *, op: str = "sum") -> Any:
    """Combine the trees element by element, on ``device`` or else where the first one is.

    Args:
        op: ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"prod"``. 16-bit terms are combined in
            float32, from first to last.
    """
    operands = _terms("reduce", trees, op)
    return _run(operands, operands.to_one(device), op=op)[0]


def all_reduce(trees: Sequence[Any], *, op: str = "sum") -> list[Any]:
    """The result of :func:`reduce` beside each tree, with the same bits everywhere."""
    operands = _terms("all_reduce", trees, op)
    return _run(operands, operands.devices, op=op)


def check_writable(operands: Operands) -> None:
    """Raise unless the result of a collective can be written over every tensor."""
    operands.check_stored()
    grad_enabled = torch.is_grad_enabled()
    for tree, row in enumerate(operands.rows):
        for leaf, tensor in enumerate(row):
            if grad_enabled and tensor.requires_grad:
                problem = "requires a gradient. Use all_reduce, or call this under torch.no_grad()"
            elif _torch_private.is_traced() or not memory.is_plain(tensor):
                continue
            elif not (tensor.is_contiguous() or memory.has_one_address_each(tensor)):
                problem = "has elements that share memory. Use all_reduce, or clone it first"
            elif tensor.is_inference() and not torch.is_inference_mode_enabled():
                problem = "was made in inference mode. Use all_reduce, or call this in that mode"
            else:
                continue
            raise ValueError(f"{operands.who}: {operands.about(tree, leaf)}, and {problem}.")


def write_back(targets: Tensors, sources: Tensors) -> None:
    with torch.no_grad():
        if _torch_private.is_traced() or not memory.are_ordinary([*targets, *sources]):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        else:
            torch.autograd.graph.increment_version(targets)
            copy_all([targets], sources)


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
