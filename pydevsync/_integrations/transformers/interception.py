"""Watches one forward pass of a model, and takes over its head and its cross-entropy."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._integrations.transformers.deferred import DeferredLogits
from pydevsync._integrations.transformers.label_count import LabelCount
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.validation import autocast_dtype
from pydevsync._pipeline.micro_batch import note_loss

_active = threading.local()


class Interception(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.head: list[nn.Linear] = []  # layers whose output is deferred
        self.in_stock_loss = False  # then ``logits.float()`` only chooses the loss's dtype
        self.took_loss = self.took_head = False
        self.skip_ignored: bool | None = None
        self.label_count: LabelCount | None = None

    def _defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        # Weights are looked up only now, since an offloaded one has just been loaded.
        if not any(weight is layer.weight for layer in self.head):
            return F.linear(input, weight, bias)
        dtype = autocast_dtype(weight.dtype, weight.device)
        return DeferredLogits(input, weight, bias, dtype, weight.device)

    def _fused_loss(self, logits: DeferredLogits, target: Tensor, **options: Any) -> Tensor:
        count = None
        if self.label_count is not None:
            count = self.label_count.bound_for(target, options.get("ignore_index", -100))
        return logits.cross_entropy(target, count=count, skip_ignored=self.skip_ignored, **options)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and self.head:
            return self._defer(*args, **kwargs)
        if func is Tensor.float and self.in_stock_loss and args[0].is_floating_point():
            return args[0]
        if func is not F.cross_entropy:
            result = func(*args, **kwargs)
            if self.label_count is not None:
                self.label_count.follow(func, args, kwargs, result)
            return result
        self.took_loss = True
        dtype = torch.float32 if self.in_stock_loss else None
        if isinstance(args[0], DeferredLogits):
            self.took_head = True
            loss = self._fused_loss(*args, **kwargs, output_dtype=dtype)
        else:
            loss = cross_entropy(*args, **kwargs, output_dtype=dtype)
        note_loss(loss, args[1], kwargs)
        return loss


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
