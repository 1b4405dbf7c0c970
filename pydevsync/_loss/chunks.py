"""The operators of a fused head, which take its tokens in chunks, so the whole logits never exist.

For each chunk, a product makes its logits, the objective takes their statistics and turns them
into their gradient, and two more products carry that to the features and the weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._backends.products import (
    add_logits,
    add_weight_gradient,
    features_gradient,
    new_logits,
    product_dtype,
    write_logits,
)
from pydevsync._loss import ops, token_ops
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.objectives import OBJECTIVES
from pydevsync._loss.teacher import Teacher, TeacherChunks

_WORKSPACE_BYTES = 256 << 20
# Each chunk reads and writes the weight's whole gradient, so it must not be too short. A GPU
# multiplies so much faster than it moves memory that it needs the longer ones.
_FEWEST_CPU_ROWS = 1024
_FEWEST_ACCELERATOR_ROWS = 4096
_MOST_ROWS = 16_384


class HeadOperands(NamedTuple):
    """The operands of ``head_chunks``.

    Attributes:
        features: (tokens, features).
        adapter_features: If given, its product with ``adapter_weight`` is added to the logits.
        label_count: On the CPU, at least the number of tokens that are not ignored. If it is given,
            only that many go through the products.
        factor: For the objective's gradient, if any is needed.
        needs_grad: For each of the first five operands.
        dtype: That of the products' operands.
        wide_products: Whether the logits have the wide dtype, and not that one.
        chunk_rows: The tokens in a chunk, or 0 to choose.
        keep_chunk: Take all tokens at once, and return the logits' gradient for the weight's.
    """

    features: Tensor
    linear_weight: Tensor
    bias: Tensor | None
    adapter_features: Tensor | None
    adapter_weight: Tensor | None
    teacher_features: Tensor | None
    teacher_weight: Tensor | None
    teacher_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    label_count: Tensor | None
    factor: Tensor | None
    needs_grad: Sequence[bool]
    dtype: torch.dtype
    wide_products: bool
    chunk_rows: int
    keep_chunk: bool
    objective: str


class HeadResults(NamedTuple):
    """What one pass over the chunks gives. Each tensor that was not asked for is empty.

    The gradients that are sums over tokens have the wide dtype.
    """

    stats: Tensor
    features_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor
    adapter_features_gradient: Tensor
    adapter_weight_gradient: Tensor
    logits_gradient: Tensor  # with padded rows, in place of the weight's gradient


class _Product(NamedTuple):
    """One product that the logits are the sum of, and its gradients, if they are wanted."""

    features: Tensor
    matrix: Tensor
    features_gradient: Tensor | None
    weight_gradient: Tensor | None


def workspace_dtypes(head: HeadOperands) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of a chunk's logits and of their gradient. If equal, they share memory."""
    dtype = product_dtype(head.dtype, head.linear_weight.device)
    return compute_dtype_for(dtype) if head.wide_products else dtype, dtype


def rows_in_chunk(head: HeadOperands) -> int:
    """Return the most tokens that a chunk has."""
    if head.chunk_rows:
        return head.chunk_rows
    logits_dtype, _ = workspace_dtypes(head)
    fewest = _FEWEST_CPU_ROWS if head.linear_weight.is_cpu else _FEWEST_ACCELERATOR_ROWS
    fitting = _WORKSPACE_BYTES // (len(head.linear_weight) * logits_dtype.itemsize)
    rows = min(max(fitting - fitting % _FEWEST_CPU_ROWS, fewest), _MOST_ROWS)
    # A teacher's logits take as much room again.
    return rows if head.teacher_features is None else rows // 2


