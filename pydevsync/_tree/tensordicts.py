"""The node types of the tensordict package, which is imported only once one of them has been met.

A TensorDict's batch size is not a child: it is read from the new children. A *non-tensor entry*,
such as a string for each sample, becomes a ``NonTensorArray``, so that whatever splits the tensors
can split it too. A *stack* is a ``LazyStackedTensorDict``, and its *members* are the TensorDicts
that it stacks. Start at ``node_type_of``, at the end.

An entry is typed ``Any``, since it is a tensor or one of many classes that are told apart by name.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor

from pydevsync._tree.parts import (
    Attribute,
    ChildrenAndKeys,
    Keys,
    NodeType,
    NonTensorArray,
    equal,
)

if TYPE_CHECKING:
    from tensordict import LazyStackedTensorDict, TensorDictBase

# The key of an extra child, which carries the batch size of a TensorDict in which no entry does.
_BATCH_SIZE = Attribute("batch_size")
# The key of the only child of a stack that is opened as a list of its members.
MEMBERS = Attribute("tensordicts")
_TENSORCLASS_FIELDS = [Attribute("_tensordict"), Attribute("_non_tensordict")]


@dataclasses.dataclass(eq=False)
class _NonTensor:
    """Hides a value that belongs to the whole batch from whatever would split it."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NonTensor) and equal(self.value, other.value)


def _derives_from(cls: type, name: str) -> bool:
    """Return whether a class derives from one of tensordict's, without importing that package."""
    return any(
        base.__name__ == name and base.__module__.startswith("tensordict.") for base in cls.__mro__
    )


def _is_stack(value: object) -> bool:
    return _derives_from(type(value), "LazyStackedTensorDict")


def _is_unbatched(value: object) -> bool:
    return type(value) is not Tensor and _derives_from(type(value), "UnbatchedTensor")


def _is_non_tensor(entry: object) -> bool:
    if isinstance(entry, Tensor):
        return False
    import tensordict

    return tensordict.utils.is_non_tensor(entry)


# Non-tensor entries, to and from arrays


def _repeat(value: object, shape: Sequence[int]) -> NonTensorArray:
    """Return an array that shows one object at every index, without a copy for each."""
    cell = numpy.empty((), dtype=object)
    cell[()] = value
    return numpy.broadcast_to(cell, tuple(shape)).view(NonTensorArray)


def _to_array(entry: Any) -> NonTensorArray:
    """Return the object that a non-tensor entry has for each element of its batch."""
    if not _is_stack(entry):
        return _repeat(entry.data, entry.batch_size)
    members = [_to_array(member) for member in entry.tensordicts]
    if not members:
        return _repeat(None, entry.batch_size)
    return numpy.stack(members, entry.stack_dim).view(NonTensorArray)


def _is_uniform(array: numpy.ndarray) -> bool:
    """Return whether all objects in an array are equal."""
    if not array.size or not any(array.strides):
        return True
    first = array.flat[0]
    return all(equal(first, value) for value in array.flat)


def _to_non_tensor_stack(array: numpy.ndarray) -> Any:
    """Return a non-tensor entry that keeps each object of an array apart."""
    import tensordict

    if array.ndim == 0:
        return tensordict.NonTensorData(data=array[()], batch_size=[])
    members = [_to_non_tensor_stack(array[index, ...]) for index in range(len(array))]
    return tensordict.NonTensorStack(*members, stack_dim=0)


def _to_non_tensor_entry(old: Any, child: object, batch_size: Sequence[int], key: object) -> Any:
    """Return the non-tensor entry that takes the place of ``old`` in a batch of this size."""
    import tensordict

    # An entry may have more batch dimensions than the TensorDict that holds it.
    shape = (*batch_size, *old.batch_size[len(batch_size) :])
    entry_class = tensordict.NonTensorData if _is_stack(old) else type(old)
    if isinstance(child, _NonTensor):
        return entry_class(data=child.value, batch_size=shape)

    assert isinstance(child, numpy.ndarray)
    fits_batch = child.shape[: len(batch_size)] == tuple(batch_size)
    if fits_batch and child.size and (_is_stack(old) or not _is_uniform(child)):
        return _to_non_tensor_stack(child)
    if 0 not in shape and not _is_uniform(child):
        raise ValueError(
            f"pydevsync: the entry {key!r} of a TensorDict has an object for each of "
            f"{child.shape} elements, but its tensors now have the batch size {tuple(batch_size)}. "
            "Cut or join it along a batch dimension, counted from the front."
        )

    # One object stands for the whole batch.
    if child.size:
        value = child.flat[0]
    elif _is_stack(old):
        value = None
    else:
        value = old.data
    return entry_class(data=value, batch_size=child.shape if fits_batch else shape)


