"""``linear_cross_entropy``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import RowSpec, wide_dtype
from pydevsync._devices import DeviceLike
from pydevsync._errors import describe
from pydevsync._loss import operands, rows
from pydevsync._loss.cross_entropy import loss_of
from pydevsync._loss.head import head_pass
from pydevsync._loss.options import Options, check_options, deliver
from pydevsync._transport.links import move


class _Settings(NamedTuple):
    """The last arguments of ``head_pass``."""

    dtype: torch.dtype
    chunk_rows: int
    skip_ignored: bool
    z_loss: float
    reduction: str
    spec: RowSpec

    def run(self, tensors: Sequence[Any], upstream: Tensor, wanted: Sequence[bool]) -> Any:
        return head_pass(*tensors, upstream, list(wanted), *self[:-1], *self.spec)


def _logits(input: Tensor, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return F.linear(input.to(dtype), matrix.to(dtype), None if bias is None else bias.to(dtype))


def _gradients_with_graph(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    *learned, target, weight, _ = ctx.saved_tensors
    # Views, since the input may itself come from a weight that is tied to this one.
    learned = [None if tensor is None else tensor.view_as(tensor) for tensor in learned]
    settings = ctx.settings
    logits = _logits(learned[0], learned[1], learned[2], settings.dtype)
    loss, _ = rows.formula(
        logits, target, weight, settings.spec, settings.z_loss, settings.reduction
    )
    inputs = [tensor for tensor, wanted in zip(learned, ctx.wanted, strict=True) if wanted]
    found = iter(torch.autograd.grad(loss, inputs, upstream, create_graph=True))
    return [next(found) if wanted else None for wanted in ctx.wanted]


class _HeadLoss(torch.autograd.Function):
    """A reduced loss gets its gradients in the forward pass, and backward only scales them.

    That saves one product in four. Otherwise backward makes the logits again: for one gradient a
    token, for a second backward pass, in a checkpoint, and in float16, whose gradients underflow
    before a GradScaler's factor arrives.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        settings: _Settings,
        wanted: tuple[bool, ...],
        early: bool,
    ) -> Tensor:
        tensors = input, linear_weight, bias, target, weight
        one = input.new_ones((), dtype=wide_dtype(settings.dtype))
        loss, divisor, *gradients = settings.run(tensors, one, wanted if early else [False] * 3)
        ctx.save_for_backward(*tensors, divisor)
        ctx.settings, ctx.wanted, ctx.early = settings, wanted, gradients if early else None
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return *_gradients_with_graph(ctx, upstream), *[None] * 5
        *tensors, divisor = ctx.saved_tensors
        settings, gradients = ctx.settings, ctx.early
        factor = upstream / divisor if settings.reduction == "mean" else upstream
        if gradients is None:
            gradients = settings.run(tensors, factor.contiguous(), ctx.wanted)[2:]
        else:
            # With every row ignored the factor is infinite, and the gradients must stay zero.
            if (labels := rows.labels_in(tensors[3])) is not None:
                factor = factor.where((labels != settings.spec.ignore_index).any(), 0)
            # A factor with a dimension is not rounded to a 16-bit gradient's dtype.
            factor = factor.view(1)
            if torch.compiler.is_compiling():
                gradients = [gradient * factor for gradient in gradients]
            else:
                gradients, ctx.early = [gradient.mul_(factor) for gradient in gradients], None
        triples = zip(gradients, tensors[:3], ctx.wanted, strict=True)
        return *[g.to(t.dtype) if wanted else None for g, t, wanted in triples], *[None] * 5


