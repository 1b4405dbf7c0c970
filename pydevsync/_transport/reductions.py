"""Reductions whose inputs and outputs are on any devices. Start at ``reduce_all``.

Each element is combined once, on one device, and then copied; so all outputs have the same bits.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.cuda import CudaBackend
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._transport import copies, health, nccl
from pydevsync._transport.copies import broadcast_to, bucket_ranges, pick
from pydevsync._transport.links import flat_view, refuse_capture, send
from pydevsync._transport.schedules import reducing, running

# Up to this size, a reduction is done on one device and on the current streams. For a larger one
# bandwidth matters more than the number of calls.
_LARGE_BYTES = 1 << 20


class Reduction(NamedTuple):
    """The arguments of ``Backend.reduce_many``, except that the lists may be on several devices.

    Each list is on one device. Outputs that correspond have the same strides, and no gaps.
    """

    outputs: Sequence[Tensors]
    inputs: Sequence[Tensors]

    @property
    def devices(self) -> list[torch.device]:
        """The device of each list of outputs, and then of each list of inputs."""
        return [tensors[0].device for tensors in (*self.outputs, *self.inputs)]

    def only(self, indices: Sequence[int]) -> "Reduction":
        """Return the reduction of the tensors at these indices, which must ascend."""
        if len(indices) == len(self.outputs[0]):
            return self
        return Reduction(
            outputs=[pick(tensors, indices) for tensors in self.outputs],
            inputs=[pick(tensors, indices) for tensors in self.inputs],
        )


class _Leaf(NamedTuple):
    """The outputs and inputs at one index of a reduction. All have the same strides and no gaps."""

    outputs: Tensors
    inputs: Tensors


class _Wave(NamedTuple):
    """A part of a reduction that is done at once. Waves bound the memory that packets take.

    Attributes:
        leaves: What is to be reduced, which includes the sections of the packets.
        packets: Each list of outputs, with the packet from which it is filled afterwards.
    """

    leaves: list[_Leaf]
    packets: list[tuple[Tensors, Packet]]


def _copy(target: Tensor, source: Tensor) -> None:
    if source.is_cpu or source.device == target.device:
        broadcast_to([[target]], [source])
    else:
        # This is what spread would come to, in fewer calls.
        send([target], [source], non_blocking=False)


def _reduce_at_first_output(leaf: _Leaf, op: str) -> None:
    """Fetch the inputs to the first output's device, reduce them there, and copy the result."""
    first_output, *other_outputs = leaf.outputs
    device = first_output.device
    local_inputs = []
    for tensor in leaf.inputs:
        if tensor.device == device:
            local_inputs.append([tensor])
        else:
            fetched = torch.empty_like(first_output)
            _copy(fetched, tensor)
            local_inputs.append([fetched])
    backend_for(device).reduce_many([[first_output]], local_inputs, op)
    for output in other_outputs:
        _copy(output, first_output)


def _can_use_peer_kernel(reduction: Reduction) -> bool:
    """Return whether one kernel on the first output's device can read and write all the tensors."""
    devices = reduction.devices
    backend = backend_for(devices[0])
    return (
        isinstance(backend, CudaBackend)
        and len(devices) <= backend.max_arrays
        # The kernel cannot do arithmetic on a dtype whose code is negative.
        and min(memory.dtype_codes(reduction.outputs[0])) >= 0
        and health.kernels_reach(devices[0], devices)
    )


def _leaf_at(reduction: Reduction, index: int) -> _Leaf:
    """Return the tensors at one index. An input with other strides than the outputs is copied."""
    outputs = [tensors[index] for tensors in reduction.outputs]
    inputs = [tensors[index] for tensors in reduction.inputs]
    memory.check_all_allocated(inputs)
    return _Leaf(outputs, [memory.with_strides_of(outputs[0], tensor) for tensor in inputs])


def _pack_wave(reduction: Reduction) -> _Wave:
    """Pack small tensors into one leaf for each dtype, so that each device allocates once."""
    dtypes = memory.dtypes(reduction.outputs[0])
    counts = memory.counts(reduction.outputs[0])
    offsets, sections = copies.layout_by_dtype(counts, dtypes)
    size = sections[-1].stop

    def new_packet(tensors: Tensors) -> Packet:
        buffer = torch.empty(size, dtype=torch.uint8, device=tensors[0].device)
        return Packet(buffer, offsets, dtypes)

    output_packets = list(map(new_packet, reduction.outputs))
    input_packets = list(map(new_packet, reduction.inputs))
    for packet, tensors in zip(input_packets, reduction.inputs, strict=True):
        backend_for(packet.buffer.device).pack(packet, tensors)
    leaves = [
        _Leaf(
            outputs=[packet.buffer[start:stop].view(dtype) for packet in output_packets],
            inputs=[packet.buffer[start:stop].view(dtype) for packet in input_packets],
        )
        for dtype, start, stop in sections
        if start < stop
    ]
    return _Wave(leaves, packets=list(zip(reduction.outputs, output_packets, strict=True)))


