"""Fuses the head of every transformers language model, for a program that is not edited.

It is the classes that are patched, so a model keeps its type, and its pickles do not name us.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.forward import Settings, run_forward
from pydevsync._integrations.transformers.models import give_origin, labels_at
from pydevsync._patches import Patch, applied, lasting_stack, wrapped

_MODULE = "transformers.modeling_utils"
_FEATURE = "the fused head of every transformers model"

_lock = threading.Lock()
_patched_classes: set[type] = set()
_class_patches = lasting_stack()


def _forward(
    settings: Settings, forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return run_forward(model, settings, functools.partial(forward, model), *args, **kwargs)


def _patch_class(cls: type) -> None:
    with _lock:
        if cls in _patched_classes or "forward" not in vars(cls):
            return
        _patched_classes.add(cls)
        position = labels_at(cls)
        if position is not None:
            settings = Settings(position, fuse_head=True, is_unedited=True)
            handler = functools.partial(_forward, settings)
            _class_patches.enter_context(wrapped(cls, "forward", handler))


def _patch_subclasses(cls: type[object]) -> None:
    for subclass in cls.__subclasses__():
        if "_pydevsync_settings" not in vars(subclass):
            _patch_class(subclass)
        _patch_subclasses(subclass)


def _init(init: Callable[..., None], model: Any, /, *args: Any, **kwargs: Any) -> None:
    base = sys.modules[_MODULE].PreTrainedModel
    for cls in type(model).__mro__:
        if issubclass(cls, base) and "_pydevsync_settings" not in vars(cls):
            _patch_class(cls)
    init(model, *args, **kwargs)
    give_origin(model)


def _setattr(set_attribute: Callable[..., None], model: Any, name: str, value: Any) -> None:
    if name == "forward" and trainers.is_trls_forward(value):
        trainers.announce_trl(model)
    set_attribute(model, name, value)


PATCHES = (
    Patch(
        owner=f"{_MODULE}:PreTrainedModel",
        name="__init__",
        reason="It finds each class of model, whose `forward` is then wrapped if it takes labels.",
        feature=_FEATURE,
        value=_init,
    ),
    Patch(
        owner=f"{_MODULE}:PreTrainedModel",
        name="__setattr__",
        reason="It notices when TRL puts its own fused head on a model.",
        feature=_FEATURE,
        value=_setattr,
    ),
)


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Fuse the heads of all models in the block, also of those that were made before it."""
    try:
        with applied(PATCHES):
            if _MODULE in sys.modules:
                _patch_subclasses(sys.modules[_MODULE].PreTrainedModel)
            yield
    finally:
        with _lock:
            _class_patches.close()
            _patched_classes.clear()
