"""Finds the ``NodeType`` of a class, which says how its instances are taken apart and rebuilt.

Each ``_flatten`` and ``_unflatten`` function here is one field of a ``NodeType``. The latter get
the old container, its keys and the new children.
"""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _torch_private
from pydevsync._tree import subclasses, tensordicts
from pydevsync._tree.parts import (
    LEAF_TYPES,
    Attribute,
    ChildrenAndKeys,
    Keys,
    NodeType,
    attributes_of,
)

__all__ = [
    "LEAF_TYPES",
    "Attribute",
    "Keys",
    "NodeType",
    "attributes_of",
    "node_type_of",
    "register_tree_type",
]

# Python's own containers


def _flatten_sequence(sequence: Iterable[object]) -> ChildrenAndKeys:
    return list(sequence), None


def _unflatten_list(old: object, keys: Keys, children: list[object]) -> object:
    return children


def _unflatten_tuple(old: object, keys: Keys, children: list[object]) -> object:
    return tuple(children)


def _unflatten_deque(old: collections.deque[object], keys: Keys, children: list[object]) -> object:
    return collections.deque(children, old.maxlen)


def _flatten_mapping(mapping: Mapping[object, object]) -> ChildrenAndKeys:
    return list(mapping.values()), list(mapping.keys())


def _unflatten_dict(old: object, keys: Keys, children: list[object]) -> dict[object, object]:
    assert keys is not None
    return dict(zip(keys, children, strict=True))


def _unflatten_by_constructor(old: Any, keys: Keys, children: list[object]) -> object:
    """Rebuild a mapping by calling its class with a dict."""
    return type(old)(_unflatten_dict(old, keys, children))


# Objects whose children are their attributes, such as dataclasses


def _flatten_object(value: object) -> ChildrenAndKeys:
    attributes = attributes_of(value)
    return list(attributes.values()), list(map(Attribute, attributes))


def _unflatten_object(old: object, keys: Keys, children: list[object]) -> object:
    """Return a new object of the old one's class, with the children as its attributes.

    No constructor runs, so a frozen class, or one that converts its arguments, is safe.
    """
    assert keys is not None
    new: object
    if isinstance(old, types.SimpleNamespace):
        new = types.SimpleNamespace.__new__(type(old))
    else:
        new = object.__new__(type(old))
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(new, str(name), child)
    return new


# Mappings that derive from neither dict nor UserDict


def _keeps_items_in_attributes(mapping: object) -> bool:
    """Return whether one of a mapping's attributes is a tensor or a container."""
    return any(
        isinstance(value, torch.Tensor) or node_type_of(type(value)) is not None
        for value in attributes_of(mapping).values()
    )


def _flatten_other_mapping(mapping: Mapping[object, object]) -> ChildrenAndKeys:
    if _keeps_items_in_attributes(mapping):
        return _flatten_object(mapping)
    return _flatten_mapping(mapping)


def _unflatten_other_mapping(old: object, keys: Keys, children: list[object]) -> object:
    if _keeps_items_in_attributes(old):
        return _unflatten_object(old, keys, children)
    # The constructor's arguments are unknown, so it is the last resort.
    return _unflatten_by_constructor(old, keys, children)


# The key-value caches of transformers


def is_transformers_cache(cls: type) -> bool:
    """Return whether a class is that of a cache of transformers, or of one of its layers."""
    return any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)


def _flatten_cache(cache: object) -> ChildrenAndKeys:
    """Flatten a cache or a layer, without its ``device``, which may differ between trees."""
    attributes = attributes_of(cache)
    attributes.pop("device", None)
    return list(attributes.values()), list(map(Attribute, attributes))


def _unflatten_cache(old: object, keys: Keys, children: list[object]) -> object:
    """Rebuild a cache or a layer, whose ``device`` and ``dtype`` follow its new tensors."""
    new = _unflatten_object(old, keys, children)
    attributes = vars(new)
    cached_keys = attributes.get("keys")
    if "device" in vars(old):
        tensors = [value for value in (cached_keys, *children) if isinstance(value, torch.Tensor)]
        attributes["device"] = tensors[0].device if tensors else vars(old)["device"]
    if "dtype" in attributes and isinstance(cached_keys, torch.Tensor):
        attributes["dtype"] = cached_keys.dtype
    return new


# PackedSequence. Its batch sizes are no child, since they must stay on the CPU.

_PACKED_FIELDS = [Attribute("data"), Attribute("sorted_indices"), Attribute("unsorted_indices")]


def _flatten_packed(packed: PackedSequence) -> ChildrenAndKeys:
    return [packed.data, packed.sorted_indices, packed.unsorted_indices], _PACKED_FIELDS


def _unflatten_packed(old: PackedSequence, keys: Keys, children: list[torch.Tensor]) -> object:
    data, sorted_indices, unsorted_indices = children
    return PackedSequence(data, old.batch_sizes, sorted_indices, unsorted_indices)


