"""``divergence`` and ``linear_divergence``: the losses of distillation."""

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._devices import DeviceLike
from pydevsync._errors import describe
from pydevsync._loss import pipeline
from pydevsync._loss.groups import LocalGroup
from pydevsync._loss.lazy.tensor import build_if_lazy
from pydevsync._loss.linear_head import LinearHead
from pydevsync._loss.objectives import DIVERGENCE
from pydevsync._loss.options import tempered_options
from pydevsync._loss.sources import Logits, Source
from pydevsync._loss.teacher import Teacher
from pydevsync._loss.validation import LogitsInfo, check_tensors


def _labels_from_mask(mask: Tensor | None, student: LogitsInfo, options: LossOptions) -> Tensor:
    """Return labels that are 0 for the tokens that count, and ``ignore_index`` for the others."""
    shape = student.shape[: student.class_dim]
    if mask is None:
        return torch.zeros(shape, dtype=torch.int64, device=student.device)
    if mask.shape != shape:
        raise ValueError(
            f"{options.caller}: mask is {describe(mask)}, but must have one value for each token, "
            f"{shape}."
        )
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"{options.caller}: mask is {describe(mask)}, but must be of bools or integers. Pass "
            "mask.bool(). To weight the tokens, use reduction='none'."
        )
    is_masked = mask == 0
    return is_masked.long() * options.ignore_index


def _divergence(
    student: Source,
    teacher: Teacher,
    *,
    teacher_operands: dict[str, object],
    mask: Tensor | None,
    normalizer: Tensor | float | None,
    options: LossOptions,
) -> Tensor:
    """Run the pipeline. ``teacher_operands`` are the teacher's arguments, by their public names."""
    operands = {**student.operands(), **teacher_operands}
    if mask is not None:
        operands["mask"] = mask
    check_tensors(options.caller, operands)
    (loss,) = pipeline.run(
        DIVERGENCE,
        [student],
        LocalGroup(),
        target=_labels_from_mask(mask, student.check(options), options),
        teacher=teacher,
        weight=None,
        normalizer=normalizer,
        options=options,
    )
    return loss


def divergence(
    input: Tensor,
    teacher_input: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """Return the divergence between the softmax p of a student's logits and the teacher's, q.

    The result is float32, or float64 for such a student, and is on the student's device. The
    teacher gets no gradient. Its logits may be on any device, and then travel in pieces.

    Args:
        input: The student's logits, as (..., classes). They never travel.
        teacher_input: The teacher's logits, of the same shape and of any floating dtype.
        beta: 0 gives KL(q, p), and 1 gives KL(p, q). Between them it gives the generalised
            Jensen-Shannon divergence, beta KL(q, M) + (1 - beta) KL(p, M), with
            M = beta q + (1 - beta) p. The ends are not its limits: towards them it falls to 0.
        temperature: Divides both logits, after their caps. The result is not multiplied by its
            square.
        mask: Bools or integers, as (...). A token where it is 0 is left out, and holds 0.
        reduction: "mean" over the tokens that the mask keeps, "sum" or "none".
        normalizer: Replaces the divisor of the mean, such as a token count over several batches.
        logit_scale: Multiplies the student's logits first.
        softcap: Then replaces each of them, z, by ``softcap * tanh(z / softcap)``.
        teacher_logit_scale: The same as ``logit_scale``, for the teacher.
        teacher_softcap: The same as ``softcap``, for the teacher.
        output_device: Where to put the result.

    Raises:
        ValueError, TypeError: A shape, dtype or option is wrong. Nothing has been computed.
    """
    options = tempered_options(
        "divergence",
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        normalizer=normalizer,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        output_device=output_device,
    )
    teacher_input = build_if_lazy(teacher_input, options.caller)
    return _divergence(
        Logits(input),
        Teacher(teacher_input),
        teacher_operands={"teacher_input": teacher_input},
        mask=mask,
        normalizer=normalizer,
        options=options,
    )


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """Return :func:`divergence` of two linear layers' outputs, without holding those outputs.

    The work is done on the device of the student's weight, in chunks of tokens. Of the teacher's
    weight and its logits, the smaller travels there. The products of 16-bit operands are kept in
    float32. If the mask or the student's weight is on the CPU, masked tokens cost no products.

    Args:
        input: The student's features, as (..., features).
        linear_weight: (classes, features): a plain tensor, not quantized, sharded or offloaded.
        teacher_input: The teacher's features for the same tokens. They may have another width.
        teacher_weight: The teacher's weight, for the same classes.
    """
    options = tempered_options(
        "linear_divergence",
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        normalizer=normalizer,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        output_device=output_device,
    )
    teacher_operands: dict[str, object] = {
        "teacher_input": teacher_input,
        "teacher_weight": teacher_weight,
    }
    if teacher_bias is not None:
        teacher_operands["teacher_bias"] = teacher_bias
    return _divergence(
        LinearHead(input, linear_weight, linear_bias, wide_products=True),
        Teacher(teacher_input, teacher_weight, teacher_bias),
        teacher_operands=teacher_operands,
        mask=mask,
        normalizer=normalizer,
        options=options,
    )
