"""Reductions whose terms and outputs are on any devices.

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
from pydevsync._transport.copies import batches, pick, spread
from pydevsync._transport.links import flat, refuse_capture, send
from pydevsync._transport.schedules import reducing, running

# Up to this size, a reduction is done on one device and on the current streams. For a larger one
# bandwidth matters more than the number of calls.
_LARGE_BYTES = 1 << 20


class Reduction(NamedTuple):
    """The arguments of ``Backend.reduce_many``, with each list on a device of its own.

    The outputs have no gaps, and those of one leaf lie alike.
    """

    outputs: Sequence[Tensors]
    terms: Sequence[Tensors]

    @property
    def devices(self) -> list[torch.device]:
        return [row[0].device for row in (*self.outputs, *self.terms)]

    def only(self, leaves: Sequence[int]) -> "Reduction":
        if len(leaves) == len(self.outputs[0]):
            return self
        return Reduction(*([pick(row, leaves) for row in rows] for rows in self))


class _Leaf(NamedTuple):
    """The outputs and terms of one tensor, which all lie alike and have no gaps."""

    outputs: Tensors
    terms: Tensors


class _Wave(NamedTuple):
    """Leaves that are reduced together, and the packets from which outputs are then filled."""

    leaves: list[_Leaf]
    packets: list[tuple[Tensors, Packet]]


def _copy(target: Tensor, source: Tensor) -> None:
    if source.is_cpu or source.device == target.device:
        spread([[target]], [source])
    else:
        send([target], [source], non_blocking=False)


def _at_first_output(leaf: _Leaf, op: str) -> None:
    first, *others = leaf.outputs
    home = first.device
    fetched = []
    for term in leaf.terms:
        if term.device == home:
            fetched.append([term])
        else:
            fetched.append([torch.empty_like(first)])
            _copy(fetched[-1][0], term)
    backend_for(home).reduce_many([[first]], fetched, op)
    for output in others:
        _copy(output, first)


def _kernel_reaches_all(reduction: Reduction) -> bool:
    devices = reduction.devices
    backend = backend_for(devices[0])
    return (
        isinstance(backend, CudaBackend)
        and len(devices) <= backend.max_arrays
        and min(memory.codes(reduction.outputs[0])) >= 0
        and health.kernels_reach(devices[0], devices)
    )


def _leaf(reduction: Reduction, index: int) -> _Leaf:
    outputs = [row[index] for row in reduction.outputs]
    terms = [row[index] for row in reduction.terms]
    memory.addresses(terms)  # torch's copy would read a freed tensor
    return _Leaf(outputs, [memory.laid_like(outputs[0], term) for term in terms])


def _packed(reduction: Reduction) -> _Wave:
    """Pack small tensors into one leaf for each dtype, so that each device allocates once."""
    dtypes = memory.dtypes(reduction.outputs[0])
    counts = memory.counts(reduction.outputs[0])
    offsets, sections = copies.layout_by_dtype(counts, dtypes)
    size = sections[-1].stop

    def new_packet(row: Tensors) -> Packet:
        return Packet(torch.empty(size, dtype=torch.uint8, device=row[0].device), offsets, dtypes)

    outputs = list(map(new_packet, reduction.outputs))
    terms = list(map(new_packet, reduction.terms))
    for packet, row in zip(terms, reduction.terms, strict=True):
        backend_for(packet.buffer.device).pack(packet, row)
    leaves = [
        _Leaf(
            outputs=[packet.buffer[start:stop].view(dtype) for packet in outputs],
            terms=[packet.buffer[start:stop].view(dtype) for packet in terms],
        )
        for dtype, start, stop in sections
        if start < stop
    ]
    return _Wave(leaves, list(zip(reduction.outputs, outputs, strict=True)))


def _waves(reduction: Reduction, op: str) -> Iterator[_Wave]:
    """Yield the work that is left once the kernels of peers and NCCL have taken theirs."""
    sizes = memory.sizes_in_bytes(reduction.outputs[0])
    left: Sequence[int] = range(len(sizes))
    within_reach = [index for index in left if sizes[index] <= _LARGE_BYTES]
    if within_reach and _kernel_reaches_all(part := reduction.only(within_reach)):
        backend_for(part.devices[0]).reduce_many(part.outputs, part.terms, op)
        left = [index for index in left if sizes[index] > _LARGE_BYTES]

    small = [index for index in left if sizes[index] <= copies.SMALL_BYTES]
    if len(small) == 1:
        small = []
    leaves = []
    for index in sorted(set(left).difference(small)):
        leaf = _leaf(reduction, index)
        if nccl.serves_sum(leaf.outputs, leaf.terms, op):
            nccl.add_up(leaf.outputs, leaf.terms, op)
        elif sizes[index]:
            leaves.append(leaf)
    if not small:
        yield _Wave(leaves, [])
        return
    for batch in batches(pick(sizes, small), copies.PACKET_BYTES):
        wave = _packed(reduction.only(pick(small, batch)))
        yield _Wave([*leaves, *wave.leaves], wave.packets)
        leaves = []


def _reduce_in_turn(leaves: Iterable[_Leaf], op: str) -> None:
    """Reduce on the current streams, a piece at a time."""
    for leaf in leaves:
        length = running.PIECE_SIZES.largest // leaf.outputs[0].itemsize
        if leaf.outputs[0].numel() <= length:
            _at_first_output(leaf, op)
            continue
        outputs = zip(*(flat(output).split(length) for output in leaf.outputs), strict=True)
        terms = zip(*(flat(term).split(length) for term in leaf.terms), strict=True)
        for piece in map(_Leaf, outputs, terms):
            _at_first_output(piece, op)


def _reduce_by_schedule(leaves: Sequence[_Leaf], op: str) -> None:
    buffers = [tensor for leaf in leaves for tensor in (*leaf.terms, *leaf.outputs)]
    numbers = running.numbered(memory.devices(buffers))
    described = tuple(
        reducing.Leaf(
            size=leaf.outputs[0].nbytes,
            terms=tuple(numbers[term.device] for term in leaf.terms),
            outputs=tuple(numbers[output.device] for output in leaf.outputs),
        )
        for leaf in leaves
    )
    schedule = reducing.schedule_of(described, len(numbers), running.PIECE_SIZES)
    running.run(schedule, list(numbers), buffers, [leaf.outputs[0].dtype for leaf in leaves], op)


def _reduce_leaves(leaves: Sequence[_Leaf], op: str) -> None:
    scheduled: list[_Leaf] = []
    in_turn: list[_Leaf] = []
    is_large = sum(leaf.outputs[0].nbytes for leaf in leaves) > _LARGE_BYTES
    for leaf in leaves:
        if is_large and running.can_run_on(memory.devices([*leaf.outputs, *leaf.terms])):
            scheduled.append(leaf)
        else:
            in_turn.append(leaf)
    if scheduled:
        _reduce_by_schedule(scheduled, op)
    _reduce_in_turn(in_turn, op)


def reduce_all(reductions: Iterable[Reduction], op: str) -> None:
    """Carry out reductions that do not depend on each other, side by side."""
    between_devices = []
    for reduction in reductions:
        devices = reduction.devices
        if copies.is_uniform(devices):
            backend_for(devices[0]).reduce_many(reduction.outputs, reduction.terms, op)
        else:
            refuse_capture()
            between_devices.append(_waves(reduction, op))
    for waves in itertools.zip_longest(*between_devices, fillvalue=_Wave([], [])):
        _reduce_leaves([leaf for wave in waves for leaf in wave.leaves], op)
        for wave in waves:
            for outputs, packet in wave.packets:
                backend_for(packet.buffer.device).unpack(outputs, packet)
