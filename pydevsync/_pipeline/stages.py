"""What a model shows without being run: its devices, what rules a pipeline out, and the gain.

A *stage* is the part of the model that is on one device.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from pydevsync import _torch_private
from pydevsync._parallel.batch_norms import BatchNorms

# Each reason follows the words "runs uncut, since" in a warning.
BATCH_NORM_REASON = (
    "batch norm in training would see one micro-batch at a time. Use GroupNorm or LayerNorm, or "
    "put those layers in eval mode."
)
UNPATCHED_CHECKPOINT_REASON = (
    "this kind of checkpoint would not replay its micro-batch's random numbers. Use "
    "torch.utils.checkpoint.checkpoint, or upgrade pydevsync if you do."
)
_BACKWARD_HOOK_REASON = (
    "a module's backward hook would get the gradient of one micro-batch at a time."
)


class ModelSummary(NamedTuple):
    """What is read from a model at each call, since the program may have changed it.

    Attributes:
        devices: Its accelerators, in the order of its weights. There are none if it is offloaded.
        uncut_reason: Why it must run uncut, if that needs no check.
        state: What must stay the same for a check to hold: the devices, and the counts of modules,
            of those in training mode, and of forward hooks.
    """

    devices: list[torch.device]
    uncut_reason: str | None
    state: tuple[object, ...]


def summarize(model: nn.Module) -> ModelSummary:
    modules = list(model.modules())
    with _torch_private.without_function_modes():
        devices = accelerators_of(model)
    hook_count = sum(map(_torch_private.forward_hook_count, modules))
    in_training = [module for module in modules if getattr(module, "training", False)]
    state = *devices, len(modules), len(in_training), hook_count
    return ModelSummary(devices, _find_uncut_reason(modules), state)


def _find_uncut_reason(modules: Sequence[nn.Module]) -> str | None:
    if BatchNorms(modules).layers:
        return BATCH_NORM_REASON
    if torch.is_grad_enabled() and any(map(_torch_private.has_backward_hooks, modules)):
        return _BACKWARD_HOOK_REASON
    if any(map(_torch_private.has_composable_checkpoint, modules)):
        return UNPATCHED_CHECKPOINT_REASON
    return None


def accelerators_of(module: nn.Module) -> list[torch.device]:
    """Return the devices of a module's weights but the CPU, or none if some are offloaded."""
    devices = list(dict.fromkeys(parameter.device for parameter in module.parameters()))
    if any(device.type == "meta" for device in devices):
        return []
    return [device for device in devices if device.type != "cpu"]


def max_speedup(model: nn.Module) -> float:
    """Return the most that a pipeline could speed a model up: all work over the busiest device's.

    Work is counted by the weights that multiply. A weight that is tied counts at each use, and an
    embedding only looks its rows up.
    """
    work: collections.Counter[torch.device] = collections.Counter()
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            continue
        for parameter in module.parameters(recurse=False):
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1:
                work[parameter.device] += parameter.numel()
    if work.total() == 0:
        return 1.0
    return work.total() / max(work.values())
