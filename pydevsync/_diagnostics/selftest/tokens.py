"""Checks of the token statistics and the divergences, from logits and with heads, on one device."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends.interface import TOKEN_FIELDS
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.losses import GRAD_OUTPUT, Layout
from pydevsync._diagnostics.selftest.values import compare, dtypes_on, exact, near_one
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


def _labels(tokens: int, classes: int) -> Tensor:
    labels = torch.randint(classes, (tokens,))
    labels[0] = -100
    labels[-1] = classes - 1
    return labels


def _exact_statistics(z: Tensor, labels: Tensor) -> list[Tensor]:
    log_p = z.log_softmax(-1)
    return [
        log_p.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1),
        -(log_p.exp() * log_p).sum(-1),
        z.logsumexp(-1),
        z.mean(-1),
        (2 * log_p).logsumexp(-1),
    ]


def _exact_divergences(z: Tensor, teacher_z: Tensor, beta: float) -> Tensor:
    def kl(a: Tensor, b: Tensor) -> Tensor:
        return (a * (a / b).log()).sum(-1)

    p = z.softmax(-1)
    q = teacher_z.softmax(-1)
    if beta == 0:
        return kl(q, p)
    if beta == 1:
        return kl(p, q)
    mixture = beta * q + (1 - beta) * p
    return beta * kl(q, mixture) + (1 - beta) * kl(p, mixture)


def _compare_with_exact(
    beta: float | None,
    functions: tuple[Callable[..., Sequence[Tensor | None]], Callable[..., Tensor]],
    exact_logits: tuple[Tensor, Tensor],
    *,
    softcap: float | None,
) -> None:
    """Compare the results, and send the same gradient back through both.

    Args:
        functions: The token statistics and the divergence, with their logits or heads filled in.
        exact_logits: The student's and the teacher's.
    """
    z, teacher_z = exact_logits
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    z = z / _TEMPERATURE
    labels = _labels(*z.shape)
    is_counted = labels != -100
    options = {"temperature": _TEMPERATURE, "softcap": softcap}
    if beta is None:
        *results, argmax = functions[0](labels, fields=TOKEN_FIELDS, **options)
        expected = _exact_statistics(z, labels)
        assert argmax is not None
        at_argmax = z.gather(-1, argmax.cpu().unsqueeze(-1)).squeeze(-1)
        compare(at_argmax[is_counted].float(), z.amax(-1)[is_counted])
    else:
        results = [functions[1](beta=beta, mask=is_counted, reduction="none", **options)]
        expected = [_exact_divergences(z, teacher_z / _TEMPERATURE, beta)]
    found = torch.stack([result for result in results if result is not None])
    wanted = torch.stack(expected).where(is_counted, 0)
    compare(found, wanted, cancels=True)
    upstream = GRAD_OUTPUT / 100 * torch.rand(found.shape)
    found.backward(upstream.to(found))
    wanted.backward(upstream.to(wanted))


def _check_logits(
    device: torch.device, dtype: torch.dtype, beta: float | None, layout: Layout
) -> None:
    values, teacher_values = (2 * torch.randn(2, layout.buffer_size())).to(dtype)
    teacher = layout.view(teacher_values.to(device, copy=True))
    for softcap in (None, 4.0):
        buffer = values.to(device, copy=True).requires_grad_()
        exact_buffer = exact(values).requires_grad_()
        functions = (
            functools.partial(token_statistics, layout.view(buffer)),
            functools.partial(divergence, layout.view(buffer), teacher),
        )
        exact_logits = layout.view(exact_buffer), exact(teacher)
        _compare_with_exact(beta, functions, exact_logits, softcap=softcap)
        compare(buffer.grad, exact_buffer.grad, cancels=True)


def _check_heads(device: torch.device, dtype: torch.dtype, beta: float | None) -> None:
    def head(width: int) -> list[Tensor]:
        shapes = (37, width), (1001, width), (1001,)
        return [near_one(shape, dtype, device) - 1 for shape in shapes]

    student = [operand.requires_grad_() for operand in head(8)]
    teacher = head(16)
    exact_student = [exact(operand).requires_grad_() for operand in student]
    functions = (
        functools.partial(linear_token_statistics, *student[:2], linear_bias=student[2]),
        functools.partial(
            linear_divergence,
            *student[:2],
            *teacher[:2],
            linear_bias=student[2],
            teacher_bias=teacher[2],
        ),
    )
    exact_logits = F.linear(*exact_student), F.linear(*map(exact, teacher))
    _compare_with_exact(beta, functions, exact_logits, softcap=None)
    for operand, exact_operand in zip(student, exact_student, strict=True):
        compare(operand.grad, exact_operand.grad, cancels=True)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype, (name, beta) in itertools.product(dtypes_on(device), _OBJECTIVES.items()):
        where = f"{dtype_name(dtype)}, {device}"
        for layout_name, layout in _LAYOUTS.items():
            run = functools.partial(_check_logits, device, dtype, beta, layout)
            yield Check(f"{name}, {layout_name}, {where}", run)
        run = functools.partial(_check_heads, device, dtype, beta)
        yield Check(f"{name}, with heads, {where}", run)
