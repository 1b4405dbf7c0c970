"""The native back ends' copies, reductions and fingerprints of whole lists of tensors.

Each list becomes one of the tuples of csrc/common/bulk_arguments.h. A tensor whose strides or dtype
the kernels do not take goes through torch.
"""

import abc
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.arguments import FingerprintArgs, ReduceArgs, SideArgs, Sizes
from pydevsync._backends.interface import OPS, Packet, Tensors
from pydevsync._backends.reference_bulk import ReferenceBulk, slot


def _packet_args(packet: Packet) -> SideArgs:
    """Describe the tensors in a packet as the sources or the targets of a native copy."""
    start = memory.address(packet.buffer, packet.buffer.device)
    addresses = list(map(start.__add__, packet.offsets))
    return addresses, memory.encode_dtypes(packet.dtypes), []


def _find_unsupported_casts(
    target_dtypes: Sequence[torch.dtype], source_dtypes: Sequence[torch.dtype]
) -> list[int]:
    """Return the indices of the copies that need a cast which the kernels cannot make."""
    supported = memory.DTYPE_CODES.keys()
    if target_dtypes == source_dtypes or supported >= {*target_dtypes, *source_dtypes}:
        return []
    return [
        index
        for index, (target, source) in enumerate(zip(target_dtypes, source_dtypes, strict=True))
        if target != source and not (target in supported and source in supported)
    ]


def _select(lists: Sequence[Tensors], indices: Sequence[int]) -> list[Tensors]:
    """Return the tensors at these indices, of each list."""
    return [[tensors[index] for index in indices] for tensors in lists]


class NativeBulk(ReferenceBulk, abc.ABC):
    """The part of ``NativeBackend`` that works on lists of tensors."""

    # The most lists of inputs and outputs that the kernel of one reduction takes.
    max_arrays = sys.maxsize

    @abc.abstractmethod
    def _run_copy(
        self, device: torch.device, targets: SideArgs, sources: SideArgs, counts: Sizes
    ) -> None: ...

    @abc.abstractmethod
    def _run_reduce(self, devices: list[torch.device], table: ReduceArgs) -> None:
        """Run the kernel on the first device. The others are those whose memory it touches."""

    @abc.abstractmethod
    def _run_fingerprint(self, device: torch.device, arrays: FingerprintArgs) -> None: ...

    def _copy(
        self, targets: SideArgs, sources: SideArgs, *, like: Tensors, skipping: set[int]
    ) -> None:
        """Copy tensors with the sizes and the device of ``like``, except those at some indices."""
        counts = list(memory.counts(like))
        for index in skipping:
            counts[index] = 0
        self._run_copy(like[0].device, targets, sources, counts)

    def copy_many(self, targets: Tensors, sources: Tensors) -> None:
        target_args, irregular_targets = memory.side_args(targets)
        source_args, irregular_sources = memory.side_args(sources)
        left_to_torch = set(irregular_sources).difference(irregular_targets)
        left_to_torch.update(
            _find_unsupported_casts(memory.dtypes(targets), memory.dtypes(sources))
        )
        for index in irregular_targets:
            # Two tensors that are permuted alike can be copied as if they were contiguous.
            if not memory.have_same_order(targets[index], sources[index]):
                left_to_torch.add(index)
        self._copy(target_args, source_args, like=sources, skipping=left_to_torch)
        for index in left_to_torch:
            targets[index].copy_(sources[index])

    def pack(self, packet: Packet, sources: Tensors) -> None:
        source_args, irregular = memory.side_args(sources)
        unsupported_casts = _find_unsupported_casts(packet.dtypes, memory.dtypes(sources))
        left_to_torch = {*irregular, *unsupported_casts}
        self._copy(_packet_args(packet), source_args, like=sources, skipping=left_to_torch)
        for index in left_to_torch:
            slot(packet, index, sources[index].shape).copy_(sources[index])

    def unpack(self, targets: Tensors, packet: Packet) -> None:
        target_args, irregular = memory.side_args(targets)
        unsupported_casts = _find_unsupported_casts(memory.dtypes(targets), packet.dtypes)
        left_to_torch = {*irregular, *unsupported_casts}
        self._copy(target_args, _packet_args(packet), like=targets, skipping=left_to_torch)
        for index in left_to_torch:
            targets[index].copy_(slot(packet, index, targets[index].shape))

    def reduce_many(self, outputs: Sequence[Tensors], inputs: Sequence[Tensors], op: str) -> None:
        """Combine the lists in ``inputs`` from first to last, into each list in ``outputs``.

        Outputs that correspond must have the same strides, and no gaps. On CUDA, a list may be on
        another GPU whose memory is mapped.
        """
        # The kernels cannot do arithmetic on a dtype whose code is negative.
        codes = memory.dtype_codes(outputs[0])
        if len(outputs) + len(inputs) > self.max_arrays or max(codes) < 0:
            super().reduce_many(outputs, inputs, op)
            return
        if min(codes) < 0:
            supported = [index for index, code in enumerate(codes) if code >= 0]
            unsupported = [index for index, code in enumerate(codes) if code < 0]
            for indices in (supported, unsupported):
                self.reduce_many(_select(outputs, indices), _select(inputs, indices), op)
            return
        if not all(map(memory.are_contiguous, (outputs[0], *inputs))):
            inputs = [list(map(memory.with_strides_of, outputs[0], tensors)) for tensors in inputs]
        addresses = list(map(memory.addresses, (*inputs, *outputs)))
        devices = list(dict.fromkeys(tensors[0].device for tensors in (*outputs, *inputs)))
        table = (addresses, len(inputs), codes, memory.counts(outputs[0]), OPS.index(op))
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
                    sizes[index] = 0  # the kernel below skips it
        self._run_fingerprint(device, (addresses, sizes, memory.new_address(sums)))
        return sums
