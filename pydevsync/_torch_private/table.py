"""The table of torch's private names: how one is declared, looked up and found missing."""

import dataclasses
import enum
import functools
import importlib
import types
import warnings
from collections.abc import Callable
from typing import NoReturn, TypeVar

import torch

from pydevsync._errors import DeviceWarning

_Function = TypeVar("_Function", bound=Callable[..., object])

ADVICE = "Upgrade pydevsync, or use an earlier torch."


class Feature(enum.Enum):
    """What a missing name may disable, in the words of its message."""

    ALIGNMENT = "the alignment of operands"
    DATA_LOADERS = "the repair of DataLoader workers"
    DATA_PARALLEL = "DataParallel"
    DDP_LIFETIME = "the repair of a DDP wrapper that is freed early"
    INPLACE_LOSS = "the loss's reuse of the logits' memory"
    NCCL_RULES = "gloo in the place of NCCL"
    OUTPUT_GRADIENTS = "the gradient of one output of DataParallel by another"
    PIPELINE = "enable_pipeline"
    PLANNING = "plan_device_map"
    SCRIPT_REPLICAS = "the replication of TorchScript modules"
    TRIAL = "the check of DataParallel's first call"
    TRANSFORMERS = "patch_transformers"
    VIRTUAL_DEVICES = "the simulation of devices"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of the table: the names that serve one purpose.

    Attributes:
        paths: The dotted names, from ``torch`` on. After a ``()`` comes a name of an instance.
        function: The function that uses them, or None for a name that is needed as a string.

    The other fields are the arguments of :func:`uses`.
    """

    paths: tuple[str, ...]
    purpose: str
    function: Callable[..., object] | None = None
    fallback: Callable[..., object] | None = None
    effect: str = ""
    disables: tuple[Feature, ...] = ()
    is_alias: bool = False
    only_if: Callable[[], bool] | None = None

    @property
    def consequence(self) -> str:
        """A sentence that says what happens if a name is missing."""
        if self.effect:
            return self.effect
        return f"This disables {' and '.join(feature.value for feature in self.disables)}."

    def missing(self) -> list[str]:
        """Return those of the names that this torch is known to lack."""
        return [path for path in self.paths if not exists(path)]


TABLE: list[Entry] = []
# Names of instances that a call has failed to find.
_found_missing: set[str] = set()


def _is_of_instance(path: str) -> bool:
    return "()" in path


def _last_name(path: str) -> str:
    return path.rpartition(".")[2]


def _find(path: str) -> object:
    """Return the object at a dotted path, and import the modules on the way."""
    value: object = torch
    for name in path.split(".")[1:]:
        if isinstance(value, types.ModuleType) and not hasattr(value, name):
            importlib.import_module(f"{value.__name__}.{name}")
        value = getattr(value, name)
    return value


def exists(path: str) -> bool:
    """Return whether torch has a name. An instance is taken to have it until a call fails."""
    if _is_of_instance(path):
        return path not in _found_missing
    try:
        _find(path)
    except (AttributeError, ImportError):
        return False
    return True


def always(value: object) -> Callable[..., object]:
    """Return a fallback that gives one answer, whatever it is asked."""
    return lambda *args, **kwargs: value


def _as_tuple(disables: Feature | tuple[Feature, ...]) -> tuple[Feature, ...]:
    return (disables,) if isinstance(disables, Feature) else disables


def uses(
    *paths: str,
    fallback: Callable[..., object] | None = None,
    effect: str = "",
    disables: Feature | tuple[Feature, ...] = (),
    is_alias: bool = False,
    only_if: Callable[[], bool] | None = None,
) -> Callable[[_Function], _Function]:
    """Enter a function into the table, with the private names that it uses.

    Args:
        fallback: Takes the function's place if a name is missing. ``effect`` says what changes.
        disables: The features that cannot do without the function, if it has no fallback.
        is_alias: Callers get torch's own object in place of the function, which only calls it.
        only_if: Says whether this build of torch should have the names.
    """

    def enter(function: _Function) -> _Function:
        docstring = function.__doc__ or ""  # python -OO removes it
        entry = Entry(
            paths,
            purpose=docstring.partition("\n")[0],
            function=function,
            fallback=fallback,
            effect=effect,
            disables=_as_tuple(disables),
            is_alias=is_alias,
            only_if=only_if,
        )
        TABLE.append(entry)
        return function

    return enter


def attribute_name(
    path: str,
    purpose: str,
    *,
    effect: str = "",
    disables: Feature | tuple[Feature, ...] = (),
    only_if: Callable[[], bool] | None = None,
) -> str:
    """Enter a name that is needed as a string, to patch or compare, and return its last part."""
    entry = Entry((path,), purpose, effect=effect, disables=_as_tuple(disables), only_if=only_if)
    TABLE.append(entry)
    return _last_name(path)


def describe_missing(entry: Entry) -> str:
    """Return the sentences that say which names are missing, and what follows."""
    return f"torch {torch.__version__} has no {' or '.join(entry.missing())}. {entry.consequence}"


def _message_with_advice(entry: Entry) -> str:
    return f"pydevsync: {describe_missing(entry)} {ADVICE}"


def _substitute(entry: Entry) -> Callable[..., object]:
    """Return what takes the place of a function whose names are missing."""
    if entry.fallback is not None:
        return entry.fallback
    message = _message_with_advice(entry)

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(message)

    return refuse


def _with_instance_check(entry: Entry, function: Callable[..., object]) -> Callable[..., object]:
    """Wrap a function so that its substitute is called if an instance lacks one of the names."""
    paths = {_last_name(path): path for path in entry.paths if _is_of_instance(path)}
    if not paths:
        return function

    def checked(*args: object, **kwargs: object) -> object:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            if error.name not in paths:
                raise
            _found_missing.add(paths[error.name])
        return _substitute(entry)(*args, **kwargs)

    return checked


def resolve(declared: object) -> object:
    """Return what callers get, on this torch, for something that a topic's file declares."""
    for entry in TABLE:
        if entry.function is None or entry.function is not declared:
            continue
        if entry.missing():
            return _substitute(entry)
        if entry.is_alias:
            return _find(entry.paths[0])
        return _with_instance_check(entry, entry.function)
    return declared


@functools.cache
def supports(feature: Feature) -> bool:
    """Return whether torch has all the names that a feature needs, and warn once if it has not."""
    for entry in TABLE:
        if feature in entry.disables and entry.missing():
            warnings.warn(_message_with_advice(entry), DeviceWarning, stacklevel=2)
            return False
    return True


def incomplete_entries() -> list[Entry]:
    """Return the entries with a name that this build of torch should have, but has not."""
    expected = [entry for entry in TABLE if entry.only_if is None or entry.only_if()]
    return [entry for entry in expected if entry.missing()]
