"""Watches one forward pass of a model, and takes over its head and its cross-entropy."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._integrations.transformers.head import Head
from pydevsync._integrations.transformers.label_count import LabelCount
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.lazy.logits import LazyLogits
from pydevsync._loss.lazy.losses import fused_cross_entropy
from pydevsync._loss.lazy.traced import TracedLogits
from pydevsync._pipeline.micro_batch import note_loss

_active = threading.local()


class Interception(TorchFunctionMode):
    """Sends the cross-entropy to our kernels, and lets ``head`` make the logits, if there is one.

    Attributes:
        in_stock_loss: Whether ``logits.float()`` only chooses the dtype of the loss at present.
    """

    def __init__(self) -> None:
        super().__init__()
        self.head: Head | None = None
        self.in_stock_loss = False
        self.took_loss = False
        self.skip_ignored: bool | None = None
        self.label_count: LabelCount | None = None

    def _linear(self, input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
        assert self.head is not None
        layer = self.head.layer_with(weight)
        logits = None if layer is None else self.head.logits(layer, input, weight, bias)
        return F.linear(input, weight, bias) if logits is None else logits

    def _fused_loss(
        self, logits: Any, target: Tensor, *others: Any, **options: Any
    ) -> Tensor | None:
        formula = None
        if isinstance(logits, LazyLogits):
            formula = logits.formula()
        elif isinstance(logits, TracedLogits) and logits.tensor is None:
            formula = logits.formula
        if formula is None:
            return None
        count = None
        if self.label_count is not None:
            count = self.label_count.bound_for(target, options.get("ignore_index", -100))
        return fused_cross_entropy(
            formula, target, *others, count=count, skip_ignored=self.skip_ignored, **options
        )

    def _cross_entropy(self, input: Any, target: Tensor, *others: Any, **options: Any) -> Tensor:
        """Take the arguments of torch's. Only torch.compile passes any others by position."""
        self.took_loss = True
        dtype = torch.float32 if self.in_stock_loss else None
        loss = self._fused_loss(input, target, *others, **options, output_dtype=dtype)
        if loss is None:
            logits = input.build() if isinstance(input, TracedLogits) else input
            loss = cross_entropy(logits, target, *others, **options, output_dtype=dtype)
        note_loss(loss, target, options)
        return loss

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and self.head is not None:
            return self._linear(*args, **kwargs)
        if func is Tensor.float and self.in_stock_loss and args[0].is_floating_point():
            return args[0]
        if func is F.cross_entropy:
            return self._cross_entropy(*args, **kwargs)
        result = func(*args, **kwargs)
        if self.label_count is not None:
            self.label_count.follow(func, args, kwargs, result)
        return result


_torch_private.never_compile_alone(Interception.__torch_function__)


def active() -> Interception | None:
    return getattr(_active, "interception", None)


@contextlib.contextmanager
def intercepting() -> Iterator[Interception]:
    """The calling thread's interception, which is begun if there is none."""
    if (present := active()) is not None:
        yield present
        return
    _active.interception = interception = Interception()
    try:
        with interception:
            yield interception
    finally:
        _active.interception = None
