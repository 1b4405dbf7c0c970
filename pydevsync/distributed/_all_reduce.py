"""The all-reduce between ranks, which has faster ways than to send every input to every rank.

Only sums in float32 and float64 are left to the back end; others are made here, in rank order.
"""

import torch
from torch import Tensor

from pydevsync._backends import CPU, backend_for, memory, reference_bulk
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._collectives.execution import execute
from pydevsync._collectives.operands import even_sizes
from pydevsync._collectives.plan import Plan, Ranks
from pydevsync._transport.copies import bucket_ranges, layout, pick
from pydevsync.distributed._transfer import Transfer, bytes_of, fits_one_step

# Tensors of one dtype are reduced together, in buckets of about this size.
_BUCKET_BYTES = 16 << 20
_BACKEND_DTYPES = (torch.float32, torch.float64)


class AllReduce(Transfer):
    """The transfers of one all-reduce. A *buffer* is a contiguous tensor on ``comm_device``."""

    def _reduce_in_one_step(self, buffer: Tensor, op: str) -> Tensor:
        """Gather every rank's buffer, and reduce them all here."""
        group = self._group
        gathered = buffer.new_empty((group.size, *buffer.shape))
        if buffer.is_cpu and buffer.dtype in _BACKEND_DTYPES:
            group.all_to_all_on_host(gathered, buffer.expand_as(gathered).contiguous())
        else:
            self._all_gather(bytes_of(gathered), bytes_of(buffer))
        return reference_bulk.combine(gathered.unbind(), op)

    def _reduce_in_two_steps(self, buffer: Tensor, op: str) -> Tensor:
        """Reduce one piece on each rank, and then gather the pieces."""
        size = self._group.size
        devices = [[self._comm_device]] * size
        ranks = Ranks(
            own=self._group.rank,
            senders=range(size),
            receivers=range(size),
            shapes=[[(buffer.numel(),)]] * size,
            requires_grad=[False],
        )
        reduce_scatter = Plan(
            sources=devices,
            targets=devices,
            split_dim=0,
            split_sizes=[[even_sizes(buffer.numel(), size)]] * size,
            op=op,
            ranks=ranks,
        )
        all_gather = reduce_scatter.adjoint(ranks.shapes, [buffer.dtype])
        (piece,) = self.run_plan([buffer.view(-1)], reduce_scatter)
        (result,) = self.run_plan([piece], all_gather)
        # This must be no view, since autograd would refuse a write to it.
        return result.resize_(buffer.shape)

    def _reduce(self, tensor: Tensor, op: str, *, may_overwrite: bool) -> Tensor:
        """Return the reduction of one tensor as a buffer.

        Args:
            may_overwrite: The tensor is a buffer, and may itself become the result.
        """
        group = self._group
        if group.size == 1:
            return self._copy_to_buffer(tensor)
        is_small = fits_one_step(tensor.nbytes * group.size)
        backend_can_reduce = op in ("sum", "mean") and tensor.dtype in _BACKEND_DTYPES
        # gloo's all-reduce takes several steps, however few the bytes are.
        backend_is_slower = is_small and self._comm_device == CPU
        if backend_can_reduce and not backend_is_slower:
            total = tensor if may_overwrite else self._copy_to_buffer(tensor)
            group.communicate(group.sum_, total)
            return total.div_(group.size) if op == "mean" else total
        if is_small:
            return self._reduce_in_one_step(self._as_buffer(tensor), op)
        return self._reduce_in_two_steps(self._as_buffer(tensor), op)

    def _reduce_alone(self, tensor: Tensor, op: str) -> Tensor:
        """Return the reduction of a tensor that needs no packing, laid out as the tensor is."""
        if not tensor.numel():
            return torch.empty_like(tensor)
        buffer = self._reduce(tensor, op, may_overwrite=False)
        result = self._from_comm_device(buffer, tensor.device)
        return result if tensor.is_contiguous() else torch.empty_like(tensor).copy_(result)

    def _reduce_bucket(self, tensors: Tensors, op: str) -> Tensors:
        """Reduce tensors of one dtype in one buffer."""
        if len(tensors) == 1:
            return [self._reduce_alone(tensors[0], op)]
        dtypes = memory.dtypes(tensors)
        offsets, packed_bytes = layout(memory.counts(tensors), dtypes)
        if not packed_bytes:
            return list(map(torch.empty_like, tensors))
        backend = backend_for(self._comm_device)
        inputs = self._to_comm_device(tensors)
        packet = Packet(self._new_buffer([packed_bytes]), offsets, dtypes)
        if packed_bytes > sum(memory.counts(tensors)) * dtypes[0].itemsize:
            packet.buffer.zero_()  # The gaps between the tensors are reduced too.
        backend.pack(packet, inputs)
        result = self._reduce(packet.buffer.view(dtypes[0]), op, may_overwrite=True)
        outputs = memory.empty_like(inputs, memory.devices(inputs), None)
        backend.unpack(outputs, packet._replace(buffer=result.view(torch.uint8)))
        if inputs is tensors:
            return outputs
        move_back = Plan([memory.devices(outputs)], [memory.devices(tensors)])
        (moved,) = execute([outputs], move_back)
        return moved

    def run(self, tensors: Tensors, op: str) -> Tensors:
        """Return the reduction of each tensor over all ranks, laid out as that tensor is."""
        if len(tensors) == 1:
            return [self._reduce_alone(tensors[0], op)]
        sizes = memory.sizes_in_bytes(tensors)
        dtypes = memory.dtypes(tensors)
        if sum(sizes) <= _BUCKET_BYTES and dtypes.count(dtypes[0]) == len(dtypes):
            return self._reduce_bucket(tensors, op)

        # Small tensors are grouped by their dtype, and a large one is alone under its index.
        leaves_by_key: dict[torch.dtype | int, list[int]] = {}
        for leaf, dtype in enumerate(dtypes):
            key = leaf if sizes[leaf] >= _BUCKET_BYTES else dtype
            leaves_by_key.setdefault(key, []).append(leaf)
        results = list(tensors)
        for leaves in leaves_by_key.values():
            for bucket in bucket_ranges(pick(sizes, leaves), _BUCKET_BYTES):
                bucket_leaves = pick(leaves, bucket)
                outputs = self._reduce_bucket(pick(tensors, bucket_leaves), op)
                for leaf, output in zip(bucket_leaves, outputs, strict=True):
                    results[leaf] = output
        return results

    def run_in_place(self, tensor: Tensor, op: str) -> None:
        """Write the result over a materialized tensor, with no copy if the back end can take it."""
        if not tensor.numel():
            return
        is_buffer = tensor.device == self._comm_device and tensor.is_contiguous()
        result = self._reduce(tensor, op, may_overwrite=is_buffer)
        if result is not tensor:
            tensor.copy_(result)
