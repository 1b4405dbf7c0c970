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
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return torch.complex64 if dtype == torch.complex32 else dtype


def combine(terms: Tensors, op: str) -> Tensor:
    """From first to last, in at least float32. With one term it may return that term."""
    dtype = terms[0].dtype
    wide = accumulator_dtype(dtype)
    total = terms[0].to(wide)
    for term in terms[1:]:
        # torch adds a sparse tensor to a dense one only in that order.
        pair = (term.to(wide), total) if total.is_sparse else (total, term.to(wide))
        total = _PAIRWISE[op](*pair)
    return (total / len(terms) if op == "mean" else total).to(dtype)


def slot(packet: Packet, index: int, shape: Sequence[int]) -> Tensor:
    """A view of the place in the packet for one tensor."""
    start, dtype = packet.offsets[index], packet.dtypes[index]
    return packet.buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _xor_shifted_(words: Tensor, bits: int) -> Tensor:
    """Compute ``words ^= words >> bits`` as for unsigned numbers, which shift in zeros."""
    return words.bitwise_xor_((words >> bits).bitwise_and_((1 << (64 - bits)) - 1))


def _fingerprint(tensor: Tensor) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if tensor.numel() == 0:
        return total
    data = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    for start in range(0, len(data), _SLICE_BYTES):
        piece = data[start : start + _SLICE_BYTES]
        words = total.new_zeros(math.ceil(len(piece) / _WORD_BYTES))
        words.view(torch.uint8)[: len(piece)] = piece
        first = start // _WORD_BYTES + 1
        words += torch.arange(first, first + len(words), device=tensor.device).mul_(_KEY_STEP)
        _xor_shifted_(words, 30).mul_(_FIRST_MULTIPLIER)
        _xor_shifted_(words, 27).mul_(_SECOND_MULTIPLIER)
        total += _xor_shifted_(words, 31).sum()
    return total


class ReferenceBulk:
    def fresh(self, output: Tensor) -> Tensor:
        return output

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        ReferenceBulk.copy_many(self, targets, sources)

    def pack(self, packet: Packet, sources: Tensors) -> None:
        for index, source in enumerate(sources):
            slot(packet, index, source.shape).copy_(source)

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        for index, target in enumerate(targets):
            target.copy_(slot(packet, index, target.shape))

    def reduce_many(self, outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
        for index, column in enumerate(zip(*terms, strict=True)):
            total = combine(column, op)
            for row in outputs:
                row[index].copy_(total)

    def fingerprint_many(self, tensors: Tensors) -> Tensor:
        return torch.stack([_fingerprint(tensor) for tensor in tensors])
