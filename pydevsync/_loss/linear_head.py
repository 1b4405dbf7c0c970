"""The source of logits that is a linear layer, and makes them in chunks of tokens."""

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
from pydevsync._loss.chunks import HeadOperands, counted_features, head_chunks, kept_chunk_product
from pydevsync._loss.objectives import Objective
from pydevsync._loss.sources import Logits, OptionalTensors, Source, Target
from pydevsync._loss.teacher import wide_linear
from pydevsync._loss.validation import LogitsInfo, check_head
from pydevsync._transport.links import move

_NAMES = ("input", "linear_weight", "linear_bias")


def _as_matrix(features: Tensor, *, drops_last_position: bool) -> Tensor:
    """Return features as (tokens, features)."""
    if drops_last_position:
        features = features[..., :-1, :]
    return features.unsqueeze(0).flatten(0, -2)


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype, options: LossOptions) -> Tensor:
    """Return ``gradient * scale`` in ``dtype``, in one pass at most. It may use up ``gradient``."""
    # A factor with a dimension is not first rounded to a 16-bit gradient's dtype.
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
        count: On the CPU, at least the number of labels that are not ignored, if that is known.
            Only that many tokens then go through the products.
        skip_ignored: Whether to count them, if ``count`` is not given. By default they are
            counted where that needs no wait, which is on the CPU.
        adapter_features: If given, ``F.linear(adapter_features, adapter_weight)`` is added to the
            logits, as LoRA does. Both are beside the weight, and have been checked.
        given_dtype: That of the products, for operands that a linear layer has accepted already.
        wide_products: Whether the logits are kept in the wide dtype.
        chunk_rows: The tokens in a chunk, or 0 to choose.
        dtype: That of the products' operands, which is known once the head is placed.
        needs_grad: For the features, the weight, the bias and the adapter's two, likewise.
    """

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    count: Tensor | None = None
    skip_ignored: bool | None = None
    adapter_features: Tensor | None = None
    adapter_weight: Tensor | None = None
    given_dtype: torch.dtype | None = None
    wide_products: bool = False
    chunk_rows: int = 0
    dtype: torch.dtype = torch.float32
    needs_grad: Sequence[bool] = (False,) * 5

    def operands(self) -> dict[str, object]:
        operands: dict[str, object] = {"input": self.features, "linear_weight": self.weight}
        if self.bias is not None:
            operands["linear_bias"] = self.bias
        return operands

    def check(self, options: LossOptions) -> LogitsInfo:
        if self.given_dtype is not None:
            shape = (*self.features.shape[:-1], self.weight.shape[0])
            return LogitsInfo(shape, self.given_dtype, self.weight.device, len(shape) - 1)
        return check_head(options.caller, _NAMES, self.features, self.weight, self.bias)

    def _count_labels(self, target: Tensor, options: LossOptions) -> Tensor | None:
        if target.is_floating_point() or target.is_meta or self.skip_ignored is False:
            return None
        if target.is_cpu or (self.skip_ignored and self.count is None):
            return (target != options.ignore_index).sum().cpu()
        return self.count

    def place(
        self, target: Tensor, info: LogitsInfo, dtype: torch.dtype, options: LossOptions
    ) -> tuple[Source, Tensor]:
        features = move(self.features, info.device)
        bias = None if self.bias is None else move(self.bias, info.device)
        adapter_features = self.adapter_features
        classes = info.shape[info.class_dim]
        if (
            self.weight.dim() > 2
            or not classes
            or compute_dtype_for(dtype) != compute_dtype_for(info.dtype)
        ):
            target = move(target, info.device)
            tensors = [features, self.weight, bias, adapter_features, self.adapter_weight, None]
            logits = self._with(tensors, info.dtype, self.needs_grad).logits(target, options)
            return Logits(logits).place(target, info, dtype, options)

        count = self._count_labels(target, options)
        target = move(target, info.device)
        is_soft = target.is_floating_point()
        target = target.unsqueeze(0).flatten(0, -2) if is_soft else target.flatten()
        drops = is_soft and options.shift
        features = _as_matrix(features, drops_last_position=drops)
        if adapter_features is not None:
            adapter_features = _as_matrix(adapter_features, drops_last_position=drops)
        tensors = [features, self.weight, bias, adapter_features, self.adapter_weight]
        needs_grad = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in tensors
        ]
        return self._with([*tensors, count], info.dtype, needs_grad), target

    def _differentiable(self) -> OptionalTensors:
        return self.features, self.weight, self.bias, self.adapter_features, self.adapter_weight

    def tensors(self) -> OptionalTensors:
        return *self._differentiable(), self.count

    def _with(
        self, tensors: Sequence[Any], dtype: torch.dtype, needs_grad: Sequence[bool]
    ) -> "LinearHead":
        features, weight, bias, adapter_features, adapter_weight, count = tensors
        return LinearHead(
            features,
            weight,
            bias,
            count,
            adapter_features=adapter_features,
            adapter_weight=adapter_weight,
            wide_products=self.wide_products,
            chunk_rows=self.chunk_rows,
            dtype=dtype,
            needs_grad=needs_grad,
        )

    def with_tensors(self, tensors: Sequence[Any]) -> Source:
        return self._with(tensors, self.dtype, self.needs_grad)

    def _linear(self, features: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if self.wide_products:
            return wide_linear(features, matrix, bias, self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        return F.linear(features.to(self.dtype), matrix.to(self.dtype), bias)

    def logits(self, target: Tensor, options: LossOptions) -> Tensor:
        features = self.features
        if self.weight.dim() == 2:
            features = counted_features(features, target, options)
        elif not target.is_floating_point():
            # A weight with more dimensions gives each token several labels.
            is_counted = (target != options.ignore_index).flatten(features.dim() - 1)
            features = features.where(is_counted.any(-1, keepdim=True), 0)
        bias = None if self.bias is None else self.bias.flatten()
        logits = self._linear(features, self.weight.flatten(0, -2), bias)
        if self.adapter_features is not None and self.adapter_weight is not None:
            adapter_features = counted_features(self.adapter_features, target, options)
            logits = logits + self._linear(adapter_features, self.adapter_weight, None)
        return logits if self.weight.dim() == 2 else logits.unflatten(-1, self.weight.shape[:-1])

    def _keeps_chunk(self) -> bool:
        """Whether the logits are no larger than the sum that several chunks would need."""
        tokens, width = self.features.shape
        if self.wide_products or not self.needs_grad[1] or 0 < self.chunk_rows < tokens:
            return False
        itemsize = product_dtype(self.dtype, self.weight.device).itemsize
        return tokens * itemsize <= width * compute_dtype_for(self.dtype).itemsize

    def _run(
        self, objective: Objective, target: Target, factor: Tensor | None, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        """Return the statistics, and with a ``factor`` also the unfinished gradients."""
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
            label_count=self.count,
            factor=factor,
            needs_grad=[factor is not None and is_needed for is_needed in self.needs_grad],
            dtype=self.dtype,
            wide_products=self.wide_products,
            chunk_rows=self.chunk_rows,
            keep_chunk=factor is not None and self._keeps_chunk(),
            objective=objective.name,
        )
        results = head_chunks(operands, options)
        held = (
            results.features_gradient,
            results.logits_gradient if self._keeps_chunk() else results.weight_gradient,
            results.bias_gradient,
            results.adapter_features_gradient,
            results.adapter_weight_gradient,
        )
        return results.stats, held

    def stats(self, objective: Objective, target: Target, options: LossOptions) -> Tensor:
        return self._run(objective, target, None, options)[0]

    def gradients(
        self,
        objective: Objective,
        target: Target,
        saved: Tensor,
        factor: Tensor,
        options: LossOptions,
    ) -> OptionalTensors:
        """Make the logits again, which takes a fourth product."""
        _, held = self._run(objective, target, factor, options)
        return self.scaled_gradients(held, target, factor.new_ones(()), options)

    def gains_by_gradients_in_forward(self, target: Target) -> bool:
        # A float16 gradient underflows before a GradScaler's factor arrives.
        if torch.float16 in (self.dtype, self.features.dtype):
            return False
        # A checkpoint would make the gradients twice, and hold them meanwhile.
        return torch.compiler.is_compiling() or not _torch_private.has_saved_tensor_hooks()

    def stats_and_gradients(
        self, objective: Objective, target: Target, factor: Tensor, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        return self._run(objective, target, factor, options)

    def scaled_gradients(
        self, held: OptionalTensors, target: Target, scale: Tensor, options: LossOptions
    ) -> OptionalTensors:
        # With every token ignored the scale is not finite, and the gradients must stay zero.
        if target.values.is_floating_point():
            has_tokens = scale.new_full((), target.values.shape[0] > 0, dtype=torch.bool)
        else:
            has_tokens = (target.values != options.ignore_index).any()
        scale = scale.where(has_tokens, 0)
        gradients: list[Tensor | None] = [None] * len(self.tensors())
        for index, tensor in enumerate(self._differentiable()):
            gradient = held[index]
            if tensor is None or gradient is None or not self.needs_grad[index]:
                continue
            if index == 1 and self._keeps_chunk():
                gradients[index] = kept_chunk_product(
                    gradient,
                    self.features,
                    self.weight,
                    target=target.values,
                    count=self.count,
                    factor=scale,
                    options=options,
                )
            else:
                gradients[index] = _scaled(gradient, scale, tensor.dtype, options)
        return gradients
