"""Calls a model that runs as it is, at a cost that does not grow with its arguments."""

from typing import Any

import torch
from torch import Tensor

from pydevsync._batches import hints
from pydevsync._tracing import eager
from pydevsync._tree.kinds import node_type_of

# A longer list holds samples, which are alike, so its two ends stand for the rest.
_MAX_LENGTH = 64
_MAX_DEPTH = 6
_MAX_CONTAINERS = 256


def _children(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return value if len(value) <= _MAX_LENGTH else (value[0], value[-1])
    if isinstance(value, dict):
        return tuple(value.values()) if len(value) <= _MAX_LENGTH else ()
    if torch.compiler.is_compiling():
        return ()
    kind = node_type_of(type(value))
    return () if kind is None else kind.flatten(value)[0][:_MAX_LENGTH]


def _shows_hint(tree: object) -> bool:
    """Return whether a bounded search, which torch.compile can follow, finds a hint."""
    level = [tree]
    for _ in range(_MAX_DEPTH):
        below = []
        for value in level[:_MAX_CONTAINERS]:
            if isinstance(value, (hints.Split, hints.Replicated)):
                return True
            for child in _children(value):
                if child is not None and not isinstance(child, (Tensor, str, int, float)):
                    below.append(child)
        if not below:
            break
        level = below
    return False


def without_hints(tree: Any, *, is_thorough: bool) -> Any:
    """Return ``tree`` with bare values in place of its hints.

    Args:
        is_thorough: Look at every item, however many there are.
    """
    if isinstance(tree, Tensor):
        return tree
    if (is_thorough and not torch.compiler.is_compiling()) or _shows_hint(tree):
        return eager(hints.without_hints)(tree)
    return tree


def call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_thorough: bool) -> Any:
    """Call ``target``. It gets no hints, and returns none."""
    args = tuple(without_hints(value, is_thorough=is_thorough) for value in args)
    kwargs = {key: without_hints(value, is_thorough=is_thorough) for key, value in kwargs.items()}
    return without_hints(target(*args, **kwargs), is_thorough=is_thorough)
