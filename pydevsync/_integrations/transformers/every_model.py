"""Fuses the head of every transformers language model, for a program that is not edited.

It is the classes that are patched, so a model keeps its type, and its pickles do not name us.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from torch import nn

from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.forward import SETTINGS_ATTRIBUTE, Settings, run_forward
from pydevsync._integrations.transformers.models import add_origin, labels_position
from pydevsync._patches import Patch, applied, lasting_stack, wrapped

_MODULE = "transformers.modeling_utils"
_FEATURE = "the fused head of every transformers model"

_lock = threading.Lock()
_seen_classes: set[type] = set()
_class_patches = lasting_stack()


def _forward(
    settings: Settings,
    forward: Callable[..., object],
    model: nn.Module,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    return run_forward(model, settings, functools.partial(forward, model), *args, **kwargs)


def _patch_class(cls: type) -> None:
    """Wrap a class's own ``forward``, once, if it takes labels."""
    if SETTINGS_ATTRIBUTE in vars(cls):  # It is a subclass that patch_transformers has made.
        return
    with _lock:
        if cls in _seen_classes or "forward" not in vars(cls):
            return
        _seen_classes.add(cls)
        position = labels_position(cls)
        if position is not None:
            settings = Settings(position, fuse_head=True, is_unedited=True)
            handler = functools.partial(_forward, settings)
            _class_patches.enter_context(wrapped(cls, "forward", handler))


def _patch_subclasses(cls: type[object]) -> None:
    for subclass in cls.__subclasses__():
        _patch_class(subclass)
        _patch_subclasses(subclass)


def _init(init: Callable[..., None], model: nn.Module, /, *args: object, **kwargs: object) -> None:
    """Initialize a model, after patching its classes, which may have been imported only now."""
    pretrained_model_class = sys.modules[_MODULE].PreTrainedModel
    for cls in type(model).__mro__:
        if issubclass(cls, pretrained_model_class):
            _patch_class(cls)
    init(model, *args, **kwargs)
    add_origin(model)


def _setattr(
    set_attribute: Callable[[nn.Module, str, object], None],
    model: nn.Module,
    name: str,
    value: object,
) -> None:
    if name == "forward" and trainers.is_trl_forward(value):
        trainers.warn_of_trl(model)
    set_attribute(model, name, value)


PATCHES = (
    Patch(
        owner=f"{_MODULE}:PreTrainedModel",
        name="__init__",
        reason="We find each class of model, whose `forward` is then wrapped if it takes labels.",
        feature=_FEATURE,
        value=_init,
    ),
    Patch(
        owner=f"{_MODULE}:PreTrainedModel",
        name="__setattr__",
        reason="We warn when TRL puts its own fused head on a model.",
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
            _seen_classes.clear()
