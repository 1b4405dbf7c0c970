"""Logits that have not been computed, and stand in for a head's output until the loss.

Whatever a model does to them on the way is noted, if the fused loss can do the same: changing the
shape of the tokens, dropping classes, a bias, a scale, a soft cap. Anything else is refused.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydevsync._loss.linear import head_loss
from pydevsync._loss.linear_head import LinearHead
from pydevsync._loss.validation import under_autocast
from pydevsync._transport.links import move

_SHAPE_QUESTIONS = ("size", "dim", "numel", "is_floating_point")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_CASTS = ("to", "float", "type")


def refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"patch_transformers: the head cannot be fused, because {reason}. No gradient has been "
        "computed. Use patch_transformers(model) without fuse_head."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class DeferredLogits:
    """``scale * linear(features)``, or with a cap ``cap * tanh(scale * linear(features))``."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.features.shape[:-1], len(self.weight)])

    @property
    def ndim(self) -> int:
        return self.features.dim()

    def _empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def _with(self, **changes: Any) -> "DeferredLogits":
        return dataclasses.replace(self, **changes)

    def _reshape(self, name: str, *args: Any, **kwargs: Any) -> "DeferredLogits":
        *tokens, classes = getattr(self._empty(), name)(*args, **kwargs).shape
        if classes != len(self.weight):
            raise refusal(f"the model mixes the classes with the tokens, in {name}()")
        return self._with(features=self.features.reshape(*tokens, self.features.shape[-1]))

    def _cast(self, name: str, *args: Any, **kwargs: Any) -> "DeferredLogits":
        result = getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)(
            *args, **kwargs
        )
        return self._with(dtype=result.dtype, device=result.device)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _SHAPE_QUESTIONS:
            return getattr(self._empty(), name)
        if name in _RESHAPES or name in _CASTS:
            return functools.partial(self._reshape if name in _RESHAPES else self._cast, name)
        # torch 2.10's compiler asks for a field before it is set.
        if name.startswith("_") or name in ("dtype", "device") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise refusal(f"the model uses .{name} of its logits")

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = list(index) if isinstance(index, tuple) else [index]
        used = sum(
            part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1
            for part in parts
            if part is not None and part is not ...
        )
        reaches_classes = used == self.ndim or any(part is ... for part in parts[:-1])
        if not reaches_classes or parts[-1] is ...:
            return self._with(features=self.features[index])
        if not isinstance(classes := parts[-1], slice):
            raise refusal("the model picks single classes from its logits")
        picked = self._with(features=self.features[(*parts[:-1], slice(None))])
        if classes == slice(None):
            return picked
        bias = None if self.bias is None else self.bias[classes]
        return picked._with(weight=self.weight[classes], bias=bias)

    def contiguous(self) -> "DeferredLogits":
        return self

    def mul(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or (self.cap is not None and factor <= 0):
            raise refusal("the model scales its logits by something other than a plain number")
        if self.cap is None:
            return self._with(scale=self.scale * factor)
        return self._with(cap=self.cap * factor)

    def div(self, divisor: Any) -> "DeferredLogits":
        return self.mul(1 / divisor)

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise refusal("the model caps its logits twice")
        return self._with(cap=1.0)

    def add(self, bias: Any) -> "DeferredLogits":
        classes = len(self.weight)
        is_bias = isinstance(bias, Tensor) and bias.shape[-1:] == (classes,) == (bias.numel(),)
        if not is_bias or self.cap is not None or self.scale != 1:
            raise refusal("the model adds more than a bias to its logits, as LoRA on the head does")
        bias = move(bias.flatten(), self.weight.device).to(self.weight.dtype)
        return self._with(bias=bias if self.bias is None else self.bias + bias)

    __mul__ = __rmul__ = mul
    __truediv__ = div
    __add__ = __radd__ = add

    def __sub__(self, other: Any) -> "DeferredLogits":
        return self.add(other * -1)

    # A change in place would have to show through every other reference.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = lambda *_: _refuse()
    __rsub__ = __neg__ = __pow__ = __matmul__ = __setitem__ = __lt__ = __gt__ = lambda *_: _refuse()

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        output_dtype: torch.dtype | None = None,
        count: Tensor | None = None,
        skip_ignored: bool | None = None,
    ) -> Tensor:
        """Take torch's arguments, and then ours. ``LinearHead`` explains the last two."""
        if self.ndim != 2 or size_average is not None or reduce is not None:
            raise refusal("the model's loss does not take logits as (tokens, classes)")
        dtype = torch.float32 if under_autocast(self.device) else self.dtype
        return head_loss(
            LinearHead(self.features, self.weight, self.bias, count, skip_ignored),
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            shift=False,
            logit_scale=self.scale * (self.cap or 1.0),
            softcap=self.cap,
            z_loss=0.0,
            normalizer=None,
            output_dtype=output_dtype or dtype,
            output_device=self.device,
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.__name__
        if name in ("add", "mul") and not isinstance(args[0], cls):
            args = args[::-1]
        if not (args and isinstance(args[0], cls) and name in _FUNCTIONS):
            raise refusal(f"the model passes its logits to {name}()")
        return getattr(args[0], name)(*args[1:], **kwargs or {})


_FUNCTIONS = ("cross_entropy", "tanh", "mul", "div", "add", *_RESHAPES)


def _refuse() -> Any:
    raise refusal("the model computes with its logits in a way that the fused loss cannot")
