"""Finds the hooks that record what they see, since each call of one sees a single chunk.

A hook that only changes a value is right on any chunk, and one that returns what it collects with
the output, as those of transformers do, is merged with it. Neither leaves anything behind. So a
forward hook is judged by whether a step changes what it can reach outside the model.
"""

import collections
import dis
import functools
import types
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._batches.undo import global_names
from pydevsync._parallel.snapshot import Snapshot
from pydevsync._parallel.survey import (
    ATOMS,
    CONTAINERS,
    OPAQUE,
    ObjectGraph,
    contents_of,
    hook_containers,
)

_MAX_DEPTH = 6
# Of a longer container only the length is watched.
_MAX_LENGTH = 256
_STORES = frozenset(("STORE_SUBSCR", "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"))
_STORING_METHODS = frozenset(("append", "extend", "insert", "update", "setdefault", "__setitem__"))


class _Reach:
    """What some hooks can write to, without going through the modules whose ids are ``own``."""

    def __init__(self, hooks: Sequence[object], own: set[int]) -> None:
        self._objects: list[Any] = []
        self._long: list[Sized] = []
        global_variables = []
        seen: set[int] = set()
        waiting = collections.deque((hook, 0) for hook in hooks)
        while waiting:
            value, depth = waiting.popleft()
            if id(value) in seen or id(value) in own or depth > _MAX_DEPTH:
                continue
            if type(value) in ATOMS or isinstance(value, (str, Tensor, *OPAQUE)):
                continue
            seen.add(id(value))
            if isinstance(value, CONTAINERS) and len(value) > _MAX_LENGTH:
                self._long.append(value)
                continue
            self._objects.append(value)
            children = list(contents_of(value))
            if isinstance(value, types.FunctionType):
                names = global_names(value.__code__)
                global_variables += [(value.__globals__, name) for name in names]
                children += _own_globals(value, names)
            waiting.extend((child, depth + 1) for child in children)
        self._snapshot = Snapshot(self._objects, global_variables)
        self._lengths = list(map(len, self._long))

    def is_current(self) -> bool:
        return self._snapshot.is_current() and list(map(len, self._long)) == self._lengths

    def is_kept_by_device(self, devices: Sequence[torch.device]) -> bool:
        """Return whether a dict has an entry for each device, as in a hook made for replicas."""
        names = set(map(str, devices))
        for value in self._objects:
            if isinstance(value, dict) and len(names) > 1:
                keys = [key for key in value if isinstance(key, (str, torch.device))]
                if names <= set(map(str, keys)):
                    return True
        return False


def _own_globals(function: types.FunctionType, names: set[str]) -> Iterator[object]:
    """Yield the global variables that a function names, but no function of another module."""
    for name in names:
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _function_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    hook = getattr(hook, "__wrapped__", hook)
    if isinstance(hook, (types.FunctionType, types.MethodType)):
        return hook
    return type(hook).__call__


def _has_store(hook: object) -> bool:
    code = getattr(_function_of(hook), "__code__", None)
    if code is None:
        return False
    if _STORING_METHODS.intersection(code.co_names):
        return True
    return any(instruction.opname in _STORES for instruction in dis.get_instructions(code))


def _hooks(model: nn.Module, direction: str) -> dict[str, list[object]]:
    """Return the "forward" or "backward" hooks of each module that has some, by its path."""
    found: dict[str, list[object]] = {}
    for path, module in model.named_modules(prefix="module"):
        for name, hooks in hook_containers(module).items():
            if isinstance(hooks, dict) and hooks and name.startswith(f"_{direction}_"):
                found.setdefault(path, []).extend(hooks.values())
    return found


class HookWatch:
    """Watches the hooks of one survey of a model.

    Args:
        reported: The paths of the modules whose hooks are known to record. New ones are added.
    """

    def __init__(self, survey: ObjectGraph, reported: set[str]) -> None:
        self.survey = survey
        self._reported = reported
        self._own = set(map(id, survey.root.modules()))
        self._forward_hooks = _hooks(survey.root, "forward")
        self._reaches: dict[str, _Reach] = {}
        self._reach_of_all: _Reach | None = None
        # A backward hook runs when the step is over, so only its code can tell.
        self._storing_in_backward = [
            path
            for path, hooks in _hooks(survey.root, "backward").items()
            if any(map(_has_store, hooks))
        ]

    def before_step(self) -> None:
        if self._reach_of_all is not None and self._reach_of_all.is_current():
            return
        watched = {
            path: hooks for path, hooks in self._forward_hooks.items() if path not in self._reported
        }
        self._reaches = {path: _Reach(hooks, self._own) for path, hooks in watched.items()}
        self._reach_of_all = _Reach(
            [hook for hooks in watched.values() for hook in hooks], self._own
        )

    def after_step(self, devices: Sequence[torch.device]) -> list[str]:
        """Return the paths of the modules whose hooks have turned out to record."""
        paths = list(self._storing_in_backward) if torch.is_grad_enabled() else []
        if self._reach_of_all is not None and not self._reach_of_all.is_current():
            for path, reach in self._reaches.items():
                if not reach.is_current() and not reach.is_kept_by_device(devices):
                    paths.append(path)
            self._reaches = {}
            self._reach_of_all = None
        paths = [path for path in dict.fromkeys(paths) if path not in self._reported]
        self._reported.update(paths)
        return paths


def describe(paths: Sequence[str]) -> str:
    """Return the warning for the hooks of these modules."""
    others = f" (and on {len(paths) - 1} more)" if len(paths) > 1 else ""
    return (
        f"a hook on {paths[0]}{others} records what it sees, but it is called once for each chunk, "
        "in any order, and never sees the whole batch. Return the value from forward, or run the "
        "model itself (.module) while the hook is needed."
    )
