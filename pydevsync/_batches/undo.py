"""Notes the Python state that a model, its hooks and its arguments can reach, and restores it."""

import collections
import functools
import io
import logging
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._batches import restorers
from pydevsync._tree import MAX_ITEMS

# How many *foreign* objects may lie between a module and what is restored. All objects are foreign
# but modules, built-in containers and the cells of closures.
MAX_FOREIGN_DEPTH = 5
# A larger numpy array is not copied, so writes to it stay.
MAX_ARRAY_BYTES = 16 << 20

_CONTAINERS = (dict, list, tuple, set, collections.deque)
_NOT_FOREIGN = (*_CONTAINERS, nn.Module, types.CellType)
_IMMUTABLE_TYPES = frozenset(
    (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
)
_SKIPPED_TYPES = (types.ModuleType, logging.Logger, io.IOBase, torch.utils.data.Dataset)
# Threads meet at the objects of these packages, or they hold caches that no program sees.
_SKIPPED_PACKAGES = frozenset(
    ("threading", "queue", "concurrent", "multiprocessing", "asyncio", "torch", "pydevsync")
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Location(NamedTuple):
    """Where a value was stored.

    Attributes:
        owner: A key for the object that holds it, which is the same in every run.
        name: What a message calls that place.
    """

    owner: object
    name: str


class Snapshot:
    """The state of all that the ``roots`` lead to, which ``restore`` may bring back many times.

    Raises:
        MemoryError: The roots lead to too many objects.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self._restorers: list[restorers.Restorer] = []
        # The objects are kept, so that no other gets the same id during the walk.
        seen: dict[int, object] = {}
        queue = collections.deque((root, 0) for root in roots)
        with _torch_private.without_function_modes():
            while queue:
                value, foreign_depth = queue.popleft()
                if isinstance(value, nn.Module):
                    foreign_depth = 0
                if id(value) in seen or foreign_depth > MAX_FOREIGN_DEPTH:
                    continue
                seen[id(value)] = value
                if len(seen) > MAX_ITEMS:
                    raise MemoryError(f"the model leads to more than {MAX_ITEMS:,} objects")
                if not isinstance(value, _NOT_FOREIGN):
                    foreign_depth += 1
                for child in self._note(value):
                    if type(child) not in _IMMUTABLE_TYPES:
                        queue.append((child, foreign_depth))

    def restore(self) -> dict[Location, object]:
        """Bring the state back, and return the values that had been stored since."""
        stored: dict[Location, object] = {}
        with _torch_private.without_function_modes():
            for index, restorer in enumerate(self._restorers):
                removed = restorer()
                if isinstance(removed, dict):
                    for name, value in removed.items():
                        stored[Location(owner=index, name=str(name))] = value
        return stored

    def _note(self, value: object) -> Iterable[object]:
        """Note the state of one object, and return the objects that it leads to.

        The ``_note_*`` methods do the same for one kind of object each. Most are generators, so the
        state is complete only once the result has been iterated over.
        """
        generator_restorer = restorers.generator_restorer(value)
        if generator_restorer is not None:
            self._restorers.append(generator_restorer)
            return ()
        if isinstance(value, Tensor):
            return self._note_tensor(value)
        if isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= MAX_ARRAY_BYTES:
                self._restorers.append(functools.partial(numpy.copyto, value, value.copy()))
            return ()
        if isinstance(value, types.FunctionType):
            return self._note_function(value)
        if isinstance(value, types.CellType):
            return self._note_cell(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, types.BuiltinMethodType):
            return [value.__self__]
        if isinstance(value, type):
            return _containers_of_class(value)
        if isinstance(value, _SKIPPED_TYPES):
            return ()
        return self._note_object(value)

    def _note_tensor(self, tensor: Tensor) -> Iterable[object]:
        if _torch_private.has_own_dispatch(tensor):
            return ()
        is_known_class = type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter)
        is_dense = is_known_class and _torch_private.has_storage(tensor)
        if is_dense and tensor.is_leaf and not tensor.is_nested:
            self._restorers.append(restorers.tensor_restorer(tensor))
        # An 8-bit layer takes the scales from its weight's attributes in its first call.
        attributes = vars(tensor)
        return [attributes] if attributes else ()

    def _note_function(self, function: types.FunctionType) -> Iterator[object]:
        if function.__closure__ is not None:
            yield from function.__closure__
        yield function.__defaults__
        yield function.__kwdefaults__
        yield vars(function)
        # A library's global variables are its caches and registries, which must keep what they get.
        if _is_user_code(function):
            variables = function.__globals__
            used_names = global_names(function.__code__) & variables.keys()
            noted = {name: variables[name] for name in used_names}
            self._restorers.append(restorers.globals_restorer(variables, noted))
            yield from noted.values()

    def _note_cell(self, cell: types.CellType) -> Iterator[object]:
        # An empty cell equals only another empty one.
        if cell != types.CellType():
            self._restorers.append(restorers.attribute_restorer(cell, "cell_contents", setattr))
            yield cell.cell_contents

    def _note_object(self, value: object) -> Iterator[object]:
        if isinstance(value, dict):
            self._restorers.append(restorers.dict_restorer(value))
            yield from dict.values(value)
        elif isinstance(value, _CONTAINERS):
            if not isinstance(value, tuple):
                self._restorers.append(restorers.collection_restorer(value))
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, nn.Module):
            self._note_attribute(value, "__class__")  # a lazy module changes it in its first call
        elif _package_of(type(value).__module__) in _SKIPPED_PACKAGES:
            return
        elif callable(value):
            yield type(value).__call__
        yield getattr(value, "__dict__", None)
        for name in _filled_slots(value):
            self._note_attribute(value, name)
            yield getattr(value, name)

    def _note_attribute(self, owner: object, name: str) -> None:
        self._restorers.append(restorers.attribute_restorer(owner, name, object.__setattr__))


def global_names(code: types.CodeType) -> set[str]:
    """Return the names that a function's code, and that of the functions in it, may look up."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= global_names(constant)
    return names


def _package_of(module_name: str) -> str:
    package, _, _ = module_name.partition(".")
    return package


def _is_user_code(function: types.FunctionType) -> bool:
    """Return whether a function belongs to the program itself, and not to a library."""
    package = _package_of(function.__globals__.get("__name__", ""))
    is_installed = function.__code__.co_filename.startswith(_LIBRARY_FOLDERS)
    return not is_installed and package not in _SKIPPED_PACKAGES


def _containers_of_class(cls: type) -> Iterator[object]:
    """Yield the containers of one of the program's own classes, where a hook may keep its lists."""
    attributes = vars(cls)
    functions = [value for value in attributes.values() if isinstance(value, types.FunctionType)]
    if all(map(_is_user_code, functions)):
        for name, value in attributes.items():
            if isinstance(value, _CONTAINERS) and not name.startswith("__"):
                yield value


def _filled_slots(value: object) -> list[str]:
    """Return the names of an object's ``__slots__`` that have a value."""
    names = []
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, descriptor in vars(cls).items():
            if isinstance(descriptor, types.MemberDescriptorType) and hasattr(value, name):
                names.append(name)
    return names
