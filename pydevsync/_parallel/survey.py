"""Finds everything through which a model can reach its own state."""

import collections
import enum
import functools
import logging
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydevsync._batches.undo import global_names
from pydevsync._parallel.quantized import is_quantized_weight
from pydevsync._tree import MAX_ITEMS
from pydevsync._tree.kinds import attributes_of

# How many objects that are not the model's own may lie between it and its state.
MAX_FOREIGN_DEPTH = 4
# A larger tensor that is neither parameter nor buffer is on another device on purpose.
_MAX_OFF_DEVICE_BYTES = 64 << 20

_MUTABLE_CONTAINERS = (dict, list, set, collections.deque)
CONTAINERS = (*_MUTABLE_CONTAINERS, tuple)
_THREAD_MODULES = ("threading", "queue", "concurrent", "multiprocessing", "asyncio")
ATOMS = frozenset((type(None), bool, int, float, complex, bytes, torch.dtype, torch.Size))


class Opaque:
    """Replicas share an instance of this, and never look inside."""


OPAQUE = (
    Opaque,
    type,
    enum.Enum,
    types.ModuleType,
    logging.Logger,
    threading.Thread,
    torch.optim.Optimizer,
    torch.utils.data.DataLoader,
    torch.utils.data.Dataset,
)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def state_of(value: Any) -> dict[str, Any]:
    """Return an object's attributes, as its own dict unless it has slots."""
    found = getattr(value, "__dict__", None) if not hasattr(type(value), "__slots__") else None
    return found if isinstance(found, dict) else attributes_of(value)


def can_copy(value: Any) -> bool:
    """Return False if a base class keeps state in C, or if threads meet at the object."""
    if type(value).__module__.partition(".")[0] in _THREAD_MODULES:
        return False
    makers = (vars(cls).get("__new__") for cls in type(value).__mro__[:-1])
    in_python = all(maker is None or isinstance(maker, staticmethod) for maker in makers)
    return in_python or isinstance(value, types.SimpleNamespace)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, (nn.Module, *_MUTABLE_CONTAINERS)):
        return True
    return can_copy(value) and bool(state_of(value))  # one without attributes may be a sentinel


def contents_of(value: Any) -> Iterable[Any]:
    """Return the objects that ``value`` holds directly."""
    if isinstance(value, types.FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return *(value.__closure__ or ()), *defaults, *vars(value).values()
    if isinstance(value, types.CellType):
        return (cell_value(value),)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType):
        return (value.__self__,) if isinstance(value.__self__, Tensor) else ()
    if isinstance(value, weakref.ref):
        return (value(),) if isinstance(value(), nn.Module) else ()
    own: Iterable[Any] = ()
    if isinstance(value, functools.partial):
        own = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, CONTAINERS):
        own = value
        if isinstance(value, dict):
            keys = [key for key in dict.keys(value) if isinstance(key, (nn.Module, Tensor))]
            own = *dict.values(value), *keys
        if not getattr(value, "__dict__", None):
            return own
    elif isinstance(value, torch.jit.ScriptModule):
        return *value.children(), *value.parameters(False), *value.buffers(False)
    elif not can_copy(value):
        return ()
    return *own, *state_of(value).values()


