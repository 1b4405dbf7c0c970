"""The all-reduce between ranks, which has faster ways than to send every term to every rank.

Only sums in float32 and float64 are left to the back end; others are made here, in rank order.
"""

import torch
from torch import Tensor

from pydevsync._backends import CPU, backend_for, memory, reference_bulk
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._collectives.execution import execute
from pydevsync._collectives.operands import even_sizes
from pydevsync._collectives.plan import Plan, Ranks
from pydevsync._transport.copies import batches, layout, pick
from pydevsync.distributed._transfer import Transfer, bytes_of, fits_one_step

# Tensors are summed in buckets of about this size.
_BUCKET_BYTES = 16 << 20
_BACK_END_DTYPES = (torch.float32, torch.float64)


class AllReduce(Transfer):
    """The transfers of one all-reduce."""

    def _reduce_in_one_step(self, tensor: Tensor, op: str) -> Tensor:
        """Each rank gets all the terms. The tensor is contiguous, and on the buffers' device."""
        group = self._group
        terms = tensor.new_empty((group.size, *tensor.shape))
        if tensor.is_cpu and tensor.dtype in _BACK_END_DTYPES:
            group.all_to_all_on_host(terms, tensor.expand_as(terms).contiguous())
        else:
            self._all_gather(bytes_of(terms), bytes_of(tensor))
        return reference_bulk.combine(terms.unbind(), op)

    def _reduce_in_two_steps(self, tensor: Tensor, op: str) -> Tensor:
        """Each rank reduces one piece, and then they all gather the pieces."""
        members = range(self._group.size)
        places = [[self._comm_device]] * len(members)
        sizes = even_sizes(tensor.numel(), len(members))
        whole = Ranks(
            own=self._group.rank,
            senders=members,
            receivers=members,
            shapes=[[(tensor.numel(),)]] * len(members),
            requires_grad=[False],
        )
        reduce_scatter = Plan(
            places, places, cut=0, sizes=[[sizes]] * len(members), op=op, ranks=whole
        )
        piece = self.deliver([tensor.view(-1)], reduce_scatter)
        all_gather = reduce_scatter.adjoint(whole.shapes, [tensor.dtype])
        return self.deliver(piece, all_gather)[0].resize_(tensor.shape)

    def _reduce(self, tensor: Tensor, op: str, *, may_overwrite: bool) -> Tensor:
        """Return the reduction of one tensor, contiguous and on the buffers' device."""
        group = self._group
        if group.size == 1:
            return self._copy(tensor)
        is_small = fits_one_step(tensor.nbytes * group.size)
        back_end_serves = op in ("sum", "mean") and tensor.dtype in _BACK_END_DTYPES
        # gloo's all-reduce takes several steps, however few the bytes are.
        if back_end_serves and not (is_small and self._comm_device == CPU):
            total = tensor if may_overwrite else self._copy(tensor)
            group.communicate(group.sum_, total)
            return total.div_(group.size) if op == "mean" else total
        if is_small:
            return self._reduce_in_one_step(self._readable(tensor), op)
        return self._reduce_in_two_steps(self._readable(tensor), op)

    def _reduce_alone(self, tensor: Tensor, op: str) -> Tensor:
        if not tensor.numel():
            return torch.empty_like(tensor)
        total = self._to_own_device(self._reduce(tensor, op, may_overwrite=False), tensor.device)
        return total if tensor.is_contiguous() else torch.empty_like(tensor).copy_(total)

    def run_in_place(self, tensor: Tensor, op: str) -> None:
        """Write the result over one ordinary tensor, with no copy if the back end can take it."""
        if tensor.numel():
            fits = tensor.device == self._comm_device and tensor.is_contiguous()
            total = self._reduce(tensor, op, may_overwrite=fits)
            if total is not tensor:
                tensor.copy_(total)

    def _reduce_bucket(self, tensors: Tensors, op: str) -> Tensors:
        """Reduce tensors of one dtype in one buffer."""
        if len(tensors) == 1:
            return [self._reduce_alone(tensors[0], op)]
        dtypes = memory.dtypes(tensors)
        offsets, size = layout(memory.counts(tensors), dtypes)
        if not size:
            return list(map(torch.empty_like, tensors))
        backend = backend_for(self._comm_device)
        terms = self._to_buffer_device(tensors)
        packet = Packet(self._empty([size]), offsets, dtypes)
        if size > sum(memory.counts(tensors)) * dtypes[0].itemsize:
            packet.buffer.zero_()  # the gaps between the tensors are summed too
        backend.pack(packet, terms)
        total = self._reduce(packet.buffer.view(dtypes[0]), op, may_overwrite=True)
        outputs = memory.empty_like(terms, memory.devices(terms), None)
        backend.unpack(outputs, packet._replace(buffer=total.view(torch.uint8)))
        if terms is tensors:
            return outputs
        return execute([outputs], Plan([memory.devices(outputs)], [memory.devices(tensors)]))[0]

    def run(self, tensors: Tensors, op: str) -> Tensors:
        """Return the reduction of each tensor over all ranks, laid out as that tensor is."""
        if len(tensors) == 1:
            return [self._reduce_alone(tensors[0], op)]
        sizes = memory.sizes_in_bytes(tensors)
        dtypes = memory.dtypes(tensors)
        if sum(sizes) <= _BUCKET_BYTES and dtypes.count(dtypes[0]) == len(dtypes):
            return self._reduce_bucket(tensors, op)
        groups: dict[object, list[int]] = {}
        for index, dtype in enumerate(dtypes):
            groups.setdefault(index if sizes[index] >= _BUCKET_BYTES else dtype, []).append(index)
        results = list(tensors)
        for indices in groups.values():
            for batch in batches(pick(sizes, indices), _BUCKET_BYTES):
                chosen = pick(indices, batch)
                outputs = self._reduce_bucket(pick(tensors, chosen), op)
                for index, output in zip(chosen, outputs, strict=True):
                    results[index] = output
        return results
