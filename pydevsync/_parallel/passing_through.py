"""Calls the model directly, as a wrapper does when there is no accelerator.

All that is left to do is to take the hints out of the arguments and the output. Under torch's name
the search for them is bounded, so that its cost does not grow with the arguments. torch.compile
traces this module, so it keeps to simple constructs.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pydevsync._batches import hints
from pydevsync._parallel.calls import Args, Kwargs
from pydevsync._tracing import compile_disabled
from pydevsync._tree.kinds import node_type_of

# A longer list holds samples, which are alike, so its two ends stand for the rest.
_MAX_LENGTH = 64
_MAX_DEPTH = 6
_MAX_CONTAINERS = 256  # at each depth


def _children(value: object) -> Sequence[object]:
    """Return the items of a container that the bounded search looks at."""
    if isinstance(value, (list, tuple)):
        return value if len(value) <= _MAX_LENGTH else (value[0], value[-1])
    if isinstance(value, dict):
        return tuple(value.values()) if len(value) <= _MAX_LENGTH else ()
    if torch.compiler.is_compiling():
        return ()
    node_type = node_type_of(type(value))
    if node_type is None:
        return ()
    children, _ = node_type.flatten(value)
    return children[:_MAX_LENGTH]


def _finds_hint(tree: object) -> bool:
    """Return whether a bounded search, which torch.compile can follow, finds a hint."""
    level = [tree]
    for _ in range(_MAX_DEPTH):
        next_level = []
        for value in level[:_MAX_CONTAINERS]:
            if isinstance(value, (hints.Split, hints.Replicated)):
                return True
            for child in _children(value):
                if child is not None and not isinstance(child, (Tensor, str, int, float)):
                    next_level.append(child)
        if not next_level:
            break
        level = next_level
    return False


def _without_hints(tree: object, *, is_thorough: bool) -> object:
    """Return ``tree`` with bare values in place of its hints."""
    if isinstance(tree, Tensor):
        return tree
    if (is_thorough and not torch.compiler.is_compiling()) or _finds_hint(tree):
        return compile_disabled(hints.without_hints)(tree)
    return tree


def call(target: Callable[..., object], args: Args, kwargs: Kwargs, *, is_thorough: bool) -> object:
    """Call ``target`` without the hints in its arguments, and return its output without hints.

    Args:
        is_thorough: Look for hints in every item, however many there are.
    """
    args = tuple(_without_hints(value, is_thorough=is_thorough) for value in args)
    kwargs = {key: _without_hints(value, is_thorough=is_thorough) for key, value in kwargs.items()}
    return _without_hints(target(*args, **kwargs), is_thorough=is_thorough)
