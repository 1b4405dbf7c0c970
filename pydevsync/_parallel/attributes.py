"""Decides whether a write to a wrapper's attribute is meant for the model that it wraps."""

import functools
import inspect
import types

from torch import nn

from pydevsync._parallel.contents import MODULE_REGISTRIES

# torch's class sets these on each wrapper that has devices.
_TORCHS_ATTRIBUTES = frozenset(("module", "device_ids", "dim", "output_device", "src_device_obj"))


def _wrapper_has(wrapper: nn.Module, name: str) -> bool:
    """Return whether the wrapper has this attribute without asking the model."""
    state = vars(wrapper)
    if name in _TORCHS_ATTRIBUTES or name in state or hasattr(type(wrapper), name):
        return True
    return any(name in state.get(registry, ()) for registry in MODULE_REGISTRIES)


def belongs_to_model(wrapper: nn.Module, name: str) -> bool:
    """Return whether the model has this attribute, and the wrapper has not."""
    model = vars(wrapper).get("_modules", {}).get("module")
    if model is None or name.startswith("__") or _wrapper_has(wrapper, name):
        return False
    return hasattr(model, name)


def _is_being_built(wrapper: nn.Module) -> bool:
    """Return whether the wrapper's ``__init__``, or that of a subclass, is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount > 0:
            name_of_self = code.co_varnames[0]
            if frame.f_locals.get(name_of_self) is wrapper:
                return True
        frame = frame.f_back
    return False


def _calls_wrapper(value: object, wrapper: nn.Module) -> bool:
    """Return whether a value is the wrapper, one of its methods, or a partial with either."""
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
