"""Declares patches of other libraries' attributes, and applies them reversibly.

A :class:`Patch` names an attribute, and says how and why we change it. :func:`applied` keeps a list
of them in place for a block. Most patches put a *handler* in front of a function: each call
``function(*args)`` becomes ``handler(function, *args)``.
"""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import importlib
import inspect
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from pydevsync._errors import DeviceWarning
from pydevsync._import_hook import AfterImport

P = ParamSpec("P")
T = TypeVar("T")

# A handler gets the original function, and then the arguments of the call.
Handler = Callable[..., object]
# Entering it makes one change, and leaving it undoes the change.
PatchContext = contextlib.AbstractContextManager[object]

ADVICE = "Upgrade pydevsync, or use an earlier version of that library."
# We import the modules of these libraries in order to patch them. For others we wait.
_REQUIRED_LIBRARIES = ("torch", "threading")
_ABSENT = object()


def lasting_stack() -> contextlib.ExitStack:
    """Return a stack for patches that may be left in place when the process ends.

    It is never freed. Python would undo the patches then, with half its modules gone, and print
    the errors.
    """
    stack = contextlib.ExitStack()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stack))
    return stack


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute, and restore it afterwards unless somebody else has replaced it since."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    replacement = vars(owner).get(name, _ABSENT)
    try:
        yield
    finally:
        if vars(owner).get(name, _ABSENT) is replacement:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _pass_through(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


@contextlib.contextmanager
def _wrapper_of(
    function: Callable[..., object], handler: Handler
) -> Iterator[Callable[..., object]]:
    """Yield a function that looks like ``function``, and calls ``handler(function, ...)``.

    Another library's patch may go on calling it after the block. It then only calls ``function``.
    """

    def template(*args: object, **kwargs: object) -> object:
        return handler(function, *args, **kwargs)

    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper's
    # globals. torch.compile keeps its graphs by code object, so each wrapper gets its own.
    function_globals = getattr(function, "__globals__", globals())
    own_code = template.__code__.replace()
    wrapper = types.FunctionType(own_code, function_globals, closure=template.__closure__)
    try:
        yield functools.update_wrapper(wrapper, function)
    finally:
        handler = _pass_through  # The wrapper's closure sees this.


@contextlib.contextmanager
def wrapped(owner: object, name: str, handler: Handler) -> Iterator[None]:
    """Send the calls of a module's function, or of a class's method, to ``handler``."""
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    with (
        _wrapper_of(getattr(owner, name), handler) as wrapper,
        replaced(owner, name, staticmethod(wrapper) if is_static else wrapper),
    ):
        yield


def wrapped_in_place(owner: object, name: str, handler: Handler) -> PatchContext:
    """Send the calls of a function to ``handler``, by changing its code and not its identity.

    torch.compile knows the functions of ``torch.cuda`` by identity, so it would mishandle a
    replacement on a machine that has its GPUs. This also reaches names that were imported earlier.
    A built-in function or a closure cannot take our code, so it is :func:`wrapped` instead.
    """
    function = getattr(owner, name)
    if isinstance(function, types.FunctionType) and function.__closure__ is None:
        return _code_replaced(function, handler)
    return wrapped(owner, name, handler)


def _copy_function(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__)
    copy.__defaults__ = function.__defaults__
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    # The function is about to point at its copy, and a link back would make a cycle.
    if not hasattr(function, "__wrapped__"):
        del vars(copy)["__wrapped__"]
    return copy


@contextlib.contextmanager
def _code_replaced(function: types.FunctionType, handler: Handler) -> Iterator[None]:
    """Give ``function`` code that calls ``handler`` with a copy of the original function."""
    original = _copy_function(function)

    # This code will run with the other module's globals, so a default brings all that it needs.
    def template(*args: object, _handle: Handler, **kwargs: object) -> object:
        return _handle(*args, **kwargs)

    keyword_defaults = dict(function.__kwdefaults__ or {})
    keyword_defaults["_handle"] = functools.partial(handler, original)
    our_code = template.__code__.replace(co_name=function.__name__)
    function.__kwdefaults__ = keyword_defaults
    function.__code__ = our_code
    try:
        with replaced(function, "__wrapped__", original):
            yield
    finally:
        # Another library may have kept our code, which from now on only calls the original.
        keyword_defaults["_handle"] = original
        if function.__code__ is our_code:
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__


@contextlib.contextmanager
def wrapped_native_method(cls: type, name: str, handler: Handler) -> Iterator[None]:
    """Do as :func:`wrapped` for a class that is written in C, and so refuses ``setattr``."""
    # vars() gives a read-only view, whose one referent is the class's real dictionary.
    (attributes,) = gc.get_referents(vars(cls))
    original = attributes[name]

    def set_method(method: object) -> None:
        attributes[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))  # Python caches its look-ups.

    with _wrapper_of(original, handler) as wrapper:
        set_method(wrapper)
        try:
            yield
        finally:
            if attributes[name] is wrapper:
                set_method(original)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patch:
    """One attribute of another library that we change, and why. That attribute is its *target*.

    Attributes:
        owner: A module, or a class as ``module:Class``. A module of a library other than torch is
            patched once the program has imported it.
        name: The attribute.
        reason: A sentence that says what the patch is for.
        feature: What the patch is a part of. If a target is missing, no part is applied.
        value: A handler, or whatever else ``method`` takes.
        method: Makes the change, from the owner, the name and the value.
        optional: Whether there is nothing to repair if the target is missing.
        only_if: Says whether the patch applies to this build of torch.
    """

    owner: str
    name: str
    reason: str
    feature: str
    value: object
    method: Callable[[Any, str, Any], PatchContext] = wrapped
    optional: bool = False
    only_if: Callable[[], bool] | None = None

    @property
    def path(self) -> str:
        """The target's dotted name, such as ``torch.nn.SyncBatchNorm.forward``."""
        return f"{self.owner.replace(':', '.')}.{self.name}"

    @property
    def module(self) -> str:
        module_name, _, _ = self.owner.partition(":")
        return module_name

    @property
    def library(self) -> str:
        library_name, _, _ = self.module.partition(".")
        return library_name

    @property
    def applies(self) -> bool:
        return self.only_if is None or self.only_if()

    @property
    def awaits_import(self) -> bool:
        """Whether the target is in an optional library's module that has not been imported yet."""
        return self.library not in _REQUIRED_LIBRARIES and self.module not in sys.modules

    def find_owner(self) -> object | None:
        """Return the module or class, or None if it is missing or lacks the attribute."""
        module_name, _, class_name = self.owner.partition(":")
        try:
            module = importlib.import_module(module_name)
        except ImportError:
            return None
        owner = getattr(module, class_name, None) if class_name else module
        if owner is None or not hasattr(owner, self.name):
            return None
        return owner

    def describe_missing(self) -> str:
        """Return the sentences that say that the target is missing, and what follows."""
        version = getattr(sys.modules[self.library], "__version__", "here")
        return f"{self.library} {version} has no {self.path}. This disables {self.feature}."