# A TensorDict, by its entries. With ``as_stored``, its children will be neither split nor
# concatenated, so a non-tensor entry with a single object needs no array.


def _subclass_attributes(batch: TensorDictBase) -> dict[str, object]:
    """Return the attributes that a subclass of TensorDict has added."""
    import tensordict

    if type(batch) is tensordict.TensorDict or not isinstance(batch, tensordict.TensorDict):
        return {}
    inherited = dir(tensordict.TensorDict(batch_size=[]).lock_())
    return {name: value for name, value in vars(batch).items() if name not in inherited}


def _flatten_entries(batch: Any, *, as_stored: bool = False) -> ChildrenAndKeys:
    children: list[object] = []
    keys: list[object] = []
    for key, entry in batch.items():
        keys.append(key)
        if isinstance(entry, Tensor) or not _is_non_tensor(entry):
            children.append(entry)
        elif _is_stack(entry):
            children.append(_to_array(entry))
        elif as_stored:
            children.append(entry.data)
        elif not entry.batch_dims or _derives_from(type(entry), "MetaData"):
            children.append(_NonTensor(entry.data))
        else:
            children.append(_to_array(entry))
    shows_batch_size = any(
        not isinstance(child, _NonTensor) and not _is_unbatched(child) for child in children
    )
    if batch.batch_dims and not shows_batch_size and not as_stored:
        keys.append(_BATCH_SIZE)
        children.append(_repeat(None, batch.batch_size))
    for name, value in _subclass_attributes(batch).items():
        keys.append(Attribute(name))
        children.append(value)
    return children, keys


