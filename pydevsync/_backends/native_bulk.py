"""Lists of tensors become the tables of csrc/common/bulk_arguments.h.

A tensor whose strides or dtype the kernels do not take goes through torch.
"""

import abc
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import OPS, Packet, Tensors
from pydevsync._backends.reference_bulk import ReferenceBulk, slot

Arguments = tuple[Any, ...]


def _packed_side(packet: Packet) -> memory.Side:
    start = memory.address(packet.buffer, packet.buffer.device)
    return list(map(start.__add__, packet.offsets)), memory.codes_of(packet.dtypes), []


def _other_casts(to: Sequence[torch.dtype], source: Sequence[torch.dtype]) -> list[int]:
    known = memory.DTYPE_CODES
    if to == source or known.keys() >= {*to, *source}:
        return []
    pairs = enumerate(zip(to, source, strict=True))
    return [index for index, (a, b) in pairs if a != b and not (a in known and b in known)]


class NativeBulk(ReferenceBulk, abc.ABC):
    max_arrays = sys.maxsize  # terms plus outputs of one reduction

    @abc.abstractmethod
    def _run_copy(self, device: torch.device, copy: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_reduce(self, devices: list[torch.device], table: Arguments) -> None: ...

    @abc.abstractmethod
    def _run_fingerprint(self, device: torch.device, arrays: Arguments) -> None: ...

    def _copy(self, to: memory.Side, source: memory.Side, like: Tensors, skip: set[int]) -> None:
        counts = list(memory.counts(like))
        for index in skip:
            counts[index] = 0
        self._run_copy(like[0].device, (to, source, counts))

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        (to, odd_targets), (source, odd_sources) = memory.side(targets), memory.side(sources)
        casts = _other_casts(memory.dtypes(targets), memory.dtypes(sources))
        unlike = (i for i in odd_targets if not memory.lie_alike(targets[i], sources[i]))
        others = {*casts, *unlike, *set(odd_sources).difference(odd_targets)}
        self._copy(to, source, sources, others)
        for index in others:
            targets[index].copy_(sources[index])

    def pack(self, packet: Packet, sources: Tensors) -> None:
        source, awkward = memory.side(sources)
        others = {*awkward, *_other_casts(packet.dtypes, memory.dtypes(sources))}
        self._copy(_packed_side(packet), source, sources, others)
        for index in others:
            slot(packet, index, sources[index].shape).copy_(sources[index])

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        to, awkward = memory.side(targets)
        others = {*awkward, *_other_casts(memory.dtypes(targets), packet.dtypes)}
        self._copy(to, _packed_side(packet), targets, others)
        for index in others:
            targets[index].copy_(slot(packet, index, targets[index].shape))

    def reduce_many(self, outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
        """The outputs for one leaf lie alike. On CUDA, a list may be on a mapped peer."""
        codes = memory.codes(outputs[0])
        if len(outputs) + len(terms) > self.max_arrays or max(codes) < 0:
            return super().reduce_many(outputs, terms, op)
        if min(codes) < 0:
            for floating in (True, False):
                chosen = [i for i, code in enumerate(codes) if (code >= 0) == floating]
                parts = ([[row[i] for i in chosen] for row in rows] for rows in (outputs, terms))
                self.reduce_many(next(parts), next(parts), op)
            return
        if not all(map(memory.are_contiguous, (outputs[0], *terms))):
            terms = [list(map(memory.laid_like, outputs[0], row)) for row in terms]
        addresses = list(map(memory.addresses, (*terms, *outputs)))
        devices = list(dict.fromkeys(row[0].device for row in (*outputs, *terms)))
        table = addresses, len(terms), codes, memory.counts(outputs[0]), OPS.index(op)
        self._run_reduce(devices, table)

    def fingerprint_many(self, tensors: Tensors) -> Tensor:
        device = tensors[0].device
        sums = torch.zeros(len(tensors), dtype=torch.int64, device=device)
        sizes = list(memory.sizes_in_bytes(tensors))
        addresses = memory.addresses(tensors)
        if not memory.are_contiguous(tensors):
            for index, tensor in enumerate(tensors):
                if not tensor.is_contiguous():
                    # One at a time, so that a single temporary copy is alive.
                    sums[index : index + 1] = self.fingerprint_many([tensor.detach().contiguous()])
                    sizes[index] = 0
        self._run_fingerprint(device, (addresses, sizes, memory.new_address(sums)))
        return sums
