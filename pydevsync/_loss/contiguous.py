"""The short way for the commonest call: contiguous logits and their labels, on one device.

It takes one native call for each pass, which matters wherever the host is the limit. It declines
whatever it does not fully handle, so every error comes from the pipeline.
"""

from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._backends.native import NativeBackend
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.function import LossFunction, differentiate
from pydevsync._loss.objectives import CROSS_ENTROPY, Outputs
from pydevsync._loss.sources import OptionalTensors

_apply = _torch_private.bare_apply(LossFunction)


class _BadLabel(Exception):
    """The kernel has found a label out of range. The pipeline will say which."""


class _ContiguousLoss:
    """The two passes, for ``LossFunction``. Its tensors are the logits and the labels."""

    def __init__(self, backend: NativeBackend, dtype: torch.dtype, options: LossOptions) -> None:
        self._backend = backend
        self._dtype = dtype
        self._options = options

    def evaluate(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        result = self._backend.contiguous_loss(logits, labels, self._dtype, self._options)
        if result is None:
            raise _BadLabel
        loss, saved, self._problem = result
        return loss, saved

    def forward(self, ctx: Any, tensors: Any) -> Tensor:
        loss, saved = self.evaluate(*tensors)
        ctx.save_for_backward(*tensors, saved)
        return loss

    def _reference(self, tensors: Any) -> Outputs:
        logits, labels = tensors
        rows = Rows(logits, labels, weight=None, first_class=0, total_classes=logits.shape[-1])
        (loss,), _ = CROSS_ENTROPY.reference([rows], None, self._options)
        return (loss.to(self._dtype),)

    def backward(self, ctx: Any, grad_outputs: Any) -> OptionalTensors:
        logits, labels, saved = ctx.saved_tensors
        (grad_output,) = grad_outputs
        if (
            torch.is_grad_enabled()
            or _torch_private.is_traced()
            or not memory.is_materialized(grad_output)
            or not self._problem.describes(logits, labels, saved)
        ):
            for operand in (logits, labels):
                memory.check_allocated(operand)
            return differentiate(self._reference, [logits, labels], [True, False], grad_outputs)
        out = prepare_buffer(torch.empty_like(logits))
        self._backend.contiguous_gradient(out, self._problem, grad_output.contiguous())
        return out, None


def _fits(logits: Tensor, labels: Tensor, class_dim: int) -> bool:
    """Whether there is one label for each row of the logits, and both are laid out densely."""
    shape = logits.shape
    return (
        len(shape) > 1
        and type(class_dim) is int
        and class_dim in (-1, len(shape) - 1)
        and labels.shape == shape[:-1]
        and labels.dtype == torch.int64
        and logits.dtype in memory.DTYPE_CODES
        and logits.numel() > 0
        and logits.is_contiguous()
        and labels.is_contiguous()
    )


def try_loss(logits: Tensor, labels: Tensor, options: LossOptions) -> Tensor | None:
    """Return the cross-entropy without class weights or a normalizer, or None to decline."""
    if options.inplace or options.shift or _torch_private.is_traced():
        return None
    if not (memory.is_materialized(logits) and memory.is_materialized(labels)):
        return None
    # A hook may bring the operands back at other addresses.
    if _torch_private.has_saved_tensor_hooks():
        return None
    device = logits.device
    if labels.device != device or options.output_device not in (None, device):
        return None
    if not _fits(logits, labels, options.class_dim):
        return None
    backend = backend_for(device)
    dtype = options.output_dtype
    if dtype is None:
        is_autocast = torch.is_autocast_enabled(device.type)
        dtype = compute_dtype_for(logits.dtype) if is_autocast else logits.dtype
    if not isinstance(backend, NativeBackend) or dtype not in memory.DTYPE_CODES:
        return None
    computation = _ContiguousLoss(backend, dtype, options)
    try:
        if logits.requires_grad and torch.is_grad_enabled():
            return _apply(computation, logits, labels)
        return computation.evaluate(logits, labels)[0]
    except _BadLabel:
        return None
