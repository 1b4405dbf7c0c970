"""One pass over the tokens of a fused head, a chunk at a time, so the whole logits never exist.

For each chunk: a product makes its logits, the row kernels take their loss and turn them into
their gradient in place, and two more products carry that to the input and the weight.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import RowSpec, wide_dtype
from pydevsync._backends.products import add_product, product_dtype
from pydevsync._loss import ops
from pydevsync._loss.rows import labels_in

_WORKSPACE_BYTES = 256 << 20
# Each chunk reads and writes the weight's whole gradient, so it must not be too short.
_FEWEST_ROWS, _MOST_ROWS = 1024, 16_384
# Products are fastest on aligned rows, and a vocabulary such as 50,257 is odd.
_ROW_ALIGNMENT = 64


def _chunk_rows(classes: int, dtype: torch.dtype) -> int:
    fitting = _WORKSPACE_BYTES // (max(classes, 1) * dtype.itemsize)
    return min(max(fitting // _FEWEST_ROWS, 1) * _FEWEST_ROWS, _MOST_ROWS)


def _gradients_like(
    input: Tensor, linear_weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """One that is not wanted is empty."""
    wide = wide_dtype(linear_weight.dtype)
    return (
        input.new_empty(input.shape if wanted[0] else 0),
        input.new_empty(linear_weight.shape if wanted[1] else 0, dtype=wide),
        input.new_empty(len(linear_weight) if wanted[2] else 0, dtype=wide),
    )


def _head_pass(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    upstream: Tensor,
    wanted: Sequence[bool],
    dtype: torch.dtype,
    chunk_rows: int,
    skip_ignored: bool,
    z_loss: float,
    reduction: str,
    *fields: Any,
) -> tuple[Tensor, ...]:
    spec, device = RowSpec(*fields), input.device
    backend, classes, dtype = backend_for(device), spec.total_classes, product_dtype(dtype, device)
    memory.address(linear_weight, device)
    d_input, d_weight, d_bias = map(backend.fresh, _gradients_like(input, linear_weight, wanted))
    d_bias.zero_()
    kept = None
    if skip_ignored and not target.is_floating_point():
        kept = (target != spec.ignore_index).nonzero().squeeze(1)
        target, upstream = target[kept], upstream[kept] if upstream.dim() else upstream
        d_input.zero_()
    rows = len(target)
    if not rows:
        d_weight.zero_()

    def finish(stats: Tensor, target: Tensor, reduction: str) -> tuple[Tensor, Tensor, Tensor]:
        return backend.finish_rows(
            stats[None], labels_in(target), weight, classes, spec.ignore_index, z_loss, reduction
        )

    matrix, bias = linear_weight.to(dtype), None if bias is None else bias.to(dtype)
    chunk_rows = chunk_rows or _chunk_rows(classes, dtype)
    shape = min(chunk_rows, rows), classes + -classes % _ROW_ALIGNMENT
    workspace = backend.fresh(matrix.new_empty(shape))
    stats = input.new_empty((rows, 4), dtype=wide_dtype(dtype))
    for start in range(0, rows, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        tokens = chunk if kept is None else kept[chunk]
        features, part = input[tokens].to(dtype), target[chunk]
        logits = workspace[: len(features), :classes]
        if bias is None:
            torch.mm(features, matrix.t(), out=logits)
        else:
            torch.addmm(bias, features, matrix.t(), out=logits)
        stats[chunk] = backend.row_stats(logits, part, weight, spec)
        if not any(wanted):
            continue
        saved, factor = (
            finish(stats[chunk], part, "sum")[2],
            upstream[chunk] if upstream.dim() else upstream,
        )
        backend.row_gradient(logits, logits, part, weight, saved, factor, None, spec)
        if wanted[0]:
            d_input[tokens] = torch.mm(logits, matrix).to(input.dtype)
        if wanted[1]:
            add_product(d_weight, logits.t(), features, first=not start)
        if wanted[2]:
            d_bias += logits.sum(0, dtype=d_bias.dtype)

    loss, divisor, _ = finish(stats, target, reduction)
    if kept is not None and reduction == "none":
        loss = loss.new_zeros(len(input)).index_copy_(0, kept, loss)
    return loss, divisor, d_input, d_weight, d_bias


def _without_autocast(input: Tensor, *others: Any) -> tuple[Tensor, ...]:
    with torch.autocast(input.device.type, enabled=False):
        return _head_pass(input, *others)


def _fake_head_pass(input: Tensor, linear_weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    wanted, wide, reduction = others[4], wide_dtype(others[5]), others[9]
    loss = input.new_empty((input.shape[0],) if reduction == "none" else (), dtype=wide)
    return loss, loss.new_empty(()), *_gradients_like(input, linear_weight, wanted)


# Returns the loss, the mean's divisor, and the wanted gradients for the input, weight and bias.
# Those are of the rows' losses times ``upstream``, which is () or (rows,), whatever the reduction.
head_pass = ops.define(
    "head_pass(Tensor input, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, "
    "Tensor upstream, bool[] wanted, ScalarType dtype, SymInt chunk_rows, bool skip_ignored, "
    f"float z_loss, str reduction, {ops.SPEC}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _without_autocast,
    _fake_head_pass,
)
