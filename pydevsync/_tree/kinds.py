"""How each kind of container is taken apart and put together again."""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _torch_private
from pydevsync._tree import subclasses, tensordicts
from pydevsync._tree.parts import LEAF_TYPES, Attribute, Keys, NodeType, attributes_of

__all__ = [
    "LEAF_TYPES",
    "Attribute",
    "Keys",
    "NodeType",
    "attributes_of",
    "node_type_of",
    "register_tree_type",
]


def _numbered(value: Any) -> tuple[Sequence[Any], Keys]:
    return list(value), None


def _open_mapping(value: Mapping[Any, Any]) -> tuple[Sequence[Any], Keys]:
    return list(value.values()), list(value.keys())


def _as_dict(keys: Keys, children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys or (), children, strict=True))


def _open_object(value: Any) -> tuple[Sequence[Any], Keys]:
    attributes = attributes_of(value)
    return list(attributes.values()), list(map(Attribute, attributes))


def _close_object(old: Any, keys: Keys, children: list[Any]) -> Any:
    """No constructor runs, so a frozen class, or one that converts its arguments, is safe."""
    base: Any = types.SimpleNamespace if isinstance(old, types.SimpleNamespace) else object
    new = base.__new__(type(old))
    for name, child in _as_dict(keys, children).items():
        object.__setattr__(new, str(name), child)
    return new


def _keeps_items_in_attributes(value: Any) -> bool:
    found = attributes_of(value).values()
    return any(isinstance(item, torch.Tensor) or node_type_of(type(item)) for item in found)


def _open_other_mapping(value: Any) -> tuple[Sequence[Any], Keys]:
    return _open_object(value) if _keeps_items_in_attributes(value) else _open_mapping(value)


def _close_other_mapping(old: Any, keys: Keys, children: list[Any]) -> Any:
    """Its constructor is unknown, so that is the last resort."""
    if _keeps_items_in_attributes(old):
        return _close_object(old, keys, children)
    return type(old)(_as_dict(keys, children))


def _open_cache(value: Any) -> tuple[Sequence[Any], Keys]:
    """Open a part of a transformers cache, without its note of the device, which may differ."""
    attributes = attributes_of(value)
    attributes.pop("device", None)
    return list(attributes.values()), list(map(Attribute, attributes))


def _close_cache(old: Any, keys: Keys, children: list[Any]) -> Any:
    new = _close_object(old, keys, children)
    attributes = vars(new)
    tensors = [
        child for child in (attributes.get("keys"), *children) if isinstance(child, torch.Tensor)
    ]
    if "device" in vars(old):
        attributes["device"] = tensors[0].device if tensors else old.device
    if "dtype" in attributes and isinstance(attributes.get("keys"), torch.Tensor):
        attributes["dtype"] = attributes["keys"].dtype
    return new


def _is_unchanged(before: Any, after: Any) -> bool:
    """Return whether a tree was rebuilt from the very leaves that it had."""
    if type(after) is not type(before):
        return False
    kind = node_type_of(type(before))
    if kind is None:
        return before is after
    old_children, _ = kind.flatten(before)
    new_children, _ = kind.flatten(after)
    if len(old_children) != len(new_children):
        return False
    return all(map(_is_unchanged, old_children, new_children))


def _open_pytree(value: Any) -> tuple[Sequence[Any], Keys]:
    children, _ = _torch_private.pytree_node(type(value)).flatten_fn(value)
    return list(children), None


def _pytree_context(value: Any) -> Any:
    _, context = _torch_private.pytree_node(type(value)).flatten_fn(value)
    return context


def _close_pytree(old: Any, keys: Keys, children: list[Any]) -> Any:
    """Rebuild an object only if something changes, since it was not registered for our sake."""
    node = _torch_private.pytree_node(type(old))
    old_children, context = node.flatten_fn(old)
    if _is_unchanged(list(old_children), list(children)):
        return old
    return node.unflatten_fn(children, context)


_PACKED_FIELDS = [Attribute(name) for name in ("data", "sorted_indices", "unsorted_indices")]
_exact: dict[type, NodeType] = {
    list: NodeType(_numbered, lambda old, keys, children: children),
    tuple: NodeType(_numbered, lambda old, keys, children: tuple(children)),
    dict: NodeType(_open_mapping, lambda old, keys, children: _as_dict(keys, children)),
    collections.deque: NodeType(
        _numbered, lambda old, keys, new: collections.deque(new, old.maxlen)
    ),
    types.MappingProxyType: NodeType(
        _open_mapping, lambda old, *parts: type(old)(_as_dict(*parts))
    ),
    # The batch sizes are no child, since they must stay on the CPU.
    PackedSequence: NodeType(
        lambda value: ([getattr(value, name) for name in _PACKED_FIELDS], _PACKED_FIELDS),
        lambda old, keys, new: PackedSequence(new[0], old.batch_sizes, *new[1:]),
        lambda value: value.batch_sizes.tolist(),
    ),
}
_registered: dict[type, NodeType] = {}


def is_transformers_cache(cls: type) -> bool:
    """Whether it is the class of a cache of transformers, or of one of its layers."""
    return any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__)


def node_type_of(cls: type) -> NodeType | None:
    """Return how a class is opened, or None if its instances are leaves."""
    if cls in LEAF_TYPES:
        return None
    if cls in _exact:
        return _exact[cls]
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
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
    if (kind := tensordicts.node_type_of(cls)) is not None:
        return kind
    if issubclass(cls, Mapping):
        return NodeType(_open_other_mapping, _close_other_mapping)
    if is_transformers_cache(cls):
        return NodeType(_open_cache, _close_cache)
    if dataclasses.is_dataclass(cls) or issubclass(
        cls, (collections.UserList, types.SimpleNamespace)
    ):
        return NodeType(_open_object, _close_object)
    if _torch_private.pytree_node(cls) is not None:
        return NodeType(_open_pytree, _close_pytree, _pytree_context, may_copy=True)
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
    if cls is object or cls in _exact or cls in LEAF_TYPES or issubclass(cls, torch.Tensor):
        raise ValueError(f"register_tree_type: the meaning of {cls.__name__} cannot be changed.")

    def parts(value: Any) -> tuple[Iterable[Any], Any]:
        pair = flatten(value)
        if not (isinstance(pair, tuple) and len(pair) == 2) or isinstance(pair[0], torch.Tensor):
            raise TypeError(
                f"pydevsync: the flatten function of {cls.__name__} must return "
                "(children, context), with the children in a list or tuple."
            )
        return pair

    _registered[cls] = NodeType(
        lambda value: _numbered(parts(value)[0]),
        lambda old, keys, children: unflatten(children, parts(old)[1]),
        lambda value: parts(value)[1],
        may_copy=True,
    )
