"""The back ends' token statistics and divergences as torch operators. ``ops.py`` explains why.

A teacher's logits may be on any device. They come to the student's in pieces.
"""

from collections.abc import Iterator
from typing import NamedTuple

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

# The fields of LossOptions that each kind of kernel reads.
_TOKEN_OPTIONS = ("ignore_index", "logit_scale", "softcap", "all_statistics")
TEACHER_OPTIONS = ("teacher_logit_scale", "teacher_softcap", "beta")
_DIVERGENCE_OPTIONS = ("ignore_index", "logit_scale", "softcap", *TEACHER_OPTIONS)


def _whole_rows(logits: Tensor, labels: Tensor, teacher: Tensor | None = None) -> Rows:
    classes = logits.shape[-1]
    return Rows(logits, labels, weight=None, first_class=0, total_classes=classes, teacher=teacher)


def _token_stats(logits: Tensor, labels: Tensor, *, options: LossOptions) -> Tensor:
    return backend_for(logits.device).token_stats(_whole_rows(logits, labels), options)


token_stats = ops.define(
    "token_stats",
    operands="Tensor logits, Tensor labels",
    fields=_TOKEN_OPTIONS,
    results="Tensor",
    kernel=_token_stats,
    fake=lambda logits, labels, options: ops.new_stats(logits, TOKEN_WIDTH),
)


def _token_gradient(
    logits: Tensor, labels: Tensor, stats: Tensor, factor: Tensor, *, options: LossOptions
) -> Tensor:
    rows = _whole_rows(logits, labels)
    out = prepare_buffer(torch.empty_like(logits))
    backend_for(out.device).token_gradient(out, rows, stats, factor, options)
    return out


token_gradient = ops.define(
    "token_gradient",
    operands="Tensor logits, Tensor labels, Tensor stats, Tensor factor",
    fields=_TOKEN_OPTIONS,
    results="Tensor",
    kernel=_token_gradient,
    fake=lambda logits, *others, options: torch.empty_like(logits),
)


class _Piece(NamedTuple):
    """Some rows, with a teacher that is on their device and has a dtype that the kernels take.

    Attributes:
        logits_index: Picks these rows from the logits, or from their gradient.
        row_range: Picks them from a tensor that has one dimension for all the rows.
    """

    rows: Rows
    logits_index: Index
    row_range: slice


def _teacher_pieces(rows: Rows) -> Iterator[_Piece]:
    """Yield the rows in pieces, so that a teacher that must be moved or cast is never whole."""
    logits = rows.logits
    assert rows.teacher is not None
    teacher_dtype = rows.teacher.dtype
    if compute_dtype_for(teacher_dtype) != compute_dtype_for(logits.dtype):
        teacher_dtype = compute_dtype_for(logits.dtype)
    if rows.teacher.device == logits.device and rows.teacher.dtype == teacher_dtype:
        yield _Piece(rows, logits_index=(), row_range=slice(None))
        return
    start = 0
    for index, piece in slices_of(rows, _TEACHER_PIECE_BYTES // rows.teacher.itemsize):
        assert piece.teacher is not None
        end = start + piece.target.numel()
        teacher = move(piece.teacher, logits.device).to(teacher_dtype)
        yield _Piece(piece._replace(teacher=teacher), index, row_range=slice(start, end))
        start = end


def run_divergence(
    rows: Rows,
    options: LossOptions,
    *,
    stats: Tensor | None = None,
    out: Tensor | None = None,
    factor: Tensor | None = None,
) -> Tensor:
    """Return the statistics of a divergence, and write its gradient if there is an ``out``.

    Each piece of the teacher travels once for both.

    Args:
        stats: The statistics, if they are known already.
        factor: Goes with ``out``.
    """
    backend = backend_for(rows.logits.device)
    needs_stats = stats is None
    if stats is None:
        stats = ops.new_stats(rows.logits, DIVERGENCE_WIDTH)
    for piece, logits_index, row_range in _teacher_pieces(rows):
        if needs_stats:
            stats[row_range] = backend.divergence_stats(piece, options)
        if out is not None and factor is not None:
            piece_factor = factor if factor.dim() == 0 else factor[row_range]
            backend.divergence_gradient(
                out[logits_index], piece, stats[row_range], piece_factor, options
            )
    return stats


def _divergence_stats(
    logits: Tensor, labels: Tensor, teacher: Tensor, *, options: LossOptions
) -> Tensor:
    return run_divergence(_whole_rows(logits, labels, teacher), options)


divergence_stats = ops.define(
    "divergence_stats",
    operands="Tensor logits, Tensor labels, Tensor teacher",
    fields=_DIVERGENCE_OPTIONS,
    results="Tensor",
    kernel=_divergence_stats,
    fake=lambda logits, *others, options: ops.new_stats(logits, DIVERGENCE_WIDTH),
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
    rows = _whole_rows(logits, labels, teacher)
    out = prepare_buffer(torch.empty_like(logits))
    run_divergence(rows, options, stats=stats, out=out, factor=factor)
    return out


divergence_gradient = ops.define(
    "divergence_gradient",
    operands="Tensor logits, Tensor labels, Tensor teacher, Tensor stats, Tensor factor",
    fields=_DIVERGENCE_OPTIONS,
    results="Tensor",
    kernel=_divergence_gradient,
    fake=lambda logits, *others, options: torch.empty_like(logits),
)
