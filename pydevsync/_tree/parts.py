"""What every kind of container is described with, and how leaves are compared and searched."""

import collections
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

Keys = Sequence[Any] | None  # None where the children are only numbered

# Types that are known to be leaves, to recognise a flat container without looking at each child.
LEAF_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str}


class Attribute(str):
    """A key that is written ``.name`` in a path."""


class NodeType(NamedTuple):
    """How one kind of container is taken apart and put together again.

    Attributes:
        flatten: Returns the children and their keys, in a form that may be cut and joined.
        unflatten: Returns a new container, from the one that was opened, its keys and new children.
        context: Returns what else two containers of this kind must agree in.
        as_stored: The cheaper way to open the container when nothing is cut or joined, if any.
        may_copy: Whether ``open`` may return copies, so that a write to a child would be lost.
    """

    flatten: Callable[[Any], tuple[Sequence[Any], Keys]]
    unflatten: Callable[[Any, Keys, list[Any]], Any]
    context: Callable[[Any], Any] | None = None
    as_stored: "NodeType | None" = None
    may_copy: bool = False


class NonTensorArray(numpy.ndarray):
    """A Python object for each element of a batch. It is cut and joined as the tensors are."""


def attributes_of(value: object) -> dict[str, Any]:
    """Return the attributes in an object's ``__dict__``, and those in its slots."""
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if not getattr(cls, "__slots__", None):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def equal(a: Any, b: Any) -> bool:
    """Return whether two leaves that are not tensors are the same value."""
    if a is b:
        return True
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return False
    if isinstance(a, NonTensorArray) and isinstance(b, NonTensorArray):
        return a.shape == b.shape and all(map(equal, a.flat, b.flat))
    if isinstance(a, numpy.ndarray) or isinstance(b, numpy.ndarray):
        return numpy.array_equal(a, b)
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    if type(a) is type(b) and type(a) is dict:
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    return bool(a == b or (a != a and b != b))


# A search is made at each call, so it must stay cheap beside a tokenizer or a data set.
_MAX_OBJECTS = 1000
_MAX_ITEMS_EACH = 1000
_SCALARS = (type(None), bool, int, float, str, bytes)
_NOT_SEARCHED = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


def _referents(value: object) -> list[object]:
    """Return what an object stores, without running the code of its class."""
    found = list(attributes_of(value).values())
    if isinstance(value, dict):
        found += itertools.islice(dict.values(value), _MAX_ITEMS_EACH)
    for base in (list, tuple, set, frozenset, collections.deque):
        if isinstance(value, base):
            found += itertools.islice(base.__iter__(value), _MAX_ITEMS_EACH)  # type: ignore[arg-type]
    return [item for item in found if type(item) not in _SCALARS]


def reachable_from(value: object) -> Iterator[object]:
    """Yield a value and the objects that it holds, nearest first, up to a limit."""
    queue = [value]
    seen = {id(value)}
    for current in queue:
        yield current
        if isinstance(current, _NOT_SEARCHED) or len(queue) > _MAX_OBJECTS:
            continue
        for item in _referents(current):
            if id(item) not in seen:
                seen.add(id(item))
                queue.append(item)


def tensors_held_by(leaf: object) -> Iterator[torch.Tensor]:
    """Yield the tensors that can be found in an object that is not opened as a container."""
    if type(leaf) not in _SCALARS:
        yield from (item for item in reachable_from(leaf) if isinstance(item, torch.Tensor))
