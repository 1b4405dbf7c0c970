"""The table of torch's private names: how one is declared, looked up and found missing."""

import dataclasses
import enum
import functools
import importlib
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from pydevsync._errors import DeviceWarning

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
    """One row of the table: the names that serve one purpose."""

    paths: tuple[str, ...]
    purpose: str
    function: Callable[..., Any] | None = None
    fallback: Callable[..., Any] | None = None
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


def _find(path: str) -> Any:
    """Return the object at a dotted path, and import the modules on the way."""
    found: Any = torch
    for name in path.split(".")[1:]:
        if isinstance(found, types.ModuleType) and not hasattr(found, name):
            importlib.import_module(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def exists(path: str) -> bool:
    """Return whether torch has a name. That of an instance has it until a call shows otherwise."""
    if "()" in path:
        return path not in _found_missing
    try:
        _find(path)
    except (AttributeError, ImportError):
        return False
    return True


def always(value: object) -> Callable[..., Any]:
    """Return a fallback that gives one answer, whatever it is asked."""
    return lambda *args, **kwargs: value


def _features(disables: Feature | tuple[Feature, ...]) -> tuple[Feature, ...]:
    return (disables,) if isinstance(disables, Feature) else disables


def uses(
    *paths: str,
    fallback: Callable[..., Any] | None = None,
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
        entry = Entry(
            paths,
            purpose=(function.__doc__ or "").partition("\n")[0],
            function=function,
            fallback=fallback,
            effect=effect,
            disables=_features(disables),
            is_alias=is_alias,
            only_if=only_if,
        )
        TABLE.append(entry)
        return function

    return enter


def attribute_name(
    path: str, purpose: str, *, effect: str = "", disables: Feature | tuple[Feature, ...] = ()
) -> str:
    """Enter a name that is needed as a string, to patch or compare, and return its last part."""
    TABLE.append(Entry((path,), purpose, effect=effect, disables=_features(disables)))
    return path.rpartition(".")[2]


def describe_missing(entry: Entry) -> str:
    """Return the sentences that say which names are missing, and what follows."""
    return f"torch {torch.__version__} has no {' or '.join(entry.missing())}. {entry.consequence}"


ADVICE = "Upgrade pydevsync, or use an earlier torch."


def _substitute(entry: Entry) -> Callable[..., Any]:
    """Return what takes the place of a function whose names are missing."""
    if entry.fallback is not None:
        return entry.fallback
    message = f"pydevsync: {describe_missing(entry)} {ADVICE}"

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(message)

    return refuse


def _watching_instances(entry: Entry, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``function``, with a turn to its substitute if an instance lacks one of the names."""
    paths = {path.rpartition(".")[2]: path for path in entry.paths if "()" in path}
    if not paths:
        return function

    def watched(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            if error.name not in paths:
                raise
            _found_missing.add(paths[error.name])
        return _substitute(entry)(*args, **kwargs)

    return watched


def resolve(declared: object) -> object:
    """Return what callers get, on this torch, for something that a topic's file declares."""
    for entry in TABLE:
        if entry.function is None or entry.function is not declared:
            continue
        if entry.missing():
            return _substitute(entry)
        if entry.is_alias:
            return _find(entry.paths[0])
        return _watching_instances(entry, entry.function)
    return declared


@functools.cache
def supports(feature: Feature) -> bool:
    """Return whether torch has all the names that a feature needs, and warn once if it has not."""
    for entry in TABLE:
        if feature in entry.disables and entry.missing():
            message = f"pydevsync: {describe_missing(entry)} {ADVICE}"
            warnings.warn(message, DeviceWarning, stacklevel=2)
            return False
    return True


def incomplete_entries() -> list[Entry]:
    """Return the entries with a name that this build of torch should have, but has not."""
    expected = [entry for entry in TABLE if entry.only_if is None or entry.only_if()]
    return [entry for entry in expected if entry.missing()]
