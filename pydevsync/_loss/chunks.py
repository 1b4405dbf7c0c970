"""The operators of a fused head, which take its tokens in chunks, so the whole logits never exist.

For each chunk, a product makes its logits, the objective takes their statistics and turns them
into their gradient, and two more products carry that to the features and the weight. A *product*
is a matrix multiplication.

With few tokens, all their logits take less memory than a float32 sum for the weight's gradient.
Then there is one *kept chunk*, whose gradient is held until backward does the weight's product.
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
from pydevsync._loss.cross_entropy_ops import ROW_OPTIONS
from pydevsync._loss.objectives import KERNEL_OBJECTIVES
from pydevsync._loss.teacher import Teacher, TeacherChunks

# The memory that a chunk's logits should take, within the limits on their rows.
_WORKSPACE_BYTES = 256 << 20
# Each chunk reads and writes the weight's whole gradient, so it must not be too short. A GPU
# multiplies so much faster than it moves memory that it needs the longer ones.
_FEWEST_CPU_ROWS = 1024
_FEWEST_ACCELERATOR_ROWS = 4096
_MOST_ROWS = 16_384


class HeadOperands(NamedTuple):
    """The operands of ``head_chunks``, in the order and with the names of its schema.

    Attributes:
        features: (tokens, features).
        adapter_features: If given, its product with ``adapter_weight`` is added to the logits.
        weight: The class weights.
        label_count: On the CPU, at least the number of tokens that are not ignored. If it is given,
            only that many go through the products.
        factor: For the objective's gradient, or None if no gradient is needed.
        needs_grad: For each of the first five operands.
        dtype: The dtype of the products' operands.
        wide_products: Whether the logits have the compute dtype, and are not rounded to ``dtype``.
        chunk_rows: The tokens in a chunk, or 0 to choose.
        keep_chunk: Take all tokens at once, and return the logits' gradient for the weight's.
        objective: A key of ``KERNEL_OBJECTIVES``.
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

    The gradients that are sums over tokens have the compute dtype.
    """

    stats: Tensor
    features_gradient: Tensor
    weight_gradient: Tensor
    bias_gradient: Tensor
    adapter_features_gradient: Tensor
    adapter_weight_gradient: Tensor
    logits_gradient: Tensor  # with padded rows, in place of the weight's gradient


class _Product(NamedTuple):
    """One of the products whose sum is the logits. A gradient that is not needed is None."""

    features: Tensor
    weight: Tensor
    features_gradient: Tensor | None
    weight_gradient: Tensor | None


def workspace_dtypes(head: HeadOperands) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes of a chunk's logits and of their gradient. If equal, they share memory.

    The gradient is an operand of products, so the second is also the dtype of the other operands.
    """
    operand_dtype = product_dtype(head.dtype, head.linear_weight.device)
    logits_dtype = compute_dtype_for(operand_dtype) if head.wide_products else operand_dtype
    return logits_dtype, operand_dtype


def rows_in_chunk(head: HeadOperands) -> int:
    """Return the most tokens that a chunk has."""
    if head.chunk_rows:
        return head.chunk_rows
    logits_dtype, _ = workspace_dtypes(head)
    row_bytes = len(head.linear_weight) * logits_dtype.itemsize
    rows = _WORKSPACE_BYTES // row_bytes
    rows -= rows % _FEWEST_CPU_ROWS
    fewest_rows = _FEWEST_CPU_ROWS if head.linear_weight.is_cpu else _FEWEST_ACCELERATOR_ROWS
    rows = min(max(rows, fewest_rows), _MOST_ROWS)
    # A teacher's logits take as much room again.
    return rows if head.teacher_features is None else rows // 2


