"""Moves the tensors of a plan on which all ranks have agreed.

Data goes as packed bytes, which covers every dtype and length on every back end. Strides and
devices may differ by rank, so they never decide which calls are made, or their sizes.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync._backends import CPU, backend_for, memory, reference_bulk
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._collectives.execution import execute
from pydevsync._collectives.plan import Plan, Ranks, with_length
from pydevsync._migration import migrate_tensors
from pydevsync._transport.copies import ALIGNMENT, SMALL_BYTES, copy_all, layout
from pydevsync.distributed._group import Group

_ONE_STEP_BYTES = 256 << 10


def fits_one_step(received_bytes: int) -> bool:
    """Return whether a rank receives so little that steps matter more than bytes."""
    return received_bytes <= _ONE_STEP_BYTES


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transfer:
    """The transfers of one call, whose buffers are all on one device."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._comm_device = device

    def _empty(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        return backend_for(self._comm_device).fresh(
            torch.empty(shape, dtype=dtype, device=self._comm_device)
        )

    def _copy(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy on the buffers' device."""
        if tensor.nbytes <= SMALL_BYTES and tensor.device == self._comm_device:
            return tensor.clone(memory_format=torch.contiguous_format)
        copy = self._empty(tensor.shape, tensor.dtype)
        copy_all([[copy]], [tensor])
        return copy

    def _readable(self, tensor: Tensor) -> Tensor:
        """Return the tensor if the back end can read it as it is, or else a copy."""
        if tensor.device == self._comm_device and tensor.is_contiguous():
            return tensor
        return self._copy(tensor)

    def _to_own_device(self, buffer: Tensor, device: torch.device) -> Tensor:
        return buffer if device == self._comm_device else migrate_tensors(buffer, device)

    def _to_buffer_device(self, tensors: Tensors) -> Tensors:
        if memory.devices(tensors).count(self._comm_device) == len(tensors):
            return tensors
        return migrate_tensors(list(tensors), self._comm_device)

    def _pack(self, tensors: Tensors, min_size: int = 0) -> Tensor:
        dtypes = memory.dtypes(tensors)
        offsets, size = layout(memory.counts(tensors), dtypes)
        packet = Packet(self._empty([max(size, min_size)]), offsets, dtypes)
        if tensors:
            backend_for(self._comm_device).pack(packet, self._to_buffer_device(tensors))
        return packet.buffer

    def _all_gather(self, received: Tensor, sent: Tensor) -> None:
        """Both are flat bytes. gloo's own all-gather is a ring, which is slow for few bytes."""
        group = self._group
        if self._comm_device == CPU and fits_one_step(received.nbytes):
            copies = torch.cat([sent] * group.size)
            group.all_to_all_on_host(received, copies)
        else:
            group.all_gather(received, sent)

    def _broadcast(self, buffer: Tensor, sender: int) -> None:
        group = self._group
        group.communicate(dist.broadcast, buffer, group.ranks[sender], group.process_group)

    def _pieces(self, tensors: Tensors, plan: Plan, ranks: Ranks) -> list[Tensors]:
        """Return what this rank sends to each member of the group."""
        pieces: list[Tensors] = [[] for _ in range(self._group.size)]
        if ranks.own not in ranks.senders:
            return pieces
        if plan.cut is None:
            for receiver in ranks.receivers:
                pieces[receiver] = tensors
            return pieces
        pairs = zip(tensors, plan.sizes[ranks.senders.index(ranks.own)], strict=True)
        columns = [tensor.split_with_sizes(sizes, plan.cut) for tensor, sizes in pairs]
        return list(zip(*columns, strict=True))

    def _send(self, tensors: Tensors, plan: Plan, ranks: Ranks, sizes: list[int]) -> Tensors:
        """Return the packet from each member of the group, given how many bytes each has."""
        group = self._group
        pieces = self._pieces(tensors, plan, ranks)
        if plan.cut is None and len(ranks.receivers) == group.size:
            packet = self._pack(pieces[0], max(*sizes, ALIGNMENT))
            if len(ranks.senders) == 1:
                self._broadcast(packet, ranks.senders[0])
                return [packet] * group.size
            received = self._empty([group.size * len(packet)])
            self._all_gather(received, packet)
            return received.split(len(packet))
        sent_sizes = [layout(memory.counts(row), memory.dtypes(row))[1] for row in pieces]
        sent = self._pack([piece for row in pieces for piece in row])
        received = self._empty([sum(sizes)])
        group.communicate(
            dist.all_to_all_single, received, sent, sizes, sent_sizes, group.process_group
        )
        return received.split_with_sizes(sizes)

    def _deliver_whole(self, tensor: Tensor, plan: Plan, ranks: Ranks) -> Tensor | None:
        """Return the result for one tensor if the back end can write it in place, or else None."""
        (shape,) = ranks.shapes[0]
        if plan.cut is not None or len(ranks.receivers) < self._group.size or 0 in shape:
            return None
        if plan.join is None and len(ranks.senders) == 1:
            is_sender = ranks.own in ranks.senders
            output = self._copy(tensor) if is_sender else self._empty(shape, tensor.dtype)
            self._broadcast(bytes_of(output), ranks.senders[0])
            return output
        if plan.join in (0, -len(shape)) and all(row[0] == shape for row in ranks.shapes):
            joined = with_length(shape, 0, shape[0] * self._group.size)
            output = self._empty(joined, tensor.dtype)
            self._all_gather(bytes_of(output), bytes_of(self._readable(tensor)))
            return output
        return None

    def deliver(self, tensors: Tensors, plan: Plan) -> Tensors:
        """Return this rank's outputs, or no tensors if it is no receiver."""
        ranks = plan.ranks
        assert ranks is not None
        if len(tensors) == 1:
            output = self._deliver_whole(tensors[0], plan, ranks)
            if output is not None:
                return [self._to_own_device(output, tensors[0].device)]

        dtypes = memory.dtypes(tensors)
        sizes = [0] * self._group.size
        if ranks.own not in ranks.receivers:
            self._send(tensors, plan, ranks, sizes)
            return []
        shapes = plan.piece_shapes(ranks.shapes, ranks.receivers.index(ranks.own))
        offsets = {}
        for sender, row in zip(ranks.senders, shapes, strict=True):
            offsets[sender], sizes[sender] = layout(list(map(math.prod, row)), dtypes)
        buffers = self._send(tensors, plan, ranks, sizes)

        terms = []
        for sender, row in zip(ranks.senders, shapes, strict=True):
            packet = Packet(buffers[sender], offsets[sender], dtypes)
            terms.append([reference_bulk.slot(packet, i, shape) for i, shape in enumerate(row)])
        sources = [[self._comm_device] * len(dtypes)] * len(terms)
        return execute(terms, Plan(sources, plan.targets[:1], join=plan.join, op=plan.op))[0]
