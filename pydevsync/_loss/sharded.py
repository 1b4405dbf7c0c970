"""``sharded_cross_entropy``: the loss of logits that are split over the devices of one process."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends.interface import Inplace
from pydevsync._devices import DeviceLike
from pydevsync._errors import describe
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options, refusal
from pydevsync._loss.sources import Logits
from pydevsync._tracing import is_symbolic, record_call


def sharded_cross_entropy(
    shards: Sequence[Tensor],
    target: Tensor,
    *,
    dim: int,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_dim: int = 1,
    inplace: Inplace = False,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    output_dtype: torch.dtype | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """Return :func:`cross_entropy` of ``torch.cat(shards, dim)``, with each shard left where it is.

    Only the labels and a few numbers a row travel, and the loss is on the first shard's device.
    :func:`cross_entropy` explains the other keywords, and the errors.

    Args:
        shards: Pieces of the logits, on any devices. They may be uneven or empty.
        target: For the whole of the logits, as is ``weight``.
        dim: The dimension that was split: ``class_dim`` for a split head, else a batch dimension.
    """
    if is_symbolic(shards, target):
        return record_call(sharded_cross_entropy, locals())
    caller = "sharded_cross_entropy"
    options = loss_options(
        caller,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=class_dim,
        inplace=inplace,
        shift=shift,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        normalizer=normalizer,
        output_dtype=output_dtype,
        output_device=output_device,
    )
    if not isinstance(shards, (list, tuple)):
        raise TypeError(f"{caller}: shards is {describe(shards)}, but must be a list of tensors.")
    if not shards:
        raise ValueError(f"{caller}: shards is empty, but must hold at least one tensor.")
    if dim is None:
        raise refusal(caller, "dim", dim, "the dimension that was cut")
    (loss,) = pipeline.run(
        CROSS_ENTROPY,
        [Logits(shard, f"shards[{index}]") for index, shard in enumerate(shards)],
        LocalGroup(dim),
        target=target,
        weight=weight,
        normalizer=normalizer,
        options=options,
    )
    return loss