def zero_ignored_tokens(features: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """Return the features with zeros for ignored tokens, since 0 times their NaN would be NaN."""
    if target.is_floating_point():
        return features
    return features.where(target.unsqueeze(-1) != options.ignore_index, 0)


def _select_tokens(target: Tensor, count: Tensor | None, options: LossOptions) -> Tensor | None:
    """Return the indices of ``count`` tokens that include all the counted ones, or None for all."""
    if count is None or int(count) >= len(target):
        return None
    is_ignored = (target == options.ignore_index).to(torch.uint8)
    return is_ignored.argsort(stable=True)[: int(count)]


def _new_results(head: HeadOperands) -> HeadResults:
    """Allocate the results, without filling them."""
    features = head.features
    tokens = features.shape[0]
    compute_dtype = compute_dtype_for(head.dtype)
    _, operand_dtype = workspace_dtypes(head)
    stats_width = KERNEL_OBJECTIVES[head.objective].stats_width
    for_features, for_weight, for_bias, for_adapter_features, for_adapter_weight = head.needs_grad

    def new_gradient(operand: Tensor | None, is_needed: bool, *, is_sum: bool) -> Tensor:
        if operand is None or not is_needed:
            return features.new_empty(0)
        return features.new_empty(operand.shape, dtype=compute_dtype if is_sum else operand.dtype)

    sums_weight_gradient = for_weight and not head.keep_chunk
    kept_rows = tokens if head.keep_chunk else 0
    return HeadResults(
        stats=features.new_empty((tokens, stats_width), dtype=compute_dtype),
        features_gradient=new_gradient(features, for_features, is_sum=False),
        weight_gradient=new_gradient(head.linear_weight, sums_weight_gradient, is_sum=True),
        bias_gradient=new_gradient(head.bias, for_bias, is_sum=True),
        adapter_features_gradient=new_gradient(
            head.adapter_features, for_adapter_features, is_sum=False
        ),
        adapter_weight_gradient=new_gradient(head.adapter_weight, for_adapter_weight, is_sum=True),
        logits_gradient=new_logits(head.linear_weight, kept_rows, operand_dtype),
    )


def _none_if_empty(gradient: Tensor) -> Tensor | None:
    return gradient if gradient.numel() else None


def _list_products(head: HeadOperands, results: HeadResults, dtype: torch.dtype) -> list[_Product]:
    """Return the head's own product, and then its adapter's, with their weights in ``dtype``."""
    own = _Product(
        features=head.features,
        weight=head.linear_weight.to(dtype),
        features_gradient=_none_if_empty(results.features_gradient),
        weight_gradient=_none_if_empty(results.weight_gradient),
    )
    if head.adapter_features is None or head.adapter_weight is None:
        return [own]
    adapter = _Product(
        features=head.adapter_features,
        weight=head.adapter_weight.to(dtype),
        features_gradient=_none_if_empty(results.adapter_features_gradient),
        weight_gradient=_none_if_empty(results.adapter_weight_gradient),
    )
    return [own, adapter]


class _ChunkRunner:
    """Holds the workspace of one pass over a head's chunks, and fills ``results`` from each.

    Args:
        token_count: How many tokens all the chunks have together.
    """

    def __init__(
        self, head: HeadOperands, results: HeadResults, token_count: int, options: LossOptions
    ) -> None:
        self._head = head
        self._results = results
        self._options = options
        self._objective = KERNEL_OBJECTIVES[head.objective]
        weight = head.linear_weight
        logits_dtype, operand_dtype = workspace_dtypes(head)
        self._products = _list_products(head, results, operand_dtype)
        self._bias = None if head.bias is None else head.bias.to(operand_dtype)

        if head.keep_chunk:
            self.chunk_rows = token_count
            self._logits = results.logits_gradient
        else:
            self.chunk_rows = min(rows_in_chunk(head), token_count)
            self._logits = prepare_buffer(new_logits(weight, self.chunk_rows, logits_dtype))
        # The gradient goes over the logits, unless it has another dtype.
        self._gradient = None
        if operand_dtype != logits_dtype and head.factor is not None:
            self._gradient = prepare_buffer(new_logits(weight, self.chunk_rows, operand_dtype))

        self._teacher = None
        if head.teacher_features is not None:
            self._teacher = TeacherChunks(
                Teacher(head.teacher_features, head.teacher_weight, head.teacher_bias),
                weight.device,
                token_count=token_count,
                chunk_rows=self.chunk_rows,
            )

    def run(self, tokens: slice | Tensor, *, is_first: bool) -> None:
        """Take the statistics of the chunk with these tokens, and add its part to the gradients."""
        head = self._head
        options = self._options
        target = head.target[tokens]
        classes = len(head.linear_weight)
        features_by_product = [
            zero_ignored_tokens(product.features[tokens], target, options).to(product.weight.dtype)
            for product in self._products
        ]
        logits = self._logits[: len(target), :classes]
        self._write_logits(logits, features_by_product)
        teacher = None if self._teacher is None else self._teacher.logits(tokens)
        rows = Rows(
            logits, target, head.weight, first_class=0, total_classes=classes, teacher=teacher
        )
        if head.factor is None:
            self._results.stats[tokens] = self._objective.stats(rows, options)
            return

        gradient = logits if self._gradient is None else self._gradient[: len(target), :classes]
        factor = head.factor if head.factor.dim() == 0 else head.factor[tokens]
        self._results.stats[tokens] = self._objective.stats_and_gradient_(
            gradient, rows, factor, options
        )
        for product, features in zip(self._products, features_by_product, strict=True):
            if product.features_gradient is not None:
                chunk_gradient = features_gradient(gradient, product.weight)
                chunk_gradient = zero_ignored_tokens(chunk_gradient, target, options)
                product.features_gradient[tokens] = chunk_gradient.to(product.features.dtype)
            if product.weight_gradient is not None:
                add_weight_gradient(product.weight_gradient, gradient, features, is_first=is_first)
        bias_gradient = self._results.bias_gradient
        if bias_gradient.numel():
            bias_gradient.add_(gradient.sum(0, dtype=bias_gradient.dtype))

    def _write_logits(self, logits: Tensor, features_by_product: Sequence[Tensor]) -> None:
        """Write the sum of the bias and of the products of one chunk."""
        own_features, *adapter_features = features_by_product
        own, *adapters = self._products
        write_logits(logits, own_features, own.weight, self._bias)
        for features, adapter in zip(adapter_features, adapters, strict=True):
            add_logits(logits, features, adapter.weight)


def _head_chunks(*operands: Any, options: LossOptions) -> tuple[Tensor, ...]:
    """Take the statistics of every token's logits, and the gradients that are asked for."""
    head = HeadOperands(*operands)
    memory.check_allocated(head.linear_weight)  # an offloaded weight has a shape but no storage
    results = _new_results(head)
    for result in results:
        prepare_buffer(result)  # it works in place
    selected = _select_tokens(head.target, head.label_count, options)
    token_count = len(head.target) if selected is None else len(selected)

    # Zero what is only added to, and what no chunk will write.
    results.bias_gradient.zero_()
    if selected is not None:
        results.stats.zero_()
        results.features_gradient.zero_()
        results.adapter_features_gradient.zero_()
    if token_count == 0:
        results.weight_gradient.zero_()
        results.adapter_weight_gradient.zero_()
        return tuple(results)

    with torch.autocast(head.features.device.type, enabled=False):
        runner = _ChunkRunner(head, results, token_count, options)
        for start in range(0, token_count, runner.chunk_rows):
            chunk = slice(start, start + runner.chunk_rows)
            runner.run(chunk if selected is None else selected[chunk], is_first=start == 0)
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
    fields=(*ROW_OPTIONS, "z_loss", "all_statistics", *token_ops.TEACHER_OPTIONS),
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
    selected = _select_tokens(target, count, options)
    if selected is not None:
        features = features[selected]
        target = target[selected]
    if len(features) == 0:
        return linear_weight.new_zeros(linear_weight.shape)
    dtype = logits_gradient.dtype
    scaled = features.to(factor.dtype) * factor
    scaled = zero_ignored_tokens(scaled, target, options)
    scaled = scaled.to(dtype)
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
    fake=lambda gradient, features, weight, *others, options: weight.new_empty(weight.shape),
)
