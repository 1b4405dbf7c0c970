"""The public collectives. Every rank of the group calls each, with its own tree.

``src`` and ``dst`` are global ranks, and by default the group's first.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from pydevsync import _settings, _tree
from pydevsync._backends import memory
from pydevsync._collectives.exchange import exchange_between_ranks
from pydevsync._collectives.operands import NonTensorLeaves, Operands, check_sizes
from pydevsync._collectives.writing import check_writable
from pydevsync._loss.lazy.tensor import build_if_lazy
from pydevsync._tracing import compile_disabled
from pydevsync.distributed import _unchecked
from pydevsync.distributed._agreement import (
    agreement_for,
    own_or_senders_tree,
    received_non_tensors,
)
from pydevsync.distributed._description import Call, Description, SortedTree, to_message
from pydevsync.distributed._group import Group
from pydevsync.distributed._transport import GroupTransport

Tree = TypeVar("Tree")

# Only in these does a rank's own tree tell it all the others' shapes, so only they go unchecked.
_REDUCTIONS = ("reduce", "all_reduce", "all_reduce_", "reduce_scatter")


def _make_call(group: Group, name: str, options: dict[str, Any]) -> Call:
    """Check the user's options. They are the fields of ``Call`` that this collective has."""
    for key, value in options.items():
        if key in ("src", "dst"):
            options[key] = group.resolve_rank(key, value)
        elif key in ("split_dim", "cat_dim") and type(value) is not int:
            raise TypeError(f"{group.caller}: the dimension is {value!r}, but must be an integer.")
    return Call(name, **options)


def _make_operands(caller: str, tree: object, *, batched: bool) -> Operands:
    """Flatten a tree, with its lazy logits replaced by their values."""
    operands = Operands(caller, [tree], single=True, batched=batched)
    if memory.are_base_tensors(operands.rows[0]):
        return operands
    leaves, spec = _tree.flatten(tree, caller, "tree", batched=batched)
    tree = _tree.unflatten(spec, [build_if_lazy(leaf, caller) for leaf in leaves])
    return Operands(caller, [tree], single=True, batched=batched)


def _describe(
    group: Group, call: Call, tree: object, sizes: Sequence[int] | None
) -> tuple[SortedTree | None, Description]:
    """Check this rank's input, and return its sorted tree and its description.

    A receiver that passed None has no tree.
    """
    if sizes is not None:
        check_sizes(sizes, group.size, group.caller)
        sizes = tuple(map(int, sizes))
    is_only_sender = call.src == group.ranks[group.rank]
    if tree is None and call.src is not None and not is_only_sender:
        return None, Description(metadata=None, shapes=(), sizes=sizes)

    dims = [dim for dim in (call.split_dim, call.cat_dim) if dim is not None]
    operands = _make_operands(group.caller, tree, batched=bool(dims))
    group.note_accelerator(operands.devices[0])
    operands.warn_of_hidden_tensors()
    for dim in dims:
        operands.check_dim("the dimension", dim)
    operands.check_op(call.op)
    if sizes is not None and is_only_sender:
        assert call.split_dim is not None
        operands.check_sizes_add_up(call.split_dim, sizes)
    if call.name == "all_reduce_":
        check_writable(operands)
    own = SortedTree(operands)
    own.check_untransformed()
    own.check_dense()
    metadata = own.metadata(is_only_sender=is_only_sender)
    return own, Description(metadata, tuple(memory.shapes(own.tensors)), sizes)


