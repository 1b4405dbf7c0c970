"""The memory that the fused head's operators hold beside their results."""

from typing import Any

import torch
from torch import Tensor

from pydevsync._backends import backend_for
from pydevsync._backends.interface import compute_dtype_for
from pydevsync._backends.products import _SLICE_ELEMENTS, CLASS_ALIGNMENT, _adds_into_float32
from pydevsync._backends.reference import REFERENCE
from pydevsync._backends.slices import slice_elements
from pydevsync._loss.chunks import HeadOperands, rows_in_chunk, workspace_dtypes


def _widening_bytes(rows: int, weight: Tensor, dtype: torch.dtype) -> int:
    """Count the wide copies with which a product of 16-bit matrices is added to a float32 sum."""
    if dtype == compute_dtype_for(dtype) or _adds_into_float32(dtype, weight.device):
        return 0
    classes, width = weight.shape
    return (min(classes * rows, _SLICE_ELEMENTS) + rows * width) * compute_dtype_for(dtype).itemsize


def chunks_bytes(given: dict[str, Any]) -> int:
    """Return the workspace of ``head_chunks``, for its arguments by name."""
    head = HeadOperands(*[given[name] for name in HeadOperands._fields])
    features = head.features
    weight = head.linear_weight
    logits_dtype, dtype = workspace_dtypes(head)
    for_features, for_weight, *_ = head.needs_grad
    classes, width = weight.shape
    rows = len(features)
    held = 0
    if not head.keep_chunk:
        rows = min(rows, rows_in_chunk(head))
        padded_classes = -(-classes // CLASS_ALIGNMENT) * CLASS_ALIGNMENT
        held += rows * padded_classes * logits_dtype.itemsize
        if logits_dtype != dtype and head.factor is not None:
            held += rows * padded_classes * dtype.itemsize
        if head.teacher_features is not None:
            held += rows * padded_classes * logits_dtype.itemsize
    if weight.dtype != dtype:
        held += weight.numel() * dtype.itemsize
    # A chunk's features, and their gradient before and after ignored tokens are zeroed.
    held += (3 if for_features else 1) * rows * width * features.element_size()

    passing = 0
    if for_weight and not head.keep_chunk:
        passing = _widening_bytes(rows, weight, dtype)
    if backend_for(weight.device) is REFERENCE:
        elements = min(rows * classes, slice_elements(weight))
        passing = max(passing, elements * compute_dtype_for(dtype).itemsize)
    return held + passing


def kept_chunk_bytes(given: dict[str, Any]) -> int:
    """Return the workspace of ``kept_chunk_product``, for its arguments by name."""
    features = given["features"]
    weight = given["linear_weight"]
    dtype = given["logits_gradient"].dtype
    held = 2 * features.numel() * compute_dtype_for(dtype).itemsize
    if weight.dtype == dtype:
        return held
    if weight.dtype != compute_dtype_for(dtype):
        held += weight.numel() * compute_dtype_for(dtype).itemsize
    return held + _widening_bytes(len(features), weight, dtype)
