"""Subclasses of Python's containers. Their attributes are children too, after their items."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from pydevsync._tree.parts import Attribute, Keys, NodeType, attributes_of, reachable_from

_VALUES = (bool, int, float, str)


class _ShadowingAttribute(Attribute):
    """The key of an attribute whose name is also the key of an item, from which it must differ."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ShadowingAttribute) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _is_data(container: object, name: str, value: object) -> bool:
    """Return whether an attribute is part of a container's value, and not its bookkeeping.

    Bookkeeping is a way back to the container, such as its parent, or else holds no tensor and is
    private or cannot be compared. A new container shares it with the old one.
    """
    if isinstance(value, torch.Tensor):
        return True
    if value is None or isinstance(value, torch.nn.Module):
        return False
    if type(value) not in _VALUES:
        held = list(reachable_from(value))
        if any(item is container for item in held):
            return False
        if any(isinstance(item, torch.Tensor) for item in held):
            return True
    return not name.startswith("_") and type(value).__eq__ is not object.__eq__


def _with_attributes(container: Any, items: list[Any], keys: Keys) -> tuple[list[Any], Keys]:
    """Return the items and keys of a container, followed by its attributes and their names."""
    attributes = attributes_of(container)
    if not attributes or getattr(container, "__dict__", None) is container:
        return items, keys
    if isinstance(container, collections.UserDict):
        attributes.pop("data", None)
    by_key = dict(zip(range(len(items)) if keys is None else keys, items, strict=True))
    item_ids = {id(item) for item in items if type(item) not in _VALUES}
    for name, value in attributes.items():
        # Another name for an item, as in a ModelOutput, follows that item.
        is_alias = id(value) in item_ids or (name in by_key and by_key[name] is value)
        if not is_alias and _is_data(container, name, value):
            by_key[_ShadowingAttribute(name) if name in by_key else Attribute(name)] = value
    if len(by_key) == len(items):
        return items, keys
    return list(by_key.values()), list(by_key)


def _set_attributes(new: Any, old: Any, items: Sequence[Any], keys: Keys, children: Any) -> None:
    """Give ``new`` the attributes of ``old``, whose ``items`` the first children replace."""
    if getattr(old, "__dict__", None) is old:
        object.__setattr__(new, "__dict__", new)
        return
    attributes = attributes_of(old)
    if not attributes:
        return
    renewed = {id(a): b for a, b in zip(items, children, strict=False) if a is not None}
    for name, value in attributes.items():
        object.__setattr__(new, name, renewed.get(id(value), value))
    if keys is not None:
        for name, child in zip(keys[len(items) :], children[len(items) :], strict=True):
            object.__setattr__(new, str(name), child)


def _stored_items(mapping: Any) -> tuple[list[Any], list[Any]]:
    """Return the values and keys of a dict or UserDict, whatever its class makes of them."""
    stored = mapping.data if isinstance(mapping, collections.UserDict) else mapping
    keys = list(stored.keys())
    read = dict.__getitem__ if isinstance(stored, dict) else type(stored).__getitem__
    return [read(stored, key) for key in keys], keys


def _open_dict(value: Any) -> tuple[Sequence[Any], Keys]:
    return _with_attributes(value, *_stored_items(value))


def _close_dict(old: Any, keys: Keys, children: list[Any]) -> Any:
    old_items, _ = _stored_items(old)
    items = list(zip(keys or (), children, strict=True))[: len(old_items)]
    bases = collections.OrderedDict, dict, object
    base: Any = next(base for base in bases if isinstance(old, base))
    new = base.__new__(type(old))
    _set_attributes(new, old, old_items, keys, children)
    if isinstance(old, collections.UserDict):
        vars(new)["data"] = dict(items)
        return new
    for key, child in items:
        base.__setitem__(new, key, child)
    if isinstance(old, collections.defaultdict):
        new.default_factory = old.default_factory
    return new


def _open_sequence(value: Any) -> tuple[Sequence[Any], Keys]:
    return _with_attributes(value, list(value), None)


def _close_list(old: Any, keys: Keys, children: list[Any]) -> Any:
    old_items = list(old)
    new = list.__new__(type(old))
    list.extend(new, children[: len(old_items)])
    _set_attributes(new, old, old_items, keys, children)
    return new


def _close_deque(old: Any, keys: Keys, children: list[Any]) -> Any:
    old_items = list(old)
    new = collections.deque.__new__(type(old))
    collections.deque.__init__(new, children[: len(old_items)], old.maxlen)
    _set_attributes(new, old, old_items, keys, children)
    return new


def _open_tuple(value: Any) -> tuple[Sequence[Any], Keys]:
    fields = getattr(value, "_fields", None)
    keys = [Attribute(field) for field in fields] if fields else None
    return _with_attributes(value, list(value), keys)


def _close_tuple(old: Any, keys: Keys, children: list[Any]) -> Any:
    if hasattr(old, "n_sequence_fields"):  # defined in C, as the result of torch.max is
        return type(old)(children)
    old_items = list(old)
    new = tuple.__new__(type(old), children[: len(old_items)])
    _set_attributes(new, old, old_items, keys, children)
    return new


DICT = NodeType(_open_dict, _close_dict)
LIST = NodeType(_open_sequence, _close_list)
DEQUE = NodeType(_open_sequence, _close_deque)
TUPLE = NodeType(_open_tuple, _close_tuple)
