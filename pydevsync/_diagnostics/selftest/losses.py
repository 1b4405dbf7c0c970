"""Checks of the loss kernels and of the fused head, on one device."""

import functools
import itertools
import types
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends import CPU
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import (
    GRAD_OUTPUT,
    Layout,
    compare,
    dtypes_on,
    exact,
    near_one,
    random_head,
    random_labels,
)
from pydevsync._errors import dtype_name
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.linear import linear_cross_entropy


class _Options(NamedTuple):
    """The options of one case, which choose among the variants of a kernel."""

    class_weights: bool = False
    soft_targets: bool = False
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    reduction: str = "mean"


class _HeadCase(NamedTuple):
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
_INPLACE_MODES: tuple[bool | Literal["forward"], ...] = (False, True, "forward")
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
_HEAD_CASES = {
    "one chunk": _HeadCase(tokens=101, classes=1001),
    "three chunks": _HeadCase(tokens=101, classes=1001, chunk_rows=37),
    "few long rows": _HeadCase(tokens=7, classes=4099),
    "soft cap": _HeadCase(tokens=7, classes=4099, softcap=4.0),
}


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
    if options.soft_targets:
        target = torch.randn(layout.shape).softmax(1).to(dtype)
    else:
        target = random_labels(layout.shape)
    classes = layout.shape[1]
    weight = near_one((classes,), dtype, device) if options.class_weights else None
    exact_buffer = exact(values).requires_grad_()
    expected = _exact_loss(layout.view(exact_buffer), target, weight, options)
    expected.backward(torch.full_like(expected, GRAD_OUTPUT))

    for inplace in _INPLACE_MODES:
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


def _check_head(device: torch.device, dtype: torch.dtype, case: _HeadCase) -> None:
    head = random_head(
        tokens=case.tokens, width=8, classes=case.classes, dtype=dtype, device=device
    )
    operands = [operand.requires_grad_() for operand in head]
    exact_operands = [exact(operand).requires_grad_() for operand in operands]
    labels = random_labels((case.tokens, case.classes))
    loss = linear_cross_entropy(
        head.input,
        head.weight,
        labels.to(device),
        linear_bias=head.bias,
        options=types.SimpleNamespace(batch_chunk_size=case.chunk_rows),
        softcap=case.softcap,
    )
    options = _Options(softcap=case.softcap)
    expected = _exact_loss(F.linear(*exact_operands), labels, weight=None, options=options)
    (loss * GRAD_OUTPUT).backward()
    (expected * GRAD_OUTPUT).backward()
    compare(loss, expected)
    for operand, exact_operand in zip(operands, exact_operands, strict=True):
        compare(operand.grad, exact_operand.grad, cancels=True)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in dtypes_on(device):
        setting = f"{dtype_name(dtype)}, {device}"
        for layout, options in itertools.product(_LAYOUTS, _OPTIONS):
            run = functools.partial(_check_loss, device, dtype, _LAYOUTS[layout], _OPTIONS[options])
            yield Check(f"loss, {layout}, {options}, {setting}", run)
        for name, case in _HEAD_CASES.items():
            run = functools.partial(_check_head, device, dtype, case)
            yield Check(f"head, {name}, {setting}", run)
