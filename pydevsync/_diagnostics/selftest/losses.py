"""Checks of the loss kernels and of the fused head, on one device."""

import functools
import itertools
import math
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import compare, dtypes_on, exact, near_one
from pydevsync._errors import dtype_name
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.linear import linear_cross_entropy

# The loss's incoming gradient. It is exact in 16 bits, and keeps float16 gradients from vanishing.
GRAD_OUTPUT = 1000.0


class Layout(NamedTuple):
    """Logits with their classes in dimension 1, as a view of a flat buffer."""

    shape: tuple[int, ...]
    offset: int  # unused elements at the start of the buffer
    gap: int = 0  # unused elements before each run of the last dimension

    def buffer_size(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * (self.gap + self.shape[-1])

    def view(self, buffer: Tensor) -> Tensor:
        """The logits end where the buffer does, so a sanitizer sees any access past them."""
        return buffer[self.offset :].view(*self.shape[:-1], -1)[..., self.gap :]


class _Options(NamedTuple):
    class_weights: bool = False
    soft_targets: bool = False
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    reduction: str = "mean"


class _Head(NamedTuple):
    tokens: int
    classes: int
    chunk_rows: int | None = None
    softcap: float | None = None


# Every size is odd, so that rows start and end between the 16-byte packs of the kernels.
_LAYOUTS = {
    "few long rows": Layout((3, 50_257), offset=1),
    "many short rows": Layout((1031, 19), offset=0),
    "rows with gaps": Layout((9, 1001), offset=3, gap=6),
    "images": Layout((3, 21, 13, 11), offset=1),
}
_OPTIONS = {
    "plain": _Options(),
    "unreduced": _Options(reduction="none"),
    "smoothing": _Options(label_smoothing=0.1),
    "class weights": _Options(class_weights=True, label_smoothing=0.1),
    "soft targets": _Options(soft_targets=True),
    "scale": _Options(logit_scale=0.75, reduction="sum"),
    "soft cap": _Options(softcap=4.0),
    "soft cap and smoothing": _Options(softcap=4.0, label_smoothing=0.1),
}
_HEADS = {
    "one chunk": _Head(tokens=101, classes=1001),
    "three chunks": _Head(tokens=101, classes=1001, chunk_rows=37),
    "few long rows": _Head(tokens=7, classes=4099),
    "soft cap": _Head(tokens=7, classes=4099, softcap=4.0),
}


def _target(shape: tuple[int, ...], dtype: torch.dtype, soft: bool) -> Tensor:
    if soft:
        return torch.randn(shape).softmax(1).to(dtype)
    labels = torch.randint(shape[1], shape[:1] + shape[2:])
    labels[0] = -100
    labels[-1] = shape[1] - 1
    return labels


def _exact_loss(logits: Tensor, target: Tensor, weight: Tensor | None, options: _Options) -> Tensor:
    logits = logits * options.logit_scale
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    return F.cross_entropy(
        logits,
        exact(target) if options.soft_targets else target,
        weight=None if weight is None else exact(weight),
        reduction=options.reduction,
        label_smoothing=options.label_smoothing,
    )


def _check_loss(
    device: torch.device, dtype: torch.dtype, layout: Layout, options: _Options
) -> None:
    """Check the loss and its gradient, with the gradient in a new buffer and over the logits."""
    values = (2 * torch.randn(layout.buffer_size())).to(dtype)
    target = _target(layout.shape, dtype, soft=options.soft_targets)
    weight = near_one(layout.shape[1:2], dtype, device) if options.class_weights else None
    exact_buffer = exact(values).requires_grad_()
    expected = _exact_loss(layout.view(exact_buffer), target, weight, options)
    expected.backward(torch.full_like(expected, GRAD_OUTPUT))

    modes: list[Any] = [False, True, "forward"]
    for inplace in modes:
        buffer = values.to(device, copy=True).requires_grad_()
        loss = cross_entropy(
            layout.view(buffer.clone()),  # a leaf would not be overwritten
            target.to(device),
            weight=weight,
            reduction=options.reduction,
            label_smoothing=options.label_smoothing,
            inplace=inplace,
            logit_scale=options.logit_scale,
            softcap=options.softcap,
            # Without a keyword that torch lacks, a small input on the CPU would go to torch.
            output_dtype=dtype if device == CPU else None,
        )
        loss.backward(torch.full_like(loss, GRAD_OUTPUT))
        try:
            compare(loss, expected)
            compare(buffer.grad, exact_buffer.grad)
        except AssertionError as error:
            raise AssertionError(f"with inplace={inplace!r}, {error}") from None


def _check_head(device: torch.device, dtype: torch.dtype, head: _Head) -> None:
    tokens, features, classes = head.tokens, 8, head.classes
    shapes = (tokens, features), (classes, features), (classes,)
    operands = [(near_one(shape, dtype, device) - 1).requires_grad_() for shape in shapes]
    exact_operands = [exact(operand).requires_grad_() for operand in operands]
    labels = _target((tokens, classes), dtype, soft=False)
    input, weight, bias = operands
    loss = linear_cross_entropy(
        input,
        weight,
        labels.to(device),
        linear_bias=bias,
        options=types.SimpleNamespace(batch_chunk_size=head.chunk_rows),
        softcap=head.softcap,
    )
    options = _Options(softcap=head.softcap)
    expected = _exact_loss(F.linear(*exact_operands), labels, None, options)
    (loss * GRAD_OUTPUT).backward()
    (expected * GRAD_OUTPUT).backward()
    compare(loss, expected)
    for operand, exact_operand in zip(operands, exact_operands, strict=True):
        compare(operand.grad, exact_operand.grad, cancels=True)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in dtypes_on(device):
        where = f"{dtype_name(dtype)}, {device}"
        for layout, options in itertools.product(_LAYOUTS, _OPTIONS):
            run = functools.partial(_check_loss, device, dtype, _LAYOUTS[layout], _OPTIONS[options])
            yield Check(f"loss, {layout}, {options}, {where}", run)
        for name, head in _HEADS.items():
            run = functools.partial(_check_head, device, dtype, head)
            yield Check(f"head, {name}, {where}", run)
