"""Turns all ranks' descriptions into one plan, or into the same error on every rank.

Lists of messages, descriptions and metadata have one item for each member of the group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pydevsync import _tree
from pydevsync._backends import CPU, memory
from pydevsync._collectives import non_tensors
from pydevsync._collectives.operands import NonTensorLeaves, Operands, even_sizes, without_dim
from pydevsync._collectives.plan import Plan, Ranks, Shapes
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
    """What follows from the descriptions of all ranks.

    Attributes:
        uses_accelerator: Whether any rank has a tensor on one.
        sizes: The argument of ``scatter``, as the sender has given it.
    """

    plan: Plan
    uses_accelerator: bool
    sizes: Sequence[int] | None


def _members(group: Group, rank: int | None) -> Sequence[int]:
    """Return the members that ``Call.src`` or ``Call.dst`` stands for: one, or for None all."""
    return range(group.size) if rank is None else [group.ranks.index(rank)]


def _all_metadata(group: Group, call: Call, messages: Sequence[Message]) -> list[TreeMetadata]:
    """Return each rank's metadata, and the sender's for a rank that passed None."""
    first_sender = _members(group, call.src)[0]
    of_sender = metadata_in(messages[first_sender])
    assert of_sender is not None
    return [of_sender if each is None else each for each in map(metadata_in, messages)]


def _share_meta_tree(group: Group, sender: int, own: SortedTree | None) -> bytes:
    """Return the sender's frozen tree, with its tensors on the meta device. All ranks take part."""
    frozen = b""
    if group.rank == sender:
        assert own is not None
        try:
            meta_tensors = [
                torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                for tensor in own.operands.rows[0]
            ]
            frozen = freeze([own.operands.tree(meta_tensors)])
        except Exception as error:
            group.report_error(error)
            raise
    return group.agree(make_message("the structure", frozen))[sender].content


def _tree_like_senders(group: Group, message: Message, frozen: bytes) -> object:
    """Return the sender's tree with a placeholder for each tensor: its shape, and one element.

    Args:
        message: The sender's.
        frozen: The template in that message, or else the result of ``_share_meta_tree``.
    """
    metadata, shapes, _sizes = description_in(message)
    assert metadata is not None
    (template,) = thaw(frozen)
    leaves, spec = _tree.flatten(template, group.caller, "tree")
    device = CPU
    if metadata.uses_accelerator:
        device = group.state.device or current_device()
    scalars = {dtype: torch.empty((), dtype=dtype, device=device) for dtype in set(metadata.dtypes)}

    if metadata.template:
        # Every leaf is None, and the metadata says in sorted order which of them are tensors.
        positions = SortedTree(Operands(group.caller, [template], single=True)).positions
        non_tensor_positions = set(metadata.non_tensor_positions)
        tensor_positions = [
            position
            for sorted_position, position in enumerate(positions)
            if sorted_position not in non_tensor_positions
        ]
        for position, dtype, shape in zip(tensor_positions, metadata.dtypes, shapes, strict=True):
            leaves[position] = scalars[dtype].expand(shape)
    else:
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                leaves[position] = scalars[leaf.dtype].expand(leaf.shape)
    return _tree.unflatten(spec, leaves)


def own_or_senders_tree(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree | None
) -> SortedTree:
    """Return this rank's tree, or if it passed None, one like the sender's with placeholders.

    Every rank must call this, since it may take another round of messages.
    """
    if call.src is None or None not in map(metadata_in, messages):
        assert own is not None
        return own
    sender = group.ranks.index(call.src)
    metadata = metadata_in(messages[sender])
    assert metadata is not None
    frozen = metadata.template
    if not frozen:
        frozen = _share_meta_tree(group, sender, own)
    if own is not None:
        return own
    tree = _tree_like_senders(group, messages[sender], frozen)
    batched = call.split_dim is not None
    return SortedTree(Operands(group.caller, [tree], single=True, batched=batched))


