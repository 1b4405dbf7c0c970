"""Finds everything through which a model can reach its own state.

A model may reach a weight through a bound method, a closure, a hook or a helper object, as well as
through its modules. A replica that shared one of those would compute with the model's weight.

The model's *own* objects are its modules and the containers in their attributes. Any other object,
such as a helper or a function, is *foreign*.
"""

import collections
import enum
import functools
import types
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydevsync._batches.undo import global_names
from pydevsync._parallel.contents import (
    ATOMS,
    CONTAINERS,
    MUTABLE_CONTAINERS,
    OPAQUE_TYPES,
    can_copy,
    contents_of,
    hook_containers,
    state_of,
)
from pydevsync._parallel.quantized import is_quantized_weight
from pydevsync._tree import MAX_ITEMS

# How many foreign objects may lie between the model and its state.
_MAX_FOREIGN_DEPTH = 4
# A larger tensor that is neither parameter nor buffer is on another device on purpose.
_MAX_OFF_DEVICE_BYTES = 64 << 20


def _is_mutable(value: object) -> bool:
    if isinstance(value, (nn.Module, *MUTABLE_CONTAINERS)):
        return True
    # An object without attributes may be a sentinel, which must keep its identity.
    return can_copy(value) and bool(state_of(value))


class _Via(enum.Enum):
    """What the walk has passed through on its way from the model to an object."""

    ATTRIBUTES = enum.auto()  # only attributes and the items of containers
    FUNCTION = enum.auto()  # a function or a partial, but no hook
    HOOK = enum.auto()  # one of the dicts in which a module keeps its hooks


class _Visit(NamedTuple):
    """An object that the walk has reached, and the way by which it did."""

    value: object
    holder: object  # None for the root
    depth: int  # how many foreign objects lie between it and the nearest module
    via: _Via


