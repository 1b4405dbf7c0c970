"""The eight collectives. Every rank of the group calls each, with its own tree.

``src`` and ``dst`` are global ranks, and by default the group's first.
"""

from collections.abc import Sequence
from typing import Any

from pydevsync import _settings, _tree
from pydevsync._backends import memory
from pydevsync._collectives.exchange import exchange_between_ranks
from pydevsync._collectives.operands import Operands, check_sizes
from pydevsync._collectives.writing import check_writable
from pydevsync._loss.lazy.tensor import build_if_lazy
from pydevsync._tracing import eager
from pydevsync.distributed import _unchecked
from pydevsync.distributed._agreement import agreement_for, received_others, tree_of_receiver
from pydevsync.distributed._description import Call, Description, SortedTree, to_message
from pydevsync.distributed._group import Group
from pydevsync.distributed._transport import GroupTransport

# Only in these does a rank's own tree tell it all the others' shapes, so only they go unchecked.
_REDUCTIONS = ("reduce", "all_reduce", "all_reduce_", "reduce_scatter")


def _make_call(group: Group, name: str, options: dict[str, Any]) -> Call:
    for key, value in options.items():
        if key in ("src", "dst"):
            options[key] = group.ranks[group.member(key, value)]
        elif key in ("cut", "join") and type(value) is not int:
            raise TypeError(f"{group.caller}: the dimension is {value!r}, but must be an integer.")
    return Call(name, **options)


def _describe(
    group: Group, call: Call, tree: object, sizes: Sequence[int] | None
) -> tuple[SortedTree | None, Description]:
    """Check this rank's input. Return its tree, unless it is a receiver that passed None."""
    if sizes is not None:
        check_sizes(sizes, group.size, group.caller)
        sizes = tuple(map(int, sizes))
    is_only_sender = call.src == group.ranks[group.rank]
    if tree is None and call.src is not None and not is_only_sender:
        return None, Description(None, (), sizes)

    dims = [dim for dim in (call.cut, call.join) if dim is not None]
    operands = Operands(group.caller, [tree], single=True, batched=bool(dims))
    if not memory.are_base_tensors(operands.rows[0]):
        leaves, shape = _tree.flatten(tree, group.caller, "tree", batched=bool(dims))
        tree = _tree.unflatten(shape, [build_if_lazy(leaf, group.caller) for leaf in leaves])
        operands = Operands(group.caller, [tree], single=True, batched=bool(dims))
    group.adopt(operands.devices[0])
    operands.warn_of_hidden_tensors()
    for dim in dims:
        operands.check_dim("the dimension", dim)
    operands.check_op(call.op)
    if sizes is not None and is_only_sender:
        operands.lengths(dims[0], group.size, sizes)
    if call.name == "all_reduce_":
        check_writable(operands)
    own = SortedTree(operands)
    own.check_untransformed()
    own.check_dense()
    metadata = own.metadata(is_only_sender=is_only_sender)
    return own, Description(metadata, tuple(memory.shapes(own.tensors)), sizes)


def _collective(
    name: str, tree: object, process_group: Any, sizes: Sequence[int] | None, **options: Any
) -> Any:
    """Describe the call, agree on it with the other ranks, and transfer the tensors."""
    group = Group(f"distributed.{name}", process_group)
    is_checked = True
    try:
        is_checked = _settings.check_ranks() or name not in _REDUCTIONS or not group.state.is_open
        call = _make_call(group, name, options)
        given, description = _describe(group, call, tree, sizes)
        message = to_message(call, description)
    except Exception as error:
        if is_checked:
            group.report(error)
        raise

    messages = group.agree(message) if is_checked else [message] * group.size
    own = tree_of_receiver(group, call, messages, given)
    agreement = agreement_for(group, call, messages, own)
    others = received_others(group, call, messages, own, agreement.sizes) if own.others else ()

    # Unchecked, a rank cannot know that none of the others has its tensors on an accelerator.
    transport = GroupTransport(group, group.comm_device(agreement.accelerated or not is_checked))
    if name == "all_reduce_":
        return transport.all_reduce_(own.tensors, agreement.plan)
    outputs = exchange_between_ranks(own.tensors, agreement.plan, transport)
    return own.operands.tree(own.unsorted(outputs), others)


def _run(
    name: str, tree: object, group: Any, *, sizes: Sequence[int] | None = None, **options: Any
) -> Any:
    """Run a collective. ``options`` are the fields of ``Call`` that apply."""
    return eager(_collective)(name, tree, group, sizes, **options)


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
    total = _unchecked.all_reduce(tree, op, group)
    if total is not None:
        return total
    return _run("all_reduce", tree, group, op=op)


def all_reduce_(tree: Any, *, op: str = "sum", group: Any = None) -> None:
    """Write the result of :func:`all_reduce` over the tree. It is not differentiable."""
    if not _unchecked.all_reduce_(tree, op, group):
        _run("all_reduce_", tree, group, op=op)


def all_gather(tree: Any, *, dim: int = 0, group: Any = None) -> Any:
    """All trees joined along ``dim``, in which their lengths may differ."""
    return _run("all_gather", tree, group, join=dim)


def reduce_scatter(tree: Any, *, dim: int = 0, op: str = "sum", group: Any = None) -> Any:
    """This rank's piece, along ``dim``, of all trees combined."""
    return _run("reduce_scatter", tree, group, cut=dim, op=op)


def all_to_all(tree: Any, *, split_dim: int = 0, cat_dim: int = 0, group: Any = None) -> Any:
    """Every tree's piece for this rank, cut along ``split_dim`` and joined along ``cat_dim``."""
    return _run("all_to_all", tree, group, cut=split_dim, join=cat_dim)
