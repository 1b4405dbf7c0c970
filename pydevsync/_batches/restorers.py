"""For each kind of object, a function that notes its state and returns a restorer for it.

A container is read and written through the methods of its built-in base class, so that no code of
the program's own subclass runs.
"""

import collections
import functools
import operator
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

# Brings an object back to its noted state, any number of times. If it returns a dict, that holds
# the values which it has removed, by their keys or by names for a message. Other results mean
# nothing.
Restorer = Callable[[], object]
Key = TypeVar("Key")


def globals_restorer(variables: dict[str, object], noted: dict[str, object]) -> Restorer:
    """Return a restorer for the ``noted`` ones among a module's global variables."""

    def restore() -> dict[str, object]:
        present = {name: variables.get(name) for name in noted}
        variables.update(noted)
        return _changed_items(present, noted)

    return restore


def dict_restorer(mapping: dict[object, object]) -> Restorer:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    keys = list(base.keys(mapping))
    values = list(base.values(mapping))

    def restore() -> dict[object, object] | None:
        if _are_identical(base.values(mapping), values) and _are_identical(
            base.keys(mapping), keys
        ):
            return None
        noted = dict(zip(keys, values, strict=True))
        removed = _changed_items(dict(base.items(mapping)), noted)
        base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)
        return removed

    return restore


def collection_restorer(collection: object) -> Restorer:
    """Return a restorer for a list, a set or a deque."""
    base: Any = next(cls for cls in (list, set, collections.deque) if isinstance(collection, cls))
    items = list(base.__iter__(collection))
    refill = base.update if isinstance(collection, set) else base.extend

    def restore() -> dict[str, object] | None:
        if _are_identical(base.__iter__(collection), items):
            return None
        noted_ids = set(map(id, items))
        added = [item for item in base.__iter__(collection) if id(item) not in noted_ids]
        base.clear(collection)
        refill(collection, items)
        return {f"a {base.__name__}": added}

    return restore


def tensor_restorer(tensor: Tensor) -> Restorer:
    """Return a restorer for a leaf's ``data``, ``grad`` and ``requires_grad``.

    It undoes assignments only. The trial's dispatch mode undoes writes in place.
    """
    data = tensor.data
    requires_grad = tensor.requires_grad
    grad = tensor.grad

    def restore() -> dict[str, object] | None:
        removed: dict[str, object] | None = None
        if _memory_region(tensor) != _memory_region(data):
            removed = {"the data of a weight or buffer": tensor.data}
            tensor.data = data
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if tensor.grad is not grad:
            tensor.grad = grad
        return removed

    return restore


def attribute_restorer(
    owner: object, name: str, assign: Callable[[object, str, object], None]
) -> Restorer:
    """Return a restorer for one attribute, which sets it with ``assign(owner, name, value)``."""
    noted = getattr(owner, name)
    shown_name = "a variable" if name == "cell_contents" else name

    def restore() -> dict[str, object] | None:
        present = getattr(owner, name, None)
        if present is noted:
            return None
        assign(owner, name, noted)
        return {shown_name: present}

    return restore


def generator_restorer(value: object) -> Restorer | None:
    """Return a restorer for a generator of random numbers, or None if the value is none."""
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _are_identical(present: Iterable[object], noted: Sequence[object]) -> bool:
    """Return whether two collections hold the very same objects, in the same order."""
    items = list(present)
    return len(items) == len(noted) and all(map(operator.is_, items, noted))


def _changed_items(present: Mapping[Key, object], noted: Mapping[Key, object]) -> dict[Key, object]:
    """Return the items that are new, or hold another object than was noted."""
    return {
        key: value for key, value in present.items() if key not in noted or noted[key] is not value
    }


def _memory_region(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
