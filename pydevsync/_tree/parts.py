"""What the files of this package share: ``NodeType``, and the comparing and searching of leaves."""

import collections
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

# The key of each child of a container, or None where the children are only numbered.
Keys = Sequence[Any] | None
# What a ``NodeType.flatten`` returns.
ChildrenAndKeys = tuple[Sequence[object], Keys]

# Types that are known to be leaves, to recognise a flat container without looking at each child.
LEAF_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str}


class Attribute(str):
    """A key that is written ``.name`` in a path."""


class NodeType(NamedTuple):
    """How one class of container is taken apart and put together again.

    Attributes:
        flatten: Returns the children and their keys. The children can be split and concatenated.
        unflatten: Returns a new container, given the old one, its keys and the new children.
        context: Returns what else must be equal in two containers that are combined.
        as_stored: A cheaper way to open the container, for when nothing is split or concatenated.
        may_copy: Whether ``flatten`` may return copies, so that a write to a child would be lost.
    """

    flatten: Callable[[Any], tuple[Sequence[Any], Keys]]
    unflatten: Callable[[Any, Keys, list[Any]], Any]
    context: Callable[[Any], Any] | None = None
    as_stored: "NodeType | None" = None
    may_copy: bool = False


class NonTensorArray(numpy.ndarray):
    """A Python object for each element of a batch. It is split and joined as the tensors are."""


def attributes_of(value: object) -> dict[str, Any]:
    """Return the attributes in an object's ``__dict__``, and those in its slots."""
    attributes = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if not getattr(cls, "__slots__", None):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return attributes


def equal(first: Any, second: Any) -> bool:
    """Return whether two leaves are the same value.

    A NaN equals a NaN. A tensor equals only itself, since reading it could make the host wait.
    """
    if first is second:
        return True
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return False
    if isinstance(first, NonTensorArray) and isinstance(second, NonTensorArray):
        return first.shape == second.shape and all(map(equal, first.flat, second.flat))
    if isinstance(first, numpy.ndarray) or isinstance(second, numpy.ndarray):
        return numpy.array_equal(first, second)
    if type(first) is type(second):
        if type(first) in (list, tuple):
            return len(first) == len(second) and all(map(equal, first, second))
        if type(first) is dict:
            has_same_keys = first.keys() == second.keys()
            return has_same_keys and all(equal(first[key], second[key]) for key in first)
    if first == second:
        return True
    return bool(first != first and second != second)  # both are NaN


# A search is made at each call, so it must stay cheap beside a tokenizer or a data set.
_MAX_OBJECTS = 1000
_MAX_ITEMS_PER_OBJECT = 1000
_SCALAR_TYPES = (type(None), bool, int, float, str, bytes)
_UNSEARCHED_TYPES = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)
_COLLECTION_TYPES: tuple[type[Iterable[object]], ...] = (
    list,
    tuple,
    set,
    frozenset,
    collections.deque,
)


def _referents(value: object) -> list[object]:
    """Return what an object stores, except scalars, without running the code of its class."""
    stored = list(attributes_of(value).values())
    if isinstance(value, dict):
        stored += itertools.islice(dict.values(value), _MAX_ITEMS_PER_OBJECT)
    for base in _COLLECTION_TYPES:
        if isinstance(value, base):
            stored += itertools.islice(base.__iter__(value), _MAX_ITEMS_PER_OBJECT)
    return [item for item in stored if type(item) not in _SCALAR_TYPES]


def reachable_from(value: object) -> Iterator[object]:
    """Yield a value and the objects that it holds, nearest first, up to a limit."""
    queue = [value]
    seen = {id(value)}
    for current in queue:  # the queue grows during the loop
        yield current
        if isinstance(current, _UNSEARCHED_TYPES) or len(queue) > _MAX_OBJECTS:
            continue
        for item in _referents(current):
            if id(item) not in seen:
                seen.add(id(item))
                queue.append(item)


def tensors_held_by(leaf: object) -> Iterator[torch.Tensor]:
    """Yield the tensors that can be found in an object that is not opened as a container."""
    if type(leaf) in _SCALAR_TYPES:
        return
    for item in reachable_from(leaf):
        if isinstance(item, torch.Tensor):
            yield item
