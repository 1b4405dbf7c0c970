"""Finds everything through which a model can reach its own state, and notices when that changes."""

import collections
import enum
import functools
import itertools
import logging
import operator
import threading
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._tree import MAX_ITEMS
from pydevsync._tree.kinds import attributes_of

# How many objects that are not the model's own may lie between it and its state.
MAX_FOREIGN_DEPTH = 4
# A larger tensor that is neither parameter nor buffer is on another device on purpose.
_MAX_STRAY_BYTES = 64 << 20

CONTAINERS = (dict, list, tuple, set, collections.deque)
_THREAD_MODULES = ("threading", "queue", "concurrent", "multiprocessing", "asyncio")
_ATOMS = frozenset((type(None), bool, int, float, complex, bytes, torch.dtype, torch.Size))


class Opaque:
    """Replicas share an instance of this, and never look inside."""


_OPAQUE = (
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
    """The attributes, as the object's own dict unless it has slots."""
    found = getattr(value, "__dict__", None) if not hasattr(type(value), "__slots__") else None
    return found if isinstance(found, dict) else attributes_of(value)


def global_names(code: types.CodeType) -> set[str]:
    inner = (global_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)


def _can_copy(value: Any) -> bool:
    """Not if a base class keeps state in C, or if threads meet at the object."""
    if type(value).__module__.partition(".")[0] in _THREAD_MODULES:
        return False
    makers = (vars(cls).get("__new__") for cls in type(value).__mro__[:-1])
    in_python = all(maker is None or isinstance(maker, staticmethod) for maker in makers)
    return in_python or isinstance(value, types.SimpleNamespace)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, (nn.Module, dict, list, set, collections.deque)):
        return True
    return _can_copy(value) and bool(state_of(value))  # one without attributes may be a sentinel


def _contents(value: Any) -> Iterable[Any]:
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
    elif not _can_copy(value):
        return ()
    return *own, *state_of(value).values()


class _Zone(enum.IntEnum):
    """What lies between the model and an object."""

    OWN = 0
    FUNCTION = 1
    HOOK = 2


class Survey:
    """``copied`` holds the ids of what each replica needs its own copy of.

    That is every module, the containers and helper objects in its attributes, and whatever else
    leads to those, to a tensor or to the model's device. In a hook, a tensor counts only where the
    hook holds it directly: a list in which it collects outputs is shared, so that it gets them all.
    """

    def __init__(self, root: nn.Module, home: torch.device) -> None:
        self.root, self.home = root, home
        self.objects: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self.copied: set[int] = set()
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        self._walk()
        self.modules = [v for v in self.objects.values() if isinstance(v, nn.Module)]
        waiting = [*self.copied, *self.tensors]
        while waiting:
            fresh = set(self._holders.pop(waiting.pop(), ())) - self.copied
            self.copied |= fresh
            waiting += fresh
        self.copied.discard(id(None))  # the holder of the root

    def names_home(self, value: Any) -> bool:
        return isinstance(value, (torch.device, str)) and str(value) == str(self.home) != "cpu"

    def _add_tensor(self, tensor: Tensor, holder: Any, zone: _Zone) -> None:
        held = isinstance(holder, (types.CellType, types.FunctionType, functools.partial))
        size = tensor.numel() * tensor.element_size()
        parked = tensor.is_meta or (tensor.device != self.home and size > _MAX_STRAY_BYTES)
        if isinstance(tensor, nn.Parameter) or not (parked or (zone == _Zone.HOOK and not held)):
            self.tensors[id(tensor)] = tensor

    def _walk(self) -> None:
        # Each entry: a value, its holder, how many foreign objects lie above it, and its zone.
        # Own state goes to the front, so that it is known before a function refers to it.
        waiting: collections.deque[tuple[Any, Any, int, _Zone]] = collections.deque()
        waiting.append((self.root, None, 0, _Zone.OWN))
        while waiting:
            value, holder, depth, zone = waiting.popleft()
            if self.names_home(value):
                self.copied.add(id(holder))
            if isinstance(value, (str, *_OPAQUE)):
                continue
            key, is_module = id(value), isinstance(value, nn.Module)
            self._holders[key].append(id(holder))
            if isinstance(value, Tensor):
                self._add_tensor(value, holder, zone)
                continue
            if key in self.objects or (depth > MAX_FOREIGN_DEPTH and not is_module):
                continue
            if len(self.objects) > MAX_ITEMS:
                raise ValueError(f"replicate: the model holds more than {MAX_ITEMS:,} objects.")
            self.objects[key] = value
            if is_module and zone != _Zone.HOOK:
                depth, zone = 0, _Zone.OWN
            elif not isinstance(value, (*CONTAINERS, types.CellType, types.MethodType)):
                depth += 1
            if isinstance(value, (types.FunctionType, functools.partial)):
                zone = max(zone, _Zone.FUNCTION)
            if zone == _Zone.OWN and depth <= 1 and _is_mutable(value):
                self.copied.add(key)
            hooks = (
                {id(v) for n, v in vars(value).items() if n.endswith("_hooks")} if is_module else ()
            )
            for child in reversed([v for v in _contents(value) if type(v) not in _ATOMS]):
                first = not depth and isinstance(child, (nn.Module, Tensor, *CONTAINERS))
                entry = child, value, depth, _Zone.HOOK if id(child) in hooks else zone
                (waiting.appendleft if first and entry[3] == _Zone.OWN else waiting.append)(entry)
            for child in self.globals_of(value).values():
                self._holders[id(child)].append(key)

    def globals_of(self, value: Any) -> dict[str, Any]:
        """The global variables by which a function may reach the model."""
        if not isinstance(value, types.FunctionType):
            return {}
        found = {name: value.__globals__.get(name) for name in global_names(value.__code__)}
        return {
            name: item
            for name, item in found.items()
            if id(item) in self.tensors
            or (isinstance(item, nn.Module) and id(item) in self.objects)
        }


class Snapshot:
    """What some objects hold, by identity. Comparing runs in C, at a few microseconds a module."""

    def __init__(
        self, objects: Sequence[Any], with_globals: Iterable[tuple[Any, str]] = ()
    ) -> None:
        holders = [v for v in objects if isinstance(v, (dict, list, set, collections.deque))]
        self._globals = list(with_globals)
        self._cells = [value for value in objects if isinstance(value, types.CellType)]
        self._instances = [
            v
            for v in objects
            if hasattr(v, "__dict__") and not isinstance(v, (types.MethodType, *CONTAINERS))
        ]
        self._slotted = [v for v in objects if getattr(type(v), "__slots__", None)]
        self._empty = [holder for holder in holders if not holder]
        self._full = [holder for holder in holders if holder] + list(map(vars, self._instances))
        self._dicts = [holder for holder in self._full if isinstance(holder, dict)]
        self._lengths = list(map(len, self._full))
        self.retake()

    def retake(self) -> None:
        """Accept the values that are there now. None may have been added or removed."""
        self._items = list(self._read())

    def _read(self) -> Iterable[Any]:
        return itertools.chain(
            itertools.chain.from_iterable(self._full),
            itertools.chain.from_iterable(map(dict.values, self._dicts)),
            map(type, self._instances),
            map(vars, self._instances),
            map(cell_value, self._cells),
            (item for value in self._slotted for item in attributes_of(value).values()),
            itertools.starmap(dict.get, self._globals),
        )

    def forget(self) -> None:
        self._items = []

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._full)) == self._lengths
            and all(map(operator.is_, self._read(), self._items))
        )
