"""Declares patches of other libraries' attributes, and applies them reversibly."""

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
from typing import Any

from pydevsync._errors import DeviceWarning
from pydevsync._import_hook import AfterImport

# It gets the function that it stands in front of, and then that function's arguments.
Handler = Callable[..., Any]
Change = contextlib.AbstractContextManager[object]

ADVICE = "Upgrade pydevsync, or use an earlier version of that library."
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
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Set an attribute, and restore it afterwards unless somebody else has replaced it since."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    ours = vars(owner).get(name, _ABSENT)
    try:
        yield
    finally:
        if vars(owner).get(name, _ABSENT) is ours:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextlib.contextmanager
def _wrapper_of(function: Callable[..., Any], handler: Handler) -> Iterator[Callable[..., Any]]:
    """Yield a function that calls ``handler(function, ...)``, and passes for ``function``.

    Another library's patch may go on calling it after the block. It then only calls ``function``.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(function, *args, **kwargs)

    # TorchScript reads the wrapped function's source, but looks its names up in the wrapper's
    # globals. torch.compile keeps its graphs by code object, so each wrapper gets its own.
    names = getattr(function, "__globals__", globals())
    copy = types.FunctionType(wrapper.__code__.replace(), names, closure=wrapper.__closure__)
    try:
        yield functools.update_wrapper(copy, function)
    finally:
        handler = _call


@contextlib.contextmanager
def wrapped(owner: Any, name: str, handler: Handler) -> Iterator[None]:
    """Send the calls of a module's function, or of a class's method, to ``handler``."""
    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    with (
        _wrapper_of(getattr(owner, name), handler) as wrapper,
        replaced(owner, name, staticmethod(wrapper) if is_static else wrapper),
    ):
        yield


def wrapped_in_place(owner: Any, name: str, handler: Handler) -> Change:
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
    code = forward.__code__.replace(co_name=function.__name__)
    function.__kwdefaults__ = defaults
    function.__code__ = code
    try:
        with replaced(function, "__wrapped__", original):
            yield
    finally:
        defaults["_handle"] = original
        if function.__code__ is code:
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

    with _wrapper_of(original, handler) as wrapper:
        put(wrapper)
        try:
            yield
        finally:
            if attributes[name] is wrapper:
                put(original)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patch:
    """One attribute of another library that we change, and why.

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
    method: Callable[[Any, str, Any], Change] = wrapped
    optional: bool = False
    only_if: Callable[[], bool] | None = None

    @property
    def path(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"

    @property
    def module(self) -> str:
        return self.owner.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    @property
    def applies(self) -> bool:
        return self.only_if is None or self.only_if()

    @property
    def awaits_import(self) -> bool:
        return self.library not in ("torch", "threading") and self.module not in sys.modules

    def find_owner(self) -> Any:
        """Return the module or class, or None if it is missing or lacks the attribute."""
        try:
            owner: Any = importlib.import_module(self.module)
        except ImportError:
            return None
        class_name = self.owner.partition(":")[2]
        if class_name:
            owner = getattr(owner, class_name, None)
        if owner is None or not hasattr(owner, self.name):
            return None
        return owner

    def describe_missing(self) -> str:
        """Return the sentences that say that the target is missing, and what follows."""
        version = getattr(sys.modules[self.library], "__version__", "here")
        return f"{self.library} {version} has no {self.path}. This disables {self.feature}."


def missing_targets(patches: Iterable[Patch]) -> list[Patch]:
    """Return the patches that disable their features, since their targets are missing."""
    needed = [patch for patch in patches if not patch.optional and not patch.awaits_import]
    return [patch for patch in needed if patch.applies and patch.find_owner() is None]


def _apply_feature(stack: contextlib.ExitStack, patches: Sequence[Patch]) -> None:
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
    features: dict[str, list[Patch]] = {}
    for patch in patches:
        if patch.applies:
            features.setdefault(patch.feature, []).append(patch)
    with contextlib.ExitStack() as stack:
        for parts in features.values():
            _apply_feature(stack, parts)
        yield


class SharedPatches:
    """Patches that several threads may need at once."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self._lock = threading.Lock()
        self._users = 0
        self._applied = lasting_stack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keep the patches in place until the last thread that needs them has left this block."""
        with self._lock:
            if not self._users:
                self._applied.enter_context(applied(self._patches))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                # Python ends a block that was never left at exit, with half its modules gone.
                if not self._users and not sys.is_finalizing():
                    self._applied.close()
