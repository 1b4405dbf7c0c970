"""Copies, reductions and fingerprints in plain torch, for any device and dtype."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pydevsync._backends.interface import Packet, Tensors

_PAIRWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "prod": torch.mul,
}

# The constants of csrc/common/fingerprint.h, as the int64 values with the same bits.
_KEY_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_WORD_BYTES = 8
# A fingerprint takes this many bytes at a time, which bounds its temporaries.
_SLICE_BYTES = 16 << 20


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of ``dtype`` are combined: floats get at least 32 bits."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def combine(inputs: Tensors, op: str) -> Tensor:
    """Reduce tensors from first to last, in the accumulator's dtype, and round the result once.

    The result for a single tensor may be that tensor.
    """
    dtype = inputs[0].dtype
    total_dtype = accumulator_dtype(dtype)
    total = inputs[0].to(total_dtype)
    for tensor in inputs[1:]:
        if total.is_sparse:
            # torch adds a sparse tensor to a dense one only if the dense one comes first.
            total = _PAIRWISE[op](tensor.to(total_dtype), total)
        else:
            total = _PAIRWISE[op](total, tensor.to(total_dtype))
    if op == "mean":
        total = total / len(inputs)
    return total.to(dtype)


def slot(packet: Packet, index: int, shape: Sequence[int]) -> Tensor:
    """Return a view of the part of a packet that holds the tensor with this index."""
    dtype = packet.dtypes[index]
    start = packet.offsets[index]
    stop = start + math.prod(shape) * dtype.itemsize
    return packet.buffer[start:stop].view(dtype).view(shape)


def _xor_shifted_(words: Tensor, bits: int) -> Tensor:
    """Compute ``words ^= words >> bits`` as for unsigned numbers, which shift in zeros."""
    return words.bitwise_xor_((words >> bits).bitwise_and_((1 << (64 - bits)) - 1))


def _fingerprint(tensor: Tensor) -> Tensor:
    """Sum the tensor's 64-bit words, after mixing the bits of each with a key of its position."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if tensor.numel() == 0:
        return total
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for start in range(0, len(data), _SLICE_BYTES):
        piece = data[start : start + _SLICE_BYTES]
        words = total.new_zeros(math.ceil(len(piece) / _WORD_BYTES))
        words.view(torch.uint8)[: len(piece)] = piece
        first_word = start // _WORD_BYTES + 1
        positions = torch.arange(first_word, first_word + len(words), device=tensor.device)
        words += positions.mul_(_KEY_STEP)
        del positions  # the next steps need a temporary of the same size
        _xor_shifted_(words, 30).mul_(_FIRST_MULTIPLIER)
        _xor_shifted_(words, 27).mul_(_SECOND_MULTIPLIER)
        total += _xor_shifted_(words, 31).sum()
    return total


class ReferenceBulk:
    """The part of the reference back end that works on lists. The native ones fall back on it."""

    def advise_huge_pages(self, output: Tensor) -> Tensor:
        return output

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        # A subclass's own copy_many works within one device only.
        ReferenceBulk.copy_many(self, targets, sources)

    def pack(self, packet: Packet, sources: Tensors) -> None:
        for index, source in enumerate(sources):
            slot(packet, index, source.shape).copy_(source)

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        for index, target in enumerate(targets):
            target.copy_(slot(packet, index, target.shape))

    def reduce_many(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors], op: str) -> None:
        for index, operands in enumerate(zip(*inputs, strict=True)):
            total = combine(operands, op)
            for targets in outputs:
                targets[index].copy_(total)

    def fingerprint_many(self, tensors: Tensors) -> Tensor:
        return torch.stack([_fingerprint(tensor) for tensor in tensors])
