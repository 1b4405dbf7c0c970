"""Replaces attributes of other libraries, reversibly."""

import contextlib
import ctypes
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

Patch = contextlib.AbstractContextManager[object]
# It gets the function that it stands in front of, and then that function's arguments.
Handler = Callable[..., Any]

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _wrap(function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """Return a function that calls ``handler(function, ...)``, and passes for ``function``."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(function, *args, **kwargs)

    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper's
    # globals. torch.compile keeps its graphs by code object, so each wrapper gets its own.
    names = getattr(function, "__globals__", globals())
    copy = types.FunctionType(wrapper.__code__.replace(), names, closure=wrapper.__closure__)
    return functools.update_wrapper(copy, function)


def wrapped(owner: Any, name: str, handler: Handler) -> Patch:
    """Send the calls of a module's function, or of a class's method, to ``handler``."""
    return replaced(owner, name, _wrap(getattr(owner, name), handler))


def wrapped_in_place(owner: Any, name: str, handler: Handler) -> Patch:
    """Send the calls of a function to ``handler``, by changing its code and not its identity.

    torch.compile knows the functions of ``torch.cuda`` by identity, so it would mishandle a
    replacement on a machine that has its GPUs. This also reaches names that were imported earlier.
    """
    function = getattr(owner, name)
    if isinstance(function, types.FunctionType) and function.__closure__ is None:
        return _code_replaced(function, handler)
    return wrapped(owner, name, handler)


@contextlib.contextmanager
def _code_replaced(function: types.FunctionType, handler: Handler) -> Iterator[None]:
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__ = function.__defaults__
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    if not hasattr(function, "__wrapped__"):
        del vars(original)["__wrapped__"]

    # This code will run with the other module's globals, so a default brings all that it needs.
    def forward(*args: Any, _handle: Any, **kwargs: Any) -> Any:
        return _handle(*args, **kwargs)

    defaults = {**(function.__kwdefaults__ or {}), "_handle": functools.partial(handler, original)}
    function.__kwdefaults__ = defaults
    function.__code__ = forward.__code__.replace(co_name=function.__name__)
    try:
        with replaced(function, "__wrapped__", original):
            yield
    finally:
        function.__code__ = original.__code__
        function.__kwdefaults__ = original.__kwdefaults__


@contextlib.contextmanager
def wrapped_native_method(cls: type, name: str, handler: Handler) -> Iterator[None]:
    """Do as :func:`wrapped` for a class that is written in C, and so refuses ``setattr``."""
    (attributes,) = gc.get_referents(vars(cls))
    original = attributes[name]

    def put(method: object) -> None:
        attributes[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))

    put(_wrap(original, handler))
    try:
        yield
    finally:
        put(original)
