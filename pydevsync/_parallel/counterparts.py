"""Walks a model and one of its replicas side by side, to find where they hold different things."""

import collections
import functools
import types
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pydevsync._parallel.contents import (
    MODULE_REGISTRIES,
    OPAQUE_TYPES,
    can_copy,
    cell_value,
    hook_containers,
    state_of,
)

# It stands for the value at a path that only the other side has.
ABSENT = object()
_LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.Size, Tensor, *OPAQUE_TYPES)


class Pair(NamedTuple):
    """What the model and a replica hold at one path. Either may be ``ABSENT``."""

    path: str
    original: object
    copy: object


def _key_name(key: object, device: torch.device) -> str:
    """Return a dict's key as it is written in a path.

    The keys by which two replicas name their own devices get the same name.
    """
    if isinstance(key, (torch.device, str)) and str(key) == str(device):
        return "device"
    if isinstance(key, tuple):
        return ", ".join(_key_name(part, device) for part in key)
    if isinstance(key, (type(None), int, float, str, torch.dtype, torch.device)):
        return repr(key)
    return f"<{type(key).__name__}>"


def _module_children(module: nn.Module) -> dict[str, object]:
    """Return what a module holds. Submodules and tensors are named as in a state dict."""
    if isinstance(module, torch.jit.ScriptModule):
        named: list[tuple[str, object]] = [
            *module.named_children(),
            *module.named_buffers(recurse=False),
            *module.named_parameters(recurse=False),
        ]
        return {f".{name}": value for name, value in named}
    children = {}
    hooks = hook_containers(module)
    for name, value in vars(module).items():
        # Such a dict, like ``_forward_hooks_with_kwargs``, has the numbers of hooks for its keys.
        # Those differ between replicas that each add their own.
        is_hook_options = "_hooks_" in name
        if name in MODULE_REGISTRIES:
            children.update({f".{key}": child for key, child in value.items()})
        elif name in hooks and isinstance(value, dict):
            children.update({f".{name}[{key}]": hook for key, hook in value.items()})
        elif not is_hook_options:
            children[f".{name}"] = value
    return children


def _children(value: object, device: torch.device) -> dict[str, object] | None:
    """Return what ``value`` holds, by the suffix that each adds to a path, or None for a leaf."""
    if value is ABSENT or isinstance(value, _LEAVES):
        return None
    if isinstance(value, nn.Module):
        return _module_children(value)
    if isinstance(value, dict):
        return {f"[{_key_name(key, device)}]": item for key, item in dict.items(value)}
    if isinstance(value, (list, tuple, collections.deque)):
        return {f"[{index}]": item for index, item in enumerate(value)}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        variables = {f".{name}": cell_value(cell) for name, cell in cells}
        return variables | {".__defaults__": value.__defaults__}
    if isinstance(value, functools.partial):
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, types.MethodType):
        return {".__self__": value.__self__}
    if isinstance(value, weakref.ref) or not can_copy(value):
        return None
    return {f".{name}": item for name, item in state_of(value).items()}


def walk_pairs(
    model: nn.Module,
    replica: nn.Module,
    *,
    model_device: torch.device,
    replica_device: torch.device,
    with_integers: bool,
) -> Iterator[Pair]:
    """Yield the leaves that the two do not share, and whatever only one of them has.

    Args:
        with_integers: Also yield an integer that is one object in both.
    """
    seen_ids: set[int] = set()
    queue = collections.deque([Pair("module", model, replica)])
    while queue:
        pair = queue.popleft()
        if id(pair.copy) in seen_ids:
            continue
        originals = _children(pair.original, model_device)
        copies = _children(pair.copy, replica_device)
        if copies is not None or isinstance(pair.copy, Tensor):
            seen_ids.add(id(pair.copy))
        if originals is None or copies is None:
            yield pair
            continue
        for suffix in originals | copies:
            original = originals.get(suffix, ABSENT)
            copy = copies.get(suffix, ABSENT)
            if original is not copy or (with_integers and type(copy) is int):
                queue.append(Pair(pair.path + suffix, original, copy))