def _holds_a_tensor(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return True
    if _is_non_tensor(entry):
        return False
    children = entry.tensordicts if _is_stack(entry) else entry.values()
    return any(_holds_a_tensor(child) for child in children)


def _new_batch_size(
    old: TensorDictBase, entries: Sequence[Any], arrays: Sequence[object]
) -> tuple[int, ...]:
    """Read the new batch size from the tensors, or else from whatever has a shape."""
    tensors = (entry for entry in entries if isinstance(entry, Tensor))
    with_tensors = (entry for entry in entries if _holds_a_tensor(entry))
    candidates = itertools.chain(tensors, with_tensors, arrays, entries, [old])
    source: Any = next(candidate for candidate in candidates if not _is_unbatched(candidate))
    if isinstance(source, Tensor):  # a nested tensor has sizes, but no shape
        return tuple(source.size(dim) for dim in range(min(old.batch_dims, source.dim())))
    return tuple(source.shape[: old.batch_dims])


def _new_device(old: TensorDictBase, entries: Sequence[Any]) -> torch.device | None:
    """Return the device of the new TensorDict.

    One that is given a device moves every entry to it, so it gets none if its entries differ.
    """
    if old.device is None:
        return None
    devices = {entry.device for entry in entries if _holds_a_tensor(entry)}
    if not devices:
        return old.device
    return devices.pop() if len(devices) == 1 else None


def _new_dim_names(old: TensorDictBase, batch_dims: int) -> list[str] | None:
    names = list(old.names)[:batch_dims]
    return names if any(names) else None


def _lock_like(new: TensorDictBase, old: TensorDictBase) -> TensorDictBase:
    """Lock ``new`` if ``old`` is locked, and return it.

    A lock that only stood for shared memory is dropped, since the new tensors do not have that.
    """
    if old.is_locked and not old.is_shared() and not old.is_memmap():
        new.lock_()
    return new


def _check_unbatched_shape(key: object, before: Tensor, after: Tensor) -> None:
    if before.shape != after.shape:
        raise ValueError(
            f"pydevsync: the entry {key!r} of a TensorDict is an UnbatchedTensor, which cannot be "
            "cut or joined with the batch. Pass it beside the TensorDict."
        )


@dataclasses.dataclass
class _SortedChildren:
    """The new children of a TensorDict, by what must be done with them.

    Attributes:
        entries: By key, the tensors and nested TensorDicts, which are entries as they are.
        non_tensors: By key, each old non-tensor entry and the child that replaces it.
        arrays: The children that are arrays, which show the batch size if no tensor does.
    """

    entries: dict[str, Any]
    non_tensors: dict[str, tuple[object, object]]
    arrays: list[object]


def _sort_children(
    old: TensorDictBase, keys: Sequence[str], children: list[Any], *, as_stored: bool
) -> _SortedChildren:
    result = _SortedChildren(entries={}, non_tensors={}, arrays=[])
    stored = dict(old.items()) if as_stored else {}
    for key, child in zip(keys, children, strict=True):
        if isinstance(key, Attribute):
            if key == _BATCH_SIZE:
                result.arrays.append(child)
            continue
        # The usual case avoids old.get(), in which a stack would copy its members' tensors.
        if type(child) is Tensor and type(stored.get(key, child)) is Tensor:
            result.entries[key] = child
            continue
        old_entry = old.get(key)
        if not _is_non_tensor(old_entry):
            if _is_unbatched(old_entry) and isinstance(old_entry, Tensor):
                _check_unbatched_shape(key, old_entry, child)
            result.entries[key] = child
            continue
        if as_stored and not isinstance(child, NonTensorArray):
            child = _NonTensor(child)
        if not isinstance(child, _NonTensor):
            result.arrays.append(child)
        result.non_tensors[key] = (old_entry, child)
    return result


def _build_tensordict(
    old: TensorDictBase, keys: Sequence[str], children: list[object], *, as_stored: bool = False
) -> TensorDictBase:
    """Return an unlocked TensorDict, of no subclass, with the new entries."""
    import tensordict

    sorted_children = _sort_children(old, keys, children, as_stored=as_stored)
    entries = sorted_children.entries
    batch_size = _new_batch_size(old, list(entries.values()), sorted_children.arrays)
    device = _new_device(old, list(entries.values()))
    if 0 in batch_size:  # as on the ranks to which a collective gives empty tensors
        for key, entry in entries.items():
            if not isinstance(entry, Tensor) and 0 not in entry.batch_size:
                entries[key] = tensordict.TensorDict(batch_size=batch_size)
    for key, (old_entry, child) in sorted_children.non_tensors.items():
        entries[key] = _to_non_tensor_entry(old_entry, child, batch_size, key)
    in_order = {key: entries[key] for key in keys if not isinstance(key, Attribute)}
    new = tensordict.TensorDict(in_order, batch_size=batch_size, device=device)
    names = _new_dim_names(old, len(batch_size))
    # The constructor of tensordict 0.14 refuses names if an entry has more batch dimensions.
    if names is not None:
        new.names = names
    return new


def _unflatten_entries(
    old: Any, keys: Keys, children: list[object], *, as_stored: bool = False
) -> object:
    """Return a container of the old class. A view of another or of a file becomes a TensorDict."""
    import tensordict

    assert keys is not None
    new = _build_tensordict(old, keys, children, as_stored=as_stored)
    if _derives_from(type(old), "TypedTensorDict"):
        new = type(old).from_tensordict(new, check=False)
    elif type(old) is not tensordict.TensorDict and isinstance(old, tensordict.TensorDict):
        state = vars(new)
        new = object.__new__(type(old))
        new.__dict__.update(state)
        for key, child in zip(keys, children, strict=True):
            if isinstance(key, Attribute) and key != _BATCH_SIZE:
                new.__dict__[str(key)] = child
    return _lock_like(new, old)


# Stacks. One is *ragged* if its members cannot be stacked into one tensor for each key.


def _layout_of(entry: Any) -> object:
    """Return what must be equal in entries that can be stacked. A new ``object()`` never is."""
    if isinstance(entry, Tensor):
        return object() if entry.is_nested else (entry.shape, entry.dtype, entry.device)
    if _is_non_tensor(entry):
        return None
    if _is_stack(entry) and _is_ragged(entry):
        return object()
    return {key: _layout_of(child) for key, child in entry.items()}


def _is_ragged(stack: LazyStackedTensorDict) -> bool:
    """Return whether the members of a stack differ in their keys, shapes, dtypes or devices."""
    layouts = [_layout_of(member) for member in stack.tensordicts]
    return any(layout != layouts[0] for layout in layouts)


def _stack_like(old: LazyStackedTensorDict, members: Sequence[TensorDictBase]) -> object:
    """Return a stack of new members, with the old one's class, dimension and lock."""
    if not members:
        return old.clone()
    # The empty results of a collective may have fewer dimensions.
    stack_dim = min(old.stack_dim, members[0].batch_dims)
    name = old.names[old.stack_dim]
    new = type(old)(*members, stack_dim=stack_dim, stack_dim_name=name)
    return _lock_like(new, old)


def _flatten_members(stack: LazyStackedTensorDict) -> ChildrenAndKeys:
    return [list(stack.tensordicts)], [MEMBERS]


def _unflatten_members(old: LazyStackedTensorDict, keys: Keys, children: list[Any]) -> object:
    (members,) = children
    return _stack_like(old, members)


def _flatten_stack(stack: LazyStackedTensorDict) -> ChildrenAndKeys:
    """Flatten a stack as if it were one TensorDict. A ragged one shows its members, as samples."""
    if _is_ragged(stack):
        return _flatten_members(stack)
    return _flatten_entries(stack)


def _unflatten_stack(old: LazyStackedTensorDict, keys: Keys, children: list[object]) -> object:
    assert keys is not None
    if keys and keys[0] is MEMBERS:
        return _unflatten_members(old, keys, children)
    whole = _build_tensordict(old, keys, children)
    if 0 in whole.batch_size:
        return _lock_like(whole, old)
    return _stack_like(old, whole.unbind(old.stack_dim))


def _flatten_non_tensor_stack(stack: object) -> ChildrenAndKeys:
    return [_to_array(stack)], [Attribute("data")]


def _unflatten_non_tensor_stack(old: object, keys: Keys, children: list[numpy.ndarray]) -> object:
    (array,) = children
    return _to_non_tensor_entry(old, array, array.shape, key="data")


# Tensorclasses


def _flatten_tensorclass(value: object) -> ChildrenAndKeys:
    return [vars(value)[name] for name in _TENSORCLASS_FIELDS], _TENSORCLASS_FIELDS


def _unflatten_tensorclass(old: object, keys: Keys, children: list[object]) -> object:
    """Return a tensorclass around new children. Its ``__post_init__`` does not run again."""
    new = object.__new__(type(old))
    vars(new).update(vars(old))
    vars(new).update(zip(map(str, _TENSORCLASS_FIELDS), children, strict=True))
    return new


_TENSORDICT_AS_STORED = NodeType(
    functools.partial(_flatten_entries, as_stored=True),
    functools.partial(_unflatten_entries, as_stored=True),
    may_copy=True,
)
_TENSORDICT = NodeType(_flatten_entries, _unflatten_entries, as_stored=_TENSORDICT_AS_STORED)
_STACK_AS_STORED = NodeType(
    _flatten_members, _unflatten_members, context=lambda stack: stack.stack_dim
)
_STACK = NodeType(_flatten_stack, _unflatten_stack, as_stored=_STACK_AS_STORED)
_NON_TENSOR_STACK = NodeType(_flatten_non_tensor_stack, _unflatten_non_tensor_stack)
_TENSORCLASS = NodeType(_flatten_tensorclass, _unflatten_tensorclass)


def node_type_of(cls: type) -> NodeType | None:
    """Return how a class of the tensordict package is opened, or None for any other class."""
    if not _derives_from(cls, "TensorDictBase"):
        return _TENSORCLASS if getattr(cls, "_is_tensorclass", False) else None
    if _derives_from(cls, "NonTensorStack"):
        return _NON_TENSOR_STACK
    if _derives_from(cls, "LazyStackedTensorDict"):
        return _STACK
    return _TENSORDICT
