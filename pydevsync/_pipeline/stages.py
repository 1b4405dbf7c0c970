"""Where a model's weights are, and what that allows a pipeline to gain."""

import collections
from typing import NamedTuple

import torch
from torch import nn

from pydevsync import _torch_private
from pydevsync._parallel.batch_norms import BatchNorms

BATCH_NORM = (
    "batch norm in training would see one micro-batch at a time. Use GroupNorm or LayerNorm, or "
    "put those layers in eval mode."
)
UNSEEN_CHECKPOINT = (
    "this kind of checkpoint would not replay its micro-batch's random numbers. Use "
    "torch.utils.checkpoint.checkpoint, or upgrade pydevsync if you do."
)
_BACKWARD_HOOK = "a module's backward hook would get the gradient of one micro-batch at a time."


class ObjectGraph(NamedTuple):
    """What is read from a model at each call, since the program may have changed it.

    Attributes:
        devices: Its accelerators, in the order of its weights. There are none if it is offloaded.
        refusal: Why it cannot be cut, if that needs no trial.
        state: What a trial holds for: the modes of the modules, and their counts of hooks.
    """

    devices: list[torch.device]
    refusal: str | None
    state: tuple[object, ...]


def accelerators_of(module: nn.Module) -> list[torch.device]:
    """Return the devices of a module's weights but the CPU, or none if some are offloaded."""
    devices = list(dict.fromkeys(parameter.device for parameter in module.parameters()))
    if any(device.type == "meta" for device in devices):
        return []
    return [device for device in devices if device.type != "cpu"]


def survey(model: nn.Module) -> ObjectGraph:
    modules = list(model.modules())
    with _torch_private.without_function_modes():
        devices = accelerators_of(model)
    hooks = sum(map(_torch_private.forward_hook_count, modules))
    in_training = sum(getattr(module, "training", False) for module in modules)
    state = *devices, len(modules), in_training, hooks
    refusal = None
    if BatchNorms(modules).layers:
        refusal = BATCH_NORM
    elif torch.is_grad_enabled() and any(map(_torch_private.has_backward_hooks, modules)):
        refusal = _BACKWARD_HOOK
    elif any(map(_torch_private.has_composable_checkpoint, modules)):
        refusal = UNSEEN_CHECKPOINT
    return ObjectGraph(devices, refusal, state)


def most_gain(model: nn.Module) -> float:
    """Return all the work over that of the busiest device, counted by the weights that multiply.

    A weight that is tied counts at each use, and an embedding only looks its rows up.
    """
    work: collections.Counter[torch.device] = collections.Counter()
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            continue
        for parameter in module.parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1:
                work[parameter.device] += parameter.numel()
    return work.total() / max(work.values()) if work.total() else 1.0
