"""Runs one call of a patched model, and decides what becomes of its logits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.gathering import patch_gather
from pydevsync._integrations.transformers.head import Head
from pydevsync._integrations.transformers.interception import current_interception, intercepting
from pydevsync._integrations.transformers.label_count import start_count
from pydevsync._integrations.transformers.notices import warn_of_logits, warn_once
from pydevsync._loss.lazy.tensor import LazyTensor, map_operands, with_lazy_moves
from pydevsync._loss.lazy.traced import TracedLogits

# A class that patch_transformers has made keeps its Settings under this name.
SETTINGS_ATTRIBUTE = "_pydevsync_settings"


class Settings(NamedTuple):
    """How a model has been patched.

    Attributes:
        labels_position: The position of ``labels`` among the arguments of its forward.
        fuse_head: The option of ``patch_transformers``, as ``skip_ignored`` is.
        is_unedited: Whether the program was written without us. It may read the logits of any
            step, and is not told of calls that we leave alone.
    """

    labels_position: int
    fuse_head: bool
    skip_ignored: bool | None = None
    is_unedited: bool = False


def run_forward(
    model: nn.Module,
    settings: Settings,
    inner: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Return ``inner(*args, **kwargs)``, which is the forward pass of ``model``, with our loss."""
    if current_interception():  # An outer model, or an outer wrapper of this one, is patched too.
        return inner(*args, **kwargs)
    if kwargs.get(trainers.TRL_KEYWORD):
        trainers.warn_of_trl(model)
        return inner(*args, **kwargs)

    position = settings.labels_position
    labels = args[position] if position < len(args) else kwargs.get("labels")
    is_training = model.training and torch.is_grad_enabled()
    returns_logits = settings.is_unedited or not is_training or labels is None
    # A tracer cannot be handed logits that are built later.
    fuses_head = settings.fuse_head and not (returns_logits and _torch_private.is_traced())
    if labels is None:
        if is_training and not settings.fuse_head:
            warn_once(model, "got no labels in a training step, so the patch has no effect.")
        if not fuses_head:
            return inner(*args, **kwargs)
        # Lazy logits help only if the caller takes a loss of them. Trainer does so when it smooths
        # the labels, in an evaluation too.
        if not is_training and not trainers.trainer_discards_logits():
            return inner(*args, **kwargs)

    head = Head(model, returns_logits=returns_logits) if fuses_head else None
    if settings.is_unedited and (head is None or not head.layers):
        return inner(*args, **kwargs)
    label_count = start_count(labels, settings.skip_ignored) if fuses_head else None
    with intercepting() as interception:
        interception.head = head
        interception.skip_ignored = settings.skip_ignored
        interception.label_count = label_count
        output = inner(*args, **kwargs)

    if labels is not None and not interception.took_loss and not settings.is_unedited:
        warn_once(model, "took no cross-entropy for these labels, so the patch has no effect.")
    if head is None:
        return _defer_needless_move(output, model)
    if not head.was_used:
        warn_of_logits(model, "it does not call a linear layer for them")
    output = _keep_logits_lazy(output, model, head) if returns_logits else _drop_logits(output)
    # An unedited loop usually holds a training step's output until the next one.
    head.release(is_built_before_step=not (settings.is_unedited and is_training))
    return output


def _map_output(function: Callable[[object], object], output: Any) -> object:
    """Apply a function to each value of a model's output. A mapping drops the Nones."""
    if not isinstance(output, Mapping):
        return map_operands(function, output)
    mapped = {key: map_operands(function, value) for key, value in output.items()}
    if all(mapped[key] is value for key, value in output.items()):
        return output
    return type(output)(**{key: value for key, value in mapped.items() if value is not None})


def _find_logits(output: object) -> Any:
    """Return the logits in the output of a call with labels, or None."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple) and len(output) > 1:
        return output[1]  # The loss comes first.
    return None


def _drop_logits(output: object) -> object:
    """Return the output with None for its logits, and for any other value that is unbuilt."""
    logits = _find_logits(output)

    def drop(value: object) -> object:
        if value is logits or isinstance(value, (LazyTensor, TracedLogits)):
            return None
        return value

    return _map_output(drop, output)


def _keep_logits_lazy(output: object, model: nn.Module, head: Head) -> object:
    """Return the output in a form that the caller can take, with its logits still unbuilt."""

    def as_tensor(value: object) -> object:
        # Only a part of the model has been compiled, or there would be no such value.
        return value.build(head.make_lazy_logits) if isinstance(value, TracedLogits) else value

    if _torch_private.is_replica(model):
        patch_gather()
    return _map_output(as_tensor, output)


def _defer_needless_move(output: object, model: nn.Module) -> object:
    """Spare the logits accelerate's move to the first device, if Trainer is to discard them."""
    accelerate_hook = vars(model).get("_hf_hook")
    if _torch_private.is_traced() or not getattr(accelerate_hook, "io_same_device", False):
        return output
    logits = _find_logits(output)
    if not memory.is_materialized(logits) or not trainers.trainer_discards_logits():
        return output
    lazy_logits = with_lazy_moves(logits)
    return _map_output(lambda value: lazy_logits if value is logits else value, output)
