"""Follows what is done to a head's output, for as long as a fused loss could do the same.

That is a change in the shape of the tokens, dropping classes, a bias, a low-rank term, a scale
and a soft cap. Each such operation has a *rule*: a method of ``Formula`` that returns the formula
of the result, or None if it has none. ``formula_after`` finds the rule for a torch function.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pydevsync._backends.interface import LossOptions
from pydevsync._loss.lazy.tensor import MOVES_AND_CASTS
from pydevsync._loss.linear_head import LinearHead
from pydevsync._transport.links import move

TensorChange = Callable[[Tensor], Tensor]

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")


def _is_finite_number(value: object) -> TypeGuard[float]:
    return isinstance(value, (int, float)) and -math.inf < value < math.inf


def _change_optional(change: TensorChange, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else change(tensor)


def _append_columns(matrix: Tensor | None, columns: Tensor) -> Tensor:
    return columns if matrix is None else torch.cat([matrix, columns], -1)


def _count_indexed_dims(index_parts: Sequence[object]) -> int:
    """Return how many dimensions of a tensor the parts of an index name, apart from ``...``."""
    count = 0
    for part in index_parts:
        if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
            count += part.dim()
        elif part is not None and part is not ...:
            count += 1
    return count


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """The logits ``scale * x``, or with a cap ``cap * tanh(scale * x)``.

    x is ``F.linear(features, weight, bias)``. With an adapter, which is a low-rank term as in LoRA,
    ``F.linear(adapter_features, adapter_weight)`` is added to it.

    Attributes:
        product_dtype: The dtype of the matrix products, which autocast may have chosen.
        dtype: The dtype of the logits, after any casts.
        device: The device of the logits, after any moves.
        origin: One object for all the replicas of a model, as long as only their features differ.
            After that it is None.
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

    def on_meta(self) -> Tensor:
        """Return a tensor without values that has the shape and the dtype of the logits."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def map_tensors(self, change: TensorChange) -> "Formula":
        """Return the same formula with each of its tensors changed."""
        return dataclasses.replace(
            self,
            features=change(self.features),
            weight=change(self.weight),
            bias=_change_optional(change, self.bias),
            adapter_features=_change_optional(change, self.adapter_features),
            adapter_weight=_change_optional(change, self.adapter_weight),
        )

    def _map_features(self, change: TensorChange) -> "Formula":
        """Return the same formula with the tensors that have a row for each token changed."""
        adapter_features = _change_optional(change, self.adapter_features)
        return dataclasses.replace(
            self, features=change(self.features), adapter_features=adapter_features
        )

    def reshape(self, method: str, *args: object, **kwargs: object) -> "Formula | None":
        """Follow a ``Tensor`` method that changes the shape, if it leaves the classes last."""
        result = getattr(self.on_meta(), method)(*args, **kwargs)
        if result.dtype != self.dtype or result.shape[-1:] != self.shape[-1:]:
            return None
        token_shape = result.shape[:-1]
        return self._map_features(
            lambda features: features.reshape(*token_shape, features.shape[-1])
        )

    def move_or_cast(self, method: str, *args: object, **kwargs: object) -> "Formula | None":
        """Follow a ``Tensor`` method such as ``to``. Only its dtype and its device are noted."""
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        result = getattr(empty, method)(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_meta:
            return None
        return dataclasses.replace(self, dtype=result.dtype, device=result.device)

    def index(self, index: Any) -> "Formula | None":
        """Follow ``logits[index]``, which may pick any tokens, and a slice of the classes."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, (list, bool)) for part in parts):
            return None
        token_parts = parts[:-1]
        follows_ellipsis = any(part is ... for part in token_parts)
        reaches_classes = follows_ellipsis or _count_indexed_dims(parts) >= len(self.shape)
        if not reaches_classes:
            return self._map_features(lambda features: features[index])

        classes = parts[-1]
        if not isinstance(classes, slice):
            return None
        picked = self._map_features(lambda features: features[(*token_parts, slice(None))])
        if classes == slice(None):
            return picked
        return dataclasses.replace(
            picked,
            weight=self.weight[classes],
            bias=None if self.bias is None else self.bias[classes],
            adapter_weight=None if self.adapter_weight is None else self.adapter_weight[classes],
        )

    def multiply(self, factor: object) -> "Formula | None":
        """Follow a multiplication by a Python number."""
        if not _is_finite_number(factor) or factor == 0:
            return None
        if self.cap is None:
            return dataclasses.replace(self, scale=self.scale * factor)
        # A cap is positive. Since tanh is odd, the sign can go inside it.
        scale = self.scale if factor > 0 else -self.scale
        return dataclasses.replace(self, cap=self.cap * abs(factor), scale=scale)

    def divide(self, divisor: object) -> "Formula | None":
        """Follow a division by a Python number."""
        if not _is_finite_number(divisor) or divisor == 0:
            return None
        return self.multiply(1 / divisor)

    def tanh(self) -> "Formula | None":
        """Follow a first ``tanh``, which is a cap of 1."""
        return dataclasses.replace(self, cap=1.0) if self.cap is None else None

    def add(self, other: object) -> "Formula | None":
        """Follow the addition of a bias, or of another linear layer's output, before any cap."""
        if self.cap is not None:
            return None
        if isinstance(other, Formula):
            # The layer with fewer features is the adapter.
            if other.weight.shape[1] > self.weight.shape[1]:
                return other.add(self)
            return self._add_adapter(other)
        classes = self.weight.shape[0]
        if not isinstance(other, Tensor) or other.shape[-1:] != (classes,):
            return None
        if other.numel() != classes or other.dim() > len(self.shape) or other.device != self.device:
            return None
        with_bias = self._add_bias(other.flatten(), scale=1.0, dtype=other.dtype)
        # Each replica may have added a bias of its own.
        return dataclasses.replace(with_bias, origin=None)

    def subtract(self, other: object) -> "Formula | None":
        """Follow the subtraction of a bias."""
        return self.add(-other) if isinstance(other, Tensor) else None

    def _add_bias(self, bias: Tensor | None, *, scale: float, dtype: torch.dtype) -> "Formula":
        """Add ``scale * bias`` to the logits, as a term of ``dtype``."""
        dtype = torch.promote_types(self.dtype, dtype)
        if bias is None:
            return dataclasses.replace(self, dtype=dtype)
        bias = move(bias, self.weight.device) * (scale / self.scale)
        if self.bias is not None:
            bias = self.bias + bias
        return dataclasses.replace(self, bias=bias, dtype=dtype)

    def _add_adapter(self, other: "Formula") -> "Formula | None":
        """Add another layer's logits. Several adapters become one, with their features in a row."""
        if other.cap is not None or other.adapter_weight is not None:
            return None
        if other.shape != self.shape or other.device != self.device:
            return None
        features = move(other.features, self.weight.device) * (other.scale / self.scale)
        weight = move(other.weight, self.weight.device)
        return dataclasses.replace(
            self._add_bias(other.bias, scale=other.scale, dtype=other.dtype),
            adapter_features=_append_columns(self.adapter_features, features),
            adapter_weight=_append_columns(self.adapter_weight, weight),
            origin=self.origin if other.origin is self.origin else None,
        )

    def _is_replica_of(self, other: "Formula") -> bool:
        """Return whether the two formulas differ only in their features."""

        def settings(formula: Formula) -> tuple[object, ...]:
            adapter = None if formula.adapter_weight is None else formula.adapter_weight.shape
            return formula.weight.shape, adapter, formula.scale, formula.cap, formula.product_dtype

        has_same_origin = self.origin is not None and self.origin is other.origin
        return has_same_origin and settings(self) == settings(other)

    def concatenate(self, others: Sequence["Formula"], dim: int) -> "Formula | None":
        """Concatenate the tokens of replicas after ours. Our weights stand for all of theirs."""
        ndim = len(self.shape)
        is_class_dim = dim % ndim == ndim - 1
        if is_class_dim or not all(other._is_replica_of(self) for other in others):
            return None

        def cat(pieces: Sequence[Tensor]) -> Tensor:
            return torch.cat([move(piece, self.weight.device) for piece in pieces], dim)

        formulas = [self, *others]
        features = cat([formula.features for formula in formulas])
        # Either all the replicas have an adapter, or none has.
        adapters = [formula.adapter_features for formula in formulas]
        adapter_pieces = [piece for piece in adapters if piece is not None]
        adapter_features = cat(adapter_pieces) if adapter_pieces else None
        return dataclasses.replace(self, features=features, adapter_features=adapter_features)

    def as_source(
        self,
        options: LossOptions,
        *,
        label_count: Tensor | None = None,
        skip_ignored: bool | None = None,
    ) -> tuple[LinearHead, LossOptions] | None:
        """Return the head and the options that give a loss these logits, if there are any.

        ``LinearHead`` explains the keywords.
        """
        if options.class_dim not in (-1, len(self.shape) - 1):
            return None
        if options.softcap and self.cap is not None:
            return None  # the kernels apply only one cap
        if self.dtype == torch.float64 and self.product_dtype != torch.float64:
            return None
        # The kernels compute softcap * tanh(logit_scale * x / softcap).
        if self.cap:
            logit_scale = self.scale * self.cap * options.logit_scale
            softcap = self.cap * abs(options.logit_scale)
        else:
            logit_scale = self.scale * options.logit_scale
            softcap = options.softcap
        head = LinearHead(
            self.features,
            self.weight,
            self.bias,
            label_count=label_count,
            skip_ignored=skip_ignored,
            adapter_features=self.adapter_features,
            adapter_weight=self.adapter_weight,
            checked_dtype=self.product_dtype,
        )
        return head, options._replace(
            logit_scale=logit_scale,
            softcap=softcap,
            class_dim=-1,
            inplace=False,
            output_device=options.output_device or self.device,
        )


