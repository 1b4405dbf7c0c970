"""The source of logits that is a linear layer, and makes them in chunks of tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, wide_dtype
from pydevsync._backends.products import product_dtype
from pydevsync._errors import describe
from pydevsync._loss import ops
from pydevsync._loss.chunks import HeadResults, counted_features, head_chunks, kept_chunk_product
from pydevsync._loss.objectives import Objective
from pydevsync._loss.sources import Logits, OptionalTensors, Source, Target
from pydevsync._loss.validation import LogitsInfo, autocast_dtype, check_floating
from pydevsync._transport.links import move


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
        chunk_rows: The tokens in a chunk, or 0 to choose.
        dtype: That of the logits, which is known once the head is placed.
        needs_grad: For the features, the weight and the bias, likewise.
    """

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    count: Tensor | None = None
    skip_ignored: bool | None = None
    chunk_rows: int = 0
    dtype: torch.dtype = torch.float32
    needs_grad: Sequence[bool] = (False, False, False)

    def _parameters(self) -> dict[str, Tensor]:
        if self.bias is None:
            return {"linear_weight": self.weight}
        return {"linear_weight": self.weight, "linear_bias": self.bias}

    def operands(self) -> dict[str, object]:
        return {"input": self.features, **self._parameters()}

    def _check_shapes(self, caller: str) -> None:
        features, weight, bias = self.features, self.weight, self.bias
        if not features.dim() or weight.dim() < 2 or features.shape[-1] != weight.shape[-1]:
            raise ValueError(
                f"{caller}: input is {describe(features)} and linear_weight is {describe(weight)}, "
                "but they must be (..., features) and (classes, features). A sharded or offloaded "
                "weight must be gathered first."
            )
        if bias is not None and bias.shape != weight.shape[:-1]:
            raise ValueError(
                f"{caller}: linear_bias is {describe(bias)}, but must have the shape "
                f"{tuple(weight.shape[:-1])}."
            )

    def check(self, options: LossOptions) -> LogitsInfo:
        caller = options.caller
        for name, tensor in self._parameters().items():
            is_whole = memory.is_plain(tensor) or _torch_private.stands_for_plain(tensor)
            if not (is_whole and tensor.is_floating_point()):
                raise TypeError(
                    f"{caller}: {name} is a {type(tensor).__name__} of {tensor.dtype}, but must be "
                    "a plain floating tensor. For a quantized or distributed head, call the head "
                    "itself and pass its logits to cross_entropy."
                )
        self._check_shapes(caller)
        device = self.weight.device
        check_floating(caller, "input", self.features)
        dtype = autocast_dtype(self.features.dtype, device)
        for name, tensor in self._parameters().items():
            check_floating(caller, name, tensor)
            if autocast_dtype(tensor.dtype, device) != dtype:
                raise TypeError(
                    f"{caller}: {name} is {describe(tensor)}, but input is "
                    f"{describe(self.features)}. They must have one dtype, or be used under "
                    "autocast."
                )
        shape = (*self.features.shape[:-1], *self.weight.shape[:-1])
        return LogitsInfo(shape, dtype, device, class_dim=self.features.dim() - 1)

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
        classes = info.shape[info.class_dim]
        if self.weight.dim() > 2 or not classes or wide_dtype(dtype) != wide_dtype(info.dtype):
            target = move(target, info.device)
            head = LinearHead(features, self.weight, bias, dtype=info.dtype)
            return Logits(head.logits(target, options)).place(target, info, dtype, options)

        count = self._count_labels(target, options)
        target = move(target, info.device)
        if target.is_floating_point():
            if options.shift:
                features = features[..., :-1, :]
            target = target.unsqueeze(0).flatten(0, -2)
        else:
            target = target.flatten()
        features = features.unsqueeze(0).flatten(0, -2)
        needs_grad = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad
            for tensor in (features, self.weight, bias)
        ]
        head = LinearHead(
            features,
            self.weight,
            bias,
            count,
            chunk_rows=self.chunk_rows,
            dtype=info.dtype,
            needs_grad=needs_grad,
        )
        return head, target

    def tensors(self) -> OptionalTensors:
        return self.features, self.weight, self.bias, self.count

    def with_tensors(self, tensors: Sequence[Any]) -> Source:
        features, weight, bias, count = tensors
        return LinearHead(
            features,
            weight,
            bias,
            count,
            chunk_rows=self.chunk_rows,
            dtype=self.dtype,
            needs_grad=self.needs_grad,
        )

    def logits(self, target: Tensor, options: LossOptions) -> Tensor:
        features = self.features
        if self.weight.dim() == 2:
            features = counted_features(features, target, options)
        elif not target.is_floating_point():
            # A weight with more dimensions gives each token several labels.
            is_counted = (target != options.ignore_index).flatten(features.dim() - 1)
            features = features.where(is_counted.any(-1, keepdim=True), 0)
        matrix = self.weight.flatten(0, -2).to(self.dtype)
        bias = None if self.bias is None else self.bias.flatten().to(self.dtype)
        logits = F.linear(features.to(self.dtype), matrix, bias)
        return logits if self.weight.dim() == 2 else logits.unflatten(-1, self.weight.shape[:-1])

    def _keeps_chunk(self) -> bool:
        """Whether the logits are no larger than the sum that several chunks would need."""
        tokens, width = self.features.shape
        if not self.needs_grad[1] or 0 < self.chunk_rows < tokens:
            return False
        itemsize = product_dtype(self.dtype, self.weight.device).itemsize
        return tokens * itemsize <= width * wide_dtype(self.dtype).itemsize

    def _run(
        self, objective: Objective, target: Target, factor: Tensor | None, options: LossOptions
    ) -> tuple[Tensor, OptionalTensors]:
        """Return the statistics, and with a ``factor`` also the unfinished gradients."""
        outputs = head_chunks(
            self.features,
            self.weight,
            bias=self.bias,
            target=target.values,
            weight=target.weight,
            count=self.count,
            factor=factor,
            needs_grad=[False, False, False] if factor is None else self.needs_grad,
            dtype=self.dtype,
            chunk_rows=self.chunk_rows,
            keep_chunk=factor is not None and self._keeps_chunk(),
            objective=objective.name,
            options=options,
        )
        results = HeadResults(*outputs)
        for_weight = results.logits_gradient if self._keeps_chunk() else results.weight_gradient
        return results.stats, (results.features_gradient, for_weight, results.bias_gradient)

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

    def gains_by_gradients_in_forward(self) -> bool:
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
        gradients: list[Tensor | None] = [None] * 4
        for index, tensor in enumerate((self.features, self.weight, self.bias)):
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
