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
from pydevsync._loss.validation import (
    HeadNames,
    LogitsInfo,
    autocast_dtype,
    check_floating,
    check_head,
)
from pydevsync._transport.links import move, refuse_capture, send

_HEAD_NAMES = HeadNames(features="teacher_input", weight="teacher_weight", bias="teacher_bias")
_WEIGHT_PIECE_BYTES = 32 << 20


class Teacher(NamedTuple):
    """A teacher's logits. They are ``values``, or with a weight ``F.linear(values, weight, bias)``.

    Its tensors may be on any devices.
    """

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
        return move(upcast_linear(features, self.weight, bias, features.dtype), device)


def upcast_linear(
    features: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Return ``F.linear`` in the compute dtype, of operands that are first rounded to ``dtype``."""
    compute_dtype = compute_dtype_for(dtype)
    bias = None if bias is None else bias.to(dtype).to(compute_dtype)
    device_type = "cpu" if weight.is_meta else weight.device.type  # autocast refuses "meta"
    with torch.autocast(device_type, enabled=False):
        features = features.to(dtype).to(compute_dtype)
        weight = weight.to(dtype).to(compute_dtype)
        return F.linear(features, weight, bias)


def _copy_in_pieces(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the weight on another device. Neither a cast nor the host holds more than a piece."""
    refuse_capture()
    copy = torch.empty(weight.shape, dtype=dtype, device=device)
    row_bytes = max(1, weight.shape[1] * dtype.itemsize)
    piece_rows = max(1, _WEIGHT_PIECE_BYTES // row_bytes)
    for destination, piece in zip(copy.split(piece_rows), weight.split(piece_rows), strict=True):
        send([destination], [memory.materialize(piece.to(dtype))], non_blocking=False)
    return copy


def _should_move_weight(
    features: Tensor, weight: Tensor, token_count: int, device: torch.device
) -> bool:
    """Return whether fewer bytes travel with the products on ``device`` than beside the weight."""
    classes, width = weight.shape
    features_bytes = token_count * width * features.itemsize
    bytes_if_weight_moves = classes * width * features.itemsize
    if features.device != device:
        bytes_if_weight_moves += features_bytes
    bytes_if_logits_move = token_count * classes * compute_dtype_for(features.dtype).itemsize
    if features.device != weight.device:
        bytes_if_logits_move += features_bytes
    return bytes_if_weight_moves < bytes_if_logits_move


class TeacherChunks:
    """Computes the logits of a teacher's head in the compute dtype, a chunk of tokens at a time.

    The products run beside the weight, and each chunk of logits then travels to the student. If
    the weight is the smaller, it travels instead, once for all the chunks.

    Args:
        teacher: A head that has been placed.
        device: The student's device.
        token_count: How many tokens will be asked for in all.
        chunk_rows: The most tokens that will be asked for at once.
    """

    def __init__(
        self, teacher: Teacher, device: torch.device, *, token_count: int, chunk_rows: int
    ) -> None:
        features, weight, bias = teacher
        assert weight is not None
        memory.check_allocated(weight)
        if weight.device != device and _should_move_weight(features, weight, token_count, device):
            weight = _copy_in_pieces(weight, device, features.dtype)
        dtype = product_dtype(features.dtype, weight.device)
        self._device = device
        self._features = features
        self._weight = weight.to(dtype)
        self._bias = None if bias is None else move(bias, weight.device).to(dtype)
        self._workspace = prepare_buffer(new_logits(weight, chunk_rows, compute_dtype_for(dtype)))

    def logits(self, tokens: slice | Tensor) -> Tensor:
        """Return the logits of some tokens on the student's device, valid until the next call."""
        weight = self._weight
        if isinstance(tokens, Tensor):
            tokens = move(tokens, self._features.device)
        features = move(self._features[tokens], weight.device).to(weight.dtype)
        logits = self._workspace[: len(features), : len(weight)]
        with torch.autocast(weight.device.type, enabled=False):
            write_logits(logits, features, weight, self._bias)
        return move(logits, self._device)