def _run_eagerly(
    name: str,
    tree: object,
    process_group: dist.ProcessGroup | None,
    sizes: Sequence[int] | None,
    options: dict[str, object],
) -> object:
    """Describe the call, agree on it with the other ranks, and transfer the tensors."""
    group = Group(f"distributed.{name}", process_group)

    # Describe. The other ranks will wait for a message, so an error must be sent as one.
    is_checked = True
    try:
        is_checked = _settings.check_ranks() or name not in _REDUCTIONS or not group.state.is_open
        call = _make_call(group, name, options)
        given_tree, description = _describe(group, call, tree, sizes)
        message = to_message(call, description)
    except Exception as error:
        if is_checked:
            group.report_error(error)
        raise

    # Agree. An unchecked call assumes that every rank would have sent the same message.
    messages = group.agree(message) if is_checked else [message] * group.size
    own = own_or_senders_tree(group, call, messages, given_tree)
    agreement = agreement_for(group, call, messages, own)
    non_tensors: NonTensorLeaves = ()
    if own.non_tensors:
        non_tensors = received_non_tensors(group, call, messages, own, agreement.sizes)

    # Transfer. Unchecked, a rank cannot know that no other has its tensors on an accelerator.
    comm_device = group.comm_device(uses_accelerator=agreement.uses_accelerator or not is_checked)
    transport = GroupTransport(group, comm_device)
    if name == "all_reduce_":
        transport.all_reduce_(own.tensors, agreement.plan)
        return None
    outputs = exchange_between_ranks(own.tensors, agreement.plan, transport)
    return own.operands.tree(own.in_given_order(outputs), non_tensors)


def _run(
    name: str,
    tree: object,
    group: dist.ProcessGroup | None,
    *,
    sizes: Sequence[int] | None = None,
    **options: object,
) -> Any:
    """Run a collective outside any compiled graph. ``options`` are fields of ``Call``."""
    return compile_disabled(_run_eagerly)(name, tree, group, sizes, options)


def broadcast(tree: Any, *, src: int | None = None, group: dist.ProcessGroup | None = None) -> Any:
    """Return a copy of the tree of rank ``src``. The others pass None, or a tree like it.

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
    group: dist.ProcessGroup | None = None,
) -> Any:
    """Return this rank's piece, along ``dim``, of the tree of rank ``src``.

    The other ranks pass None, or a tree like the sender's.
    """
    return _run("scatter", tree, group, src=src, split_dim=dim, sizes=sizes)


def gather(
    tree: Tree, *, dim: int = 0, dst: int | None = None, group: dist.ProcessGroup | None = None
) -> Tree:
    """Concatenate all ranks' trees along ``dim``, on rank ``dst``. The others get empty tensors."""
    return _run("gather", tree, group, dst=dst, cat_dim=dim)


def reduce(
    tree: Tree, *, op: str = "sum", dst: int | None = None, group: dist.ProcessGroup | None = None
) -> Tree:
    """Combine all ranks' trees by ``op``, on rank ``dst``. The others get empty tensors."""
    return _run("reduce", tree, group, dst=dst, op=op)


def all_reduce(tree: Tree, *, op: str = "sum", group: dist.ProcessGroup | None = None) -> Tree:
    """Combine all ranks' trees by ``"sum"``, ``"mean"``, ``"max"``, ``"min"`` or ``"prod"``."""
    result = _unchecked.try_all_reduce(tree, op, group)
    if result is not None:
        return result
    return _run("all_reduce", tree, group, op=op)


def all_reduce_(tree: object, *, op: str = "sum", group: dist.ProcessGroup | None = None) -> None:
    """Write the result of :func:`all_reduce` over the tree. It is not differentiable."""
    if not _unchecked.try_all_reduce_(tree, op, group):
        _run("all_reduce_", tree, group, op=op)


def all_gather(tree: Tree, *, dim: int = 0, group: dist.ProcessGroup | None = None) -> Tree:
    """Concatenate all ranks' trees along ``dim``, in which their lengths may differ."""
    return _run("all_gather", tree, group, cat_dim=dim)


def reduce_scatter(
    tree: Tree, *, dim: int = 0, op: str = "sum", group: dist.ProcessGroup | None = None
) -> Tree:
    """Combine all ranks' trees by ``op``, and return this rank's piece along ``dim``."""
    return _run("reduce_scatter", tree, group, split_dim=dim, op=op)


def all_to_all(
    tree: Tree, *, split_dim: int = 0, cat_dim: int = 0, group: dist.ProcessGroup | None = None
) -> Tree:
    """Split each rank's tree along ``split_dim``, and send piece i to the group's rank i.

    The pieces that arrive there are concatenated along ``cat_dim``.
    """
    return _run("all_to_all", tree, group, split_dim=split_dim, cat_dim=cat_dim)