def hook_containers(module: nn.Module) -> dict[str, Any]:
    """Return the attributes in which a module keeps its hooks, by name."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.endswith("_hooks") and isinstance(value, CONTAINERS)
    }


class _Zone(enum.IntEnum):
    """What lies between the model and an object."""

    OWN = 0
    FUNCTION = 1
    HOOK = 2


class _Visit(NamedTuple):
    value: Any
    holder: Any
    depth: int  # how many objects that are not the model's own lie above it
    zone: _Zone


class ObjectGraph:
    """Walks a model. ``copied`` then holds the ids of what each replica needs its own copy of.

    That is every module with its hook dicts, the containers and helper objects in its attributes,
    and whatever else leads to those, to a tensor or to the model's device. In a hook, a tensor
    counts only where the hook holds it directly: a list in which it collects outputs is shared, so
    that it gets them all.

    Args:
        is_isolated: Also copy what replicas share, such as that list, so that running the copy
            leaves no trace.
    """

    def __init__(
        self, root: nn.Module, primary_device: torch.device, *, is_isolated: bool = False
    ) -> None:
        self.root = root
        self.primary_device = primary_device
        self.objects: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self.copied: set[int] = set()
        self.isolated_functions: set[int] = set()  # their copies get globals of their own
        self._is_isolated = is_isolated
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        self._hook_containers: set[int] = set()
        self._waiting = collections.deque([_Visit(root, None, 0, _Zone.OWN)])
        while self._waiting:
            self._visit(*self._waiting.popleft())
        self.modules = [value for value in self.objects.values() if isinstance(value, nn.Module)]
        self._copy_holders()

    def names_primary_device(self, value: object) -> bool:
        if not isinstance(value, (torch.device, str)):
            return False
        return str(value) == str(self.primary_device) != "cpu"

    def globals_of(self, value: object) -> dict[str, Any]:
        """Return the global variables that a function's copy needs its own values for."""
        if not isinstance(value, types.FunctionType):
            return {}
        found = {name: value.__globals__.get(name) for name in global_names(value.__code__)}
        is_isolated = id(value) in self.isolated_functions
        return {
            name: item
            for name, item in found.items()
            if id(item) in self.tensors
            or (isinstance(item, nn.Module) and id(item) in self.objects)
            or (is_isolated and isinstance(item, (Tensor, *_MUTABLE_CONTAINERS)))
        }

    def _copy_holders(self) -> None:
        """Mark whatever leads to a tensor or to an object that is copied."""
        waiting = [*self.copied, *self.tensors]
        while waiting:
            holders = set(self._holders.pop(waiting.pop(), ())) - self.copied
            self.copied |= holders
            waiting += holders
        self.copied.discard(id(None))  # the holder of the root

    def _add_tensor(self, tensor: Tensor, holder: object, zone: _Zone) -> None:
        if not isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
            is_held = isinstance(holder, (types.CellType, types.FunctionType, functools.partial))
            is_collected = zone == _Zone.HOOK and not is_held and not self._is_isolated
            is_large = tensor.numel() * tensor.element_size() > _MAX_OFF_DEVICE_BYTES
            is_parked = tensor.is_meta or (is_large and tensor.device != self.primary_device)
            if is_collected or is_parked:
                return
        if is_quantized_weight(tensor) and id(tensor) not in self.tensors:
            self._waiting.appendleft(_Visit(vars(tensor), None, 0, _Zone.OWN))
        self.tensors[id(tensor)] = tensor

    def _needs_copy(self, value: object, depth: int, zone: _Zone) -> bool:
        if not self._is_isolated:
            return zone == _Zone.OWN and depth <= 1 and _is_mutable(value)
        if zone == _Zone.FUNCTION:
            return isinstance(value, _MUTABLE_CONTAINERS)
        return isinstance(value, types.CellType) or _is_mutable(value)

    def _visit(self, value: Any, holder: Any, depth: int, zone: _Zone) -> None:
        if self.names_primary_device(value):
            self.copied.add(id(holder))
        if isinstance(value, (str, *OPAQUE)):
            return
        key = id(value)
        self._holders[key].append(id(holder))
        if isinstance(value, Tensor):
            self._add_tensor(value, holder, zone)
            return
        is_module = isinstance(value, nn.Module)
        if key in self.objects or (depth > MAX_FOREIGN_DEPTH and not is_module):
            return
        if len(self.objects) > MAX_ITEMS:
            raise ValueError(f"replicate: the model holds more than {MAX_ITEMS:,} objects.")
        self.objects[key] = value

        if is_module and zone != _Zone.HOOK:
            depth = 0
            zone = _Zone.OWN
        elif not isinstance(value, (*CONTAINERS, types.CellType, types.MethodType)):
            depth += 1
        if isinstance(value, (types.FunctionType, functools.partial)):
            zone = max(zone, _Zone.FUNCTION)
        if self._needs_copy(value, depth, zone):
            self.copied.add(key)
        if is_module:
            self._hook_containers.update(map(id, hook_containers(value).values()))
        elif key in self._hook_containers:
            zone = _Zone.HOOK
        self._queue_contents(value, depth, zone)

    def _queue_contents(self, value: Any, depth: int, zone: _Zone) -> None:
        children = [child for child in contents_of(value) if type(child) not in ATOMS]
        if isinstance(value, weakref.ref) and zone == _Zone.OWN:
            # A handle that the model keeps removes a hook from the dict of its own replica.
            if id(value()) in self._hook_containers:
                self._holders[id(value())].append(id(value))
        elif isinstance(value, types.FunctionType):
            if self._is_isolated and zone == _Zone.HOOK:
                self.isolated_functions.add(id(value))
                self.copied.add(id(value))
                children += self.globals_of(value).values()
            for child in self.globals_of(value).values():
                self._holders[id(child)].append(id(value))

        # Own state goes to the front, so that it is known before a function refers to it.
        is_own = zone == _Zone.OWN and depth == 0
        for child in reversed(children):
            visit = _Visit(child, value, depth, zone)
            if is_own and isinstance(child, (nn.Module, Tensor, *CONTAINERS)):
                self._waiting.appendleft(visit)
            else:
                self._waiting.append(visit)
