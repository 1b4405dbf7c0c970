"""The operators of a fused head, which take its tokens in chunks, so the whole logits never exist.

For each chunk, a product makes its logits, one kernel takes their statistics and turns them into
their gradient in place, and two more products carry that to the features and the weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, Rows, wide_dtype
from pydevsync._backends.products import CLASS_ALIGNMENT, add_product, class_ranges, product_dtype
from pydevsync._loss import ops
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.objectives import OBJECTIVES

_WORKSPACE_BYTES = 256 << 20
# Each chunk reads and writes the weight's whole gradient, so it must not be too short. A GPU
# multiplies so much faster than it moves memory that it needs the longer ones.
_FEWEST_CPU_ROWS = 1024
_FEWEST_ACCELERATOR_ROWS = 4096
_MOST_ROWS = 16_384


class HeadResults(NamedTuple):
    """What one pass over the chunks gives. Each tensor that was not asked for is empty."""

    stats: Tensor
    features_gradient: Tensor
    weight_gradient: Tensor  # in the wide dtype, as is the next
    bias_gradient: Tensor
    logits_gradient: Tensor  # with padded rows, in place of the weight's gradient


def _default_chunk_rows(classes: int, dtype: torch.dtype, device: torch.device) -> int:
    fewest = _FEWEST_CPU_ROWS if device.type == "cpu" else _FEWEST_ACCELERATOR_ROWS
    fitting = _WORKSPACE_BYTES // (classes * dtype.itemsize)
    return min(max(fitting - fitting % _FEWEST_CPU_ROWS, fewest), _MOST_ROWS)


def _new_workspace(linear_weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    classes = linear_weight.shape[0]
    padded = (classes + CLASS_ALIGNMENT - 1) // CLASS_ALIGNMENT * CLASS_ALIGNMENT
    return linear_weight.new_empty((rows, padded), dtype=product_dtype(dtype, linear_weight.device))


def _new_results(
    features: Tensor,
    linear_weight: Tensor,
    needs_grad: Sequence[bool],
    dtype: torch.dtype,
    keep_chunk: bool,
    objective: str,
) -> HeadResults:
    tokens = features.shape[0]
    wide = wide_dtype(dtype)
    for_features, for_weight, for_bias = needs_grad
    weight_shape = linear_weight.shape if for_weight and not keep_chunk else 0
    return HeadResults(
        stats=features.new_empty((tokens, OBJECTIVES[objective].stats_width), dtype=wide),
        features_gradient=features.new_empty(features.shape if for_features else 0),
        weight_gradient=features.new_empty(weight_shape, dtype=wide),
        bias_gradient=features.new_empty(linear_weight.shape[0] if for_bias else 0, dtype=wide),
        logits_gradient=_new_workspace(linear_weight, tokens if keep_chunk else 0, dtype),
    )


def _chosen_tokens(target: Tensor, count: Tensor | None, options: LossOptions) -> Tensor | None:
    """Return the indices of ``count`` tokens that include all the counted ones, or None for all."""
    if count is None or int(count) >= len(target):
        return None
    is_ignored = (target == options.ignore_index).to(torch.uint8)
    return is_ignored.argsort(stable=True)[: int(count)]


def counted_features(features: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """Zero the features of ignored tokens, since a zero gradient times their NaN would be NaN."""
    if target.is_floating_point():
        return features
    return features.where(target.unsqueeze(-1) != options.ignore_index, 0)


def _write_logits(logits: Tensor, features: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    for classes in class_ranges(len(matrix), matrix.dtype, matrix.device):
        if bias is None:
            torch.mm(features, matrix[classes].t(), out=logits[:, classes])
        else:
            torch.addmm(bias[classes], features, matrix[classes].t(), out=logits[:, classes])


def _features_gradient(logits_gradient: Tensor, matrix: Tensor) -> Tensor:
    first, *others = class_ranges(len(matrix), matrix.dtype, matrix.device)
    gradient = torch.mm(logits_gradient[:, first], matrix[first])
    for classes in others:
        gradient.addmm_(logits_gradient[:, classes], matrix[classes])
    return gradient


def _add_weight_gradient(
    total: Tensor, logits_gradient: Tensor, features: Tensor, is_first: bool
) -> None:
    for classes in class_ranges(len(total), features.dtype, features.device):
        add_product(total[classes], logits_gradient[:, classes].t(), features, first=is_first)


def _head_chunks(
    features: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    count: Tensor | None,
    factor: Tensor | None,
    needs_grad: Sequence[bool],
    dtype: torch.dtype,
    chunk_rows: int,
    keep_chunk: bool,
    objective: str,
    *,
    options: LossOptions,
) -> HeadResults:
    """Take the statistics of every token's logits, and the gradients that are asked for.

    Args:
        features: (tokens, features).
        count: On the CPU, at least the number of tokens that are not ignored. If it is given,
            only that many go through the products.
        factor: For the objective's gradient, if any is needed.
        needs_grad: Whether the features, the weight and the bias need a gradient.
        dtype: That of the logits.
        chunk_rows: The tokens in a chunk, or 0 to choose.
        keep_chunk: Take all tokens at once, and return the logits' gradient for the weight's.
    """
    memory.check_allocated(linear_weight)
    results = _new_results(features, linear_weight, needs_grad, dtype, keep_chunk, objective)
    for result in results:
        prepare_buffer(result)
    for_features, for_weight, for_bias = needs_grad
    classes = len(linear_weight)
    chosen = _chosen_tokens(target, count, options)
    rows = len(target if chosen is None else chosen)
    results.bias_gradient.zero_()
    if chosen is not None:
        results.stats.zero_()
        results.features_gradient.zero_()
    if not rows:
        results.weight_gradient.zero_()
        return results

    matrix = linear_weight.to(results.logits_gradient.dtype)
    bias = None if bias is None else bias.to(matrix.dtype)
    if keep_chunk:
        workspace = results.logits_gradient
    else:
        chunk_rows = chunk_rows or _default_chunk_rows(classes, matrix.dtype, matrix.device)
        workspace = prepare_buffer(_new_workspace(linear_weight, min(chunk_rows, rows), dtype))
    for start in range(0, rows, len(workspace)):
        chunk = slice(start, start + len(workspace))
        tokens = chunk if chosen is None else chosen[chunk]
        chunk_target = target[tokens]
        chunk_features = counted_features(features[tokens], chunk_target, options).to(matrix.dtype)
        logits = workspace[: len(chunk_features), :classes]
        _write_logits(logits, chunk_features, matrix, bias)
        chunk_logits = Rows(logits, chunk_target, weight, first_class=0, total_classes=classes)
        if factor is None:
            results.stats[tokens] = OBJECTIVES[objective].stats(chunk_logits, options)
            continue
        chunk_factor = factor[tokens] if factor.dim() else factor
        results.stats[tokens] = OBJECTIVES[objective].stats_and_gradient_(
            chunk_logits, chunk_factor, options
        )
        if for_features:
            gradient = counted_features(_features_gradient(logits, matrix), chunk_target, options)
            results.features_gradient[tokens] = gradient.to(features.dtype)
        if for_weight and not keep_chunk:
            _add_weight_gradient(results.weight_gradient, logits, chunk_features, start == 0)
        if for_bias:
            results.bias_gradient.add_(logits.sum(0, dtype=results.bias_gradient.dtype))
    return results


def _head_chunks_without_autocast(
    features: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    with torch.autocast(features.device.type, enabled=False):
        return tuple(_head_chunks(features, *args, **kwargs))


def _fake_head_chunks(
    features: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    count: Tensor | None,
    factor: Tensor | None,
    needs_grad: Sequence[bool],
    dtype: torch.dtype,
    chunk_rows: int,
    keep_chunk: bool,
    objective: str,
    *,
    options: LossOptions,
) -> tuple[Tensor, ...]:
    return tuple(_new_results(features, linear_weight, needs_grad, dtype, keep_chunk, objective))


head_chunks = ops.define(
    "head_chunks",
    operands=(
        "Tensor features, Tensor linear_weight, Tensor? bias, Tensor target, Tensor? weight, "
        "Tensor? count, Tensor? factor, bool[] needs_grad, ScalarType dtype, SymInt chunk_rows, "
        "bool keep_chunk, str objective"
    ),
    fields=(*ops.ROW_OPTIONS, "z_loss"),
    results="(Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_head_chunks_without_autocast,
    fake=_fake_head_chunks,
)


def _kept_chunk_product(
    logits_gradient: Tensor,
    features: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    count: Tensor | None,
    factor: Tensor,
    *,
    options: LossOptions,
) -> Tensor:
    """Return ``factor`` times the weight's gradient, from the chunk that ``head_chunks`` kept.

    The factor goes on the features, which are small, and the product straight into the result.
    """
    chosen = _chosen_tokens(target, count, options)
    if chosen is not None:
        features = features[chosen]
        target = target[chosen]
    if not len(features):
        return linear_weight.new_zeros(linear_weight.shape)
    dtype = logits_gradient.dtype
    scaled = counted_features(features.to(factor.dtype) * factor, target, options).to(dtype)
    total_dtype = dtype if dtype == linear_weight.dtype else wide_dtype(dtype)
    total = prepare_buffer(linear_weight.new_empty(linear_weight.shape, dtype=total_dtype))
    with torch.autocast(features.device.type, enabled=False):
        _add_weight_gradient(total, logits_gradient[: len(features)], scaled, is_first=True)
    return total.to(linear_weight.dtype)


kept_chunk_product = ops.define(
    "kept_chunk_product",
    operands=(
        "Tensor logits_gradient, Tensor features, Tensor linear_weight, Tensor target, "
        "Tensor? count, Tensor factor"
    ),
    fields=("ignore_index",),
    results="Tensor",
    kernel=_kept_chunk_product,
    fake=lambda gradient, features, matrix, *others, options: matrix.new_empty(matrix.shape),
)
