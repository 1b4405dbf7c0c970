"""Notes the Python state that a model, its hooks and its arguments can reach, and restores it."""

import collections
import functools
import io
import logging
import operator
import random
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._tree import MAX_ITEMS

# How many objects that are not the model's own may lie between it and what is restored.
MAX_FOREIGN_DEPTH = 5
MAX_ARRAY_BYTES = 16 << 20

# It may return a dict of the values that it has removed, by the names that they had.
Restorer = Callable[[], object]
Removed = dict[object, object] | None

_CONTAINERS = (dict, list, tuple, set, collections.deque)
_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device))
_LEFT_ALONE = (types.ModuleType, logging.Logger, io.IOBase, torch.utils.data.Dataset)
# Threads meet at the objects of these packages, or they hold caches that no program sees.
_PACKAGES_LEFT_ALONE = frozenset(
    ("threading", "queue", "concurrent", "multiprocessing", "asyncio", "torch", "pydevsync")
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _same_items(now: Iterable[Any], before: list[Any]) -> bool:
    items = list(now)
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _new_items(now: dict[Any, Any], before: dict[Any, Any]) -> Removed:
    return {key: item for key, item in now.items() if key not in before or before[key] is not item}


def _globals_restorer(variables: dict[str, Any], before: dict[str, Any]) -> Restorer:
    def restore() -> Removed:
        removed = _new_items({name: variables.get(name) for name in before}, before)
        variables.update(before)
        return removed

    return restore


def _dict_restorer(value: dict[Any, Any]) -> Restorer:
    base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    keys = list(base.keys(value))
    items = list(base.values(value))

    def restore() -> Removed:
        if _same_items(base.values(value), items) and _same_items(base.keys(value), keys):
            return None
        removed = _new_items(dict(base.items(value)), dict(zip(keys, items, strict=True)))
        base.clear(value)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(value, key, item)
        return removed

    return restore


def _collection_restorer(value: Any) -> Restorer:
    base: Any = next(base for base in (list, set, collections.deque) if isinstance(value, base))
    items = list(base.__iter__(value))
    refill = set.update if base is set else base.extend

    def restore() -> Removed:
        if _same_items(base.__iter__(value), items):
            return None
        earlier = set(map(id, items))
        added = [item for item in base.__iter__(value) if id(item) not in earlier]
        base.clear(value)
        refill(value, items)
        return {f"a {base.__name__}": added}

    return restore


def _tensor_restorer(tensor: Tensor) -> Restorer:
    """Cover an assignment to ``.data`` or ``.grad``. The trial's mode undoes writes in place."""
    data = tensor.data
    requires_grad = tensor.requires_grad
    grad = tensor.grad

    def place(each: Tensor) -> tuple[object, ...]:
        return each.data_ptr(), each.shape, each.stride(), each.dtype

    def restore() -> Removed:
        removed: Removed = None
        if place(tensor) != place(data):
            removed = {"the data of a weight or buffer": tensor.data}
            tensor.data = data
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if tensor.grad is not grad:
            tensor.grad = grad
        return removed

    return restore


def _attribute_restorer(owner: Any, name: str, assign: Callable[..., None]) -> Restorer:
    before = getattr(owner, name)

    def restore() -> Removed:
        now = getattr(owner, name, None)
        if now is before:
            return None
        assign(owner, name, before)
        return {"a variable" if name == "cell_contents" else name: now}

    return restore


def _generator_restorer(value: Any) -> Restorer | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    if isinstance(value, numpy.random.RandomState):
        return functools.partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if isinstance(value, numpy.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def global_names(code: types.CodeType) -> set[str]:
    """Return the names that a function's code, and that of the functions in it, may look up."""
    inner = [global_names(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_programs_own(function: types.FunctionType) -> bool:
    """A library's global variables are its caches and registries, which must keep what they get."""
    package = function.__globals__.get("__name__", "").partition(".")[0]
    is_installed = function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
    return not is_installed and package not in _PACKAGES_LEFT_ALONE


def _slot_names(value: object) -> list[str]:
    slotted = [cls for cls in type(value).__mro__ if "__slots__" in vars(cls)]
    slots = [item for cls in slotted for item in vars(cls).items()]
    names = [name for name, slot in slots if isinstance(slot, types.MemberDescriptorType)]
    return [name for name in names if hasattr(value, name)]


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


class Place(NamedTuple):
    """Where a value was stored."""

    owner: object
    name: str


class Snapshot:
    """The state of all that the ``roots`` lead to, which ``restore`` may bring back many times."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._restorers: list[Restorer] = []
        seen: dict[int, object] = {}
        waiting = collections.deque((root, 0) for root in roots)
        with _torch_private.without_function_modes():
            while waiting:
                value, depth = waiting.popleft()
                if isinstance(value, nn.Module):
                    depth = 0
                if id(value) in seen or depth > MAX_FOREIGN_DEPTH:
                    continue
                seen[id(value)] = value
                if len(seen) > MAX_ITEMS:
                    raise MemoryError(f"the model leads to more than {MAX_ITEMS:,} objects")
                if not isinstance(value, (*_CONTAINERS, nn.Module, types.CellType)):
                    depth += 1
                children = [child for child in self._note(value) if type(child) not in _ATOMS]
                waiting.extend((child, depth) for child in children)

    def restore(self) -> dict[Place, object]:
        """Bring the state back, and return the values that had been stored since."""
        stored: dict[Place, object] = {}
        with _torch_private.without_function_modes():
            for number, restorer in enumerate(self._restorers):
                if isinstance(removed := restorer(), dict):
                    stored |= {Place(number, str(name)): value for name, value in removed.items()}
        return stored

    def _note(self, value: Any) -> Iterable[object]:
        """Note the state of one object, and return the objects that it leads to."""
        if (restorer := _generator_restorer(value)) is not None:
            self._restorers.append(restorer)
        elif isinstance(value, Tensor):
            return self._note_tensor(value)
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= MAX_ARRAY_BYTES:
                self._restorers.append(functools.partial(numpy.copyto, value, value.copy()))
        elif isinstance(value, types.FunctionType):
            return self._note_function(value)
        elif isinstance(value, types.CellType):
            if _is_filled(value):
                self._restorers.append(_attribute_restorer(value, "cell_contents", setattr))
                return [value.cell_contents]
        elif isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        elif isinstance(value, types.BuiltinMethodType):
            return [value.__self__]
        elif isinstance(value, type):
            return self._note_class(value)
        elif not isinstance(value, _LEFT_ALONE):
            return self._note_object(value)
        return ()

    def _note_tensor(self, tensor: Tensor) -> Iterable[object]:
        if _torch_private.has_own_dispatch(tensor):
            return ()
        is_known_class = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
        is_dense = is_known_class and _torch_private.has_storage(tensor)
        if is_dense and tensor.is_leaf and not tensor.is_nested:
            self._restorers.append(_tensor_restorer(tensor))
        # An 8-bit layer takes the scales from its weight's attributes in its first call.
        return [vars(tensor)] if vars(tensor) else ()

    def _note_function(self, function: types.FunctionType) -> Iterator[object]:
        yield from function.__closure__ or ()
        yield function.__defaults__
        yield function.__kwdefaults__
        yield vars(function)
        if _is_programs_own(function):
            variables = function.__globals__
            named = global_names(function.__code__) & variables.keys()
            before = {name: variables[name] for name in named}
            self._restorers.append(_globals_restorer(variables, before))
            yield from before.values()

    def _note_class(self, cls: type) -> Iterator[object]:
        """A class that a hook names may be where it keeps its lists."""
        functions = [each for each in vars(cls).values() if isinstance(each, types.FunctionType)]
        if all(map(_is_programs_own, functions)):
            for name, attribute in vars(cls).items():
                if isinstance(attribute, _CONTAINERS) and not name.startswith("__"):
                    yield attribute

    def _note_object(self, value: Any) -> Iterator[object]:
        if isinstance(value, dict):
            self._restorers.append(_dict_restorer(value))
            yield from dict.values(value)
        elif isinstance(value, _CONTAINERS):
            if not isinstance(value, tuple):
                self._restorers.append(_collection_restorer(value))
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, nn.Module):
            self._restorers.append(_attribute_restorer(value, "__class__", object.__setattr__))
        elif type(value).__module__.partition(".")[0] in _PACKAGES_LEFT_ALONE:
            return
        elif callable(value):
            yield type(value).__call__
        yield getattr(value, "__dict__", None)
        for name in _slot_names(value):
            self._restorers.append(_attribute_restorer(value, name, object.__setattr__))
            yield getattr(value, name)
