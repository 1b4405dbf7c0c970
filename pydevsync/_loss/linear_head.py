"""The source of logits that is a linear layer, and computes them in chunks of tokens.

This file decides what to compute. ``chunks.py`` has the loop, and says what a kept chunk is.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._backends.products import product_dtype
from pydevsync._loss import ops
from pydevsync._loss.chunks import (
    HeadOperands,
    head_chunks,
    kept_chunk_product,
    zero_ignored_tokens,
)
from pydevsync._loss.function import OptionalTensors
from pydevsync._loss.objectives import KernelObjective
from pydevsync._loss.sources import Logits, Source, Target
from pydevsync._loss.teacher import upcast_linear
from pydevsync._loss.validation import HeadNames, LogitsInfo, check_head
from pydevsync._transport.links import move

_NAMES = HeadNames(features="input", weight="linear_weight", bias="linear_bias")
# The place of the weight in a list of tensors, gradients or flags that follows ``tensors()``.
_WEIGHT_INDEX = 1


def _as_matrix(tensor: Tensor) -> Tensor:
    """Return features or probabilities with one dimension for the tokens, also for a lone token."""
    return tensor.unsqueeze(0).flatten(0, -2)


def _scale_and_cast(
    gradient: Tensor, scale: Tensor, dtype: torch.dtype, options: LossOptions
) -> Tensor:
    """Return ``gradient * scale`` in ``dtype``, in one pass at most. It may use up ``gradient``."""
    # torch would round a 0-dim scale to a 16-bit gradient's dtype, so it gets a dimension.
    if torch.compiler.is_compiling():
        return (gradient * scale.view(1)).to(dtype)
    if gradient.dtype != dtype and not gradient.is_cpu:
        return torch.mul(gradient, scale.view(1), out=torch.empty_like(gradient, dtype=dtype))
    ops.scale_(gradient, scale, options=options)
    return gradient.to(dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class LinearHead:
    """The logits ``F.linear(features, weight, bias)``, on the weight's device.

    Attributes:
        label_count: On the CPU, at least the number of labels that are not ignored, if that is
            known. Only that many tokens then go through the products.
        skip_ignored: Whether to count those labels, if ``label_count`` is not given. By default
            they are counted where that needs no wait, which is on the CPU.
        adapter_features: If given, ``F.linear(adapter_features, adapter_weight)`` is added to the
            logits, as LoRA does. Both are on the weight's device, and have been checked.
        checked_dtype: The dtype of the products, if a linear layer has accepted the operands
            already. They are then not checked again.
        wide_products: Whether the logits stay in the compute dtype, and are not rounded to that of
            the products' operands.
        chunk_rows: The tokens in a chunk, or 0 to choose.
        dtype: The dtype of the products' operands. ``place`` sets it.
        needs_grad: For the features, the weight, the bias, and the adapter's features and weight.
            ``place`` sets it too.
    """

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    label_count: Tensor | None = None
    skip_ignored: bool | None = None
    adapter_features: Tensor | None = None
    adapter_weight: Tensor | None = None
    checked_dtype: torch.dtype | None = None
    wide_products: bool = False
    chunk_rows: int = 0
    dtype: torch.dtype = torch.float32
    needs_grad: Sequence[bool] = (False,) * 5

    def operands(self) -> dict[str, object]:
        operands: dict[str, object] = {_NAMES.features: self.features, _NAMES.weight: self.weight}
        if self.bias is not None:
            operands[_NAMES.bias] = self.bias
        return operands

    def check(self, options: LossOptions) -> LogitsInfo:
        if self.checked_dtype is not None:
            shape = (*self.features.shape[:-1], self.weight.shape[0])
            return LogitsInfo(
                shape, self.checked_dtype, self.weight.device, class_dim=len(shape) - 1
            )
        return check_head(options.caller, _NAMES, self.features, self.weight, self.bias)

    def _count_labels(self, target: Tensor, options: LossOptions) -> Tensor | None:
        """Return the ``label_count`` to go on with. None sends all tokens through the products."""
        if target.is_floating_point() or target.is_meta or self.skip_ignored is False:
            return None
        if target.is_cpu or (self.skip_ignored and self.label_count is None):
            return (target != options.ignore_index).sum().cpu()
        return self.label_count

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Source, Tensor]:
        features = move(self.features, info.device)
        bias = None if self.bias is None else move(self.bias, info.device)
        adapter_features = self.adapter_features
        classes = info.shape[info.class_dim]
        needs_whole_logits = (
            self.weight.dim() > 2
            or classes == 0
            # The loss is float64, from such probabilities, while the products are not.
            or compute_dtype_for(dtype) != compute_dtype_for(info.dtype)
        )
        if needs_whole_logits:
            target = move(target, info.device)
            tensors = [features, self.weight, bias, adapter_features, self.adapter_weight]
            head = self._rebuild(tensors, None, dtype=info.dtype, needs_grad=self.needs_grad)
            return Logits(head.whole_logits(target, options)).place(target, info, dtype, options)

        label_count = self._count_labels(target, options)
        target = move(target, info.device)
        has_probabilities = target.is_floating_point()
        target = _as_matrix(target) if has_probabilities else target.flatten()
        if has_probabilities and options.shift:
            # Shifted probabilities lack the last position.
            features = features[..., :-1, :]
            if adapter_features is not None:
                adapter_features = adapter_features[..., :-1, :]
        features = _as_matrix(features)
        if adapter_features is not None:
            adapter_features = _as_matrix(adapter_features)
        tensors = [features, self.weight, bias, adapter_features, self.adapter_weight]
        needs_grad = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in tensors
        ]
        return self._rebuild(tensors, label_count, dtype=info.dtype, needs_grad=needs_grad), target

    def _differentiable_tensors(self) -> OptionalTensors:
        return self.features, self.weight, self.bias, self.adapter_features, self.adapter_weight

    def tensors(self) -> OptionalTensors:
        return *self._differentiable_tensors(), self.label_count

    def with_tensors(self, tensors: Sequence[Any]) -> Source:
        *differentiable, label_count = tensors
        return self._rebuild(
            differentiable, label_count, dtype=self.dtype, needs_grad=self.needs_grad
        )

    def _rebuild(
        self,
        differentiable: Sequence[Any],
        label_count: Tensor | None,
        *,
        dtype: torch.dtype,
        needs_grad: Sequence[bool],
    ) -> "LinearHead":
        """Return a placed head with our settings, on other tensors."""
        features, weight, bias, adapter_features, adapter_weight = differentiable
        return LinearHead(
            features,
            weight,
            bias,
            label_count=label_count,
            adapter_features=adapter_features,
            adapter_weight=adapter_weight,
            wide_products=self.wide_products,
            chunk_rows=self.chunk_rows,
            dtype=dtype,
            needs_grad=needs_grad,
        )

    def _linear(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.wide_products:
            return upcast_linear(features, weight, bias, self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        return F.linear(features.to(self.dtype), weight.to(self.dtype), bias)

    def whole_logits(self, target: Tensor, options: LossOptions) -> Tensor:
        features = self.features
        if self.weight.dim() == 2:
            features = zero_ignored_tokens(features, target, options)
        elif not target.is_floating_point():
            # A weight with more dimensions gives each token several labels.
            is_counted = (target != options.ignore_index).flatten(features.dim() - 1)
            features = features.where(is_counted.any(-1, keepdim=True), 0)
        bias = None if self.bias is None else self.bias.flatten()
        logits = self._linear(features, self.weight.flatten(0, -2), bias)
        if self.adapter_features is not None and self.adapter_weight is not None:
            adapter_features = zero_ignored_tokens(self.adapter_features, target, options)
            logits = logits + self._linear(adapter_features, self.adapter_weight, None)
        return logits if self.weight.dim() == 2 else logits.unflatten(-1, self.weight.shape[:-1])

    def _keeps_chunk(self) -> bool:
        """Return whether to hold the logits' gradient until backward, in place of the weight's.

        That pays if the logits are no larger than the sum that several chunks would need.
        """
        tokens, width = self.features.shape
        if self.wide_products or not self.needs_grad[_WEIGHT_INDEX]:
            return False
        if 0 < self.chunk_rows < tokens:
            return False  # the caller has asked for several chunks
        # Both sizes are for one class.
        logits_bytes = tokens * product_dtype(self.dtype, self.weight.device).itemsize
        sum_bytes = width * compute_dtype_for(self.dtype).itemsize
        return logits_bytes <= sum_bytes

    def _run_chunks(
        self,
        objective: KernelObjective,
        target: Target,
        factor: Tensor | None,
        options: LossOptions,
    ) -> tuple[Tensor, OptionalTensors]:
        """Return the statistics, and with a ``factor`` also what ``scale_gradients`` needs."""
        teacher = target.teacher
        operands = HeadOperands(
            features=self.features,
            linear_weight=self.weight,
            bias=self.bias,
            adapter_features=self.adapter_features,
            adapter_weight=self.adapter_weight,
            teacher_features=None if teacher is None else teacher.values,
            teacher_weight=None if teacher is None else teacher.weight,
            teacher_bias=None if teacher is None else teacher.bias,
            target=target.values,
            weight=target.weight,
            label_count=self.label_count,
            factor=factor,
            needs_grad=[factor is not None and is_needed for is_needed in self.needs_grad],
            dtype=self.dtype,
            wide_products=self.wide_products,
            chunk_rows=self.chunk_rows,
            keep_chunk=factor is not None and self._keeps_chunk(),
            objective=objective.name,
        )
        results = head_chunks(operands, options)
        unscaled = (
            results.features_gradient,
            results.logits_gradient if self._keeps_chunk() else results.weight_gradient,
            results.bias_gradient,
            results.adapter_features_gradient,
            results.adapter_weight_gradient,
        )
        return results.stats, unscaled

    def stats(self, objective: KernelObjective, target: Target, options: LossOptions) -> Tensor:
        stats, _ = self._run_chunks(objective, target, factor=None, options=options)
        return stats

    def gradients(
        self,
        objective: KernelObjective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        """Return the gradients. The logits are computed again, which takes a fourth product."""
        _, unscaled = self._run_chunks(objective, target, factor, options)
        return self.scale_gradients(unscaled, target, factor.new_ones(()), options)

    def prefers_gradients_in_forward(self, target: Target) -> bool:
        # A float16 gradient underflows before a GradScaler's factor arrives.
        if torch.float16 in (self.dtype, self.features.dtype):
            return False
        # A checkpoint would compute the gradients twice, and hold them meanwhile.
        return torch.compiler.is_compiling() or not _torch_private.has_saved_tensor_hooks()

    def stats_and_gradients(
        self, objective: KernelObjective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        return self._run_chunks(objective, target, factor, options)

    def scale_gradients(
        self, unscaled: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        # With every token ignored the scale is not finite, and the gradients must stay zero.
        if target.values.is_floating_point():
            has_tokens = scale.new_full((), target.values.shape[0] > 0, dtype=torch.bool)
        else:
            has_tokens = (target.values != options.ignore_index).any()
        scale = scale.where(has_tokens, 0)
        gradients: list[Tensor | None] = [None] * len(self.tensors())
        for index, tensor in enumerate(self._differentiable_tensors()):
            gradient = unscaled[index]
            if tensor is None or gradient is None or not self.needs_grad[index]:
                continue
            if index == _WEIGHT_INDEX and self._keeps_chunk():
                gradients[index] = kept_chunk_product(
                    gradient,
                    self.features,
                    self.weight,
                    target=target.values,
                    count=self.label_count,
                    factor=scale,
                    options=options,
                )
            else:
                gradients[index] = _scale_and_cast(gradient, scale, tensor.dtype, options)
        return gradients
