"""How a rank describes its call and its tree to the others.

Leaves are numbered as if every mapping had its keys sorted, so ranks may list them in any order.
"""

import functools
import itertools
import marshal
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from pydevsync import _torch_private, _tree
from pydevsync._backends import CPU, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.non_tensors import Leaves
from pydevsync._collectives.operands import Operands
from pydevsync.distributed._messages import Message, make_message

_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_BUILT_IN_CONTAINERS = (list, tuple, dict)
_PICKLE_START = pickle.PROTO
# Later versions mark objects that have several references, so equal values could differ.
_MARSHAL_VERSION = 2
# A description with more bytes of Python objects than this is not kept for the next call.
_MAX_KEPT_BYTES = 16 << 10


class Call(NamedTuple):
    """A collective and its options. ``src`` and ``dst`` are global ranks, or None for all."""

    name: str
    src: int | None = None
    dst: int | None = None
    cut: int | None = None
    join: int | None = None
    op: str = "sum"

    def __str__(self) -> str:
        options = {
            "src": self.src,
            "dst": self.dst,
            "split_dim": self.cut,
            "cat_dim": self.join,
            "op": None if self.op == "sum" else self.op,
        }
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return f"{self.name}({', '.join(shown)})"


class TreeMetadata(NamedTuple):
    """All that the other ranks must know of a tree, except for the lengths of its tensors."""

    structure: object
    dtypes: tuple[torch.dtype, ...]
    requires_grad: tuple[bool, ...]
    accelerated: bool
    other_positions: tuple[int, ...]  # of the leaves that are no tensors
    others: bytes  # those leaves, frozen
    contexts: bytes  # what else its containers must agree in, frozen
    template: bytes  # the sender's containers, frozen, if they are all built-in ones


class Description(NamedTuple):
    """What a rank brings to a collective. ``tree`` is None for a receiver that passed None."""

    tree: TreeMetadata | None
    shapes: Sequence[tuple[int, ...]]
    sizes: tuple[int, ...] | None


def freeze(values: Sequence[object]) -> bytes:
    """Return the values as bytes, which no later change to them can reach."""
    if not values:
        return b""
    if _SCALARS.issuperset(map(type, values)):
        return marshal.dumps(list(values), _MARSHAL_VERSION)
    return pickle.dumps(list(values))


def thaw(frozen: bytes) -> list[Any]:
    """Return new copies of frozen values."""
    if not frozen:
        return []
    return pickle.loads(frozen) if frozen.startswith(_PICKLE_START) else marshal.loads(frozen)


def _sort_node(node: _tree.Node, start: int, order: list[int], contexts: list[object]) -> object:
    """Return a container's structure, and append its leaves' positions and its contexts."""
    if node.kind.context is not None:
        contexts.append(node.kind.context(node.value))
    indices: Sequence[int] = range(len(node.children))
    keys = None
    if node.keys is not None:
        names = list(map(repr, node.keys))
        indices = sorted(indices, key=names.__getitem__)
        keys = tuple(sorted(names))
    if node.flat:
        order += map(start.__add__, indices)
        return type(node.value).__name__, keys, len(indices)
    counts = [1 if child is None else child.leaves for child in node.children]
    starts = list(itertools.accumulate(counts, initial=start))
    children: list[object] = []
    for index in indices:
        child = node.children[index]
        if child is None:
            order.append(starts[index])
            children.append(None)
        else:
            children.append(_sort_node(child, starts[index], order, contexts))
    # Leaves of an unusual type do not make another structure.
    return type(node.value).__name__, keys, tuple(children) if any(children) else len(indices)


