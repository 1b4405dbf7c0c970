"""Reads what an arbitrary Python object holds, for the walks over a model and its hooks."""

import collections
import enum
import functools
import logging
import threading
import types
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pydevsync._tree.kinds import attributes_of

MUTABLE_CONTAINERS = (dict, list, set, collections.deque)
CONTAINERS = (*MUTABLE_CONTAINERS, tuple)
# The types of values that hold nothing. ``str`` is not among them, since one may name a device.
ATOMS = frozenset((type(None), bool, int, float, complex, bytes, torch.dtype, torch.Size))
# The attributes in which a module keeps its children and its tensors.
MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_CONCURRENCY_PACKAGES = ("threading", "queue", "concurrent", "multiprocessing", "asyncio")


class Opaque:
    """A base for classes of ours that belong among ``OPAQUE_TYPES``."""


# Replicas share the instances of these, and no walk looks inside them.
OPAQUE_TYPES = (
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


def cell_value(cell: types.CellType) -> object:
    """Return the value of a closure's variable, or None if it is unbound."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def state_of(value: object) -> dict[str, object]:
    """Return an object's attributes. That is its own ``__dict__``, unless it has slots."""
    if not hasattr(type(value), "__slots__"):
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict):
            return attributes
    return attributes_of(value)


def can_copy(value: object) -> bool:
    """Return whether an object can be copied by giving a new instance its attributes.

    It cannot if a base class keeps state in C, or if threads communicate through it.
    """
    package = type(value).__module__.partition(".")[0]
    if package in _CONCURRENCY_PACKAGES:
        return False
    # A ``__new__`` that is written in Python is a static method. The last base is ``object``.
    constructors = (vars(cls).get("__new__") for cls in type(value).__mro__[:-1])
    is_pure_python = all(new is None or isinstance(new, staticmethod) for new in constructors)
    return is_pure_python or isinstance(value, types.SimpleNamespace)


def contents_of(value: object) -> Iterable[object]:
    """Return the objects that ``value`` holds directly."""
    if isinstance(value, types.FunctionType):
        cells = value.__closure__ or ()
        defaults = value.__defaults__ or ()
        keyword_defaults = value.__kwdefaults__ or {}
        return [*cells, *defaults, *keyword_defaults.values(), *vars(value).values()]
    if isinstance(value, types.CellType):
        return [cell_value(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__] if isinstance(value.__self__, Tensor) else []
    if isinstance(value, weakref.ref):
        referent = value()
        return [referent] if isinstance(referent, nn.Module) else []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values(), *state_of(value).values()]
    if isinstance(value, CONTAINERS):
        items: Iterable[object] = value
        if isinstance(value, dict):
            keys = [key for key in dict.keys(value) if isinstance(key, (nn.Module, Tensor))]
            items = [*dict.values(value), *keys]
        if getattr(value, "__dict__", None):  # a subclass with attributes
            return [*items, *state_of(value).values()]
        return items
    if isinstance(value, torch.jit.ScriptModule):
        return [*value.children(), *value.parameters(recurse=False), *value.buffers(recurse=False)]
    if can_copy(value):
        return list(state_of(value).values())
    return []


def hook_containers(module: nn.Module) -> dict[str, object]:
    """Return the attributes in which a module keeps its hooks, by name."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.endswith("_hooks") and isinstance(value, CONTAINERS)
    }
