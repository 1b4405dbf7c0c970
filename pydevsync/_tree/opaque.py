"""Warns of an opaque leaf: an object that holds tensors, but is not opened as a container."""

import sys
import types
import warnings
import weakref

import torch

from pydevsync._errors import DeviceWarning, describe

# For each class, the functions that have warned of it.
_warned: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


def has_warned(caller: str, leaf: object) -> bool:
    """Return whether a function has already warned of a leaf of this class."""
    return caller in _warned.get(type(leaf), ())


def _stacklevel_of_user() -> int:
    """Return the ``stacklevel`` at which the caller's warning names code outside the package."""
    frame: types.FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("pydevsync."):
        frame = frame.f_back
        level += 1
    return level


def warn(caller: str, path: str, leaf: object, tensor: torch.Tensor, outcome: str) -> None:
    """Say that a leaf holds a tensor, what became of it, and how to have it handled.

    Args:
        caller: The public function that the warning names.
        path: Where the leaf is in its tree.
        outcome: What became of the leaf, such as ``"was not cast"``.
    """
    name = type(leaf).__name__
    if isinstance(leaf, torch.nn.Module):
        fix = "Call the module's own to(), or pass its state_dict()."
    else:
        fix = f"To have it opened, call pydevsync.register_tree_type({name}, flatten, unflatten)."
    message = f"{caller}: {path} is a {name} that holds {describe(tensor)}, and {outcome}. {fix}"
    warnings.warn(message, DeviceWarning, stacklevel=_stacklevel_of_user())
    _warned.setdefault(type(leaf), set()).add(caller)
