"""Notices when any of a set of objects comes to hold something else."""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any

from pydevsync._parallel.survey import CONTAINERS, cell_value
from pydevsync._tree.kinds import attributes_of

_PLAIN_CONTAINERS = frozenset((*CONTAINERS, collections.OrderedDict, collections.defaultdict))
_FUNCTION_PARTS = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")


def _has_attributes(value: object) -> bool:
    if type(value) in _PLAIN_CONTAINERS or isinstance(value, types.MethodType):
        return False
    return hasattr(value, "__dict__")


def _has_only_names(holder: dict[Any, Any]) -> bool:
    return {str}.issuperset(map(type, holder))


class Snapshot:
    """Records what some objects hold, by identity.

    Comparing runs in C, at a few microseconds a module.

    Args:
        global_variables: More to watch, each as the dict of a module's globals and a name.
    """

    def __init__(
        self, objects: Sequence[Any], global_variables: Iterable[tuple[Any, str]] = ()
    ) -> None:
        self._globals = list(global_variables)
        self._cells = [value for value in objects if isinstance(value, types.CellType)]
        self._functions = [value for value in objects if isinstance(value, types.FunctionType)]
        self._instances = list(filter(_has_attributes, objects))
        self._slotted = [value for value in objects if getattr(type(value), "__slots__", None)]

        holders = [v for v in objects if isinstance(v, (dict, list, set, collections.deque))]
        holders += [value.keywords for value in objects if isinstance(value, functools.partial)]
        holders += [value.__kwdefaults__ for value in self._functions if value.__kwdefaults__]
        holders += map(vars, self._instances)
        self._empty = [holder for holder in holders if not len(holder)]
        self._full = [holder for holder in holders if len(holder)]
        self._dicts = [holder for holder in self._full if isinstance(holder, dict)]
        self._lengths = list(map(len, self._full))
        # Names may be compared by equality, which is several times as fast as by identity.
        self._named = [holder for holder in self._dicts if _has_only_names(holder)]
        self._names = list(itertools.chain.from_iterable(self._named))
        named = set(map(id, self._named))
        self._unnamed = [holder for holder in self._full if id(holder) not in named]
        self._items = list(self._read())

    def positions_of(self, ids: Container[int]) -> dict[int, int]:
        """Map each position at which one of these objects is recorded to its id."""
        return {position: id(item) for position, item in enumerate(self._items) if id(item) in ids}

    def expect(self, positions: Iterable[int], values: Iterable[object]) -> None:
        """Accept other values at some positions, and let go of those that were recorded there."""
        items = self._items
        for position, value in zip(positions, values, strict=False):
            items[position] = value

    def _read(self) -> Iterable[object]:
        return itertools.chain(
            itertools.chain.from_iterable(self._unnamed),
            itertools.chain.from_iterable(map(dict.values, self._dicts)),
            map(type, self._instances),
            map(vars, self._instances),
            map(cell_value, self._cells),
            itertools.chain.from_iterable(map(_FUNCTION_PARTS, self._functions)),
            (item for value in self._slotted for item in attributes_of(value).values()),
            itertools.starmap(dict.get, self._globals),
        )

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and list(map(len, self._full)) == self._lengths
            and list(itertools.chain.from_iterable(self._named)) == self._names
            and all(map(operator.is_, self._read(), self._items))
        )