def _new_results(head: HeadOperands) -> HeadResults:
    features = head.features
    tokens = features.shape[0]
    wide = compute_dtype_for(head.dtype)
    for_features, for_weight, for_bias, for_adapter_features, for_adapter_weight = head.needs_grad

    def new_gradient(operand: Tensor | None, is_wanted: bool, is_sum: bool) -> Tensor:
        if operand is None or not is_wanted:
            return features.new_empty(0)
        return features.new_empty(operand.shape, dtype=wide if is_sum else operand.dtype)

    kept_rows = tokens if head.keep_chunk else 0
    return HeadResults(
        features.new_empty((tokens, OBJECTIVES[head.objective].stats_width), dtype=wide),
        new_gradient(features, for_features, is_sum=False),
        new_gradient(head.linear_weight, for_weight and not head.keep_chunk, is_sum=True),
        new_gradient(head.bias, for_bias, is_sum=True),
        new_gradient(head.adapter_features, for_adapter_features, is_sum=False),
        new_gradient(head.adapter_weight, for_adapter_weight, is_sum=True),
        new_logits(head.linear_weight, kept_rows, workspace_dtypes(head)[1]),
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


def _products(head: HeadOperands, results: HeadResults, dtype: torch.dtype) -> list[_Product]:
    """Return the head's own product, and then its adapter's, if it has one."""

    def product(features: Tensor, weight: Tensor, *gradients: Tensor) -> _Product:
        wanted = [gradient if gradient.numel() else None for gradient in gradients]
        return _Product(features, weight.to(dtype), *wanted)

    own_gradients = results.features_gradient, results.weight_gradient
    products = [product(head.features, head.linear_weight, *own_gradients)]
    if head.adapter_features is not None and head.adapter_weight is not None:
        gradients = results.adapter_features_gradient, results.adapter_weight_gradient
        products.append(product(head.adapter_features, head.adapter_weight, *gradients))
    return products


class _Pass:
    """One pass over the chunks of a head, which fills ``results``."""

    def __init__(
        self, head: HeadOperands, results: HeadResults, tokens: int, options: LossOptions
    ) -> None:
        self._head = head
        self._results = results
        self._options = options
        weight = head.linear_weight
        logits_dtype, dtype = workspace_dtypes(head)
        self._products = _products(head, results, dtype)
        self._bias = None if head.bias is None else head.bias.to(dtype)
        self.chunk_rows = tokens if head.keep_chunk else min(rows_in_chunk(head), tokens)
        if head.keep_chunk:
            self._logits = results.logits_gradient
        else:
            self._logits = prepare_buffer(new_logits(weight, self.chunk_rows, logits_dtype))
        self._narrow_gradient = None
        if dtype != logits_dtype and head.factor is not None:
            self._narrow_gradient = prepare_buffer(new_logits(weight, self.chunk_rows, dtype))
        self._teacher = None
        if head.teacher_features is not None:
            self._teacher = TeacherChunks(
                Teacher(head.teacher_features, head.teacher_weight, head.teacher_bias),
                weight.device,
                tokens=tokens,
                chunk_rows=self.chunk_rows,
            )

    def run(self, tokens: slice | Tensor, is_first: bool) -> None:
        """Take the statistics of one chunk, and add its part to the gradients."""
        head = self._head
        options = self._options
        objective = OBJECTIVES[head.objective]
        target = head.target[tokens]
        features = [
            counted_features(product.features[tokens], target, options).to(product.matrix.dtype)
            for product in self._products
        ]
        classes = len(head.linear_weight)
        logits = self._logits[: len(target), :classes]
        write_logits(logits, features[0], self._products[0].matrix, self._bias)
        if len(features) > 1:
            add_logits(logits, features[1], self._products[1].matrix)
        teacher = None if self._teacher is None else self._teacher.logits(tokens)
        rows = Rows(logits, target, head.weight, 0, classes, teacher)
        if head.factor is None:
            self._results.stats[tokens] = objective.stats(rows, options)
            return

        gradient = logits
        if self._narrow_gradient is not None:
            gradient = self._narrow_gradient[: len(target), :classes]
        factor = head.factor[tokens] if head.factor.dim() else head.factor
        self._results.stats[tokens] = objective.stats_and_gradient_(gradient, rows, factor, options)
        for product, chunk in zip(self._products, features, strict=True):
            if product.features_gradient is not None:
                part = counted_features(
                    features_gradient(gradient, product.matrix), target, options
                )
                product.features_gradient[tokens] = part.to(product.features_gradient.dtype)
            if product.weight_gradient is not None:
                add_weight_gradient(product.weight_gradient, gradient, chunk, is_first=is_first)
        bias_gradient = self._results.bias_gradient
        if bias_gradient.numel():
            bias_gradient.add_(gradient.sum(0, dtype=bias_gradient.dtype))


def _head_chunks(*operands: Any, options: LossOptions) -> tuple[Tensor, ...]:
    """Take the statistics of every token's logits, and the gradients that are asked for."""
    head = HeadOperands(*operands)
    memory.check_allocated(head.linear_weight)
    results = _new_results(head)
    for result in results:
        prepare_buffer(result)
    chosen = _chosen_tokens(head.target, head.label_count, options)
    tokens = len(head.target if chosen is None else chosen)
    results.bias_gradient.zero_()
    if chosen is not None:
        results.stats.zero_()
        results.features_gradient.zero_()
        results.adapter_features_gradient.zero_()
    if not tokens:
        results.weight_gradient.zero_()
        results.adapter_weight_gradient.zero_()
        return tuple(results)

    with torch.autocast(head.features.device.type, enabled=False):
        one_pass = _Pass(head, results, tokens, options)
        for start in range(0, tokens, one_pass.chunk_rows):
            chunk = slice(start, start + one_pass.chunk_rows)
            one_pass.run(chunk if chosen is None else chosen[chunk], is_first=start == 0)
    return tuple(results)


_head_chunks_operator = ops.define(
    "head_chunks",
    operands=(
        "Tensor features, Tensor linear_weight, Tensor? bias, Tensor? adapter_features, "
        "Tensor? adapter_weight, Tensor? teacher_features, Tensor? teacher_weight, "
        "Tensor? teacher_bias, Tensor target, Tensor? weight, Tensor? label_count, "
        "Tensor? factor, bool[] needs_grad, ScalarType dtype, bool wide_products, "
        "SymInt chunk_rows, bool keep_chunk, str objective"
    ),
    fields=(*ops.ROW_OPTIONS, "z_loss", "all_statistics", *token_ops.TEACHER_OPTIONS),
    results="(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_head_chunks,
    fake=lambda *operands, options: tuple(_new_results(HeadOperands(*operands))),
)


def head_chunks(head: HeadOperands, options: LossOptions) -> HeadResults:
    """Run one pass over the chunks of a head, as one operator."""
    return HeadResults(*_head_chunks_operator(*head, options=options))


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
    total_dtype = dtype if dtype == linear_weight.dtype else compute_dtype_for(dtype)
    total = prepare_buffer(linear_weight.new_empty(linear_weight.shape, dtype=total_dtype))
    with torch.autocast(features.device.type, enabled=False):
        add_weight_gradient(total, logits_gradient[: len(features)], scaled, is_first=True)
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