class ObjectGraph:
    """The objects that a model can reach, and those of them that each replica needs a copy of.

    A replica gets a copy of every module with its hook dicts, of the containers and helper objects
    in its attributes, and of whatever else leads to those, to a tensor or to the model's device. In
    a hook, a tensor counts only where the hook holds it directly: a list in which it collects
    outputs is shared, so that it gets them all.

    Args:
        is_isolated: Also copy what replicas share, such as that list, so that running the copy
            leaves no trace.

    Attributes:
        objects: All that was reached except for tensors, by id.
        modules: The modules among those.
        tensors: The tensors that each replica needs its own of, by id.
        ids_to_copy: The ids of the objects that each replica needs its own of.
        isolated_function_ids: The ids of the functions whose copies get globals of their own.
    """

    def __init__(
        self, root: nn.Module, primary_device: torch.device, *, is_isolated: bool = False
    ) -> None:
        self.root = root
        self.primary_device = primary_device
        self.objects: dict[int, object] = {}
        self.tensors: dict[int, Tensor] = {}
        self.ids_to_copy: set[int] = set()
        self.isolated_function_ids: set[int] = set()
        self._is_isolated = is_isolated
        # For the id of each object, the ids of those that hold it.
        self._holder_ids: dict[int, list[int]] = collections.defaultdict(list)
        self._hook_container_ids: set[int] = set()
        self._queue = collections.deque([_Visit(root, holder=None, depth=0, via=_Via.ATTRIBUTES)])
        while self._queue:
            self._visit(self._queue.popleft())
        self.modules = [value for value in self.objects.values() if isinstance(value, nn.Module)]
        self._mark_holders()

    def names_primary_device(self, value: object) -> bool:
        """Return whether a value names the model's accelerator, so that a replica needs its own."""
        if not isinstance(value, (torch.device, str)):
            return False
        name = str(value)
        return name != "cpu" and name == str(self.primary_device)

    def globals_to_copy(self, function: types.FunctionType) -> dict[str, object]:
        """Return the global variables that a function's copy needs its own values for."""
        is_isolated = id(function) in self.isolated_function_ids
        variables: dict[str, object] = {}
        for name in global_names(function.__code__):
            value = function.__globals__.get(name)
            is_models_tensor = id(value) in self.tensors
            is_models_module = isinstance(value, nn.Module) and id(value) in self.objects
            must_be_isolated = is_isolated and isinstance(value, (Tensor, *MUTABLE_CONTAINERS))
            if is_models_tensor or is_models_module or must_be_isolated:
                variables[name] = value
        return variables

    def _visit(self, visit: _Visit) -> None:
        """Record an object, decide whether it is copied, and queue what it holds."""
        value, holder, depth, via = visit
        if self.names_primary_device(value):
            self.ids_to_copy.add(id(holder))
        if isinstance(value, (str, *OPAQUE_TYPES)):
            return
        value_id = id(value)
        self._holder_ids[value_id].append(id(holder))
        if isinstance(value, Tensor):
            if not self._is_shared_tensor(value, holder, via):
                self._add_tensor(value)
            return
        is_module = isinstance(value, nn.Module)
        if value_id in self.objects or (depth > _MAX_FOREIGN_DEPTH and not is_module):
            return
        if len(self.objects) > MAX_ITEMS:
            raise ValueError(f"replicate: the model holds more than {MAX_ITEMS:,} objects.")
        self.objects[value_id] = value

        if is_module and via is not _Via.HOOK:
            depth = 0
            via = _Via.ATTRIBUTES
        elif not isinstance(value, (*CONTAINERS, types.CellType, types.MethodType)):
            depth += 1
        if via is _Via.ATTRIBUTES and isinstance(value, (types.FunctionType, functools.partial)):
            via = _Via.FUNCTION
        if self._needs_copy(value, depth, via):
            self.ids_to_copy.add(value_id)
        if isinstance(value, nn.Module):
            self._hook_container_ids.update(map(id, hook_containers(value).values()))
        elif value_id in self._hook_container_ids:
            via = _Via.HOOK
        self._queue_contents(value, depth, via)

    def _is_shared_tensor(self, tensor: Tensor, holder: object, via: _Via) -> bool:
        """Return whether all the replicas use this very tensor, and get no copies of it."""
        if isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
            return False
        is_in_function = isinstance(holder, (types.CellType, types.FunctionType, functools.partial))
        is_collected_by_hook = via is _Via.HOOK and not is_in_function and not self._is_isolated
        is_large = tensor.numel() * tensor.element_size() > _MAX_OFF_DEVICE_BYTES
        is_offloaded = tensor.is_meta or (is_large and tensor.device != self.primary_device)
        return is_collected_by_hook or is_offloaded

    def _add_tensor(self, tensor: Tensor) -> None:
        if is_quantized_weight(tensor) and id(tensor) not in self.tensors:
            # Its scales are in its attributes.
            self._queue.appendleft(_Visit(vars(tensor), holder=None, depth=0, via=_Via.ATTRIBUTES))
        self.tensors[id(tensor)] = tensor

    def _needs_copy(self, value: object, depth: int, via: _Via) -> bool:
        """Return whether an object is copied for its own sake, whatever it leads to."""
        if not self._is_isolated:
            return via is _Via.ATTRIBUTES and depth <= 1 and _is_mutable(value)
        if via is _Via.FUNCTION:
            return isinstance(value, MUTABLE_CONTAINERS)
        return isinstance(value, types.CellType) or _is_mutable(value)

    def _queue_contents(self, value: object, depth: int, via: _Via) -> None:
        children = [child for child in contents_of(value) if type(child) not in ATOMS]
        if isinstance(value, weakref.ref) and via is _Via.ATTRIBUTES:
            # A handle that the model keeps removes a hook from the dict of its own replica.
            referent_id = id(value())
            if referent_id in self._hook_container_ids:
                self._holder_ids[referent_id].append(id(value))
        elif isinstance(value, types.FunctionType):
            if self._is_isolated and via is _Via.HOOK:
                self.isolated_function_ids.add(id(value))
                self.ids_to_copy.add(id(value))
                children += self.globals_to_copy(value).values()
            for global_value in self.globals_to_copy(value).values():
                self._holder_ids[id(global_value)].append(id(value))

        # The model's own state goes first, so that it is known before a function refers to it.
        is_own = via is _Via.ATTRIBUTES and depth == 0
        for child in reversed(children):
            visit = _Visit(child, value, depth, via)
            if is_own and isinstance(child, (nn.Module, Tensor, *CONTAINERS)):
                self._queue.appendleft(visit)
            else:
                self._queue.append(visit)

    def _mark_holders(self) -> None:
        """Mark for copying whatever leads to a tensor, or to an object that is copied."""
        pending = [*self.ids_to_copy, *self.tensors]
        while pending:
            holder_ids = self._holder_ids.pop(pending.pop(), ())
            newly_marked = set(holder_ids) - self.ids_to_copy
            self.ids_to_copy |= newly_marked
            pending += newly_marked
        self.ids_to_copy.discard(id(None))  # the holder of the root
