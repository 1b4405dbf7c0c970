"""The matrix products of the fused head, as calls of torch's ``mm`` and ``addmm``.

The head computes ``logits = features @ matrix.T``. A result may have a wider dtype than the
operands, so that a sum over many chunks of tokens is not rounded to 16 bits each time.
"""

import torch
from torch import Tensor

from pydevsync import _torch_private

# A widened copy of part of a matrix holds about this many elements.
_SLICE_ELEMENTS = 1 << 22
# Products are fastest on aligned rows, and a vocabulary such as 50,257 is odd.
CLASS_ALIGNMENT = 64
# This many 16-bit values fill the 16 bytes that a GPU's fastest products load at once.
_VALUES_PER_LOAD = 8


def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which to multiply matrices of ``dtype``.

    Where the CPU only emulates a 16-bit product, float32 is many times faster.
    """
    if device.type != "cpu" or dtype.itemsize > 2:
        return dtype
    has_instructions = dtype == torch.bfloat16 and _torch_private.cpu_multiplies_bfloat16()
    return dtype if has_instructions else torch.float32


def class_ranges(classes: int, dtype: torch.dtype, device: torch.device) -> list[slice]:
    """Split the classes into the ranges that each get a product of their own.

    A GPU's fastest 16-bit products need an extent that is a multiple of 16 bytes. So an odd
    vocabulary is one aligned product, and a small one for the last few classes.
    """
    aligned = classes - classes % CLASS_ALIGNMENT
    needs_alignment = device.type != "cpu" and dtype.itemsize <= 2
    if not needs_alignment or classes % _VALUES_PER_LOAD == 0 or aligned == 0:
        return [slice(0, classes)]
    return [slice(0, aligned), slice(aligned, classes)]


def _adds_into_float32(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether torch can add a product of 16-bit matrices to a float32 one."""
    if device.type != "cuda":
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """Add ``left @ right`` to ``total``, which may be wider, or set that if ``is_first``."""
    beta = 0 if is_first else 1
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=beta)
    elif _adds_into_float32(left.dtype, total.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    else:
        # The operands must be widened. The left one may be large, so it is taken in slices.
        rows = max(1, _SLICE_ELEMENTS // left.shape[1])
        right = right.to(total.dtype)
        for total_slice, left_slice in zip(total.split(rows), left.split(rows), strict=True):
            total_slice.addmm_(left_slice.to(total.dtype), right, beta=beta)


def new_logits(weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Allocate a head's logits on its weight's device, with each row padded to the alignment."""
    classes = weight.shape[0]
    padded = (classes + CLASS_ALIGNMENT - 1) // CLASS_ALIGNMENT * CLASS_ALIGNMENT
    return weight.new_empty((rows, padded), dtype=dtype)


def add_logits(logits: Tensor, features: Tensor, matrix: Tensor, *, is_first: bool = False) -> None:
    """Add ``features @ matrix.T`` to logits, which may be wider, or set them if ``is_first``."""
    for classes in class_ranges(len(matrix), matrix.dtype, matrix.device):
        # The product is transposed so that the large operand is on the left.
        add_product(logits[:, classes].t(), matrix[classes], features.t(), is_first=is_first)


def write_logits(logits: Tensor, features: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    """Write the output of a linear layer to logits, which may be wider than its operands."""
    if logits.dtype != matrix.dtype:
        if bias is not None:
            logits.copy_(bias)
        add_logits(logits, features, matrix, is_first=bias is None)
        return
    for classes in class_ranges(len(matrix), matrix.dtype, matrix.device):
        if bias is None:
            torch.mm(features, matrix[classes].t(), out=logits[:, classes])
        else:
            torch.addmm(bias[classes], features, matrix[classes].t(), out=logits[:, classes])


def features_gradient(logits_gradient: Tensor, matrix: Tensor) -> Tensor:
    """Return the gradient of a linear layer's input."""
    first, *others = class_ranges(len(matrix), matrix.dtype, matrix.device)
    gradient = torch.mm(logits_gradient[:, first], matrix[first])
    for classes in others:
        gradient.addmm_(logits_gradient[:, classes], matrix[classes])
    return gradient


def add_weight_gradient(
    total: Tensor, logits_gradient: Tensor, features: Tensor, *, is_first: bool
) -> None:
    """Add the gradient of a linear layer's weight to ``total``, or set that if ``is_first``."""
    for classes in class_ranges(len(total), features.dtype, features.device):
        add_product(total[classes], logits_gradient[:, classes].t(), features, is_first=is_first)
