"""Describes a rank's call and its tree to the other ranks.

Ranks may list the keys of a mapping in any order. So they number the leaves as if all keys were
sorted: a leaf has a *position* in the tree as it was given, and a *sorted position* on which all
ranks agree.
"""

import functools
import itertools
import marshal
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

from pydevsync import _torch_private, _tree
from pydevsync._backends import CPU, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.operands import NonTensorLeaves, Operands
from pydevsync.distributed._messages import Message, make_message

_SCALAR_TYPES = frozenset((type(None), bool, int, float, str, bytes))
_BUILT_IN_CONTAINERS = (list, tuple, dict)
# Later versions mark objects that have several references, so equal values could differ.
_MARSHAL_VERSION = 2
# A description with more bytes of Python objects than this is not cached for the next call.
_MAX_CACHED_BYTES = 16 << 10


class Call(NamedTuple):
    """A collective and its options. ``src`` and ``dst`` are global ranks, or None for all."""

    name: str
    src: int | None = None
    dst: int | None = None
    split_dim: int | None = None
    cat_dim: int | None = None
    op: str = "sum"

    def __str__(self) -> str:
        options = {
            "src": self.src,
            "dst": self.dst,
            "split_dim": self.split_dim,
            "cat_dim": self.cat_dim,
            "op": None if self.op == "sum" else self.op,
        }
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return f"{self.name}({', '.join(shown)})"


class TreeMetadata(NamedTuple):
    """All that the other ranks must know of a tree, except for the shapes of its tensors.

    Attributes:
        structure: Nested tuples of the containers' names, keys and children.
        dtypes: That of each tensor, in sorted order.
        requires_grad: Likewise.
        uses_accelerator: Whether any tensor is on one.
        non_tensor_positions: The sorted positions of the leaves that are no tensors.
        non_tensors: Those leaves, frozen.
        contexts: What else the containers must agree in, frozen.
        template: The frozen containers, for a receiver that passes None. It is empty unless this
            rank is the only sender, and they are all built-in ones.
    """

    structure: object
    dtypes: tuple[torch.dtype, ...]
    requires_grad: tuple[bool, ...]
    uses_accelerator: bool
    non_tensor_positions: tuple[int, ...]
    non_tensors: bytes
    contexts: bytes
    template: bytes


class Description(NamedTuple):
    """What a rank brings to a collective.

    Attributes:
        metadata: That of its tree, or None for a receiver that passed None.
        shapes: That of each tensor, in sorted order.
        sizes: The argument of ``scatter``.
    """

    metadata: TreeMetadata | None
    shapes: Sequence[tuple[int, ...]]
    sizes: tuple[int, ...] | None


def freeze(values: Sequence[object]) -> bytes:
    """Return the values as bytes, which no later change to them can reach.

    Scalars need no pickle, so that a warm call with such leaves makes none.
    """
    if not values:
        return b""
    if _SCALAR_TYPES.issuperset(map(type, values)):
        return marshal.dumps(list(values), _MARSHAL_VERSION)
    return pickle.dumps(list(values))


def thaw(frozen: bytes) -> list[object]:
    """Return new copies of frozen values."""
    if not frozen:
        return []
    if frozen.startswith(pickle.PROTO):
        return pickle.loads(frozen)
    return marshal.loads(frozen)


def _sort_node(
    node: _tree.Node, start: int, positions: list[int], contexts: list[object]
) -> object:
    """Return the structure of a container, whose first leaf is at the position ``start``.

    The positions of its leaves, in sorted order, are appended to ``positions``. Its context and
    those of the containers within it are appended to ``contexts``.
    """
    if node.kind.context is not None:
        contexts.append(node.kind.context(node.value))
    type_name = type(node.value).__name__
    child_order: Sequence[int] = range(len(node.children))
    sorted_keys = None
    if node.keys is not None:
        # Keys of different types cannot be compared, but their reprs can.
        key_reprs = list(map(repr, node.keys))
        child_order = sorted(child_order, key=key_reprs.__getitem__)
        sorted_keys = tuple(sorted(key_reprs))
    if node.flat:
        positions += map(start.__add__, child_order)  # faster than a loop, for many leaves
        return type_name, sorted_keys, len(child_order)

    leaf_counts = [1 if child is None else child.leaves for child in node.children]
    starts = list(itertools.accumulate(leaf_counts, initial=start))
    children: list[object] = []
    for index in child_order:
        child = node.children[index]
        if child is None:
            positions.append(starts[index])
            children.append(None)
        else:
            children.append(_sort_node(child, starts[index], positions, contexts))
    if not any(children):
        # Only leaves of an unusual type kept it from being flat. They make no other structure.
        return type_name, sorted_keys, len(child_order)
    return type_name, sorted_keys, tuple(children)


