"""The containers of the tensordict package, which is imported only once one has been met.

A TensorDict's batch size is not a child: it is read from the new children. Its entries that are no
tensors become arrays of objects, so that whatever cuts the tensors can cut them too.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from pydevsync._tree.parts import Attribute, Keys, NodeType, NonTensorArray, equal

_BATCH_SIZE = Attribute("batch_size")
MEMBERS = Attribute("tensordicts")
_TENSORCLASS_PARTS = [Attribute("_tensordict"), Attribute("_non_tensordict")]


@dataclasses.dataclass(eq=False)
class _NonTensor:
    """Hides a value that belongs to the whole batch from whatever would cut it."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NonTensor) and equal(self.value, other.value)


def _derives_from(cls: type, name: str) -> bool:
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


def _repeated(value: object, shape: Sequence[int]) -> NonTensorArray:
    cell = numpy.empty((), dtype=object)
    cell[()] = value
    return numpy.broadcast_to(cell, tuple(shape)).view(NonTensorArray)


def _to_array(entry: Any) -> NonTensorArray:
    """Return the object that a non-tensor entry has for each element of its batch."""
    if not _is_stack(entry):
        return _repeated(entry.data, entry.batch_size)
    members = [_to_array(member) for member in entry.tensordicts]
    if not members:
        return _repeated(None, entry.batch_size)
    return numpy.stack(members, entry.stack_dim).view(NonTensorArray)


def _is_uniform(array: numpy.ndarray) -> bool:
    if not array.size or not any(array.strides):
        return True
    first = array.flat[0]
    return all(equal(first, value) for value in array.flat)


def _to_stack(array: numpy.ndarray) -> Any:
    import tensordict

    if not array.ndim:
        return tensordict.NonTensorData(data=array[()], batch_size=[])
    members = [_to_stack(array[index, ...]) for index in range(len(array))]
    return tensordict.NonTensorStack(*members, stack_dim=0)


def _to_entry(old: Any, child: object, batch_size: Sequence[int], key: object) -> Any:
    """Return the non-tensor entry that takes the place of ``old`` in a batch of this size."""
    import tensordict

    shape = (*batch_size, *old.batch_size[len(batch_size) :])
    cls = tensordict.NonTensorData if _is_stack(old) else type(old)
    if isinstance(child, _NonTensor):
        return cls(data=child.value, batch_size=shape)
    assert isinstance(child, numpy.ndarray)
    fits = child.shape[: len(batch_size)] == tuple(batch_size)
    if fits and child.size and (_is_stack(old) or not _is_uniform(child)):
        return _to_stack(child)
    if 0 not in shape and not _is_uniform(child):
        raise ValueError(
            f"pydevsync: the entry {key!r} of a TensorDict has an object for each of "
            f"{child.shape} elements, but its tensors now have the batch size {tuple(batch_size)}. "
            "Cut or join it along a batch dimension, counted from the front."
        )
    if child.size:
        value = child.flat[0]
    elif _is_stack(old):
        value = None
    else:
        value = old.data
    return cls(data=value, batch_size=child.shape if fits else shape)