# The rules, by the name of the torch function that each follows.
_UNARY_RULES: dict[str, Callable[[Formula], Formula | None]] = {
    "contiguous": lambda formula: formula,
    "clone": lambda formula: formula,
    "tanh": Formula.tanh,
    "neg": lambda formula: formula.multiply(-1),
    "__neg__": lambda formula: formula.multiply(-1),
}
_BINARY_RULES: dict[str, Callable[[Formula, object], Formula | None]] = {
    **dict.fromkeys(["mul", "__mul__", "__rmul__"], Formula.multiply),
    **dict.fromkeys(["div", "true_divide", "__truediv__"], Formula.divide),
    **dict.fromkeys(["add", "__add__", "__radd__"], Formula.add),
    **dict.fromkeys(["sub", "__sub__"], Formula.subtract),
    "__getitem__": Formula.index,
}
RULE_NAMES = frozenset([*_UNARY_RULES, *_BINARY_RULES, *_RESHAPES, *MOVES_AND_CASTS])


def formula_after(
    name: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> Formula | None:
    """Return the formula of the result of the torch function ``name``, if it has one.

    Among ``args``, lazy logits have been replaced by their formula, or by None if they have none.
    """
    if name in ("add", "mul") and len(args) == 2 and not isinstance(args[0], Formula):
        args = args[::-1]  # both are commutative
    if not args:
        return None
    formula, *others = args
    if not isinstance(formula, Formula):
        return None
    has_other_logits = any(other is None or isinstance(other, Formula) for other in others)
    if name in _RESHAPES and not has_other_logits:
        return formula.reshape(name, *others, **kwargs)
    if name in MOVES_AND_CASTS and not has_other_logits:
        return formula.move_or_cast(name, *others, **kwargs)
    if name in _UNARY_RULES and not others and not kwargs:
        return _UNARY_RULES[name](formula)
    if name in _BINARY_RULES and len(others) == 1 and not kwargs:
        return _BINARY_RULES[name](formula, others[0])
    return None
