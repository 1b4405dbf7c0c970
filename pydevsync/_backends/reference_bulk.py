"""Copies and reductions in plain torch, for any device and dtype."""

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