def _own_attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that a subclass of TensorDict has added."""
    import tensordict

    if type(value) is tensordict.TensorDict or not isinstance(value, tensordict.TensorDict):
        return {}
    inherited = dir(tensordict.TensorDict(batch_size=[]).lock_())
    return {name: item for name, item in vars(value).items() if name not in inherited}


def _open(value: Any, *, as_stored: bool = False) -> tuple[Sequence[Any], Keys]:
    children: list[Any] = []
    keys: list[Any] = []
    for key, entry in value.items():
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
    has_batch = any(
        not isinstance(child, _NonTensor) and not _is_unbatched(child) for child in children
    )
    if value.batch_dims and not has_batch and not as_stored:
        keys.append(_BATCH_SIZE)
        children.append(_repeated(None, value.batch_size))
    for name, item in _own_attributes(value).items():
        keys.append(Attribute(name))
        children.append(item)
    return children, keys


def _first_tensor(entry: Any) -> Tensor | None:
    if isinstance(entry, Tensor):
        return entry
    if _is_non_tensor(entry):
        return None
    for child in entry.tensordicts if _is_stack(entry) else entry.values():
        tensor = _first_tensor(child)
        if tensor is not None:
            return tensor
    return None


def _batch_size_of(old: Any, entries: Sequence[Any], arrays: Sequence[Any]) -> tuple[int, ...]:
    """Read the new batch size from the tensors, or else from whatever has a shape."""
    tensors = (entry for entry in entries if isinstance(entry, Tensor))
    with_tensors = (entry for entry in entries if _first_tensor(entry) is not None)
    candidates = itertools.chain(tensors, with_tensors, arrays, entries, [old])
    source = next(candidate for candidate in candidates if not _is_unbatched(candidate))
    if isinstance(source, Tensor):  # a nested tensor has sizes, but no shape
        return tuple(source.size(dim) for dim in range(min(old.batch_dims, source.dim())))
    return tuple(source.shape[: old.batch_dims])


def _device_of(old: Any, entries: Sequence[Any]) -> torch.device | None:
    """Return the new device. A TensorDict that is given one moves every entry to it."""
    if old.device is None:
        return None
    devices = {entry.device for entry in entries if _first_tensor(entry) is not None}
    if not devices:
        return old.device
    return devices.pop() if len(devices) == 1 else None


def _names_of(old: Any, batch_dims: int) -> list[Any] | None:
    names = list(old.names)[:batch_dims]
    return names if any(names) else None


def _locked_like(new: Any, old: Any) -> Any:
    """Keep a lock, unless it only stood for shared memory, which the new tensors do not have."""
    if old.is_locked and not old.is_shared() and not old.is_memmap():
        new.lock_()
    return new


def _check_unbatched(key: object, before: Tensor, after: Tensor) -> None:
    if before.shape != after.shape:
        raise ValueError(
            f"pydevsync: the entry {key!r} of a TensorDict is an UnbatchedTensor, which cannot be "
            "cut or joined with the batch. Pass it beside the TensorDict."
        )


def _build(old: Any, keys: Keys, children: list[Any], *, as_stored: bool = False) -> Any:
    """Return a plain, unlocked TensorDict with the new entries."""
    import tensordict

    stored = dict(old.items()) if as_stored else {}
    entries = {}
    non_tensors = {}
    arrays = []
    for key, child in zip(keys or (), children, strict=True):
        if isinstance(key, Attribute):
            if key == _BATCH_SIZE:
                arrays.append(child)
            continue
        # A lazy stack would have to copy a tensor to show it.
        if type(child) is Tensor and type(stored.get(key, child)) is Tensor:
            entries[key] = child
            continue
        before = old.get(key)
        if not _is_non_tensor(before):
            if _is_unbatched(before) and isinstance(before, Tensor):
                _check_unbatched(key, before, child)
            entries[key] = child
            continue
        if as_stored and not isinstance(child, NonTensorArray):
            child = _NonTensor(child)
        if not isinstance(child, _NonTensor):
            arrays.append(child)
        non_tensors[key] = before, child
    batch_size = _batch_size_of(old, list(entries.values()), arrays)
    device = _device_of(old, list(entries.values()))
    if 0 in batch_size:  # as on the ranks to which a collective gives empty tensors
        for key, entry in entries.items():
            if not isinstance(entry, Tensor) and 0 not in entry.batch_size:
                entries[key] = tensordict.TensorDict(batch_size=batch_size)
    for key, (before, child) in non_tensors.items():
        entries[key] = _to_entry(before, child, batch_size, key)
    ordered = {key: entries[key] for key in keys or () if not isinstance(key, Attribute)}
    names = _names_of(old, len(batch_size))
    return tensordict.TensorDict(ordered, batch_size=batch_size, device=device, names=names)


def _close(old: Any, keys: Keys, children: list[Any], *, as_stored: bool = False) -> Any:
    """Return a container of the old type. A view of another, or of a file, becomes a plain one."""
    import tensordict

    new: Any = _build(old, keys, children, as_stored=as_stored)
    if _derives_from(type(old), "TypedTensorDict"):
        new = type(old).from_tensordict(new, check=False)
    elif type(old) is not tensordict.TensorDict and isinstance(old, tensordict.TensorDict):
        state = vars(new)
        new = object.__new__(type(old))
        new.__dict__.update(state)
        for key, child in zip(keys or (), children, strict=True):
            if isinstance(key, Attribute) and key != _BATCH_SIZE:
                new.__dict__[str(key)] = child
    return _locked_like(new, old)


def _layout_of(entry: Any) -> object:
    """Return what must be equal in entries that can be stacked into one tensor for each key."""
    if isinstance(entry, Tensor):
        return object() if entry.is_nested else (entry.shape, entry.dtype, entry.device)
    if _is_non_tensor(entry):
        return None
    if _is_stack(entry) and is_ragged(entry):
        return object()
    return {key: _layout_of(child) for key, child in entry.items()}


def is_ragged(stack: Any) -> bool:
    """Return whether the members of a lazy stack differ in their keys, shapes or devices."""
    layouts = [_layout_of(member) for member in stack.tensordicts]
    return any(layout != layouts[0] for layout in layouts)


def _open_members(stack: Any) -> tuple[Sequence[Any], Keys]:
    return [list(stack.tensordicts)], [MEMBERS]


def _stack_like(old: Any, members: Sequence[Any]) -> Any:
    if not members:
        return old.clone()
    # The empty results of a collective may have fewer dimensions.
    stack_dim = min(old.stack_dim, members[0].batch_dims)
    name = old.names[old.stack_dim]
    return _locked_like(type(old)(*members, stack_dim=stack_dim, stack_dim_name=name), old)


def _close_members(old: Any, keys: Keys, children: list[Any]) -> Any:
    return _stack_like(old, children[0])


def _open_stack(stack: Any) -> tuple[Sequence[Any], Keys]:
    """Open a lazy stack as if it were dense. A ragged one shows its members, as samples."""
    return _open_members(stack) if is_ragged(stack) else _open(stack)


def _close_stack(old: Any, keys: Keys, children: list[Any]) -> Any:
    if keys and keys[0] is MEMBERS:
        return _close_members(old, keys, children)
    dense = _build(old, keys, children)
    if 0 in dense.batch_size:
        return _locked_like(dense, old)
    return _stack_like(old, dense.unbind(old.stack_dim))


def _open_non_tensor_stack(stack: Any) -> tuple[Sequence[Any], Keys]:
    return [_to_array(stack)], [Attribute("data")]


def _close_non_tensor_stack(old: Any, keys: Keys, children: list[Any]) -> Any:
    (array,) = children
    return _to_entry(old, array, array.shape, "data")


def _open_tensorclass(value: Any) -> tuple[Sequence[Any], Keys]:
    return [vars(value)[name] for name in _TENSORCLASS_PARTS], _TENSORCLASS_PARTS


def _close_tensorclass(old: Any, keys: Keys, children: list[Any]) -> Any:
    """Return a tensorclass around new parts. Its ``__post_init__`` does not run again."""
    new = object.__new__(type(old))
    vars(new).update(vars(old))
    vars(new).update(zip(map(str, _TENSORCLASS_PARTS), children, strict=True))
    return new


_TENSORCLASS = NodeType(_open_tensorclass, _close_tensorclass)
_STORED = NodeType(
    functools.partial(_open, as_stored=True),
    functools.partial(_close, as_stored=True),
    may_copy=True,
)
_TENSORDICT = NodeType(_open, _close, as_stored=_STORED)
_MEMBERS = NodeType(_open_members, _close_members, context=lambda stack: stack.stack_dim)
_STACK = NodeType(_open_stack, _close_stack, as_stored=_MEMBERS)
_NON_TENSOR_STACK = NodeType(_open_non_tensor_stack, _close_non_tensor_stack)


def node_type_of(cls: type) -> NodeType | None:
    """Return how a class of the tensordict package is opened, or None for any other class."""
    if not _derives_from(cls, "TensorDictBase"):
        return _TENSORCLASS if getattr(cls, "_is_tensorclass", False) else None
    if _derives_from(cls, "NonTensorStack"):
        return _NON_TENSOR_STACK
    return _STACK if _derives_from(cls, "LazyStackedTensorDict") else _TENSORDICT
