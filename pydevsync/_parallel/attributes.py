"""Decides whether a write to a wrapper's attribute is meant for the model that it wraps."""

import functools
import inspect
import types

from torch import nn

# torch's class sets these on each wrapper that has devices.
_TORCHS_ATTRIBUTES = frozenset(("module", "device_ids", "dim", "output_device", "src_device_obj"))
_REGISTRIES = ("_modules", "_parameters", "_buffers")


def has_own(wrapper: nn.Module, name: str) -> bool:
    """Return whether the wrapper has this attribute without asking the model."""
    state = vars(wrapper)
    if name in _TORCHS_ATTRIBUTES or name in state or hasattr(type(wrapper), name):
        return True
    return any(name in state.get(registry, ()) for registry in _REGISTRIES)


def belongs_to_model(wrapper: nn.Module, name: str) -> bool:
    """Return whether the model has this attribute, and the wrapper has not."""
    model = vars(wrapper).get("_modules", {}).get("module")
    if model is None or name.startswith("__") or has_own(wrapper, name):
        return False
    return hasattr(model, name)


def _is_being_built(wrapper: nn.Module) -> bool:
    """Return whether the wrapper's ``__init__``, or that of a subclass, is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_constructor = code.co_name == "__init__" and code.co_argcount > 0
        if is_constructor and frame.f_locals.get(code.co_varnames[0]) is wrapper:
            return True
        frame = frame.f_back
    return False


def _calls_wrapper(value: object, wrapper: nn.Module) -> bool:
    if isinstance(value, functools.partial):
        return any(_calls_wrapper(part, wrapper) for part in (value.func, *value.args))
    return value is wrapper or (isinstance(value, types.MethodType) and value.__self__ is wrapper)


def is_meant_for_model(wrapper: nn.Module, name: str, value: object) -> bool:
    """Return whether a write that names an attribute of the model is meant to change the model.

    It is not if a subclass is setting up its own state, if the value is a method of the wrapper
    that the model would then call in a circle, or if the model's attribute is read-only.
    """
    if not belongs_to_model(wrapper, name):
        return False
    descriptor = getattr(type(wrapper.module), name, None)
    if isinstance(descriptor, property) and descriptor.fset is None:
        return False
    return not _calls_wrapper(value, wrapper) and not _is_being_built(wrapper)