def _name_non_tensor(tree: SortedTree, sorted_position: int) -> str:
    return f"{tree.operands.path(0, tree.positions[sorted_position])}, which is no tensor"


def _check_structures(group: Group, all_metadata: Sequence[TreeMetadata], own: SortedTree) -> None:
    """Raise unless all trees have the same containers, and tensors at the same positions."""
    first = all_metadata[0]
    for member, other in enumerate(all_metadata):
        if other.structure != first.structure or len(other.dtypes) != len(first.dtypes):
            of_first = (first.structure, f"{len(first.dtypes)} tensors")
            of_member = (other.structure, f"{len(other.dtypes)} tensors")
            raise group.disagreement("the structure of the tree", member, of_first, of_member)
        if other.contexts != first.contexts:
            # Equal values may have different pickles.
            first_contexts = thaw(first.contexts)
            contexts = thaw(other.contexts)
            if not _tree.equal(first_contexts, contexts):
                raise group.disagreement(
                    "the structure of the tree", member, first_contexts, contexts
                )
    for member, other in enumerate(all_metadata):
        if other.non_tensor_positions != first.non_tensor_positions:
            position = min(set(other.non_tensor_positions) ^ set(first.non_tensor_positions))
            subject = _name_non_tensor(own, position)
            if position in first.non_tensor_positions:
                raise group.disagreement(subject, member, "no tensor", "a tensor")
            raise group.disagreement(subject, member, "a tensor", "no tensor")


def _check_tensors(
    group: Group,
    all_metadata: Sequence[TreeMetadata],
    shapes: Shapes,
    own: SortedTree,
    free_dim: int | None,
) -> None:
    """Raise unless each leaf has one dtype and shape on all ranks, apart from ``free_dim``."""
    dtypes = [metadata.dtypes for metadata in all_metadata]

    def must_match(member: int, leaf: int) -> object:
        shape = shapes[member][leaf]
        if free_dim is None or not shape:
            return dtypes[member][leaf], shape
        return dtypes[member][leaf], len(shape), without_dim(shape, free_dim)

    def show(member: int, leaf: int) -> str:
        return f"{dtype_name(dtypes[member][leaf])} {shapes[member][leaf]}"

    for member in range(group.size):
        if dtypes[member] == dtypes[0] and shapes[member] == shapes[0]:
            continue
        for leaf in range(len(dtypes[member])):
            if must_match(member, leaf) != must_match(0, leaf):
                subject = f"the dtype or shape of {own.tensor_path(leaf)}"
                raise group.disagreement(subject, member, show(0, leaf), show(member, leaf))


def _make_agreement(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree
) -> Agreement:
    """Check the ranks' descriptions against each other, and make the plan."""
    senders = _members(group, call.src)
    receivers = _members(group, call.dst)
    # Most ranks send the same message, which is decoded once.
    distinct = {message.header: message for message in messages}
    by_header = {header: description_in(message) for header, message in distinct.items()}
    descriptions = [by_header[message.header] for message in messages]
    of_sender = descriptions[senders[0]]
    all_metadata = _all_metadata(group, call, messages)
    shapes = [of_sender.shapes if each.metadata is None else each.shapes for each in descriptions]

    for member, description in enumerate(descriptions):
        if description.sizes not in (None, of_sender.sizes):
            raise group.disagreement("sizes", member, descriptions[0].sizes, description.sizes)
    _check_structures(group, all_metadata, own)
    # A receiver of a scatter may pass a tree like its own piece.
    free_dim = call.cat_dim if call.src is None else call.split_dim
    _check_tensors(group, all_metadata, shapes, own, free_dim)

    input_shapes = [shapes[sender] for sender in senders]
    split_sizes: list[list[Sequence[int]]] = []
    if call.split_dim is not None:
        for of_input in input_shapes:
            if of_sender.sizes is None:
                lengths = [shape[call.split_dim] for shape in of_input]
                split_sizes.append([even_sizes(length, group.size) for length in lengths])
            else:
                split_sizes.append([of_sender.sizes] * len(of_input))
    flags_by_leaf = zip(*[all_metadata[sender].requires_grad for sender in senders], strict=True)
    ranks = Ranks(
        own=group.rank,
        senders=senders,
        receivers=receivers,
        shapes=input_shapes,
        requires_grad=list(map(any, flags_by_leaf)),
    )
    devices = memory.devices(own.tensors)
    plan = Plan(
        sources=[devices] * len(senders),
        targets=[devices] * len(receivers),
        split_dim=call.split_dim,
        split_sizes=split_sizes,
        join=call.cat_dim,
        op=call.op,
        ranks=ranks,
    )
    uses_accelerator = any(metadata.uses_accelerator for metadata in all_metadata)
    return Agreement(plan, uses_accelerator, of_sender.sizes)


