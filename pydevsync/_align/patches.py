"""Carries alignment to where a function mode does not reach.

That is the backward pass, custom autograd functions, checkpoints, and what optimizers, GradScaler
and transformers' Trainer do about devices outside any operation. These patches are in place only
while some thread aligns, and do nothing on the other threads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align import attention
from pydevsync._align.mode import aligning, current_policy, is_aligning
from pydevsync._align.repair import send_to
from pydevsync._patches import Patch, SharedPatches, replaced
from pydevsync._transport.links import move


def _under_present_policy(function: Callable[..., Any]) -> Callable[..., Any]:
    policy = current_policy()
    return function if policy is None else aligning(policy)(function)


def _run_backward(run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _under_present_policy(run_backward)(*args, **kwargs)


def _init_checkpoint(
    init: Callable[..., None], frame: object, recompute: Any, *args: Any, **kwargs: Any
) -> None:
    init(frame, _under_present_policy(recompute), *args, **kwargs)


def _init_node(init: Callable[..., None], node: object) -> None:
    """Make a custom function's backward run aligned, and send each gradient to its input's device.

    Wrapping ``Function.apply`` would miss a name that was bound to it earlier.
    """
    init(node)
    policy = current_policy()
    if policy is None:
        return
    function = _torch_private.function_of_node(node)
    if function.__module__.startswith(("pydevsync.", "torch._functorch")):
        return
    name = f"{function.__name__}.backward"

    def backward(run: Callable[[], Any], devices: list[torch.device | None]) -> Any:
        with aligning(policy):
            gradients = run()
        if not isinstance(gradients, tuple):
            gradients = (gradients,)
        sent = [
            send_to(policy, name, gradient, device)
            for gradient, device in zip(gradients, devices, strict=False)
        ]
        return (*sent, *gradients[len(sent) :])

    _torch_private.wrap_backward(node, backward)


def _group_tensors(
    group: Callable[..., Any], tensorlistlist: Any, with_indices: bool = False
) -> Any:
    """Group an optimizer's tensors by their parameters, if its state is on another device."""
    try:
        return group(tensorlistlist, with_indices)
    except RuntimeError:
        if not is_aligning():
            raise
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for index, parameter in enumerate(tensorlistlist[0]):
        empty_lists: list[list[Any]] = [[] for _ in tensorlistlist]
        grouped, indices = groups.setdefault((parameter.device, parameter.dtype), (empty_lists, []))
        for members, tensors in zip(grouped, tensorlistlist, strict=True):
            if tensors:
                members.append(tensors[index])
        if with_indices:
            indices.append(index)
    return groups


def _unscale_gradients(
    unscale: Callable[..., dict[torch.device, Tensor]],
    scaler: object,
    optimizer: object,
    inv_scale: Tensor,
    *args: Any,
    **kwargs: Any,
) -> dict[torch.device, Tensor]:
    """Merge the devices' flags of an overflow into one.

    GradScaler adds them up for a fused optimizer, whose kernel skips the step only for exactly 1.
    """
    found_inf = unscale(scaler, optimizer, inv_scale, *args, **kwargs)
    if len(found_inf) < 2 or not is_aligning() or not _torch_private.skips_overflow(optimizer):
        return found_inf
    flags = [move(flag, inv_scale.device) for flag in found_inf.values()]
    return {inv_scale.device: torch.stack(flags).amax(0)}


def _train(train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run transformers' Trainer, which refuses a loss that is not on its own device."""
    policy = current_policy()
    if policy is None:
        return train(trainer, *args, **kwargs)
    step = trainer.training_step
    device = torch.empty(0, device=trainer.args.device).device

    def training_step(*args: Any, **kwargs: Any) -> Any:
        return send_to(policy, "Trainer.training_step", step(*args, **kwargs), device)

    with replaced(trainer, "training_step", training_step):
        return train(trainer, *args, **kwargs)


PATCHES = (
    Patch(
        owner="torch.autograd",
        name="_engine_run_backward",
        reason="The function mode is off while it handles `backward()`.",
        feature="alignment in the backward pass",
        value=_run_backward,
    ),
    Patch(
        owner="torch.utils.checkpoint:_CheckpointFrame",
        name="__init__",
        reason="A checkpoint may be recomputed after the block has ended.",
        feature="alignment in checkpoints",
        value=_init_checkpoint,
    ),
    Patch(
        owner="torch.autograd.function:BackwardCFunction",
        name="__init__",
        reason="Autograd refuses a gradient that is not on its input's device.",
        feature="alignment in custom autograd functions",
        value=_init_node,
    ),
    Patch(
        owner="torch.optim:Optimizer",
        name="_group_tensors_by_device_and_dtype",
        reason="It refuses state that was left on another device.",
        feature="alignment of an optimizer's state",
        value=_group_tensors,
    ),
    Patch(
        owner="torch.amp:GradScaler",
        name="_unscale_grads_",
        reason="After an overflow on several devices, a fused optimizer would write NaN.",
        feature="the repair of GradScaler on a split model",
        value=_unscale_gradients,
    ),
    *attention.PATCHES,
    Patch(
        owner="transformers.trainer:Trainer",
        name="train",
        reason="It refuses a loss that is not on its own device.",
        feature="alignment of Trainer's loss",
        value=_train,
    ),
)


patched = SharedPatches(PATCHES).applied