class SortedTree:
    """One rank's tree, with its leaves in the order that all ranks use.

    Attributes:
        positions: For each sorted position, the position in the tree as it was given.
        tensors: The tensors in sorted order.
        non_tensors: The other leaves in sorted order, each with its sorted position.
    """

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.tensors = operands.rows[0]
        self.non_tensors: NonTensorLeaves = operands.others()
        self.positions: list[int] = []
        self._structure: object = None
        self._contexts: list[object] = []
        # For each of ``tensors``, its index among those of the operands, if that differs.
        self._tensor_indices: list[int] | None = None
        if operands.spec is None:  # the tree is one leaf
            self.positions.append(0)
        else:
            self._structure = _sort_node(operands.spec, 0, self.positions, self._contexts)
            if self.positions != sorted(self.positions):
                self._reorder()

    def _reorder(self) -> None:
        non_tensor_at = dict(self.non_tensors)
        tensor_positions = [each for each in self.positions if each not in non_tensor_at]
        index_at = {position: index for index, position in enumerate(sorted(tensor_positions))}
        self._tensor_indices = [index_at[position] for position in tensor_positions]
        self.tensors = memory.TensorList([self.tensors[index] for index in self._tensor_indices])
        self.non_tensors = [
            (sorted_position, non_tensor_at[position])
            for sorted_position, position in enumerate(self.positions)
            if position in non_tensor_at
        ]

    def tensor_path(self, leaf: int) -> str:
        """Return the path of one of ``tensors``."""
        index = leaf if self._tensor_indices is None else self._tensor_indices[leaf]
        return self.operands.tensor_path(0, index)

    def in_given_order(self, results: Tensors) -> Tensors:
        """Put one result for each of ``tensors`` into the order of the tree as it was given."""
        if self._tensor_indices is None:
            return results
        reordered = list(results)
        for index, result in zip(self._tensor_indices, results, strict=True):
            reordered[index] = result
        return reordered

    def check_dense(self) -> None:
        """Raise unless every tensor is dense, and has memory behind it."""
        if memory.are_materialized(self.tensors):
            if self.tensors:
                memory.addresses(self.tensors)  # This raises for a freed tensor.
            return
        for leaf, tensor in enumerate(self.tensors):
            if not memory.is_dense(tensor):
                raise TypeError(
                    f"{self.operands.caller}: {self.tensor_path(leaf)} is sparse, quantized or "
                    "of a subclass, but must be a plain dense tensor."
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
                    f"{self.operands.caller}: {self.tensor_path(leaf)} comes from torch.func or "
                    "forward-mode AD, which cannot follow it between ranks. Use backward or "
                    "autograd.grad."
                )

    def _template(self) -> bytes:
        """Return the containers with None for each leaf, or nothing if that takes a pickle."""
        spec = self.operands.spec
        for node in _tree.nodes_of(spec):
            if type(node.value) not in _BUILT_IN_CONTAINERS:
                return b""
            if node.keys is not None and not _SCALAR_TYPES.issuperset(map(type, node.keys)):
                return b""
        template = _tree.unflatten(spec, [None] * len(self.positions))
        return marshal.dumps([template], _MARSHAL_VERSION)

    def metadata(self, *, is_only_sender: bool) -> TreeMetadata:
        tensors = self.tensors
        requires_grad = (False,) * len(tensors)
        if torch.is_grad_enabled() and memory.any_requires_grad(tensors):
            requires_grad = tuple([tensor.requires_grad for tensor in tensors])
        return TreeMetadata(
            structure=self._structure,
            dtypes=tuple(memory.dtypes(tensors)),
            requires_grad=requires_grad,
            uses_accelerator=self.operands.devices[0].count(CPU) < len(tensors),
            non_tensor_positions=tuple([position for position, _ in self.non_tensors]),
            non_tensors=freeze([leaf for _, leaf in self.non_tensors]),
            contexts=freeze(self._contexts),
            template=self._template() if is_only_sender else b"",
        )


def _build_message(call: Call, description: Description) -> Message:
    dim_counts = tuple(map(len, description.shapes))
    numbers = list(itertools.chain(*description.shapes))
    if description.sizes is not None:
        numbers += description.sizes
    return make_message(str(call), (description.metadata, dim_counts), numbers)


_build_cached_message = functools.lru_cache(maxsize=256)(_build_message)


def to_message(call: Call, description: Description) -> Message:
    """Return the message for a description.

    The shapes and sizes are the message's numbers, so they may change without a new digest. Its
    content is the metadata, and how many dimensions each tensor has.
    """
    metadata = description.metadata
    if metadata is not None:
        frozen_bytes = len(metadata.non_tensors) + len(metadata.contexts)
        if frozen_bytes > _MAX_CACHED_BYTES:
            return _build_message(call, description)
    return _build_cached_message(call, description)


def metadata_in(message: Message) -> TreeMetadata | None:
    """Return the metadata alone, which takes less time than ``description_in``."""
    metadata, _dim_counts = message.content
    return metadata


def description_in(message: Message) -> Description:
    """Return the description from which ``to_message`` made a message."""
    metadata, dim_counts = message.content
    numbers = iter(message.numbers)
    shapes = [tuple(itertools.islice(numbers, count)) for count in dim_counts]
    sizes = tuple(numbers)  # all that follow the shapes
    return Description(metadata, shapes, sizes if sizes else None)
