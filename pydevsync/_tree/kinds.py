"""How each kind of container is taken apart and put together again."""

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

Keys = Sequence[Any] | None  # None where the children are only numbered


class Attribute(str):
    """A key that is written ``.name`` in a path."""


class Kind(NamedTuple):
    open: Callable[[Any], tuple[Sequence[Any], Keys]]
    # From the container that was opened, its keys, and new children.
    close: Callable[[Any, Keys, list[Any]], Any]
    # What else two containers of this kind must agree in.
    context: Callable[[Any], Any] | None = None


def _numbered(value: Any) -> tuple[Sequence[Any], Keys]:
    return list(value), None


def _open_mapping(value: Mapping[Any, Any]) -> tuple[Sequence[Any], Keys]:
    return list(value.values()), list(value.keys())


def _as_dict(keys: Keys, children: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys or (), children, strict=True))


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in ``__dict__`` and those in slots."""
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _open_object(value: Any) -> tuple[Sequence[Any], Keys]:
    attributes = attributes_of(value)
    return list(attributes.values()), list(map(Attribute, attributes))


def _close_object(old: Any, keys: Keys, children: list[Any]) -> Any:
    """No constructor runs, so a frozen class, or one that converts its arguments, is safe."""
    new = (
        types.SimpleNamespace.__new__(type(old))
        if _is_namespace(old)
        else object.__new__(type(old))
    )
    for name, child in _as_dict(keys, children).items():
        object.__setattr__(new, str(name), child)
    return new


def _is_namespace(value: Any) -> bool:
    return isinstance(value, types.SimpleNamespace)


def _with_attributes(new: Any, old: Any, before: Iterable[Any], after: list[Any]) -> Any:
    """An attribute that was one of the children, as in a ModelOutput, becomes the new child."""
    if getattr(old, "__dict__", None) is old:
        object.__setattr__(new, "__dict__", new)
    elif attributes := attributes_of(old):
        renewed = {id(a): b for a, b in zip(before, after, strict=False) if a is not None}
        for name, value in attributes.items():
            object.__setattr__(new, name, renewed.get(id(value), value))
    return new


def _items_of(value: Any) -> Any:
    """As they are stored, whatever a subclass makes of them."""
    return value.data if isinstance(value, collections.UserDict) else value


def _open_subclass(value: Any) -> tuple[Sequence[Any], Keys]:
    """Of dict or UserDict. A tensor in an attribute is a child too."""
    items = _items_of(value)
    keys = list(items.keys())
    read = dict.__getitem__ if isinstance(items, dict) else type(items).__getitem__
    children = [read(items, key) for key in keys]
    known = set(map(id, children))
    extras = {
        n: v
        for n, v in attributes_of(value).items()
        if isinstance(v, torch.Tensor) and id(v) not in known
    }
    return [*children, *extras.values()], [*keys, *map(Attribute, extras)]


def _close_subclass(old: Any, keys: Keys, children: list[Any]) -> Any:
    items = list(zip(keys or (), children, strict=True))[: len(_items_of(old))]
    bases = collections.OrderedDict, dict, object
    base: Any = next(base for base in bases if isinstance(old, base))
    new = _with_attributes(base.__new__(type(old)), old, _open_subclass(old)[0], children)
    if isinstance(old, collections.UserDict):
        vars(new)["data"] = dict(items)
        return new
    for key, child in items:
        base.__setitem__(new, key, child)
    if isinstance(old, collections.defaultdict):
        new.default_factory = old.default_factory
    return new


def _keeps_items_in_attributes(value: Any) -> bool:
    found = attributes_of(value).values()
    return any(isinstance(item, torch.Tensor) or kind_of(type(item)) for item in found)


def _open_other_mapping(value: Any) -> tuple[Sequence[Any], Keys]:
    return _open_object(value) if _keeps_items_in_attributes(value) else _open_mapping(value)


def _close_other_mapping(old: Any, keys: Keys, children: list[Any]) -> Any:
    """Its constructor is unknown, so that is the last resort."""
    if _keeps_items_in_attributes(old):
        return _close_object(old, keys, children)
    return type(old)(_as_dict(keys, children))


def _close_cache(old: Any, keys: Keys, children: list[Any]) -> Any:
    """A layer of a transformers cache notes the device and dtype of its tensors."""
    new = _close_object(old, keys, children)
    if isinstance(stored := vars(new).get("keys"), torch.Tensor):
        vars(new).update({n: getattr(stored, n) for n in ("device", "dtype") if n in vars(new)})
    return new


def _close_list(old: Any, keys: Keys, children: list[Any]) -> Any:
    new = list.__new__(type(old))
    list.extend(new, children)
    return _with_attributes(new, old, old, children)


def _open_tuple(value: Any) -> tuple[Sequence[Any], Keys]:
    fields = getattr(value, "_fields", None)
    return list(value), fields and list(map(Attribute, fields))


def _close_tuple(old: Any, keys: Keys, children: list[Any]) -> Any:
    if hasattr(old, "n_sequence_fields"):  # defined in C, as the result of torch.max is
        return type(old)(children)
    return _with_attributes(tuple.__new__(type(old), children), old, old, children)


def _close_tensordict(old: Any, keys: Keys, children: list[Any]) -> Any:
    shape = children[0].shape[: old.batch_dims] if children else old.batch_size
    device = children[0].device if children and old.device else None
    return type(old)(_as_dict(keys, children), batch_size=shape, device=device)


_PACKED_FIELDS = [Attribute(name) for name in ("data", "sorted_indices", "unsorted_indices")]
_exact: dict[type, Kind] = {
    list: Kind(_numbered, lambda old, keys, children: children),
    tuple: Kind(_numbered, lambda old, keys, children: tuple(children)),
    dict: Kind(_open_mapping, lambda old, keys, children: _as_dict(keys, children)),
    collections.deque: Kind(_numbered, lambda old, keys, new: collections.deque(new, old.maxlen)),
    types.MappingProxyType: Kind(_open_mapping, lambda old, *parts: type(old)(_as_dict(*parts))),
    # The batch sizes are no child, since they must stay on the CPU.
    PackedSequence: Kind(
        lambda value: ([getattr(value, name) for name in _PACKED_FIELDS], _PACKED_FIELDS),
        lambda old, keys, new: PackedSequence(new[0], old.batch_sizes, *new[1:]),
        lambda value: value.batch_sizes.tolist(),
    ),
}
_registered: dict[type, Kind] = {}
# Types that are known to be leaves, to recognise a flat container without looking at each child.
LEAF_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str}


def kind_of(cls: type) -> Kind | None:
    """None for a leaf."""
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
        return Kind(_open_subclass, _close_subclass)
    if issubclass(cls, list):
        return Kind(_numbered, _close_list)
    if issubclass(cls, tuple):
        return Kind(_open_tuple, _close_tuple)
    if cls.__name__ == "TensorDict":
        return Kind(_open_mapping, _close_tensordict)
    if issubclass(cls, Mapping):
        return Kind(_open_other_mapping, _close_other_mapping)
    if any(base.__module__ == "transformers.cache_utils" for base in cls.__mro__):
        return Kind(_open_object, _close_cache)
    if dataclasses.is_dataclass(cls) or issubclass(
        cls, (collections.UserList, types.SimpleNamespace)
    ):
        return Kind(_open_object, _close_object)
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

    _registered[cls] = Kind(
        lambda value: _numbered(parts(value)[0]),
        lambda old, keys, children: unflatten(children, parts(old)[1]),
        lambda value: parts(value)[1],
    )
