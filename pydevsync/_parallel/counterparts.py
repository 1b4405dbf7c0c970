"""Walks a model and one of its replicas side by side, to find where they hold different things."""

import collections
import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pydevsync._parallel.survey import OPAQUE, can_copy, cell_value, hook_containers, state_of

ABSENT = object()
_LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.Size, Tensor, *OPAQUE)
# A module's children and tensors are named as its attributes, as in a state dict.
_REGISTRIES = ("_modules", "_parameters", "_buffers")
# Their keys are the numbers of hooks, which differ between replicas that each add their own.
_HOOK_OPTIONS = "_hooks_"


class Pair(NamedTuple):
    """What the model and a replica hold at one path. Either may be ``ABSENT``."""

    path: str
    original: Any
    copy: Any


def _key_name(key: object, device: torch.device) -> str:
    """Return a name that is the same for the keys by which two replicas name their own devices."""
    if isinstance(key, (torch.device, str)) and str(key) == str(device):
        return "device"
    if isinstance(key, tuple):
        return ", ".join(_key_name(part, device) for part in key)
    if isinstance(key, (type(None), int, float, str, torch.dtype, torch.device)):
        return repr(key)
    return f"<{type(key).__name__}>"


def _module_parts(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, torch.jit.ScriptModule):
        named: list[tuple[str, Any]] = [*module.named_children(), *module.named_buffers("", False)]
        named += module.named_parameters("", False)
        return {f".{name}": item for name, item in named}
    parts = {}
    hooks = hook_containers(module)
    for name, item in vars(module).items():
        if name in _REGISTRIES:
            parts.update({f".{key}": child for key, child in item.items()})
        elif name in hooks and isinstance(item, dict):
            parts.update({f".{name}[{key}]": hook for key, hook in item.items()})
        elif _HOOK_OPTIONS not in name:
            parts[f".{name}"] = item
    return parts


def _parts(value: Any, device: torch.device) -> dict[str, Any] | None:
    """Return what ``value`` holds, by the step in a path that leads there, or None for a leaf."""
    if value is ABSENT or isinstance(value, _LEAVES):
        return None
    if isinstance(value, nn.Module):
        return _module_parts(value)
    if isinstance(value, dict):
        return {f"[{_key_name(key, device)}]": item for key, item in dict.items(value)}
    if isinstance(value, (list, tuple, collections.deque)):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts = {f".{name}": cell_value(cell) for name, cell in cells}
        return parts | {".__defaults__": value.__defaults__}
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {".__self__": value.__self__}
    if isinstance(value, weakref.ref) or not can_copy(value):
        return None
    return {f".{name}": item for name, item in state_of(value).items()}


def pairs(
    model: nn.Module,
    replica: nn.Module,
    *,
    devices: tuple[torch.device, torch.device],
    with_integers: bool,
) -> Iterator[Pair]:
    """Yield the leaves that the two do not share, and whatever only one of them has.

    Args:
        devices: That of the model, and that of the replica.
        with_integers: Also yield an integer that is one object in both.
    """
    seen: set[int] = set()
    waiting = collections.deque([Pair("module", model, replica)])
    while waiting:
        pair = waiting.popleft()
        if id(pair.copy) in seen:
            continue
        originals = _parts(pair.original, devices[0])
        copies = _parts(pair.copy, devices[1])
        if copies is not None or isinstance(pair.copy, Tensor):
            seen.add(id(pair.copy))
        if originals is None or copies is None:
            yield pair
            continue
        for step in originals | copies:
            original = originals.get(step, ABSENT)
            copy = copies.get(step, ABSENT)
            if original is not copy or (with_integers and type(copy) is int):
                waiting.append(Pair(pair.path + step, original, copy))
