"""The token statistics and the divergences as the tuple of csrc/common/token_arguments.h."""

import abc
import math

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import (
    DIVERGENCE_WIDTH,
    TOKEN_FACTORS,
    TOKEN_WIDTH,
    LossOptions,
    Rows,
    compute_dtype_for,
)
from pydevsync._backends.native_bulk import Arguments
from pydevsync._errors import describe


def _view_beside(tensor: Tensor | None, logits: Tensor) -> memory.View:
    """Return the view of a teacher or of a gradient. One that is absent has a null address."""
    if tensor is None:
        return 0, memory.DTYPE_CODES[logits.dtype], logits.stride()
    if compute_dtype_for(tensor.dtype) != compute_dtype_for(logits.dtype):
        raise RuntimeError(f"pydevsync: {describe(tensor)} cannot go with {describe(logits)}.")
    return memory.view(tensor, logits)


def _arguments(
    rows: Rows,
    stats: Tensor,
    options: LossOptions,
    *,
    out: Tensor | None = None,
    factor: Tensor | None = None,
) -> Arguments:
    logits = rows.logits
    device = logits.device
    dtype = compute_dtype_for(logits.dtype)
    count = math.prod(logits.shape[:-1])
    has_factor_for_each = factor is not None and factor.dim() > 0
    if rows.teacher is None:
        stats_count = count * TOKEN_WIDTH
        factor_count = count * TOKEN_FACTORS
    else:
        stats_count = count * DIVERGENCE_WIDTH
        factor_count = count if has_factor_for_each else 1
    settings = (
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
        memory.view(logits, logits),
        _view_beside(rows.teacher, logits),
        _view_beside(out, logits),
        memory.array(rows.target, device, torch.int64, count),
        settings,
        memory.array(stats, device, dtype, stats_count),
        memory.array(factor, device, dtype, factor_count),
        int(has_factor_for_each),
    )


class NativeTokens(abc.ABC):
    """``kernels`` is "token" or "divergence", which begins the names of a module's functions."""

    @abc.abstractmethod
    def _run_token_stats(self, kernels: str, device: torch.device, problem: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_token_gradient(
        self, kernels: str, device: torch.device, problem: Arguments
    ) -> None: ...

    def _stats(self, kernels: str, width: int, rows: Rows, options: LossOptions) -> Tensor:
        logits = rows.logits
        shape = math.prod(logits.shape[:-1]), width
        stats = logits.new_empty(shape, dtype=compute_dtype_for(logits.dtype))
        if stats.numel():
            self._run_token_stats(kernels, stats.device, _arguments(rows, stats, options))
        return stats

    def token_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return self._stats("token", TOKEN_WIDTH, rows, options)

    def token_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if out.numel():
            problem = _arguments(rows, stats, options, out=out, factor=factor)
            self._run_token_gradient("token", out.device, problem)

    def divergence_stats(self, rows: Rows, options: LossOptions) -> Tensor:
        return self._stats("divergence", DIVERGENCE_WIDTH, rows, options)

    def divergence_gradient(
        self, out: Tensor, rows: Rows, stats: Tensor, factor: Tensor, options: LossOptions
    ) -> None:
        if out.numel():
            problem = _arguments(rows, stats, options, out=out, factor=factor)
            self._run_token_gradient("divergence", out.device, problem)
