"""From all ranks' descriptions to one plan, or to the same error on every rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pydevsync import _tree
from pydevsync._backends import CPU, memory
from pydevsync._collectives import non_tensors
from pydevsync._collectives.operands import Operands, even_sizes, without
from pydevsync._collectives.plan import Plan, Ranks
from pydevsync._devices import current_device
from pydevsync._errors import dtype_name
from pydevsync._tree.parts import NonTensorArray
from pydevsync.distributed._description import (
    Call,
    SortedTree,
    TreeMetadata,
    description_in,
    freeze,
    metadata_in,
    thaw,
)
from pydevsync.distributed._group import Group
from pydevsync.distributed._messages import Message, make_message

_MAX_AGREEMENTS = 256


class Agreement(NamedTuple):
    plan: Plan
    accelerated: bool  # whether any rank has a tensor on an accelerator
    sizes: Sequence[int] | None  # as the sender has stated them


def _members(group: Group, rank: int | None) -> Sequence[int]:
    """Return the place in the group of one global rank, or for None those of all."""
    return range(group.size) if rank is None else [group.ranks.index(rank)]


def _all_metadata(group: Group, call: Call, messages: Sequence[Message]) -> list[TreeMetadata]:
    """Return each rank's metadata, and the sender's for a rank that passed None."""
    lead = metadata_in(messages[_members(group, call.src)[0]])
    assert lead is not None
    return [metadata_in(message) or lead for message in messages]


def _share_template(group: Group, source: int, own: SortedTree | None) -> bytes:
    """Return the sender's frozen tree, with tensors that have no values."""
    frozen = b""
    if group.rank == source:
        assert own is not None
        try:
            tensors = own.operands.rows[0]
            empty = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors]
            frozen = freeze([own.operands.tree(empty)])
        except Exception as error:
            group.report(error)
            raise
    return group.agree(make_message("the structure", frozen))[source].content


def tree_of_receiver(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree | None
) -> SortedTree:
    """Return this rank's tree, or if it passed None, one like the sender's with empty tensors."""
    if call.src is None or all(map(metadata_in, messages)):
        assert own is not None
        return own
    source = group.ranks.index(call.src)
    sent = description_in(messages[source])
    assert sent.tree is not None
    frozen = sent.tree.template or _share_template(group, source, own)
    if own is not None:
        return own

    (template,) = thaw(frozen)
    leaves, shape = _tree.flatten(template, group.caller, "tree")
    device = (group.state.device or current_device()) if sent.tree.accelerated else CPU
    scalars = {dtype: torch.empty((), dtype=dtype, device=device) for dtype in {*sent.tree.dtypes}}
    if sent.tree.template:
        positions = SortedTree(Operands(group.caller, [template], single=True)).positions
        of_others = set(sent.tree.other_positions)
        of_tensors = [at for place, at in enumerate(positions) if place not in of_others]
        for position, dtype, size in zip(of_tensors, sent.tree.dtypes, sent.shapes, strict=True):
            leaves[position] = scalars[dtype].expand(size)
    else:
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[position] = scalars[leaf.dtype].expand(leaf.shape)
    tree = _tree.unflatten(shape, leaves)
    return SortedTree(Operands(group.caller, [tree], single=True, batched=call.cut is not None))


def _other_disagreement(
    group: Group, tree: SortedTree, place: int, index: int, shown: Sequence[str]
) -> ValueError:
    subject = f"{tree.operands.path(0, tree.positions[place])}, which is no tensor"
    return group.disagreement(subject, index, *shown)


def _check_structures(group: Group, trees: Sequence[TreeMetadata], own: SortedTree) -> None:
    first = trees[0]
    for index, tree in enumerate(trees):
        if tree.structure != first.structure or len(tree.dtypes) != len(first.dtypes):
            shown = [(each.structure, f"{len(each.dtypes)} tensors") for each in (first, tree)]
            raise group.disagreement("the structure of the tree", index, *shown)
        if tree.contexts != first.contexts:
            contexts = thaw(first.contexts), thaw(tree.contexts)
            if not _tree.equal(*contexts):
                raise group.disagreement("the structure of the tree", index, *contexts)
    for index, tree in enumerate(trees):
        if tree.other_positions != first.other_positions:
            place = min(set(tree.other_positions) ^ set(first.other_positions))
            kinds = ["a tensor", "no tensor"]
            if place in first.other_positions:
                kinds.reverse()
            raise _other_disagreement(group, own, place, index, kinds)