def _check_head(who: str, input: Tensor, linear_weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Returns the dtype of the logits."""
    head = {"linear_weight": linear_weight} | ({} if bias is None else {"linear_bias": bias})
    for name, tensor in head.items():
        whole = memory.is_plain(tensor) or _torch_private.is_fake(tensor)
        if not (whole and tensor.is_floating_point()):
            raise TypeError(
                f"{who}: {name} is a {type(tensor).__name__} of {tensor.dtype}, but must be a "
                "plain floating tensor. For a quantized or distributed head, call the head itself "
                "and pass its logits to cross_entropy."
            )
    if not input.dim() or linear_weight.dim() < 2 or input.shape[-1] != linear_weight.shape[-1]:
        raise ValueError(
            f"{who}: input is {describe(input)} and linear_weight is {describe(linear_weight)}, "
            "but they must be (..., features) and (classes, features). A sharded or offloaded "
            "weight must be gathered first."
        )
    if bias is not None and bias.shape != linear_weight.shape[:-1]:
        raise ValueError(
            f"{who}: linear_bias is {describe(bias)}, but must have the shape "
            f"{tuple(linear_weight.shape[:-1])}."
        )
    dtypes = []
    for name, tensor in {"input": input, **head}.items():
        operands.check_floating(who, name, tensor)
        dtypes.append(operands.autocast_dtype(tensor.dtype, linear_weight.device))
        if dtypes[-1] != dtypes[0]:
            raise TypeError(
                f"{who}: {name} is {describe(tensor)}, but input is {describe(input)}. They must "
                "have one dtype, or be used under autocast."
            )
    return dtypes[0]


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
    options: Any = None,
    skip_ignored: bool | None = None,
    shift: bool = False,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    output_dtype: torch.dtype | None = None,
    output_device: DeviceLike | None = None,
) -> Tensor:
    """:func:`cross_entropy` of ``F.linear(input, linear_weight, linear_bias)``, without the logits.

    The work is done on the weight's device, in chunks of tokens, and the other operands go there.
    The weight's gradient accumulates in at least float32, and costs nothing if it is frozen.
    :func:`cross_entropy` explains the keywords from ``shift`` on, and the errors.

    Args:
        input: (..., features).
        linear_weight: (classes, features): a plain tensor, not quantized, sharded or offloaded.
        target: Labels (...), or probabilities (..., classes).
        ignore_index: None means -100.
        options: A ``torch.nn.LinearCrossEntropyOptions``. Only its ``batch_chunk_size`` is used.
        skip_ignored: Leave ignored tokens out of the products. The host must then wait to count
            them, so it is the default on the CPU only.
    """
    who = "linear_cross_entropy"
    ignored = -100 if ignore_index is None else ignore_index
    extras = shift, logit_scale, softcap, z_loss, normalizer, output_dtype, output_device
    chosen = Options(who, ignored, reduction, label_smoothing, *extras)
    check_options(chosen)
    chunk_rows = None if options is None else getattr(options, "batch_chunk_size", options)
    if chunk_rows is not None and not (
        type(chunk_rows) is int and chunk_rows > 0 and chunk_rows is not options
    ):
        raise ValueError(
            f"{who}: options is {options!r}, but must have a batch_chunk_size above 0 or None, as "
            "a torch.nn.LinearCrossEntropyOptions has."
        )
    if skip_ignored is not None and not isinstance(skip_ignored, bool):
        raise ValueError(f"{who}: skip_ignored is {skip_ignored!r}, but must be a bool or None.")
    given: dict[str, object] = {"input": input, "linear_weight": linear_weight, "target": target}
    given |= {} if linear_bias is None else {"linear_bias": linear_bias}
    operands.check_tensors(who, given | operands.extra_tensors(weight, chosen))
    dtype = _check_head(who, input, linear_weight, linear_bias)
    device, classes, class_dim = linear_weight.device, len(linear_weight), input.dim() - 1
    shape = (*input.shape[:-1], *linear_weight.shape[:-1])
    operands.check_target(target, shape, class_dim, chosen)
    loss_dtype = operands.check_dtypes(dtype, device, target, weight, classes, who)

    input = move(input, device)
    bias = None if linear_bias is None else move(linear_bias, device)
    if (
        linear_weight.dim() > 2
        or not classes
        or wide_dtype(loss_dtype) != wide_dtype(dtype)
        or operands.needs_formula(input, target, weight)
        or rows.wants_target_gradient(target, weight)
    ):
        bias = None if bias is None else bias.flatten()
        logits = _logits(input, linear_weight.flatten(0, -2), bias, dtype).view(shape)
        return loss_of(logits, target, weight, class_dim, False, chosen)

    target = operands.prepare_target(target, class_dim, classes, device, chosen)
    soft = target.is_floating_point()
    input = input[..., :-1, :] if soft and shift else input
    flat = input.unsqueeze(0).flatten(0, -2)
    target = move(target, device).reshape((len(flat), classes) if soft else len(flat))
    tensors = flat, linear_weight, bias, target, operands.prepare_weight(weight, device, dtype)
    skip = device.type == "cpu" if skip_ignored is None else skip_ignored
    spec, reduction = chosen.spec(classes), chosen.kernel_reduction()
    settings = _Settings(dtype, chunk_rows or 0, skip, float(z_loss), reduction, spec)
    learning = torch.is_grad_enabled()
    wanted = tuple(learning and t is not None and t.requires_grad for t in tensors[:3])
    early = reduction != "none" and torch.float16 not in (dtype, input.dtype)
    early = early and (torch.compiler.is_compiling() or not _torch_private.has_saved_tensor_hooks())
    loss = _HeadLoss.apply(*tensors, settings, wanted, early)
    if reduction == "none":
        loss = operands.with_last_position(loss.view(input.shape[:-1]), shape[:-1])
    return deliver(loss, loss_dtype, chosen)