def _packed_context(packed: PackedSequence) -> object:
    return packed.batch_sizes.tolist()


# The types in torch's pytree registry


def _has_same_leaves(before: object, after: object) -> bool:
    """Return whether a tree was rebuilt from the very leaves that it had."""
    if type(after) is not type(before):
        return False
    node_type = node_type_of(type(before))
    if node_type is None:
        return before is after
    old_children, _ = node_type.flatten(before)
    new_children, _ = node_type.flatten(after)
    if len(old_children) != len(new_children):
        return False
    return all(map(_has_same_leaves, old_children, new_children))


def _flatten_pytree(value: object) -> ChildrenAndKeys:
    children, _ = _torch_private.pytree_node(type(value)).flatten_fn(value)
    return list(children), None


def _unflatten_pytree(old: object, keys: Keys, children: list[object]) -> object:
    """Rebuild an object only if something changes, since it was not registered for our sake."""
    node = _torch_private.pytree_node(type(old))
    old_children, context = node.flatten_fn(old)
    if _has_same_leaves(list(old_children), list(children)):
        return old
    return node.unflatten_fn(children, context)


def _pytree_context(value: object) -> object:
    _, context = _torch_private.pytree_node(type(value)).flatten_fn(value)
    return context


_OBJECT = NodeType(_flatten_object, _unflatten_object)
_OTHER_MAPPING = NodeType(_flatten_other_mapping, _unflatten_other_mapping)
_CACHE = NodeType(_flatten_cache, _unflatten_cache)
_PYTREE = NodeType(_flatten_pytree, _unflatten_pytree, context=_pytree_context, may_copy=True)
# These apply to exactly the class, and not to its subclasses.
_BUILT_IN: dict[type, NodeType] = {
    list: NodeType(_flatten_sequence, _unflatten_list),
    tuple: NodeType(_flatten_sequence, _unflatten_tuple),
    dict: NodeType(_flatten_mapping, _unflatten_dict),
    collections.deque: NodeType(_flatten_sequence, _unflatten_deque),
    types.MappingProxyType: NodeType(_flatten_mapping, _unflatten_by_constructor),
    PackedSequence: NodeType(_flatten_packed, _unflatten_packed, context=_packed_context),
}
# The classes that were given to register_tree_type.
_registered: dict[type, NodeType] = {}


def node_type_of(cls: type) -> NodeType | None:
    """Return how the instances of a class are opened, or None if they are leaves."""
    if cls in LEAF_TYPES:
        return None
    if cls in _BUILT_IN:
        return _BUILT_IN[cls]
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    # These are leaves even if one of the rules below fits them.
    if issubclass(cls, (torch.Tensor, torch.Size, torch.nn.Module, enum.Enum)):
        return None
    if issubclass(cls, (dict, collections.UserDict)):
        return subclasses.DICT
    if issubclass(cls, list):
        return subclasses.LIST
    if issubclass(cls, tuple):
        return subclasses.TUPLE
    if issubclass(cls, collections.deque):
        return subclasses.DEQUE
    tensordict_type = tensordicts.node_type_of(cls)
    if tensordict_type is not None:
        return tensordict_type
    if issubclass(cls, Mapping):
        return _OTHER_MAPPING
    if is_transformers_cache(cls):
        return _CACHE
    if issubclass(cls, (collections.UserList, types.SimpleNamespace)):
        return _OBJECT
    if dataclasses.is_dataclass(cls):
        return _OBJECT
    if _torch_private.pytree_node(cls) is not None:
        return _PYTREE
    return None


def register_tree_type(
    cls: type,
    flatten: Callable[[Any], tuple[Iterable[Any], Any]],
    unflatten: Callable[[list[Any], Any], Any],
) -> None:
    """Let every function that takes a tree look inside ``cls`` and its subclasses.

    Args:
        flatten: Returns ``(children, context)`` for an instance. Trees that meet in a collective
            must have equal contexts.
        unflatten: Returns a new instance for ``(children, context)``.
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise TypeError("register_tree_type: the arguments must be a class and two functions.")
    if cls is object or cls in _BUILT_IN or cls in LEAF_TYPES or issubclass(cls, torch.Tensor):
        raise ValueError(f"register_tree_type: the meaning of {cls.__name__} cannot be changed.")

    def checked_flatten(value: object) -> tuple[Iterable[object], object]:
        result = flatten(value)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or isinstance(result[0], torch.Tensor):
            raise TypeError(
                f"pydevsync: the flatten function of {cls.__name__} must return "
                "(children, context), with the children in a list or tuple."
            )
        return result

    def children_of(value: object) -> ChildrenAndKeys:
        children, _ = checked_flatten(value)
        return list(children), None

    def context_of(value: object) -> object:
        _, context = checked_flatten(value)
        return context

    def rebuild(old: object, keys: Keys, children: list[object]) -> object:
        return unflatten(children, context_of(old))

    _registered[cls] = NodeType(children_of, rebuild, context=context_of, may_copy=True)
