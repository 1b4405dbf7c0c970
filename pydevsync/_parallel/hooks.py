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
from typing import Literal

import torch
from torch import Tensor, nn

from pydevsync._batches.undo import global_names
from pydevsync._parallel.contents import (
    ATOMS,
    CONTAINERS,
    OPAQUE_TYPES,
    contents_of,
    hook_containers,
)
from pydevsync._parallel.snapshot import GlobalVariable, Snapshot

# How many references are followed from a hook.
_MAX_DEPTH = 6
# Of a longer container only the length is watched.
_MAX_LENGTH = 256
_STORING_OPCODES = frozenset(("STORE_SUBSCR", "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"))
_STORING_METHODS = frozenset(("append", "extend", "insert", "update", "setdefault", "__setitem__"))


class _HookState:
    """A snapshot of all that some hooks can write to, without going through the model's modules."""

    def __init__(self, hooks: Sequence[object], module_ids: set[int]) -> None:
        self._objects: list[object] = []
        self._long_containers: list[Sized] = []
        global_variables = []
        seen_ids: set[int] = set()
        queue = collections.deque((hook, 0) for hook in hooks)
        while queue:
            value, depth = queue.popleft()
            if id(value) in seen_ids or id(value) in module_ids or depth > _MAX_DEPTH:
                continue
            if type(value) in ATOMS or isinstance(value, (str, Tensor, *OPAQUE_TYPES)):
                continue
            seen_ids.add(id(value))
            if isinstance(value, CONTAINERS) and len(value) > _MAX_LENGTH:
                self._long_containers.append(value)
                continue
            self._objects.append(value)
            children = list(contents_of(value))
            if isinstance(value, types.FunctionType):
                names = global_names(value.__code__)
                global_variables += [GlobalVariable(value.__globals__, name) for name in names]
                children += _global_values(value, names)
            queue.extend((child, depth + 1) for child in children)
        self._snapshot = Snapshot(self._objects, global_variables)
        self._lengths = list(map(len, self._long_containers))

    def is_current(self) -> bool:
        if not self._snapshot.is_current():
            return False
        return list(map(len, self._long_containers)) == self._lengths

    def has_dict_by_device(self, devices: Sequence[torch.device]) -> bool:
        """Return whether a dict has an entry for each device, as in a hook made for replicas."""
        device_names = set(map(str, devices))
        if len(device_names) < 2:
            return False
        for value in self._objects:
            if isinstance(value, dict):
                key_names = {str(key) for key in value if isinstance(key, (str, torch.device))}
                if device_names <= key_names:
                    return True
        return False


def _global_values(function: types.FunctionType, names: set[str]) -> Iterator[object]:
    """Yield the values of these globals of a function, but no function of another Python module."""
    for name in names:
        value = function.__globals__.get(name)
        if not isinstance(value, types.FunctionType) or value.__globals__ is function.__globals__:
            yield value


def _code_of(hook: object) -> types.CodeType | None:
    """Return the code that a call of the hook runs, or None if it is not written in Python."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    hook = getattr(hook, "__wrapped__", hook)
    if not isinstance(hook, (types.FunctionType, types.MethodType)):
        hook = type(hook).__call__
    return getattr(hook, "__code__", None)


def _may_store(hook: object) -> bool:
    """Return whether a hook's own code assigns to anything but its local variables."""
    code = _code_of(hook)
    if code is None:
        return False
    if _STORING_METHODS.intersection(code.co_names):
        return True
    return any(instruction.opname in _STORING_OPCODES for instruction in dis.get_instructions(code))


def _hooks_by_path(
    model: nn.Module, direction: Literal["forward", "backward"]
) -> dict[str, list[object]]:
    """Return the hooks and pre-hooks of each module that has some, by the module's path."""
    hooks_by_path: dict[str, list[object]] = {}
    for path, module in model.named_modules(prefix="module"):
        for name, hooks in hook_containers(module).items():
            if isinstance(hooks, dict) and hooks and name.startswith(f"_{direction}_"):
                hooks_by_path.setdefault(path, []).extend(hooks.values())
    return hooks_by_path


class HookWatch:
    """Watches the hooks that a model has now, over any number of steps.

    Args:
        reported_paths: Those of the modules whose hooks are known to record. New ones are added.
    """

    def __init__(self, model: nn.Module, reported_paths: set[str]) -> None:
        self._reported_paths = reported_paths
        self._module_ids = set(map(id, model.modules()))
        self._forward_hooks = _hooks_by_path(model, "forward")
        # Most steps need only the state of all hooks. Those by path say which one has changed it.
        self._state_of_all: _HookState | None = None
        self._states_by_path: dict[str, _HookState] = {}
        # A backward hook runs when the step is over, so only its code can tell.
        self._paths_storing_in_backward = [
            path
            for path, hooks in _hooks_by_path(model, "backward").items()
            if any(map(_may_store, hooks))
        ]

    def before_step(self) -> None:
        """Take new snapshots of what the forward hooks can reach, if that has changed."""
        if self._state_of_all is not None and self._state_of_all.is_current():
            return
        self._states_by_path = {}
        watched_hooks = []
        for path, hooks in self._forward_hooks.items():
            if path not in self._reported_paths:
                self._states_by_path[path] = _HookState(hooks, self._module_ids)
                watched_hooks += hooks
        self._state_of_all = _HookState(watched_hooks, self._module_ids)

    def after_step(self, devices: Sequence[torch.device]) -> list[str]:
        """Return the paths of the modules whose hooks have turned out to record."""
        paths = list(self._paths_storing_in_backward) if torch.is_grad_enabled() else []
        if self._state_of_all is not None and not self._state_of_all.is_current():
            for path, state in self._states_by_path.items():
                if not state.is_current() and not state.has_dict_by_device(devices):
                    paths.append(path)
            self._states_by_path = {}
            self._state_of_all = None
        new_paths = [path for path in dict.fromkeys(paths) if path not in self._reported_paths]
        self._reported_paths.update(new_paths)
        return new_paths


def warning_for(paths: Sequence[str]) -> str:
    """Return the warning for the hooks of these modules."""
    others = f" (and on {len(paths) - 1} more)" if len(paths) > 1 else ""
    return (
        f"a hook on {paths[0]}{others} records what it sees, but it is called once for each chunk, "
        "in any order, and never sees the whole batch. Return the value from forward, or run the "
        "model itself (.module) while the hook is needed."
    )
