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
    """Return the bytes of a contiguous tensor, as a flat view."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Transfer:
    """The transfers of one call.

    Args:
        comm_device: The device of all buffers that are handed to the group's back end.
    """

    def __init__(self, group: Group, comm_device: torch.device) -> None:
        self._group = group
        self._comm_device = comm_device

    def _new_buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype, device=self._comm_device)
        return backend_for(self._comm_device).advise_huge_pages(buffer)

    def _copy_to_buffer(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy on ``comm_device``."""
        if tensor.nbytes <= SMALL_BYTES and tensor.device == self._comm_device:
            return tensor.clone(memory_format=torch.contiguous_format)
        buffer = self._new_buffer(tensor.shape, tensor.dtype)
        copy_all([[buffer]], [tensor])
        return buffer

    def _as_buffer(self, tensor: Tensor) -> Tensor:
        """Return the tensor if the back end can read it as it is, or else a copy."""
        if tensor.device == self._comm_device and tensor.is_contiguous():
            return tensor
        return self._copy_to_buffer(tensor)

    def _from_comm_device(self, buffer: Tensor, device: torch.device) -> Tensor:
        return buffer if device == self._comm_device else migrate_tensors(buffer, device)

    def _to_comm_device(self, tensors: Tensors) -> Tensors:
        """Return the tensors on ``comm_device``. If all are there, this is the same list."""
        if memory.devices(tensors).count(self._comm_device) == len(tensors):
            return tensors
        return migrate_tensors(list(tensors), self._comm_device)

    def _pack(self, tensors: Tensors, *, min_bytes: int = 0) -> Tensor:
        """Return one buffer that holds the bytes of all the tensors."""
        dtypes = memory.dtypes(tensors)
        offsets, packed_bytes = layout(memory.counts(tensors), dtypes)
        packet = Packet(self._new_buffer([max(packed_bytes, min_bytes)]), offsets, dtypes)
        if tensors:
            backend_for(self._comm_device).pack(packet, self._to_comm_device(tensors))
        return packet.buffer

    def _all_gather(self, received: Tensor, sent: Tensor) -> None:
        """Fill a flat buffer of bytes with each rank's bytes in turn."""
        group = self._group
        if self._comm_device == CPU and fits_one_step(received.nbytes):
            # gloo's own all-gather is a ring, which is slow for few bytes.
            copies = torch.cat([sent] * group.size)
            group.all_to_all_on_host(received, copies)
        else:
            group.all_gather(received, sent)

    def _broadcast(self, buffer: Tensor, sender: int) -> None:
        group = self._group
        group.communicate(dist.broadcast, buffer, group.ranks[sender], group.process_group)

    def _pieces_to_send(self, tensors: Tensors, plan: Plan, ranks: Ranks) -> list[Tensors]:
        """Return what this rank sends to each member of the group."""
        pieces: list[Tensors] = [[] for _ in range(self._group.size)]
        if ranks.own not in ranks.senders:
            return pieces
        if plan.split_dim is None:
            for receiver in ranks.receivers:
                pieces[receiver] = tensors
            return pieces
        own_sizes = plan.split_sizes[ranks.senders.index(ranks.own)]
        pieces_by_leaf = [
            tensor.split_with_sizes(lengths, plan.split_dim)
            for tensor, lengths in zip(tensors, own_sizes, strict=True)
        ]
        return list(zip(*pieces_by_leaf, strict=True))

    def _exchange_packets(
        self, tensors: Tensors, plan: Plan, ranks: Ranks, received_bytes: list[int]
    ) -> Tensors:
        """Return the buffer from each member of the group, given how many bytes each sends here."""
        group = self._group
        pieces_by_member = self._pieces_to_send(tensors, plan, ranks)
        if plan.split_dim is None and len(ranks.receivers) == group.size:
            # Every member gets the same from this rank. The buffers are padded to one size.
            buffer = self._pack(pieces_by_member[0], min_bytes=max(*received_bytes, ALIGNMENT))
            if len(ranks.senders) == 1:
                self._broadcast(buffer, ranks.senders[0])
                return [buffer] * group.size
            received = self._new_buffer([group.size * len(buffer)])
            self._all_gather(received, buffer)
            return received.split(len(buffer))

        sent_bytes = []
        for pieces in pieces_by_member:
            _offsets, packed_bytes = layout(memory.counts(pieces), memory.dtypes(pieces))
            sent_bytes.append(packed_bytes)
        sent = self._pack([piece for pieces in pieces_by_member for piece in pieces])
        received = self._new_buffer([sum(received_bytes)])
        group.communicate(
            dist.all_to_all_single,
            received,
            sent,
            output_split_sizes=received_bytes,
            input_split_sizes=sent_bytes,
            group=group.process_group,
        )
        return received.split_with_sizes(received_bytes)

    def _try_without_packing(self, tensor: Tensor, plan: Plan, ranks: Ranks) -> Tensor | None:
        """Return the result for a lone tensor if the back end can write it directly, or else None.

        It can for a broadcast, and for an all-gather of equal shapes along the first dimension.
        """
        (shape,) = ranks.shapes[0]
        if plan.split_dim is not None or len(ranks.receivers) < self._group.size or 0 in shape:
            return None
        if plan.join is None and len(ranks.senders) == 1:
            if ranks.own in ranks.senders:
                output = self._copy_to_buffer(tensor)
            else:
                output = self._new_buffer(shape, tensor.dtype)
            self._broadcast(bytes_of(output), ranks.senders[0])
            return output
        is_along_first_dim = plan.join in (0, -len(shape))
        if is_along_first_dim and all(other == shape for (other,) in ranks.shapes):
            output_shape = with_length(shape, 0, shape[0] * self._group.size)
            output = self._new_buffer(output_shape, tensor.dtype)
            self._all_gather(bytes_of(output), bytes_of(self._as_buffer(tensor)))
            return output
        return None

    def run_plan(self, tensors: Tensors, plan: Plan) -> Tensors:
        """Return this rank's outputs, or no tensors if it is no receiver."""
        ranks = plan.ranks
        assert ranks is not None
        if len(tensors) == 1:
            output = self._try_without_packing(tensors[0], plan, ranks)
            if output is not None:
                return [self._from_comm_device(output, tensors[0].device)]

        received_bytes = [0] * self._group.size
        if ranks.own not in ranks.receivers:
            self._exchange_packets(tensors, plan, ranks, received_bytes)
            return []

        dtypes = memory.dtypes(tensors)
        shapes_by_sender = plan.piece_shapes(ranks.shapes, ranks.receivers.index(ranks.own))
        offsets = {}
        for sender, shapes in zip(ranks.senders, shapes_by_sender, strict=True):
            offsets[sender], received_bytes[sender] = layout(list(map(math.prod, shapes)), dtypes)
        buffers = self._exchange_packets(tensors, plan, ranks, received_bytes)

        # The pieces are views of the buffers. A plan within this process combines them.
        pieces = []
        for sender, shapes in zip(ranks.senders, shapes_by_sender, strict=True):
            packet = Packet(buffers[sender], offsets[sender], dtypes)
            pieces.append(
                [reference_bulk.slot(packet, leaf, shape) for leaf, shape in enumerate(shapes)]
            )
        sources = [[self._comm_device] * len(dtypes)] * len(pieces)
        (outputs,) = execute(pieces, Plan(sources, plan.targets[:1], join=plan.join, op=plan.op))
        return outputs
