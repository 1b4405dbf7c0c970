"""Finds the parts of a transformers model, without importing transformers."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

# A ``forward`` whose code has one of these names is taken to compute a cross-entropy.
_LOSS_NAMES = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
# A model's *origin* is a token that its replicas share, and that a deep copy does not. It shows
# that the lazy logits of several replicas come from equal weights, and so can be concatenated.
_ORIGIN_ATTRIBUTE = "_fused_head_origin"


def find_models(module: nn.Module) -> list[nn.Module]:
    """Return the outermost transformers models, inside any wrappers."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        return [module]
    return [model for child in module.children() for model in find_models(child)]


def forwards_of(cls: type) -> list[Callable[..., object]]:
    """Return the ``forward`` of a class and of each base class, without their decorators.

    The class's own comes first, and may do no more than call a base class's.
    """
    return [
        inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)
    ]


def labels_position(cls: type) -> int | None:
    """Return the position of ``labels`` among the arguments of ``forward``, or None."""
    for forward in forwards_of(cls):
        parameter_names = list(inspect.signature(forward).parameters)
        if "labels" in parameter_names:
            return parameter_names.index("labels") - 1  # Callers do not pass ``self``.
    return None


def takes_cross_entropy(model: nn.Module) -> bool:
    """Return whether a model takes labels, and its code names a cross-entropy."""
    names_in_code: set[str] = set()
    for cls in set(map(type, model.modules())):
        for forward in forwards_of(cls):
            if hasattr(forward, "__code__"):
                names_in_code.update(forward.__code__.co_names)
    takes_labels = labels_position(type(model)) is not None
    return takes_labels and not _LOSS_NAMES.isdisjoint(names_in_code)


def head_module(model: Any) -> Any:
    """Return the module that a transformers model names as its head, or None if it has none."""
    return model.get_output_embeddings()


def head_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that make a model's logits.

    There are several if the head has LoRA adapters, or if PEFT keeps a trainable copy of it.
    """
    head = head_module(model)
    if not isinstance(head, nn.Module):
        return []
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    # The last layer has one output for each class. An inner one, such as LoRA's A, does not.
    return [layer for layer in layers if layer.out_features == layers[-1].out_features]


def add_origin(model: nn.Module) -> None:
    """Give a model its origin, unless it has one."""
    vars(model).setdefault(_ORIGIN_ATTRIBUTE, object())


def origin_of(model: nn.Module) -> object:
    """Return a model's origin, or None."""
    return vars(model).get(_ORIGIN_ATTRIBUTE)


def remove_origin(model: nn.Module) -> None:
    vars(model).pop(_ORIGIN_ATTRIBUTE, None)
