"""Notices when any of a set of objects comes to hold something else."""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from pydevsync._parallel.contents import CONTAINERS, MUTABLE_CONTAINERS, cell_value
from pydevsync._tree.kinds import attributes_of

_BUILTIN_CONTAINERS = frozenset((*CONTAINERS, collections.OrderedDict, collections.defaultdict))
_code_and_defaults = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


class GlobalVariable(NamedTuple):
    """A variable of a Python module, which need not exist yet."""

    namespace: dict[str, object]  # such as a function's ``__globals__``
    name: str


def _has_attributes(value: object) -> bool:
    if type(value) in _BUILTIN_CONTAINERS or isinstance(value, types.MethodType):
        return False
    return hasattr(value, "__dict__")


def _has_only_string_keys(container: Iterable[object]) -> bool:
    return {str}.issuperset(map(type, container))


class Snapshot:
    """A record of what some objects hold directly, by identity.

    It is compared at every step. So the objects are sorted by type here, and the comparison is made
    of ``map`` and ``itertools``, which run in C at a few microseconds a module.

    Args:
        global_variables: More to watch.
    """

    def __init__(
        self, objects: Sequence[object], global_variables: Iterable[GlobalVariable] = ()
    ) -> None:
        self._global_variables = list(global_variables)
        self._cells = [value for value in objects if isinstance(value, types.CellType)]
        self._functions = [value for value in objects if isinstance(value, types.FunctionType)]
        self._with_attributes = list(filter(_has_attributes, objects))
        self._with_slots = [value for value in objects if getattr(type(value), "__slots__", None)]

        containers: list[Collection[object]] = [
            value for value in objects if isinstance(value, MUTABLE_CONTAINERS)
        ]
        containers += [value.keywords for value in objects if isinstance(value, functools.partial)]
        containers += [value.__kwdefaults__ for value in self._functions if value.__kwdefaults__]
        containers += map(vars, self._with_attributes)
        self._empty = [container for container in containers if len(container) == 0]
        self._nonempty = [container for container in containers if len(container) > 0]
        self._lengths = list(map(len, self._nonempty))
        self._dicts = [container for container in self._nonempty if isinstance(container, dict)]

        # Strings may be compared by equality, which is several times as fast as by identity.
        self._keyed_by_string = list(filter(_has_only_string_keys, self._dicts))
        self._string_keys = list(itertools.chain.from_iterable(self._keyed_by_string))
        keyed_by_string_ids = set(map(id, self._keyed_by_string))
        self._other_containers = [
            container for container in self._nonempty if id(container) not in keyed_by_string_ids
        ]
        self._items = list(self._read_items())

    def is_current(self) -> bool:
        """Return whether every object still holds what it did."""
        return (
            not any(self._empty)
            and list(map(len, self._nonempty)) == self._lengths
            and list(itertools.chain.from_iterable(self._keyed_by_string)) == self._string_keys
            and all(map(operator.is_, self._read_items(), self._items))
        )

    def positions_of(self, ids: Container[int]) -> dict[int, int]:
        """Map each position at which an object with one of these ids is recorded to that id."""
        return {position: id(item) for position, item in enumerate(self._items) if id(item) in ids}

    def expect(self, positions: Iterable[int], values: Iterable[object]) -> None:
        """Accept other values at some positions, and let go of those that were recorded there."""
        items = self._items
        for position, value in zip(positions, values, strict=False):
            items[position] = value

    def _read_items(self) -> Iterable[object]:
        """Return all that is compared by identity, always in the same order."""
        return itertools.chain(
            itertools.chain.from_iterable(self._other_containers),  # of a dict, the keys
            itertools.chain.from_iterable(map(dict.values, self._dicts)),
            map(type, self._with_attributes),
            map(vars, self._with_attributes),
            map(cell_value, self._cells),
            itertools.chain.from_iterable(map(_code_and_defaults, self._functions)),
            (item for value in self._with_slots for item in attributes_of(value).values()),
            itertools.starmap(dict.get, self._global_variables),
        )