class SortedTree:
    """One rank's tree, with its leaves in the order that all ranks use.

    Attributes:
        positions: For each leaf in that order, its position in the tree as it was given.
        tensors: The tensors in that order.
        others: The other leaves in that order, each with its place in it.
    """

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.tensors = operands.rows[0]
        self.others: Leaves = operands.others()
        self.positions = [0]
        self._structure: object = None
        self._contexts: list[object] = []
        self._tensor_indices: list[int] | None = None
        if operands.shape is not None:
            self.positions = []
            self._structure = _sort_node(operands.shape, 0, self.positions, self._contexts)
            if self.positions != sorted(self.positions):
                self._reorder()

    def _reorder(self) -> None:
        others = dict(self.others)
        of_tensors = [position for position in self.positions if position not in others]
        index_at = {position: index for index, position in enumerate(sorted(of_tensors))}
        self._tensor_indices = [index_at[position] for position in of_tensors]
        self.tensors = memory.TensorList([self.tensors[index] for index in self._tensor_indices])
        places = enumerate(self.positions)
        self.others = [(place, others[at]) for place, at in places if at in others]

    def name(self, leaf: int) -> str:
        """Return the path of one of ``tensors``."""
        index = leaf if self._tensor_indices is None else self._tensor_indices[leaf]
        return self.operands.name(0, index)

    def unsorted(self, tensors: Tensors) -> Tensors:
        """Return one result for each of ``tensors``, in the order of the tree as it was given."""
        if self._tensor_indices is None:
            return tensors
        results = list(tensors)
        for index, tensor in zip(self._tensor_indices, tensors, strict=True):
            results[index] = tensor
        return results

    def check_dense(self) -> None:
        """Raise unless every tensor is plain, and has memory behind it."""
        if memory.are_materialized(self.tensors):
            if self.tensors:
                memory.addresses(self.tensors)
            return
        for leaf, tensor in enumerate(self.tensors):
            if not memory.is_dense(tensor):
                raise TypeError(
                    f"{self.operands.caller}: {self.name(leaf)} is sparse, quantized or of a "
                    "subclass, but must be a plain dense tensor."
                )
            if memory.holds_its_values(tensor):
                memory.check_allocated(tensor)

    def check_untransformed(self) -> None:
        """Raise for a tensor whose tangent or batch dimension would not travel with it."""
        if not _torch_private.is_traced():
            return
        for leaf, tensor in enumerate(self.tensors):
            is_wrapped = _torch_private.is_wrapped_by_transform(tensor)
            if is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None:
                raise TypeError(
                    f"{self.operands.caller}: {self.name(leaf)} comes from torch.func or forward-mode "
                    "AD, which cannot follow it between ranks. Use backward or autograd.grad."
                )

    def _template(self) -> bytes:
        """Return the containers with None for each leaf, or nothing if that takes a pickle."""
        shape = self.operands.shape
        for node in _tree.nodes_of(shape):
            has_plain_keys = _SCALARS.issuperset(map(type, node.keys or ()))
            if type(node.value) not in _BUILT_IN_CONTAINERS or not has_plain_keys:
                return b""
        empty = _tree.unflatten(shape, [None] * len(self.positions))
        return marshal.dumps([empty], _MARSHAL_VERSION)

    def metadata(self, *, is_only_sender: bool) -> TreeMetadata:
        tensors = self.tensors
        requires_grad = (False,) * len(tensors)
        if torch.is_grad_enabled() and memory.any_requires_grad(tensors):
            requires_grad = tuple([tensor.requires_grad for tensor in tensors])
        return TreeMetadata(
            structure=self._structure,
            dtypes=tuple(memory.dtypes(tensors)),
            requires_grad=requires_grad,
            accelerated=self.operands.devices[0].count(CPU) < len(tensors),
            other_positions=tuple([place for place, _ in self.others]),
            others=freeze([leaf for _, leaf in self.others]),
            contexts=freeze(self._contexts),
            template=self._template() if is_only_sender else b"",
        )


def _to_message(call: Call, description: Description) -> Message:
    dims = tuple(map(len, description.shapes))
    numbers = [*itertools.chain(*description.shapes), *(description.sizes or ())]
    return make_message(str(call), (description.tree, dims), numbers)


_to_kept_message = functools.lru_cache(maxsize=256)(_to_message)


def to_message(call: Call, description: Description) -> Message:
    """Return the message for a description. Its lengths are numbers, so they may vary freely."""
    tree = description.tree
    if tree is not None and len(tree.others) + len(tree.contexts) > _MAX_KEPT_BYTES:
        return _to_message(call, description)
    return _to_kept_message(call, description)


def metadata_in(message: Message) -> TreeMetadata | None:
    return message.content[0]


def description_in(message: Message) -> Description:
    tree, dims = message.content
    numbers = iter(message.numbers)
    shapes = [tuple(itertools.islice(numbers, count)) for count in dims]
    return Description(tree, shapes, sizes=tuple(numbers) or None)
