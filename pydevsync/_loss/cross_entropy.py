"""``cross_entropy`` and ``CrossEntropyLoss``.

A call takes the first of three routes that accepts it: torch's own loss for tiny inputs, the fast
path of ``contiguous.py``, or the pipeline. Only the pipeline reports bad operands.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import Inplace
from pydevsync._devices import DeviceLike
from pydevsync._loss import contiguous, pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.objectives import CROSS_ENTROPY
from pydevsync._loss.options import loss_options
from pydevsync._loss.sources import Logits
from pydevsync._tracing import is_symbolic, record_call

# Up to this many logits, torch's whole loss takes less time than calling our kernels does.
_TINY_ELEMENTS = 65_536
_TINY_DTYPES = (torch.float32, torch.float64)  # in 16 bits torch's CPU loss drops digits


def _is_tiny(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Return whether these are so few float32 or float64 CPU logits that torch is faster."""
    return (
        type(input) is Tensor
        and input.dtype in _TINY_DTYPES
        and type(target) is Tensor
        and not torch.compiler.is_compiling()
        and input.numel() <= _TINY_ELEMENTS
        and input.is_cpu
        and target.is_cpu
        and (weight is None or (type(weight) is Tensor and weight.is_cpu))
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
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
    """Return ``torch.nn.functional.cross_entropy``, with each operand on any device.

    The logits never travel: the other operands go to them, and the loss stays there. Forward reads
    the logits once and keeps a few floats a row; backward reads them once and writes the gradient.
    The arguments before ``class_dim`` are torch's.

    Args:
        class_dim: The dimension of ``input`` that holds the classes; -1 for (B, T, V) logits.
        inplace: True lets the backward pass write the gradient over the logits. "forward" gives
            them up at the call, which saves reading them twice. Either way, a later read of the
            logits sees their gradient. A new tensor is used where writing would not be safe.
        shift: Score position t against target t + 1, along the last dimension that is not the
            classes. The last position counts as ignored.
        logit_scale: Multiplies the logits first.
        softcap: Then replaces each logit z by ``softcap * tanh(z / softcap)``.
        z_loss: Adds ``z_loss * logsumexp(z) ** 2`` to the loss of each counted row.
        normalizer: Replaces the divisor of the mean, such as a token count over several batches.
        output_dtype: The dtype of the loss. The arithmetic is in float32 or float64 regardless.
        output_device: Where to put the loss.

    Raises:
        IndexError: A label on the CPU is out of range. On an accelerator it makes the loss NaN.
        ValueError, TypeError: A shape, dtype or option is wrong. Nothing has been computed.
        DeviceMismatch: Some operands are on the meta device, and others are not.
    """
    if is_symbolic(input, target):
        return record_call(cross_entropy, locals())
    if size_average is not None or reduce is not None:
        reduction = _torch_private.legacy_reduction(size_average, reduce)
    # This is written out, since on a tiny input even one more Python call shows.
    has_only_torchs_keywords = (
        (class_dim == 1 or (class_dim == -1 and type(input) is Tensor and input.dim() == 2))
        and type(label_smoothing) is type(logit_scale) is type(z_loss) is float
        and label_smoothing >= 0  # torch would take a negative one for 0
        and logit_scale == 1
        and z_loss == 0
        and inplace is False
        and shift is False
        and softcap is None
        and normalizer is None
        and output_dtype is None
        and output_device is None
    )
    if has_only_torchs_keywords and _is_tiny(input, target, weight):
        try:
            return F.cross_entropy(
                input,
                target,
                weight,
                ignore_index=ignore_index,
                reduction=reduction,
                label_smoothing=label_smoothing,
            )
        except (IndexError, RuntimeError, TypeError, ValueError):
            pass  # the checks below say what is wrong, and how to fix it

    options = loss_options(
        "cross_entropy",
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
    if weight is None and normalizer is None:
        loss = contiguous.try_loss(input, target, options)
        if loss is not None:
            return loss
    (loss,) = pipeline.run(
        CROSS_ENTROPY,
        [Logits(input)],
        LocalGroup(),
        target=target,
        weight=weight,
        normalizer=normalizer,
        options=options,
    )
    return loss


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """``torch.nn.CrossEntropyLoss`` on :func:`cross_entropy`, which explains the keywords."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        class_dim: int = 1,
        inplace: Inplace = False,
        shift: bool = False,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: Tensor | float | None = None,
        output_dtype: torch.dtype | None = None,
        output_device: DeviceLike | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.class_dim = class_dim
        self.inplace = inplace
        self.shift = shift
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.normalizer = normalizer
        self.output_dtype = output_dtype
        self.output_device = output_device

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            class_dim=self.class_dim,
            inplace=self.inplace,
            shift=self.shift,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            normalizer=self.normalizer,
            output_dtype=self.output_dtype,
            output_device=self.output_device,
        )