def missing_targets(patches: Iterable[Patch]) -> list[Patch]:
    """Return the patches that disable their features, since their targets are missing."""
    required = [patch for patch in patches if not patch.optional and not patch.awaits_import]
    return [patch for patch in required if patch.applies and patch.find_owner() is None]


def _apply_feature(stack: contextlib.ExitStack, patches: Sequence[Patch]) -> None:
    """Apply all the patches of one feature, or none, once all their modules have been imported."""
    for patch in patches:
        if patch.awaits_import:
            hook = AfterImport(patch.module, lambda _: _apply_feature(stack, patches))
            stack.callback(hook.cancel)
            return
    missing = missing_targets(patches)
    if missing:
        message = f"pydevsync: {missing[0].describe_missing()} {ADVICE}"
        warnings.warn(message, DeviceWarning, stacklevel=1)
        return
    for patch in patches:
        owner = patch.find_owner()
        if owner is not None:
            stack.enter_context(patch.method(owner, patch.name, patch.value))


@contextlib.contextmanager
def applied(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply the patches for the block. A feature that lacks a target is left out, and warns."""
    patches_by_feature: dict[str, list[Patch]] = {}
    for patch in patches:
        if patch.applies:
            patches_by_feature.setdefault(patch.feature, []).append(patch)
    with contextlib.ExitStack() as stack:
        for feature_patches in patches_by_feature.values():
            _apply_feature(stack, feature_patches)
        yield


class SharedPatches:
    """Patches that several threads may need at once."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self._lock = threading.Lock()
        self._user_count = 0
        self._stack = lasting_stack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the patches in place until the last thread that needs them has left this block."""
        with self._lock:
            if self._user_count == 0:
                self._stack.enter_context(applied(self._patches))
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                # Python ends a block that was never left at exit, with half its modules gone.
                if self._user_count == 0 and not sys.is_finalizing():
                    self._stack.close()
