"""The fast path for the commonest call: contiguous logits and their labels, on one device.

It takes one native call for each pass, which matters wherever the host is the limit. It declines
whatever it does not fully handle, so every error comes from the pipeline.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import LossOptions, Rows, compute_dtype_for
from pydevsync._backends.native import NativeBackend
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.function import Context, LossFunction, OptionalTensors, differentiate
from pydevsync._loss.objectives import CROSS_ENTROPY, Outputs

_apply_loss_function = _torch_private.bare_apply(LossFunction)


class _BadLabel(Exception):
    """The kernel has found a label out of range. The pipeline will say which."""


class _ContiguousLoss:
    """The ``Computation`` of the fast path. Its tensors are the logits and the labels."""

    def __init__(
        self, backend: NativeBackend, output_dtype: torch.dtype, options: LossOptions
    ) -> None:
        self._backend = backend
        self._output_dtype = output_dtype
        self._options = options

    def evaluate(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the numbers that the gradient needs of each row."""
        result = self._backend.contiguous_loss(logits, labels, self._output_dtype, self._options)
        if result is None:
            raise _BadLabel
        # The problem is the kernel's arguments, with addresses, which backward uses again.
        loss, saved, self._problem = result
        return loss, saved

    def forward(self, ctx: Context, tensors: Sequence[Tensor]) -> Tensor:
        logits, labels = tensors
        loss, saved = self.evaluate(logits, labels)
        ctx.save_for_backward(logits, labels, saved)
        return loss

    def _reference(self, tensors: OptionalTensors) -> Outputs:
        logits, labels = tensors
        assert logits is not None and labels is not None
        rows = Rows(logits, labels, weight=None, first_class=0, total_classes=logits.shape[-1])
        (loss,) = CROSS_ENTROPY.reference([rows], weight=None, options=self._options).outputs
        return (loss.to(self._output_dtype),)

    def backward(self, ctx: Context, grad_outputs: OptionalTensors) -> OptionalTensors:
        logits, labels, saved = ctx.saved_tensors
        (grad_output,) = grad_outputs
        assert grad_output is not None
        needs_reference = (
            torch.is_grad_enabled()
            or _torch_private.is_traced()
            or not memory.is_materialized(grad_output)
            or not self._problem.describes(logits, labels, saved)
        )
        if needs_reference:
            memory.check_allocated(logits)
            memory.check_allocated(labels)
            return differentiate(
                self._reference,
                [logits, labels],
                needs_grad=[True, False],
                grad_outputs=grad_outputs,
            )
        gradient = prepare_buffer(torch.empty_like(logits))
        self._backend.contiguous_gradient(gradient, self._problem, grad_output.contiguous())
        return gradient, None


def _have_contiguous_rows(logits: Tensor, labels: Tensor, class_dim: int) -> bool:
    """Return whether the classes come last, each row has a label, and both are contiguous."""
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
    if not _have_contiguous_rows(logits, labels, options.class_dim):
        return None
    backend = backend_for(device)
    output_dtype = options.output_dtype
    if output_dtype is None:
        is_autocast = torch.is_autocast_enabled(device.type)
        output_dtype = compute_dtype_for(logits.dtype) if is_autocast else logits.dtype
    if not isinstance(backend, NativeBackend) or output_dtype not in memory.DTYPE_CODES:
        return None

    computation = _ContiguousLoss(backend, output_dtype, options)
    try:
        if logits.requires_grad and torch.is_grad_enabled():
            return _apply_loss_function(computation, logits, labels)
        loss, _ = computation.evaluate(logits, labels)
    except _BadLabel:
        return None
    return loss
