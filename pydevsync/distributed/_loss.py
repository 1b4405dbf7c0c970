"""The public ``sharded_cross_entropy``, with one shard a rank."""

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import Inplace
from pydevsync._devices import DeviceLike
from pydevsync._loss import pipeline
from pydevsync._loss.function import requires_grad
from pydevsync._loss.lazy.tensor import LazyTensor
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options, refusal
from pydevsync._loss.sources import Logits
from pydevsync._tracing import compile_disabled
from pydevsync.distributed._rank_group import RankGroup, run_on_ranks

_CALLER = "distributed.sharded_cross_entropy"


def _check_operands(shard: object, target: object, weight: object, dim: int | None) -> None:
    """Refuse what only the loss within one process can do. The pipeline checks the rest."""
    is_lazy = isinstance(shard, LazyTensor)
    is_subclass = isinstance(shard, Tensor) and not is_lazy and not memory.is_dense(shard)
    other_tensors = [operand for operand in (target, weight) if isinstance(operand, Tensor)]
    if is_subclass or requires_grad(other_tensors):
        raise TypeError(
            f"{_CALLER}: shard must be a plain tensor, and the only one to need a gradient."
        )
    if dim is None:
        raise refusal(_CALLER, "dim", dim, "the dimension that was cut")


def sharded_cross_entropy(
    shard: Tensor,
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
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Return ``pydevsync.sharded_cross_entropy`` of all ranks' shards, in rank order.

    Every rank gets the same loss, and its shard gets the gradient of that one loss. Forward takes
    a header on the host and one small all-gather where the shards are; backward takes nothing.

    DistributedDataParallel averages gradients over the ranks, while these must be added. So under
    it, with shards of the batch, multiply the loss by the size of the group before ``backward``.

    Args:
        shard: This rank's slice of the logits along ``dim``. Slices may be uneven or empty.
        target: For the whole of the logits. With slices of the batch it may be this rank's own.
        inplace: "forward" acts as True, since nothing is written before the ranks have agreed.

    Raises:
        ValueError: The ranks disagree. If they disagree only on the values of an operand that is
            on an accelerator, the loss is NaN instead, since checking would make the host wait.
    """

    def compute(rank_group: RankGroup) -> Tensor:
        # The checks are in here, so that every rank learns of an error on one of them.
        options = loss_options(
            _CALLER,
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
        _check_operands(shard, target, weight, dim)
        (loss,) = pipeline.run(
            CROSS_ENTROPY,
            [Logits(shard, "shard")],
            rank_group,
            target=target,
            weight=weight,
            normalizer=normalizer,
            options=options,
        )
        return loss

    return compile_disabled(run_on_ranks)(
        compute, _CALLER, group, dim=dim, target=target, weight=weight, normalizer=normalizer
    )
