"""The teacher of a divergence, and how its logits reach the student's device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import LossOptions, compute_dtype_for
from pydevsync._backends.products import new_logits, product_dtype, write_logits
from pydevsync._loss.buffers import prepare_buffer
from pydevsync._loss.validation import LogitsInfo, autocast_dtype, check_floating, check_head
from pydevsync._transport.links import move, refuse_capture, send

_HEAD_NAMES = ("teacher_input", "teacher_weight", "teacher_bias")
_WEIGHT_PIECE_BYTES = 32 << 20


class Teacher(NamedTuple):
    """The logits ``values``, or with a weight ``F.linear(values, weight, bias)``."""

    values: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None

    def check(self, student: LogitsInfo, options: LossOptions) -> None:
        """Raise unless the operands, which are tensors, give logits of the student's shape."""
        caller = options.caller
        if self.weight is None:
            check_floating(caller, "teacher_input", self.values)
            shape = tuple(self.values.shape)
        else:
            shape = check_head(caller, _HEAD_NAMES, self.values, self.weight, self.bias).shape
        if shape and shape[-1] != student.shape[-1]:
            raise ValueError(
                f"{caller}: the student has {student.shape[-1]} classes, but the teacher has "
                f"{shape[-1]}. If they share a tokenizer, slice the larger one down to the "
                "smaller, which makes no copy."
            )
        if shape != student.shape:
            raise ValueError(
                f"{caller}: the student's logits have the shape {student.shape}, but the teacher's "
                f"have {shape}. Both must be for the same tokens."
            )

    def place(self, row_shape: Sequence[int]) -> "Teacher":
        """Return the teacher for rows of this shape, without a history. Nothing travels yet.

        The features of a head get the dtype that its products are to take.
        """
        values = self.values.detach().reshape(*row_shape, self.values.shape[-1])
        if self.weight is None:
            return Teacher(values)
        values = values.to(autocast_dtype(values.dtype, self.weight.device))
        bias = None if self.bias is None else self.bias.detach()
        return Teacher(values, self.weight.detach(), bias)

    def whole_logits(self, device: torch.device) -> Tensor:
        """Return all the logits on a device, by ordinary torch operations."""
        if self.weight is None:
            return move(self.values, device)
        features = move(self.values, self.weight.device)
        bias = None if self.bias is None else move(self.bias, self.weight.device)
        return move(wide_linear(features, self.weight, bias, features.dtype), device)


def wide_linear(
    features: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return ``F.linear`` of operands that are rounded to ``dtype``, in the wide dtype."""
    wide = compute_dtype_for(dtype)
    bias = None if bias is None else bias.to(dtype).to(wide)
    with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
        return F.linear(features.to(dtype).to(wide), weight.to(dtype).to(wide), bias)


def _copy_in_pieces(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the weight on another device. Neither a cast nor the host holds more than a piece."""
    refuse_capture()
    copy = torch.empty(weight.shape, dtype=dtype, device=device)
    classes = max(1, _WEIGHT_PIECE_BYTES // max(1, weight.shape[1] * dtype.itemsize))
    for target, source in zip(copy.split(classes), weight.split(classes), strict=True):
        send([target], [memory.in_memory(source.to(dtype))], non_blocking=False)
    return copy


def _weight_travels(features: Tensor, weight: Tensor, tokens: int, device: torch.device) -> bool:
    """Return whether fewer bytes travel with the products on ``device`` than beside the weight."""
    classes, width = weight.shape
    features_bytes = tokens * width * features.itemsize
    with_weight = classes * width * features.itemsize
    if features.device != device:
        with_weight += features_bytes
    with_logits = tokens * classes * compute_dtype_for(features.dtype).itemsize
    if features.device != weight.device:
        with_logits += features_bytes
    return with_weight < with_logits


class TeacherChunks:
    """Makes the logits of a teacher's head in the wide dtype, for a chunk of tokens at a time.

    The products run beside the weight, and each chunk of logits then travels to the student. If
    the weight is the smaller, it travels instead, once for all the chunks.

    Args:
        teacher: A head that has been placed.
        device: The student's.
        tokens: How many will be asked for in all.
        chunk_rows: The most that will be asked for at once.
    """

    def __init__(
        self, teacher: Teacher, device: torch.device, *, tokens: int, chunk_rows: int
    ) -> None:
        features, weight, bias = teacher
        assert weight is not None
        memory.check_allocated(weight)
        if weight.device != device and _weight_travels(features, weight, tokens, device):
            weight = _copy_in_pieces(weight, device, features.dtype)
        dtype = product_dtype(features.dtype, weight.device)
        self._device = device
        self._features = features
        self._matrix = weight.to(dtype)
        self._bias = None if bias is None else move(bias, weight.device).to(dtype)
        self._workspace = prepare_buffer(new_logits(weight, chunk_rows, compute_dtype_for(dtype)))

    def logits(self, tokens: slice | Tensor) -> Tensor:
        """Return the logits of some tokens on the student's device, until the next call."""
        matrix = self._matrix
        if isinstance(tokens, Tensor):
            tokens = move(tokens, self._features.device)
        features = move(self._features[tokens], matrix.device).to(matrix.dtype)
        logits = self._workspace[: len(features), : len(matrix)]
        with torch.autocast(matrix.device.type, enabled=False):
            write_logits(logits, features, matrix, self._bias)
        return move(logits, self._device)
