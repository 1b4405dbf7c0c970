"""One call of a model whose loss, and perhaps whose head, are ours."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.gathering import patch_gather
from pydevsync._integrations.transformers.head import Head
from pydevsync._integrations.transformers.interception import active, intercepting
from pydevsync._integrations.transformers.label_count import start_count
from pydevsync._integrations.transformers.notices import warn_of_logits, warn_once
from pydevsync._loss.lazy.tensor import LazyTensor, map_operands, with_lazy_moves
from pydevsync._loss.lazy.traced import TracedLogits


class Settings(NamedTuple):
    """How a model has been patched.

    Attributes:
        labels_at: The position of ``labels`` among the arguments of its forward.
        is_unedited: Whether the program was written without us. It may read the logits of any
            step, and is not told of calls that we leave alone.
    """

    labels_at: int
    fuse_head: bool
    skip_ignored: bool | None = None
    is_unedited: bool = False


def _with_values(output: Any, change: Callable[[Any], Any]) -> Any:
    """Return an output with each of its values changed. A mapping drops those that become None."""
    if not isinstance(output, Mapping):
        return map_operands(change, output)
    changed = {key: map_operands(change, value) for key, value in output.items()}
    if all(changed[key] is value for key, value in output.items()):
        return output
    return type(output)(**{key: value for key, value in changed.items() if value is not None})


def _logits_in(output: Any) -> Any:
    """Return the logits in the output of a call with labels, or None."""
    if isinstance(output, Mapping):
        return output.get("logits")
    return output[1] if isinstance(output, tuple) and len(output) > 1 else None


def _without_logits(output: Any) -> Any:
    logits = _logits_in(output)

    def dropped(value: Any) -> Any:
        return None if value is logits or isinstance(value, (LazyTensor, TracedLogits)) else value

    return _with_values(output, dropped)


def _with_lazy_logits(output: Any, model: Any, head: Head) -> Any:
    def as_tensor(value: Any) -> Any:
        # Only a part of the model has been compiled, or there would be no such value.
        return value.build(head.lazy_logits) if isinstance(value, TracedLogits) else value

    if _torch_private.is_replica(model):
        patch_gather()
    return _with_values(output, as_tensor)


def _without_needless_copy(output: Any, model: Any) -> Any:
    """Spare the logits accelerate's move to the first device, if Trainer is to discard them."""
    hook = vars(model).get("_hf_hook")
    if _torch_private.is_traced() or not getattr(hook, "io_same_device", False):
        return output
    logits = _logits_in(output)
    if not memory.is_materialized(logits) or not trainers.trainer_discards_logits():
        return output
    return _with_values(output, lambda value: with_lazy_moves(value) if value is logits else value)


def run_forward(
    model: Any, settings: Settings, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return ``inner(*args, **kwargs)``, which is the forward pass of ``model``."""
    if active():
        return inner(*args, **kwargs)
    if kwargs.get(trainers.TRL_KEYWORD):
        trainers.announce_trl(model)
        return inner(*args, **kwargs)
    position = settings.labels_at
    labels: Tensor | None = args[position] if position < len(args) else kwargs.get("labels")
    is_training = model.training and torch.is_grad_enabled()
    returns_logits = settings.is_unedited or not is_training or labels is None
    # A tracer cannot be handed logits that are built later.
    fuses = settings.fuse_head and not (returns_logits and _torch_private.is_traced())
    if labels is None and is_training and not settings.fuse_head:
        warn_once(model, "got no labels in a training step, so the patch has no effect.")
    # Trainer withholds the labels if it smooths them, in an evaluation too.
    if labels is None and not (fuses and (is_training or trainers.trainer_discards_logits())):
        return inner(*args, **kwargs)

    head = Head(model, are_returned=returns_logits) if fuses else None
    if settings.is_unedited and (head is None or not head.layers):
        return inner(*args, **kwargs)
    label_count = start_count(labels, settings.skip_ignored) if fuses else None
    with intercepting() as interception:
        interception.head = head
        interception.skip_ignored = settings.skip_ignored
        interception.label_count = label_count
        output = inner(*args, **kwargs)
    if labels is not None and not interception.took_loss and not settings.is_unedited:
        warn_once(model, "took no cross-entropy for these labels, so the patch has no effect.")
    if head is None:
        return _without_needless_copy(output, model)
    if not head.was_used:
        warn_of_logits(model, "it does not call a linear layer for them")
    output = _with_lazy_logits(output, model, head) if returns_logits else _without_logits(output)
    # An unedited loop usually holds a training step's output until the next one.
    head.release(is_built_before_step=not (settings.is_unedited and is_training))
    return output
