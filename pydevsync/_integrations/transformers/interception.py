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
from pydevsync._align.arguments import Args, Kwargs, TorchFunction
from pydevsync._integrations.transformers.head import Head
from pydevsync._integrations.transformers.label_count import LabelCount
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.lazy.logits import LazyLogits
from pydevsync._loss.lazy.losses import fused_cross_entropy
from pydevsync._loss.lazy.traced import TracedLogits
from pydevsync._pipeline.micro_batch import note_loss

_DEFAULT_IGNORE_INDEX = -100  # that of F.cross_entropy

_thread_state = threading.local()


class Interception(TorchFunctionMode):
    """Sends the cross-entropy to our kernels, and lets ``head`` make the logits, if there is one.

    Attributes:
        head: The head to fuse, or None if only the loss is ours.
        in_stock_loss: Whether one of transformers' own losses is running. There
            ``logits.float()`` only chooses the dtype of the loss, so we leave that copy out.
        took_loss: Whether the model has called the cross-entropy.
        skip_ignored: The option of ``patch_transformers``.
        label_count: The early count of this step's labels, if there is one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.head: Head | None = None
        self.in_stock_loss = False
        self.took_loss = False
        self.skip_ignored: bool | None = None
        self.label_count: LabelCount | None = None

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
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

    def _linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor | TracedLogits:
        """Do as ``F.linear``, but leave the result unbuilt if the layer is one of the head's."""
        assert self.head is not None
        layer = self.head.find_layer(weight)
        if layer is not None:
            logits = self.head.defer_layer(layer, input, weight, bias)
            if logits is not None:
                return logits
        return F.linear(input, weight, bias)

    def _cross_entropy(
        self, input: Tensor | TracedLogits, target: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """Do as ``F.cross_entropy``, with our kernels. Only torch.compile passes any ``args``."""
        self.took_loss = True
        output_dtype = torch.float32 if self.in_stock_loss else None
        loss = self._fused_loss(input, target, *args, **options, output_dtype=output_dtype)
        if loss is None:
            logits = input.build() if isinstance(input, TracedLogits) else input
            loss = cross_entropy(logits, target, *args, **options, output_dtype=output_dtype)
        note_loss(loss, target, options)
        return loss

    def _fused_loss(
        self, logits: Tensor | TracedLogits, target: Tensor, *args: Any, **options: Any
    ) -> Tensor | None:
        """Return the loss from the head's input and weight, or None if it needs the logits."""
        formula = None
        if isinstance(logits, LazyLogits):
            formula = logits.formula()
        elif isinstance(logits, TracedLogits) and logits.tensor is None:
            formula = logits.formula
        if formula is None:
            return None
        count = None
        if self.label_count is not None:
            ignore_index = options.get("ignore_index", _DEFAULT_IGNORE_INDEX)
            count = self.label_count.upper_bound_for(target, ignore_index)
        return fused_cross_entropy(
            formula, target, *args, count=count, skip_ignored=self.skip_ignored, **options
        )


_torch_private.never_compile_alone(Interception.__torch_function__)


def current_interception() -> Interception | None:
    """Return this thread's interception, or None outside a patched model's forward pass."""
    return getattr(_thread_state, "interception", None)


@contextlib.contextmanager
def intercepting() -> Iterator[Interception]:
    """Yield this thread's interception. If there is none, start one for the block."""
    current = current_interception()
    if current is not None:
        yield current
        return
    interception = Interception()
    _thread_state.interception = interception
    try:
        with interception:
            yield interception
    finally:
        _thread_state.interception = None
