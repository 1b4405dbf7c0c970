"""The native back ends' token statistics and divergences.

Their operands become the tuple of csrc/common/token_arguments.h.
"""

import abc
import math

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.arguments import TokenArgs, ViewArgs
from pydevsync._backends.interface import (
    DIVERGENCE_WIDTH,
    TOKEN_FACTORS,
    TOKEN_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._errors import describe


def _optional_view_args(tensor: Tensor | None, logits: Tensor) -> ViewArgs:
    """Describe a teacher or a gradient to a kernel. One that is absent has a null address."""
    if tensor is None:
        return 0, memory.DTYPE_CODES[logits.dtype], logits.stride()
    if compute_dtype_for(tensor.dtype) != compute_dtype_for(logits.dtype):
        raise RuntimeError(f"pydevsync: {describe(tensor)} cannot go with {describe(logits)}.")
    return memory.view_args(tensor, logits)


def _token_args(
    rows: Rows,
    stats: Tensor,
    options: LossOptions,
    *,
    out: Tensor | None = None,
    factor: Tensor | None = None,
) -> TokenArgs:
    logits = rows.logits
    device = logits.device
    dtype = compute_dtype_for(logits.dtype)
    row_count = math.prod(logits.shape[:-1])
    has_row_factors = factor is not None and factor.dim() > 0
    if rows.teacher is None:
        stats_count = row_count * TOKEN_WIDTH
        factor_count = row_count * TOKEN_FACTORS
    else:
        stats_count = row_count * DIVERGENCE_WIDTH
        factor_count = row_count if has_row_factors else 1
    factor_step = 1 if has_row_factors else 0
    option_args = (
        options.ignore_index,
        options.logit_scale,
        options.softcap,
        options.teacher_logit_scale,
        options.teacher_softcap,
        options.beta,
        options.all_statistics,
    )
    return (
        logits.shape,
        memory.view_args(logits, logits),
        _optional_view_args(rows.teacher, logits),
        _optional_view_args(out, logits),
        memory.array_address(rows.target, device, torch.int64, row_count),
        option_args,
        memory.array_address(stats, device, dtype, stats_count),
        memory.array_address(factor, device, dtype, factor_count),
        factor_step,
    )


def _new_stats(rows: Rows, width: int) -> Tensor:
    logits = rows.logits
    row_count = math.prod(logits.shape[:-1])
    return logits.new_empty((row_count, width), dtype=compute_dtype_for(logits.dtype))


class NativeTokens(abc.ABC):
    """The part of ``NativeBackend`` that computes the token statistics and the divergences."""

    @abc.abstractmethod
    def _run_token_stats(self, device: torch.device, problem: TokenArgs) -> None: ...

    @abc.abstractmethod
    def _run_token_gradient(self, device: torch.device, problem: TokenArgs) -> None: ...

    @abc.abstractmethod
    def _run_divergence_stats(self, device: torch.device, problem: TokenArgs) -> None: ...

    @abc.abstractmethod
    def _run_divergence_gradient(self, device: torch.device, problem: TokenArgs) -> None: ...

    def token_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        stats = _new_stats(rows, TOKEN_WIDTH)
        if stats.numel():
            self._run_token_stats(stats.device, _token_args(rows, stats, options))
        return stats

    def token_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if out.numel():
            problem = _token_args(rows, stats, options, out=out, factor=factor)
            self._run_token_gradient(out.device, problem)

    def divergence_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        stats = _new_stats(rows, DIVERGENCE_WIDTH)
        if stats.numel():
            self._run_divergence_stats(stats.device, _token_args(rows, stats, options))
        return stats

    def divergence_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if out.numel():
            problem = _token_args(rows, stats, options, out=out, factor=factor)
            self._run_divergence_gradient(out.device, problem)
