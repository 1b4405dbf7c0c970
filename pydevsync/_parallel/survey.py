"""Finds everything through which a model can reach its own state, and notices when that changes."""

import collections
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
# A larger tensor that is neither parameter nor buffer is on the CPU on purpose.
_MAX_STRAY_BYTES = 64 << 20

# Where a hook of accelerate keeps its device, which may be a bare index.
HOOK_DEVICE = "execution_device"
CONTAINERS = (dict, list, tuple, set, collections.deque)
_ATOMS = frozenset((type(None), bool, int, float, complex, bytes, torch.dtype, torch.Size))


class Opaque:
    """Replicas share an instance of this, and never look inside."""


_OPAQUE = (
    Opaque,
    type,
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


def _is_all_attributes(value: Any) -> bool:
    """Whether no base class keeps state in C, where a copy could not reach it."""
    makers = (vars(cls).get("__new__") for cls in type(value).__mro__[:-1])
    in_python = all(maker is None or isinstance(maker, staticmethod) for maker in makers)
    return in_python or isinstance(value, types.SimpleNamespace)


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
        own = dict.values(value) if isinstance(value, dict) else value
        if not getattr(value, "__dict__", None):
            return own
    elif isinstance(value, torch.jit.ScriptModule):
        return *value.children(), *value.parameters(False), *value.buffers(False)
    elif not _is_all_attributes(value):
        return ()
    return *own, *state_of(value).values()


class Survey:
    """``copied`` holds the ids of what each replica needs its own copy of.

    That is every module and every container that is an attribute of one, and whatever else leads
    to those, to a tensor or to the model's device. In a hook, a tensor counts only where the hook
    holds it directly: a list in which it collects outputs is shared, so that it gets them all.
    """

    def __init__(self, root: nn.Module, home: torch.device) -> None:
        self.root, self.home = root, home
        self.objects: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self.copied: set[int] = set()
        self._holders: dict[int, list[int]] = collections.defaultdict(list)
        self._walk_own()
        self.modules = [v for v in self.objects.values() if isinstance(v, nn.Module)]
        waiting = [*self.copied, *self.tensors]
        while waiting:
            fresh = set(self._holders.pop(waiting.pop(), ())) - self.copied
            self.copied |= fresh
            waiting += fresh
        self.copied.discard(id(None))  # the holder of the root

    def names_home(self, value: Any) -> bool:
        return isinstance(value, (torch.device, str)) and str(value) == str(self.home) != "cpu"

    def _is_stray_constant(self, tensor: Tensor) -> bool:
        """A number on the CPU serves any device."""
        size = tensor.numel() * tensor.element_size()
        on_host = tensor.is_cpu and self.home.type != "cpu"
        return on_host and (tensor.dim() == 0 or size > _MAX_STRAY_BYTES)

    def _walk_own(self) -> None:
        # Each entry: a value, its holder, how many foreign objects lie above it, and whether it is
        # in a hook. Own state goes to the front, so that it is known before a hook refers to it.
        waiting: collections.deque[tuple[Any, Any, int, bool]] = collections.deque(
            [(self.root, None, 0, False)]
        )
        registered: set[int] = set()
        while waiting:
            value, holder, depth, in_hook = waiting.popleft()
            if self.names_home(value):
                self.copied.add(id(holder))
            if type(value) in _ATOMS or isinstance(value, (str, *_OPAQUE)):
                continue
            key = id(value)
            self._holders[key].append(id(holder))
            if isinstance(value, Tensor):
                collected = in_hook and not isinstance(
                    holder, (types.CellType, types.FunctionType, functools.partial)
                )
                if id(holder) in registered or not (
                    collected or value.is_meta or self._is_stray_constant(value)
                ):
                    self.tensors[key] = value
                continue
            if key in self.objects or (
                depth > MAX_FOREIGN_DEPTH and not isinstance(value, nn.Module)
            ):
                continue
            if len(self.objects) > MAX_ITEMS:
                raise ValueError(f"replicate: the model holds more than {MAX_ITEMS:,} objects.")
            self.objects[key] = value
            if type(getattr(value, "__dict__", {}).get(HOOK_DEVICE)) is int:
                self.copied.add(key)
            hooks: set[int] = set()
            if isinstance(value, nn.Module):
                depth, in_hook = 0, False
                hooks = {id(v) for name, v in vars(value).items() if name.endswith("_hooks")}
                registered.update(id(vars(value).get(name)) for name in ("_parameters", "_buffers"))
            elif not isinstance(value, (*CONTAINERS, types.CellType, types.MethodType)):
                depth += 1
            if not depth:
                if isinstance(value, (nn.Module, dict, list, set, collections.deque)):
                    self.copied.add(key)
                own = [
                    (v, value, 0, in_hook or id(v) in hooks)
                    for v in _contents(value)
                    if type(v) not in _ATOMS
                ]
                waiting.extendleft(reversed([entry for entry in own if _is_own(entry[0])]))
                waiting.extend(entry for entry in own if not _is_own(entry[0]))
                continue
            waiting.extend((child, value, depth, in_hook) for child in _contents(value))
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


def _is_own(value: Any) -> bool:
    return isinstance(value, (nn.Module, Tensor, *CONTAINERS))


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
