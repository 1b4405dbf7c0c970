"""The workspace of an operator: memory that it holds beside its results, and frees again.

The meta device shows none of it, so each operator with a large one has a formula here.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for
from pydevsync._backends.interface import compute_dtype_for
from pydevsync._backends.products import _SLICE_ELEMENTS, CLASS_ALIGNMENT, _adds_into_float32
from pydevsync._backends.reference import REFERENCE
from pydevsync._backends.slices import slice_elements
from pydevsync._loss.chunks import HeadOperands, rows_in_chunk, workspace_dtypes
from pydevsync._planning.calls import OperatorCall
from pydevsync._planning.record import round_up


def _safe_softmax_bytes(call: OperatorCall) -> int:
    """Count two boolean masks: of the scores that are masked, and of the rows in which all are."""
    arguments = call.arguments_by_name()
    scores = arguments["self"]
    row_length = max(scores.shape[arguments["dim"]], 1)
    return scores.numel() + scores.numel() // row_length


def _logsumexp_bytes(call: OperatorCall) -> int:
    return call.arguments_by_name()["self"].nbytes


def _logits_gradient_bytes(call: OperatorCall) -> int:
    """Count two more tensors like the logits, which torch's loss holds where we have no kernels."""
    logits = call.arguments_by_name()["logits"]
    if backend_for(logits.device) is not REFERENCE:
        return 0
    return 3 * logits.numel() * compute_dtype_for(logits.dtype).itemsize - 2 * logits.nbytes


def _upcast_bytes(rows: int, weight: Tensor, dtype: torch.dtype) -> int:
    """Count the float32 copies with which a product of 16-bit matrices is added to its sum."""
    compute_dtype = compute_dtype_for(dtype)
    if dtype == compute_dtype or _adds_into_float32(dtype, weight.device):
        return 0
    classes, width = weight.shape
    return (min(classes * rows, _SLICE_ELEMENTS) + rows * width) * compute_dtype.itemsize


def _head_chunks_bytes(call: OperatorCall) -> int:
    """Count what the fused head holds for one chunk of tokens."""
    arguments = call.arguments_by_name()
    head = HeadOperands(**{name: arguments[name] for name in HeadOperands._fields})
    weight = head.linear_weight
    logits_dtype, matmul_dtype = workspace_dtypes(head)
    features_need_grad, weight_needs_grad, *_ = head.needs_grad
    classes, width = weight.shape
    rows = len(head.features)

    buffers = 0
    if not head.keep_chunk:
        rows = min(rows, rows_in_chunk(head))
        chunk_elements = rows * round_up(classes, CLASS_ALIGNMENT)
        buffers += chunk_elements * logits_dtype.itemsize
        if logits_dtype != matmul_dtype and head.factor is not None:
            buffers += chunk_elements * matmul_dtype.itemsize
        if head.teacher_features is not None:
            buffers += chunk_elements * logits_dtype.itemsize
    if weight.dtype != matmul_dtype:
        buffers += weight.numel() * matmul_dtype.itemsize
    features_bytes = rows * width * head.features.element_size()
    buffers += features_bytes
    if features_need_grad:
        # Their gradient, before and after ignored tokens are zeroed.
        buffers += 2 * features_bytes

    # These two do not exist at the same time.
    temporaries = 0
    if weight_needs_grad and not head.keep_chunk:
        temporaries = _upcast_bytes(rows, weight, matmul_dtype)
    if backend_for(weight.device) is REFERENCE:
        elements = min(rows * classes, slice_elements(weight))
        temporaries = max(temporaries, elements * compute_dtype_for(matmul_dtype).itemsize)
    return buffers + temporaries


def _kept_chunk_bytes(call: OperatorCall) -> int:
    """Count what the fused head holds to take the weight's gradient from a chunk that it kept."""
    arguments = call.arguments_by_name()
    features = arguments["features"]
    weight = arguments["linear_weight"]
    matmul_dtype = arguments["logits_gradient"].dtype
    compute_dtype = compute_dtype_for(matmul_dtype)
    buffers = 2 * features.numel() * compute_dtype.itemsize
    if weight.dtype == matmul_dtype:
        return buffers
    if weight.dtype != compute_dtype:
        buffers += weight.numel() * compute_dtype.itemsize
    return buffers + _upcast_bytes(len(features), weight, matmul_dtype)


_FORMULAS: dict[str, Callable[[OperatorCall], int]] = {
    _torch_private.SAFE_SOFTMAX: _safe_softmax_bytes,
    "aten::logsumexp": _logsumexp_bytes,
    "pydevsync::logits_gradient": _logits_gradient_bytes,
    "pydevsync::head_chunks": _head_chunks_bytes,
    "pydevsync::kept_chunk_product": _kept_chunk_bytes,
}


def workspace_bytes(call: OperatorCall) -> int:
    """Return the size of an operator's workspace, or 0 if it has no large one."""
    formula = _FORMULAS.get(call.operator.name())
    return 0 if formula is None else formula(call)
