"""The back ends' token statistics and divergences as torch operators. ops.py explains why.

A teacher's logits may be on any device. They come to the student's in pieces.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pydevsync._backends import backend_for
from pydevsync._backends.interface import (
    DIVERGENCE_WIDTH,
    TOKEN_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._backends.slices import Index, slices_of
from pydevsync._loss import ops
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._transport.links import move

_TEACHER_PIECE_BYTES = 32 << 20

TOKEN_OPTIONS = ("ignore_index", "logit_scale", "softcap", "all_statistics")
TEACHER_OPTIONS = ("teacher_logit_scale", "teacher_softcap", "beta")
_DIVERGENCE_OPTIONS = ("ignore_index", "logit_scale", "softcap", *TEACHER_OPTIONS)


def _rows(logits: Tensor, labels: Tensor, teacher: Tensor | None = None) -> Rows:
    return Rows(logits, labels, None, 0, logits.shape[-1], teacher)


def _new_stats(logits: Tensor, width: int) -> Tensor:
    return logits.new_empty(
        (math.prod(logits.shape[:-1]), width), dtype=compute_dtype_for(logits.dtype)
    )


def _token_stats(logits: Tensor, labels: Tensor, *, options: LossOptions) -> Tensor:
    return backend_for(logits.device).token_stats(_rows(logits, labels), options)


token_stats = ops.define(
    "token_stats",
    operands="Tensor logits, Tensor labels",
    fields=TOKEN_OPTIONS,
    results="Tensor",
    kernel=_token_stats,
    fake=lambda logits, labels, options: _new_stats(logits, TOKEN_WIDTH),
)


def _token_gradient(
    logits: Tensor, labels: Tensor, stats: Tensor, factor: Tensor, *, options: LossOptions
) -> Tensor:
    out = prepare_buffer(torch.empty_like(logits))
    backend_for(out.device).token_gradient(out, _rows(logits, labels), stats, factor, options)
    return out


token_gradient = ops.define(
    "token_gradient",
    operands="Tensor logits, Tensor labels, Tensor stats, Tensor factor",
    fields=TOKEN_OPTIONS,
    results="Tensor",
    kernel=_token_gradient,
    fake=lambda logits, *others, options: torch.empty_like(logits),
)


def _pieces(rows: Rows) -> Iterator[tuple[Index, slice, Rows]]:
    """Yield pieces whose teacher the kernels can read, with their index and their range of rows."""
    logits = rows.logits
    assert rows.teacher is not None
    dtype = rows.teacher.dtype
    if compute_dtype_for(dtype) != compute_dtype_for(logits.dtype):
        dtype = compute_dtype_for(logits.dtype)
    if (rows.teacher.device, rows.teacher.dtype) == (logits.device, dtype):
        yield (), slice(None), rows
        return
    start = 0
    for index, piece in slices_of(rows, _TEACHER_PIECE_BYTES // rows.teacher.itemsize):
        assert piece.teacher is not None
        end = start + piece.target.numel()
        teacher = move(piece.teacher, logits.device).to(dtype)
        yield index, slice(start, end), piece._replace(teacher=teacher)
        start = end


def divergence_pass(
    rows: Rows,
    options: LossOptions,
    *,
    stats: Tensor | None = None,
    out: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """Return the statistics, unless they are given. With ``out``, also write the gradient there.

    Each piece of the teacher travels once for both.
    """
    backend = backend_for(rows.logits.device)
    result = _new_stats(rows.logits, DIVERGENCE_WIDTH) if stats is None else stats
    for index, tokens, piece in _pieces(rows):
        if stats is None:
            result[tokens] = backend.divergence_stats(piece, options)
        if out is not None and factor is not None:
            piece_factor = factor[tokens] if factor.dim() else factor
            backend.divergence_gradient(out[index], piece, result[tokens], piece_factor, options)
    return result


divergence_stats = ops.define(
    "divergence_stats",
    operands="Tensor logits, Tensor labels, Tensor teacher",
    fields=_DIVERGENCE_OPTIONS,
    results="Tensor",
    kernel=lambda *operands, options: divergence_pass(_rows(*operands), options),
    fake=lambda logits, *others, options: _new_stats(logits, DIVERGENCE_WIDTH),
)


def _divergence_gradient(
    logits: Tensor,
    labels: Tensor,
    teacher: Tensor,
    stats: Tensor,
    factor: Tensor,
    *,
    options: LossOptions,
) -> Tensor:
    out = prepare_buffer(torch.empty_like(logits))
    divergence_pass(_rows(logits, labels, teacher), options, stats=stats, out=out, factor=factor)
    return out


divergence_gradient = ops.define(
    "divergence_gradient",
    operands="Tensor logits, Tensor labels, Tensor teacher, Tensor stats, Tensor factor",
    fields=_DIVERGENCE_OPTIONS,
    results="Tensor",
    kernel=_divergence_gradient,
    fake=lambda logits, *others, options: torch.empty_like(logits),
)
