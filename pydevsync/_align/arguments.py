"""Reads and replaces one argument of a call, whether it was given by position or by keyword."""

from collections.abc import Callable
from typing import Any

# What a function mode is given: any function of torch, and whatever the program passed to it.
TorchFunction = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def get_argument(args: Args, kwargs: Kwargs, position: int, *names: str) -> Any:
    """Return the argument that has this position or one of these names, or None."""
    if len(args) > position:
        return args[position]
    for name in names:
        if name in kwargs:
            return kwargs[name]
    return None


def replace_argument(
    args: Args, kwargs: Kwargs, position: int, name: str, value: object
) -> tuple[Args, Kwargs]:
    """Return new arguments, with ``value`` for the one that has this position or this name."""
    if len(args) > position:
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, name: value}
