"""Finds the parts of a transformers model, without importing transformers."""

import inspect
from typing import Any

from torch import nn

_LOSS_NAMES = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
_ORIGIN = "_fused_head_origin"


def models_in(module: nn.Module) -> list[Any]:
    """Return the outermost transformers models, inside any wrappers."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        return [module]
    return [model for child in module.children() for model in models_in(child)]


def forwards_of(cls: type) -> list[Any]:
    """Return a class's forward functions. Its own comes first, and may only call a base class's."""
    return [
        inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)
    ]


def labels_at(cls: type) -> int | None:
    """Return the position of ``labels`` among the arguments of ``forward``."""
    for forward in forwards_of(cls):
        names = list(inspect.signature(forward).parameters)
        if "labels" in names:
            return names.index("labels") - 1
    return None


def takes_a_loss(model: nn.Module) -> bool:
    """Return whether a model takes labels, and its code names a cross-entropy."""
    names: set[str] = set()
    for cls in set(map(type, model.modules())):
        for forward in forwards_of(cls):
            if hasattr(forward, "__code__"):
                names.update(forward.__code__.co_names)
    return labels_at(type(model)) is not None and not _LOSS_NAMES.isdisjoint(names)


def head_layers(model: Any) -> list[nn.Linear]:
    """Return the linear layers that make a model's logits.

    There are several if the head has LoRA adapters, or if PEFT keeps a trainable copy of it.
    """
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        return []
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    return [layer for layer in layers if layer.out_features == layers[-1].out_features]


def give_origin(model: nn.Module) -> None:
    """Give a model an object that its replicas will share, and that a deep copy will not."""
    vars(model).setdefault(_ORIGIN, object())


def origin_of(model: nn.Module) -> object:
    """Return the object of ``give_origin``, or None."""
    return vars(model).get(_ORIGIN)


def remove_origin(model: nn.Module) -> None:
    vars(model).pop(_ORIGIN, None)
