"""Follows what is done to a head's output, for as long as a fused loss could do the same.

That is a change in the shape of the tokens, dropping classes, a bias, a low-rank term, a scale
and a soft cap. Each rule returns the new formula, or None if there is none.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss.lazy.tensor import MOVES_AND_CASTS
from pydevsync._loss.linear_head import LinearHead
from pydevsync._transport.links import move

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and -float("inf") < value < float("inf")


def _joined(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else torch.cat([first, second], -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """The logits ``scale * x``, or with a cap ``cap * tanh(scale * x)``.

    x is ``F.linear(features, weight, bias)``, plus the same of the adapter's two, if it has one.

    Attributes:
        product_dtype: That of the products, which autocast may have chosen.
        dtype: That of the logits by now, as ``device`` is their device.
        origin: Is one object for the replicas of a model, as long as only their features differ.
    """

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    product_dtype: torch.dtype
    dtype: torch.dtype
    device: torch.device
    origin: object
    adapter_features: Tensor | None = None
    adapter_weight: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.features.shape[:-1], self.weight.shape[0]])

    def _with(self, **changes: Any) -> "Formula":
        return dataclasses.replace(self, **changes)

    def with_each_tensor(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        """Return the formula of the changed tensors."""
        names = "features", "weight", "bias", "adapter_features", "adapter_weight"
        tensors = {name: getattr(self, name) for name in names}
        return self._with(
            **{name: change(each) for name, each in tensors.items() if each is not None}
        )

    def _with_tokens(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        adapter = None if self.adapter_features is None else change(self.adapter_features)
        return self._with(features=change(self.features), adapter_features=adapter)

    def on_meta(self) -> Tensor:
        """Return a tensor without values that has the shape and the dtype of the logits."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def reshaped(self, name: str, *args: Any, **kwargs: Any) -> "Formula | None":
        result = getattr(self.on_meta(), name)(*args, **kwargs)
        if result.dtype != self.dtype or result.shape[-1:] != self.shape[-1:]:
            return None
        return self._with_tokens(lambda each: each.reshape(*result.shape[:-1], each.shape[-1]))

    def moved(self, name: str, *args: Any, **kwargs: Any) -> "Formula | None":
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        result = getattr(empty, name)(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_meta:
            return None
        return self._with(dtype=result.dtype, device=result.device)

    def indexed(self, index: Any) -> "Formula | None":
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, (list, bool)) for part in parts):
            return None
        used = 0
        for part in parts:
            if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
                used += part.dim()
            elif part is not None and part is not ...:
                used += 1
        reaches_classes = used >= len(self.shape) or any(part is ... for part in parts[:-1])
        if not reaches_classes:
            return self._with_tokens(lambda each: each[index])
        classes = parts[-1]
        if not isinstance(classes, slice):
            return None
        picked = self._with_tokens(lambda each: each[(*parts[:-1], slice(None))])
        if classes == slice(None):
            return picked
        return picked._with(
            weight=self.weight[classes],
            bias=None if self.bias is None else self.bias[classes],
            adapter_weight=None if self.adapter_weight is None else self.adapter_weight[classes],
        )

    def times(self, factor: Any) -> "Formula | None":
        if not _is_number(factor) or factor == 0:
            return None
        if self.cap is None:
            return self._with(scale=self.scale * factor)
        return self._with(
            cap=self.cap * abs(factor), scale=self.scale if factor > 0 else -self.scale
        )

    def over(self, divisor: Any) -> "Formula | None":
        return self.times(1 / divisor) if _is_number(divisor) and divisor != 0 else None

    def capped(self) -> "Formula | None":
        return self._with(cap=1.0) if self.cap is None else None

    def plus(self, other: Any) -> "Formula | None":
        if self.cap is not None:
            return None
        if isinstance(other, Formula):
            is_wider = other.weight.shape[1] > self.weight.shape[1]
            return other.plus(self) if is_wider else self._plus_adapter(other)
        classes = self.weight.shape[0]
        if not isinstance(other, Tensor) or other.shape[-1:] != (classes,):
            return None
        if other.numel() != classes or other.dim() > len(self.shape) or other.device != self.device:
            return None
        return self._plus_bias(other.flatten(), 1.0, other.dtype)._with(origin=None)

    def minus(self, other: Any) -> "Formula | None":
        return self.plus(-other) if isinstance(other, Tensor) else None

    def _plus_bias(self, bias: Tensor | None, scale: float, dtype: torch.dtype) -> "Formula":
        dtype = torch.promote_types(self.dtype, dtype)
        if bias is None:
            return self._with(dtype=dtype)
        bias = move(bias, self.weight.device) * (scale / self.scale)
        return self._with(bias=bias if self.bias is None else self.bias + bias, dtype=dtype)

    def _plus_adapter(self, other: "Formula") -> "Formula | None":
        if other.cap is not None or other.adapter_weight is not None:
            return None
        if (other.shape, other.device) != (self.shape, self.device):
            return None
        features = move(other.features, self.weight.device) * (other.scale / self.scale)
        weight = move(other.weight, self.weight.device)
        return self._plus_bias(other.bias, other.scale, other.dtype)._with(
            adapter_features=_joined(self.adapter_features, features),
            adapter_weight=_joined(self.adapter_weight, weight),
            origin=self.origin if other.origin is self.origin else None,
        )

    def _is_replica_of(self, other: "Formula") -> bool:
        def settings(formula: Formula) -> tuple[object, ...]:
            adapter = None if formula.adapter_weight is None else formula.adapter_weight.shape
            return formula.weight.shape, adapter, formula.scale, formula.cap, formula.product_dtype

        is_related = self.origin is not None and self.origin is other.origin
        return is_related and settings(self) == settings(other)

    def joined(self, others: Sequence["Formula"], dim: int) -> "Formula | None":
        """Concatenate the tokens of replicas. The first one's weights serve for all."""
        rank = len(self.shape)
        if dim % rank == rank - 1 or not all(other._is_replica_of(self) for other in others):
            return None

        def join(name: str) -> Tensor | None:
            parts = [getattr(formula, name) for formula in (self, *others)]
            if parts[0] is None:
                return None
            return torch.cat([move(part, self.weight.device) for part in parts], dim)

        return self._with(features=join("features"), adapter_features=join("adapter_features"))

    def as_source(
        self, options: LossOptions, *, count: Tensor | None = None, skip_ignored: bool | None = None
    ) -> tuple[LinearHead, LossOptions] | None:
        """Return the head and the options that give a loss these logits, if there are any.

        ``LinearHead`` explains the keywords.
        """
        rank = len(self.shape)
        if options.class_dim not in (-1, rank - 1) or (options.softcap and self.cap is not None):
            return None
        if self.dtype == torch.float64 and self.product_dtype != torch.float64:
            return None
        scale = self.scale * (self.cap or 1.0) * options.logit_scale
        softcap = options.softcap or (self.cap or 0.0) * abs(options.logit_scale)
        head = LinearHead(
            self.features,
            self.weight,
            self.bias,
            count,
            skip_ignored=skip_ignored,
            adapter_features=self.adapter_features,
            adapter_weight=self.adapter_weight,
            given_dtype=self.product_dtype,
        )
        return head, options._replace(
            logit_scale=scale,
            softcap=softcap,
            class_dim=-1,
            inplace=False,
            output_device=options.output_device or self.device,
        )