def agreement_for(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree
) -> Agreement:
    """Return the agreement for these messages, which is made and checked once, and then cached.

    It follows from the messages alone, so the ranks need not cache the same ones.
    """
    cache = group.state.agreements
    key = (*[message.header for message in messages], *memory.devices(own.tensors))
    agreement = cache.get(key)
    if agreement is None:
        agreement = _make_agreement(group, call, messages, own)
        if len(cache) == _MAX_AGREEMENTS:
            oldest = next(iter(cache))
            del cache[oldest]
        cache[key] = agreement
    return agreement


def _non_tensors_of_senders(
    group: Group, call: Call, messages: Sequence[Message], own: SortedTree
) -> list[list[object]]:
    """Return each sender's leaves that are no tensors. Equal bytes are thawed only once."""
    all_metadata = _all_metadata(group, call, messages)
    thawed: dict[bytes, list[object]] = {}
    own_metadata = metadata_in(messages[group.rank])
    if own_metadata is not None:
        thawed[own_metadata.non_tensors] = [leaf for _, leaf in own.non_tensors]
    leaves_by_sender = []
    for sender in _members(group, call.src):
        frozen = all_metadata[sender].non_tensors
        if frozen not in thawed:
            thawed[frozen] = thaw(frozen)
        leaves_by_sender.append(thawed[frozen])
    return leaves_by_sender


def received_non_tensors(
    group: Group,
    call: Call,
    messages: Sequence[Message],
    own: SortedTree,
    sizes: Sequence[int] | None,
) -> NonTensorLeaves:
    """Return the result's new leaves that are no tensors, with their positions in our tree.

    All senders must have the same, but for a TensorDict's arrays of objects, which are split and
    concatenated as its tensors are.
    """
    batched = call.split_dim is not None or call.cat_dim is not None
    sorted_positions = [position for position, _ in own.non_tensors]
    leaves_by_sender = _non_tensors_of_senders(group, call, messages, own)
    first_leaves = leaves_by_sender[0]
    for sender, leaves in enumerate(leaves_by_sender):
        for position, first, leaf in zip(sorted_positions, first_leaves, leaves, strict=True):
            if batched and type(first) is type(leaf) is NonTensorArray:
                continue
            if not _tree.equal(first, leaf):
                subject = _name_non_tensor(own, position)
                raise group.disagreement(subject, sender, repr(first), repr(leaf))

    positions = [own.positions[position] for position in sorted_positions]
    sent = [list(zip(positions, leaves, strict=True)) for leaves in leaves_by_sender]
    received: list[tuple[int, object]] = []
    if call.src is not None:
        received += sent[0]  # The only sender's leaves replace ours.
    if batched:
        received += non_tensors.received_by(
            group.rank,
            own.operands,
            sent,
            receiver_count=group.size,
            split_dim=call.split_dim,
            cat_dim=call.cat_dim,
            sizes=sizes,
        )
    return received
