"""The node types of subclasses of dict, UserDict, list, deque and tuple.

Such a container has *items*, as its base class does, and may also have attributes. Its children are
its items, followed by those attributes that are data. It is rebuilt through its base class, so that
none of its own constructors runs.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pydevsync._tree.parts import (
    Attribute,
    ChildrenAndKeys,
    Keys,
    NodeType,
    attributes_of,
    reachable_from,
)

_SCALAR_TYPES = (bool, int, float, str)

_Dict = dict[object, object] | collections.UserDict[object, object]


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
    if type(value) not in _SCALAR_TYPES:
        reachable = list(reachable_from(value))
        if any(item is container for item in reachable):
            return False
        if any(isinstance(item, torch.Tensor) for item in reachable):
            return True
    return not name.startswith("_") and type(value).__eq__ is not object.__eq__


def _with_attributes(container: object, items: list[object], keys: Keys) -> ChildrenAndKeys:
    """Return the items and keys of a container, followed by its data attributes and their names."""
    attributes = attributes_of(container)
    # After ``self.__dict__ = self``, the attributes of a dict are its items.
    if not attributes or getattr(container, "__dict__", None) is container:
        return items, keys
    if isinstance(container, collections.UserDict):
        attributes.pop("data", None)  # it holds the items
    item_keys = range(len(items)) if keys is None else keys
    children: dict[object, object] = dict(zip(item_keys, items, strict=True))
    item_ids = {id(item) for item in items if type(item) not in _SCALAR_TYPES}
    for name, value in attributes.items():
        # Another name for an item, as in a ModelOutput, follows that item.
        is_alias = id(value) in item_ids or (name in children and children[name] is value)
        if not is_alias and _is_data(container, name, value):
            key = _ShadowingAttribute(name) if name in children else Attribute(name)
            children[key] = value
    if len(children) == len(items):
        return items, keys
    return list(children.values()), list(children)


def _set_attributes(
    new: object, old: object, old_items: Sequence[object], keys: Keys, children: list[object]
) -> None:
    """Give a rebuilt container its attributes.

    Bookkeeping is taken from ``old``, an alias of an old item becomes one of the new item, and data
    comes from the children that follow the items.
    """
    if getattr(old, "__dict__", None) is old:
        object.__setattr__(new, "__dict__", new)
        return
    attributes = attributes_of(old)
    if not attributes:
        return
    replacements = {
        id(old_item): new_item
        for old_item, new_item in zip(old_items, children, strict=False)
        if old_item is not None
    }
    for name, value in attributes.items():
        object.__setattr__(new, name, replacements.get(id(value), value))
    if keys is not None:
        item_count = len(old_items)
        for name, child in zip(keys[item_count:], children[item_count:], strict=True):
            object.__setattr__(new, str(name), child)


def _stored_items(mapping: _Dict) -> tuple[list[object], list[object]]:
    """Return the values and keys that a mapping stores, without its own ``__getitem__``."""
    stored = mapping.data if isinstance(mapping, collections.UserDict) else mapping
    keys = list(stored.keys())
    # The data of a UserDict may be any mapping.
    get_item = dict.__getitem__ if isinstance(stored, dict) else type(stored).__getitem__
    return [get_item(stored, key) for key in keys], keys


def _flatten_dict(mapping: _Dict) -> ChildrenAndKeys:
    items, keys = _stored_items(mapping)
    return _with_attributes(mapping, items, keys)


def _unflatten_dict(old: _Dict, keys: Keys, children: list[object]) -> object:
    assert keys is not None
    old_items, _ = _stored_items(old)
    new_items = list(zip(keys, children, strict=True))[: len(old_items)]
    base: Any
    if isinstance(old, collections.OrderedDict):
        base = collections.OrderedDict
    elif isinstance(old, dict):
        base = dict
    else:
        base = object
    new = base.__new__(type(old))
    _set_attributes(new, old, old_items, keys, children)
    if isinstance(old, collections.UserDict):
        vars(new)["data"] = dict(new_items)
        return new
    for key, item in new_items:
        base.__setitem__(new, key, item)
    if isinstance(old, collections.defaultdict):
        new.default_factory = old.default_factory
    return new


def _flatten_sequence(sequence: Iterable[object]) -> ChildrenAndKeys:
    return _with_attributes(sequence, list(sequence), keys=None)


def _unflatten_list(old: list[object], keys: Keys, children: list[object]) -> object:
    old_items = list(old)
    new = list.__new__(type(old))
    list.extend(new, children[: len(old_items)])
    _set_attributes(new, old, old_items, keys, children)
    return new


def _unflatten_deque(old: collections.deque[object], keys: Keys, children: list[object]) -> object:
    old_items = list(old)
    new = collections.deque.__new__(type(old))
    collections.deque.__init__(new, children[: len(old_items)], old.maxlen)
    _set_attributes(new, old, old_items, keys, children)
    return new


def _flatten_tuple(value: tuple[object, ...]) -> ChildrenAndKeys:
    fields = getattr(value, "_fields", None)  # of a named tuple
    keys = [Attribute(field) for field in fields] if fields else None
    return _with_attributes(value, list(value), keys)


def _unflatten_tuple(old: tuple[object, ...], keys: Keys, children: list[object]) -> object:
    if hasattr(old, "n_sequence_fields"):  # defined in C, as the result of torch.max is
        return type(old)(children)
    old_items = list(old)
    new = tuple.__new__(type(old), children[: len(old_items)])
    _set_attributes(new, old, old_items, keys, children)
    return new


DICT = NodeType(_flatten_dict, _unflatten_dict)
LIST = NodeType(_flatten_sequence, _unflatten_list)
DEQUE = NodeType(_flatten_sequence, _unflatten_deque)
TUPLE = NodeType(_flatten_tuple, _unflatten_tuple)