_UNARY: dict[str, Callable[[Formula], Formula | None]] = {
    "contiguous": lambda formula: formula,
    "clone": lambda formula: formula,
    "tanh": Formula.capped,
    "neg": lambda formula: formula.times(-1),
    "__neg__": lambda formula: formula.times(-1),
}
_BINARY: dict[str, Callable[[Formula, Any], Formula | None]] = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], Formula.times),
    **dict.fromkeys(["div", "true_divide", "__truediv__"], Formula.over),
    **dict.fromkeys(["add", "__add__", "__radd__"], Formula.plus),
    **dict.fromkeys(["sub", "__sub__"], Formula.minus),
    "__getitem__": Formula.indexed,
}
RULE_NAMES = frozenset([*_UNARY, *_BINARY, *_RESHAPES, *MOVES_AND_CASTS])


def formula_after(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Formula | None:
    """Return the formula of a torch function's result. Its arguments have formulas for logits."""
    if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Formula):
        args = args[::-1]
    if not args or not isinstance(args[0], Formula):
        return None
    formula, *others = args
    # None may stand for logits that have no formula.
    has_other_logits = any(other is None or isinstance(other, Formula) for other in others)
    if name in _RESHAPES and not has_other_logits:
        return formula.reshaped(name, *others, **kwargs)
    if name in MOVES_AND_CASTS and not has_other_logits:
        return formula.moved(name, *others, **kwargs)
    if name in _UNARY and not others and not kwargs:
        return _UNARY[name](formula)
    if name in _BINARY and len(others) == 1 and not kwargs:
        return _BINARY[name](formula, others[0])
    return None