def _check_tensors(
    group: Group,
    trees: Sequence[TreeMetadata],
    shapes: Sequence[Sequence[tuple[int, ...]]],
    own: SortedTree,
    free_dim: int | None,
) -> None:
    """Check the dtypes and shapes, which may differ along ``free_dim``."""

    def fixed(index: int, leaf: int) -> object:
        shape = shapes[index][leaf]
        if free_dim is None or not shape:
            return trees[index].dtypes[leaf], shape
        return trees[index].dtypes[leaf], len(shape), without(shape, free_dim)

    for index, tree in enumerate(trees):
        if tree.dtypes == trees[0].dtypes and shapes[index] == shapes[0]:
            continue
        for leaf in range(len(tree.dtypes)):
            if fixed(index, leaf) != fixed(0, leaf):
                shown = [
                    f"{dtype_name(trees[i].dtypes[leaf])} {shapes[i][leaf]}" for i in (0, index)
                ]
                raise group.disagreement(f"the dtype or shape of {own.name(leaf)}", index, *shown)


def _make_agreement(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree
) -> Agreement:
    senders = _members(group, call.src)
    receivers = _members(group, call.dst)
    distinct = {message.header: message for message in messages}
    by_header = {header: description_in(message) for header, message in distinct.items()}
    descriptions = [by_header[message.header] for message in messages]
    lead = descriptions[senders[0]]
    trees = _all_metadata(group, call, messages)
    shapes = [lead.shapes if each.tree is None else each.shapes for each in descriptions]

    for index, description in enumerate(descriptions):
        if description.sizes not in (None, lead.sizes):
            raise group.disagreement("sizes", index, descriptions[0].sizes, description.sizes)
    _check_structures(group, trees, own)
    _check_tensors(group, trees, shapes, own, call.join if call.src is None else call.cut)

    sent_shapes = [shapes[sender] for sender in senders]
    sizes = []
    if call.cut is not None:
        for row in sent_shapes:
            sizes.append([lead.sizes or even_sizes(shape[call.cut], group.size) for shape in row])
    columns = zip(*[trees[sender].requires_grad for sender in senders], strict=True)
    ranks = Ranks(
        own=group.rank,
        senders=senders,
        receivers=receivers,
        shapes=sent_shapes,
        requires_grad=list(map(any, columns)),
    )
    devices = memory.devices(own.tensors)
    plan = Plan(
        sources=[devices] * len(senders),
        targets=[devices] * len(receivers),
        cut=call.cut,
        sizes=sizes,
        join=call.join,
        op=call.op,
        ranks=ranks,
    )
    return Agreement(plan, any(tree.accelerated for tree in trees), lead.sizes)


def agreement_for(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree
) -> Agreement:
    """Return the plan for these messages, which is made and checked once.

    It follows from the messages alone, so the ranks need not keep the same ones.
    """
    known = group.state.agreements
    key = (*[message.header for message in messages], *memory.devices(own.tensors))
    agreement = known.get(key)
    if agreement is None:
        agreement = _make_agreement(group, call, messages, own)
        if len(known) == _MAX_AGREEMENTS:
            del known[next(iter(known))]
        known[key] = agreement
    return agreement


def received_others(
    group: Group,
    call: Call,
    messages: Sequence[Message],
    own: SortedTree,
    sizes: Sequence[int] | None,
) -> non_tensors.Leaves:
    """Return the leaves of the result that are no tensors, with their positions in our tree.

    All senders must have the same, but for a TensorDict's arrays of objects that are cut or joined.
    """
    is_batched = call.cut is not None or call.join is not None
    trees = _all_metadata(group, call, messages)
    places = [place for place, _ in own.others]
    thawed = {}
    if metadata_in(messages[group.rank]) is not None:
        thawed[trees[group.rank].others] = [leaf for _, leaf in own.others]
    sent = []
    for sender in _members(group, call.src):
        frozen = trees[sender].others
        if frozen not in thawed:
            thawed[frozen] = thaw(frozen)
        sent.append(thawed[frozen])

    for index, leaves in enumerate(sent):
        for place, first, leaf in zip(places, sent[0], leaves, strict=True):
            if is_batched and type(first) is type(leaf) is NonTensorArray:
                continue
            if not _tree.equal(first, leaf):
                raise _other_disagreement(group, own, place, index, [repr(first), repr(leaf)])

    positions = [own.positions[place] for place in places]
    rows = [list(zip(positions, leaves, strict=True)) for leaves in sent]
    received = [] if call.src is None else list(rows[0])
    if is_batched:
        received += non_tensors.received_by(
            group.rank,
            own.operands,
            rows,
            receivers=group.size,
            cut=call.cut,
            join=call.join,
            sizes=sizes,
        )
    return received
