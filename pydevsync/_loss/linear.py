"""``linear_cross_entropy``: the loss of a linear layer's logits, which never exist in full."""

import torch
from torch import Tensor

from pydevsync._devices import DeviceLike
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.linear_head import LinearHead
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options, refusal
from pydevsync._tracing import is_symbolic, record_call

_CALLER = "linear_cross_entropy"


def _chunk_rows(options: object) -> int:
    """Return the ``batch_chunk_size`` of torch's options, or 0 if there is none."""
    if options is None:
        return 0
    # An object that lacks the attribute gets 0, and so is refused.
    rows = getattr(options, "batch_chunk_size", 0)
    if rows is None:
        return 0
    if type(rows) is not int or rows <= 0:
        raise ValueError(
            f"{_CALLER}: options is {options!r}, but must have a batch_chunk_size above 0 or None, "
            "as a torch.nn.LinearCrossEntropyOptions has."
        )
    return rows


def check_skip_ignored(caller: str, skip_ignored: object) -> None:
    """Raise ValueError unless ``skip_ignored`` is a bool or None."""
    if skip_ignored is not None and not isinstance(skip_ignored, bool):
        raise refusal(caller, "skip_ignored", skip_ignored, "a bool or None")


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    skip_ignored: bool | None = None,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    output_dtype: torch.dtype | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """Return :func:`cross_entropy` of a linear layer's output, without holding that output.

    The logits are ``F.linear(input, linear_weight, linear_bias)``. The work is done on the weight's
    device, in chunks of tokens, and the other operands go there. The weight's gradient accumulates
    in at least float32, and costs nothing if the weight is frozen. :func:`cross_entropy` explains
    the keywords from ``shift`` on, and the errors.

    Args:
        input: (..., features).
        linear_weight: (classes, features): a plain tensor, not quantized, sharded or offloaded.
        target: Labels (...), or probabilities (..., classes).
        ignore_index: None means -100.
        options: A ``torch.nn.LinearCrossEntropyOptions``. Only its ``batch_chunk_size`` is used.
        skip_ignored: Leave ignored tokens out of the products. To count labels that are on an
            accelerator the host must wait, so it is the default only if they or the weight are
            on the CPU.
    """
    if is_symbolic(input, target):
        return record_call(linear_cross_entropy, locals())
    check_skip_ignored(_CALLER, skip_ignored)
    head = LinearHead(
        input,
        linear_weight,
        linear_bias,
        skip_ignored=skip_ignored,
        chunk_rows=_chunk_rows(options),
    )
    checked_options = loss_options(
        _CALLER,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=-1,
        inplace=False,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        normalizer=normalizer,
        output_dtype=output_dtype,
        output_device=output_device,
    )
    (loss,) = pipeline.run(
        CROSS_ENTROPY,
        [head],
        LocalGroup(),
        target=target,
        weight=weight,
        normalizer=normalizer,
        options=checked_options,
    )
    return loss
