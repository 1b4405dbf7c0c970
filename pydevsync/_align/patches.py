"""Carries alignment to where a function mode does not reach.

That is the backward pass, custom autograd functions, checkpoints, and what optimizers, GradScaler
and transformers' Trainer do about devices outside any operation. These patches are in place only
while some thread aligns, and do nothing on the other threads.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align import attention
from pydevsync._align.mode import aligning, current_policy, is_aligning
from pydevsync._align.repair import move_gradients, move_result
from pydevsync._patches import Patch, SharedPatches, replaced
from pydevsync._transport.links import move

P = ParamSpec("P")
T = TypeVar("T")

# An optimizer's parameters, and then a list for each of their gradients, moments and so on.
_TensorLists = list[list[Tensor]]
# For each device and dtype, its part of each of those lists, and the indices of its parameters.
_TensorGroups = dict[tuple[torch.device, torch.dtype], tuple[_TensorLists, list[int]]]


def _bind_current_policy(function: Callable[P, T]) -> Callable[P, T]:
    """Return a function that runs, whenever it is called, under the policy that holds now."""
    policy = current_policy()
    if policy is None:
        return function
    return aligning(policy)(function)


def _run_backward(run_backward: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return _bind_current_policy(run_backward)(*args, **kwargs)


def _init_checkpoint_frame(
    init: Callable[..., None],
    frame: object,
    recompute: Callable[..., object],
    *args: object,
    **kwargs: object,
) -> None:
    init(frame, _bind_current_policy(recompute), *args, **kwargs)


def _init_backward_node(init: Callable[[object], None], node: object) -> None:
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
    operator = f"{function.__name__}.backward"

    def aligned_backward(
        backward: Callable[[], object], input_devices: Sequence[torch.device | None]
    ) -> tuple[object, ...]:
        with aligning(policy):
            result = backward()
        gradients = result if isinstance(result, tuple) else (result,)
        return tuple(move_gradients(policy, operator, gradients, input_devices))

    _torch_private.wrap_backward(node, aligned_backward)


def _group_optimizer_tensors(
    group_tensors: Callable[[_TensorLists, bool], _TensorGroups],
    tensorlistlist: _TensorLists,
    with_indices: bool = False,
) -> _TensorGroups:
    """Group an optimizer's tensors by their parameters, if its state is on another device."""
    try:
        return group_tensors(tensorlistlist, with_indices)
    except RuntimeError:
        if not is_aligning():
            raise
    groups: _TensorGroups = {}
    parameters = tensorlistlist[0]
    for index, parameter in enumerate(parameters):
        key = (parameter.device, parameter.dtype)
        if key not in groups:
            groups[key] = ([[] for _ in tensorlistlist], [])
        group_lists, group_indices = groups[key]
        for group_list, whole_list in zip(group_lists, tensorlistlist, strict=True):
            if whole_list:  # The list of a state that the optimizer does not use is empty.
                group_list.append(whole_list[index])
        if with_indices:
            group_indices.append(index)
    return groups


def _unscale_gradients(
    unscale: Callable[..., dict[torch.device, Tensor]],
    scaler: object,
    optimizer: object,
    inv_scale: Tensor,
    *args: object,
    **kwargs: object,
) -> dict[torch.device, Tensor]:
    """Unscale as GradScaler does, and merge the devices' flags of an overflow into one.

    GradScaler adds them up for a fused optimizer, whose kernel skips the step only for exactly 1.
    """
    found_inf = unscale(scaler, optimizer, inv_scale, *args, **kwargs)
    if len(found_inf) < 2 or not is_aligning() or not _torch_private.skips_overflow(optimizer):
        return found_inf
    flags = [move(flag, inv_scale.device) for flag in found_inf.values()]
    return {inv_scale.device: torch.stack(flags).amax(0)}


def _train(train: Callable[..., T], trainer: Any, *args: object, **kwargs: object) -> T:
    """Run transformers' Trainer with each step's loss moved to the device where it must be."""
    policy = current_policy()
    if policy is None:
        return train(trainer, *args, **kwargs)
    original_step = trainer.training_step
    # Trainer's device may lack its index, and a tensor's never does.
    trainer_device = torch.empty(0, device=trainer.args.device).device

    def training_step(*args: object, **kwargs: object) -> object:
        loss = original_step(*args, **kwargs)
        return move_result(policy, "Trainer.training_step", loss, trainer_device)

    with replaced(trainer, "training_step", training_step):
        return train(trainer, *args, **kwargs)


PATCHES = (
    Patch(
        owner="torch.autograd",
        name="_engine_run_backward",
        reason="torch turns our function mode off while that mode handles `backward()`.",
        feature="alignment in the backward pass",
        value=_run_backward,
    ),
    Patch(
        owner="torch.utils.checkpoint:_CheckpointFrame",
        name="__init__",
        reason="A checkpoint may be recomputed after the `auto_align` block has ended.",
        feature="alignment in checkpoints",
        value=_init_checkpoint_frame,
    ),
    Patch(
        owner="torch.autograd.function:BackwardCFunction",
        name="__init__",
        reason="Autograd refuses a gradient that is not on its input's device.",
        feature="alignment in custom autograd functions",
        value=_init_backward_node,
    ),
    Patch(
        owner="torch.optim:Optimizer",
        name="_group_tensors_by_device_and_dtype",
        reason="torch refuses optimizer state that is not on its parameter's device.",
        feature="alignment of an optimizer's state",
        value=_group_optimizer_tensors,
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
        reason="Trainer refuses a loss that is not on its own device.",
        feature="alignment of Trainer's loss",
        value=_train,
    ),
)

# `with patched():` keeps them in place, until the last such block of any thread has ended.
patched = SharedPatches(PATCHES).applied
