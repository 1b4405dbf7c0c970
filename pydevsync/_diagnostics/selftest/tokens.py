"""Checks of the token statistics and the divergences, from logits and with heads, on one device."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends.interface import TOKEN_FIELDS
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import (
    GRAD_OUTPUT,
    IGNORE_INDEX,
    Layout,
    compare,
    dtypes_on,
    exact,
    random_head,
    random_labels,
)
from pydevsync._errors import dtype_name
from pydevsync._loss.divergence import divergence, linear_divergence
from pydevsync._loss.token_statistics import linear_token_statistics, token_statistics

_TEMPERATURE = 0.75
# Every size is odd, so that rows start and end between the 16-byte packs of the kernels.
_LAYOUTS = {
    "few long rows": Layout((3, 20_011), offset=0),
    "many short rows": Layout((263, 19), offset=0),
    "rows with gaps": Layout((9, 1001), offset=3, gap=6),
}
# By name, the beta of a divergence, or None for the token statistics.
_OBJECTIVES = {"token statistics": None, "forward KL": 0.0, "reverse KL": 1.0, "JSD": 0.3}


class _Functions(NamedTuple):
    """Our two functions, with their logits or heads filled in."""

    token_statistics: Callable[..., Sequence[Tensor | None]]
    divergence: Callable[..., Tensor]


def _exact_statistics(logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Return the fields of ``TOKEN_FIELDS`` in order, without the last, which is the argmax."""
    log_p = logits.log_softmax(-1)
    return [
        log_p.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1),
        -(log_p.exp() * log_p).sum(-1),
        logits.logsumexp(-1),
        logits.mean(-1),
        (2 * log_p).logsumexp(-1),
    ]


def _exact_divergences(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    def kl(p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum(-1)

    student = logits.softmax(-1)
    teacher = teacher_logits.softmax(-1)
    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = beta * teacher + (1 - beta) * student
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _compare_and_run_backward(
    functions: _Functions,
    *,
    exact_logits: Tensor,
    exact_teacher_logits: Tensor,
    beta: float | None,
    softcap: float | None,
) -> None:
    """Compare our results with the exact ones, and send the same gradient back through both."""
    logits = exact_logits
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logits = logits / _TEMPERATURE
    labels = random_labels(logits.shape)
    is_counted = labels != IGNORE_INDEX
    options = {"temperature": _TEMPERATURE, "softcap": softcap}
    if beta is None:
        *results, argmax = functions.token_statistics(labels, fields=TOKEN_FIELDS, **options)
        exact_results = _exact_statistics(logits, labels)
        assert argmax is not None
        # Of equal logits any may be chosen, so the values are compared.
        at_argmax = logits.gather(-1, argmax.cpu().unsqueeze(-1)).squeeze(-1)
        compare(at_argmax[is_counted].float(), logits.amax(-1)[is_counted])
    else:
        results = [functions.divergence(beta=beta, mask=is_counted, reduction="none", **options)]
        exact_results = [_exact_divergences(logits, exact_teacher_logits / _TEMPERATURE, beta)]
    actual = torch.stack([result for result in results if result is not None])
    expected = torch.stack(exact_results).where(is_counted, 0)
    compare(actual, expected, cancels=True)
    grad_output = GRAD_OUTPUT / 100 * torch.rand(actual.shape)
    actual.backward(grad_output.to(actual))
    expected.backward(grad_output.to(expected))


def _check_logits(
    device: torch.device, dtype: torch.dtype, beta: float | None, layout: Layout
) -> None:
    values, teacher_values = (2 * torch.randn(2, layout.buffer_size())).to(dtype)
    teacher_logits = layout.view(teacher_values.to(device, copy=True))
    for softcap in (None, 4.0):
        buffer = values.to(device, copy=True).requires_grad_()
        exact_buffer = exact(values).requires_grad_()
        functions = _Functions(
            functools.partial(token_statistics, layout.view(buffer)),
            functools.partial(divergence, layout.view(buffer), teacher_logits),
        )
        _compare_and_run_backward(
            functions,
            exact_logits=layout.view(exact_buffer),
            exact_teacher_logits=exact(teacher_logits),
            beta=beta,
            softcap=softcap,
        )
        compare(buffer.grad, exact_buffer.grad, cancels=True)


def _check_heads(device: torch.device, dtype: torch.dtype, beta: float | None) -> None:
    student = random_head(tokens=37, width=8, classes=1001, dtype=dtype, device=device)
    teacher = random_head(tokens=37, width=16, classes=1001, dtype=dtype, device=device)
    for operand in student:
        operand.requires_grad_()
    exact_student = [exact(operand).requires_grad_() for operand in student]
    functions = _Functions(
        functools.partial(
            linear_token_statistics, student.input, student.weight, linear_bias=student.bias
        ),
        functools.partial(
            linear_divergence,
            student.input,
            student.weight,
            teacher.input,
            teacher.weight,
            linear_bias=student.bias,
            teacher_bias=teacher.bias,
        ),
    )
    _compare_and_run_backward(
        functions,
        exact_logits=F.linear(*exact_student),
        exact_teacher_logits=F.linear(*map(exact, teacher)),
        beta=beta,
        softcap=None,
    )
    for operand, exact_operand in zip(student, exact_student, strict=True):
        compare(operand.grad, exact_operand.grad, cancels=True)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype, (name, beta) in itertools.product(dtypes_on(device), _OBJECTIVES.items()):
        setting = f"{dtype_name(dtype)}, {device}"
        for layout_name, layout in _LAYOUTS.items():
            run = functools.partial(_check_logits, device, dtype, beta, layout)
            yield Check(f"{name}, {layout_name}, {setting}", run)
        run = functools.partial(_check_heads, device, dtype, beta)
        yield Check(f"{name}, with heads, {setting}", run)
