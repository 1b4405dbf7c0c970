"""``cross_entropy`` and ``CrossEntropyLoss``."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import wide_dtype
from pydevsync._devices import DeviceLike
from pydevsync._loss import operands
from pydevsync._loss.options import Options, check_options, deliver
from pydevsync._loss.rows import row_loss
from pydevsync._transport.links import move

# Up to this many logits, torch's whole loss takes less time than calling our kernels does.
_TINY_ELEMENTS = 131_072
_TINY_DTYPES = (torch.float32, torch.float64)  # in 16 bits torch's CPU loss drops digits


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
    inplace: bool = False,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    output_dtype: torch.dtype | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """``torch.nn.functional.cross_entropy``, with each operand on any device.

    The logits never travel: the other operands go to them, and the loss stays there. Forward reads
    the logits once and keeps a few floats a row; backward reads them once and writes the gradient.
    The arguments before ``class_dim`` are torch's.

    Args:
        class_dim: The dimension of ``input`` that holds the classes; -1 for (B, T, V) logits.
        inplace: Allow the backward pass to write the gradient over the logits.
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
    if size_average is not None or reduce is not None:
        reduction = _torch_private.legacy_reduction(size_average, reduce)
    if (
        type(input) is Tensor
        and type(target) is Tensor
        and input.numel() <= _TINY_ELEMENTS
        and input.is_cpu
        and target.is_cpu
        and input.dtype in _TINY_DTYPES
        and (weight is None or (type(weight) is Tensor and weight.is_cpu))
        and (class_dim == 1 or (class_dim == -1 and input.dim() == 2))
        and type(label_smoothing) is type(logit_scale) is type(z_loss) is float
        and (logit_scale, z_loss) == (1, 0)
        and shift is False
        and softcap is None
        and normalizer is None
        and output_dtype is None
        and output_device is None
        and label_smoothing >= 0
        and not torch.compiler.is_compiling()
    ):
        try:
            return F.cross_entropy(
                input, target, weight, None, ignore_index, None, reduction, label_smoothing
            )
        except (IndexError, RuntimeError, TypeError, ValueError):
            pass  # the checks below say what is wrong, and how to fix it

    options = Options(
        "cross_entropy",
        ignore_index,
        reduction,
        label_smoothing,
        shift,
        logit_scale,
        softcap,
        z_loss,
        normalizer,
        output_dtype,
        output_device,
    )
    return loss_of(input, target, weight, class_dim, inplace, options)


def loss_of(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    class_dim: int,
    inplace: bool,
    options: Options,
) -> Tensor:
    who = options.who
    check_options(options)
    extras = operands.extra_tensors(weight, options)
    operands.check_tensors(who, {"input": input, "target": target, **extras})
    operands.check_floating(who, "input", input)
    class_dim = operands.resolve_class_dim(who, class_dim, input.shape)
    operands.check_target(target, input.shape, class_dim, options)
    classes, device = input.shape[class_dim], input.device
    dtype = operands.check_dtypes(input.dtype, device, target, weight, classes, who)

    logits = operands.classes_last(input, class_dim, dtype)
    rows, soft = logits.shape[:-1], target.is_floating_point()
    logits = logits[..., :-1, :] if soft and options.shift else logits
    target = operands.prepare_target(target, class_dim, classes, device, options)
    weight = operands.prepare_weight(weight, device, dtype)

    spec, reduction = options.spec(classes), options.kernel_reduction()
    if soft and classes == 0:
        loss = logits.sum(-1).flatten().to(wide_dtype(dtype))
        loss = loss if reduction == "none" else loss.sum() / (0 if reduction == "mean" else 1)
    else:
        target = move(target, device)
        loss, _ = row_loss(logits, target, weight, spec, float(options.z_loss), reduction, inplace)
    if reduction == "none":
        loss = operands.with_last_position(loss.view(logits.shape[:-1]), rows)
    return deliver(loss, dtype, options)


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
        inplace: bool = False,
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