def _reduce_by_peer_kernel(reduction: Reduction, sizes: Sequence[int], op: str) -> Sequence[int]:
    """Reduce all but the large tensors with one kernel, if it can. Return the indices left."""
    indices = range(len(sizes))
    not_large = [index for index in indices if sizes[index] <= _LARGE_BYTES]
    if not not_large:
        return indices
    part = reduction.only(not_large)
    if not _can_use_peer_kernel(part):
        return indices
    backend_for(part.devices[0]).reduce_many(part.outputs, part.inputs, op)
    return [index for index in indices if sizes[index] > _LARGE_BYTES]


def _start_in_waves(reduction: Reduction, op: str) -> Iterator[_Wave]:
    """Queue what a peer kernel or NCCL can take of a reduction, and yield the rest in waves.

    The first wave has all the tensors that are not packed.
    """
    sizes = memory.sizes_in_bytes(reduction.outputs[0])
    remaining = _reduce_by_peer_kernel(reduction, sizes, op)

    small = [index for index in remaining if sizes[index] <= copies.SMALL_BYTES]
    if len(small) == 1:  # packing would save no copy
        small = []
    unpacked = []
    for index in sorted(set(remaining).difference(small)):
        leaf = _leaf_at(reduction, index)
        if nccl.serves_sum(leaf.outputs, leaf.inputs, op):
            nccl.sum_into(leaf.outputs, leaf.inputs, op)
        elif sizes[index] > 0:
            unpacked.append(leaf)
    if not small:
        yield _Wave(unpacked, packets=[])
        return
    for bucket in bucket_ranges(pick(sizes, small), copies.PACKET_BYTES):
        wave = _pack_wave(reduction.only(pick(small, bucket)))
        yield _Wave([*unpacked, *wave.leaves], wave.packets)
        unpacked = []


def _reduce_in_turn(leaves: Iterable[_Leaf], op: str) -> None:
    """Reduce on the current streams. A large leaf goes in pieces, which bounds the temporaries."""
    for leaf in leaves:
        piece_length = running.PIECE_SIZES.largest // leaf.outputs[0].itemsize
        if leaf.outputs[0].numel() <= piece_length:
            _reduce_at_first_output(leaf, op)
            continue
        split_outputs = [flat_view(tensor).split(piece_length) for tensor in leaf.outputs]
        split_inputs = [flat_view(tensor).split(piece_length) for tensor in leaf.inputs]
        for index in range(len(split_outputs[0])):
            piece = _Leaf(
                outputs=[pieces[index] for pieces in split_outputs],
                inputs=[pieces[index] for pieces in split_inputs],
            )
            _reduce_at_first_output(piece, op)


def _reduce_by_schedule(leaves: Sequence[_Leaf], op: str) -> None:
    buffers = [tensor for leaf in leaves for tensor in (*leaf.inputs, *leaf.outputs)]
    device_numbers = running.number_devices(memory.devices(buffers))
    numbered_leaves = tuple(
        reducing.Leaf(
            size=leaf.outputs[0].nbytes,
            inputs=tuple(device_numbers[tensor.device] for tensor in leaf.inputs),
            outputs=tuple(device_numbers[tensor.device] for tensor in leaf.outputs),
        )
        for leaf in leaves
    )
    schedule = reducing.make_schedule(numbered_leaves, len(device_numbers), running.PIECE_SIZES)
    dtypes = [leaf.outputs[0].dtype for leaf in leaves]
    running.run(schedule, list(device_numbers), buffers, dtypes, op)


def _reduce_leaves(leaves: Sequence[_Leaf], op: str) -> None:
    """Reduce by a schedule if the leaves are large in all, and otherwise in turn."""
    scheduled: list[_Leaf] = []
    in_turn: list[_Leaf] = []
    is_large = sum(leaf.outputs[0].nbytes for leaf in leaves) > _LARGE_BYTES
    for leaf in leaves:
        if is_large and running.can_run_on(memory.devices([*leaf.outputs, *leaf.inputs])):
            scheduled.append(leaf)
        else:
            in_turn.append(leaf)
    if scheduled:
        _reduce_by_schedule(scheduled, op)
    _reduce_in_turn(in_turn, op)


def reduce_all(reductions: Iterable[Reduction], op: str) -> None:
    """Carry out reductions that do not depend on each other, side by side."""
    waves_by_reduction = []
    for reduction in reductions:
        devices = reduction.devices
        if copies.is_uniform(devices):
            backend_for(devices[0]).reduce_many(reduction.outputs, reduction.inputs, op)
        else:
            refuse_capture()
            waves_by_reduction.append(_start_in_waves(reduction, op))
    empty_wave = _Wave(leaves=[], packets=[])
    for waves in itertools.zip_longest(*waves_by_reduction, fillvalue=empty_wave):
        _reduce_leaves([leaf for wave in waves for leaf in wave.leaves], op)
        for wave in waves:
            for outputs, packet in wave.packets:
                backend_for(packet.buffer.device).unpack(outputs, packet)
