"""Copies lists of materialized tensors between any devices.

Small tensors are packed into one buffer, a *packet*, which takes a single copy. Large ones travel
alone. Start at ``broadcast_all``.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pydevsync._backends import CPU, backend_for, memory, takes_pinned_memory
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._transport.links import refuse_capture, send
from pydevsync._transport.schedules import running
from pydevsync._transport.shipments import PinnedCopies, Shipment

# Tensors of up to this size are packed. Such a copy takes about as long as starting one does.
SMALL_BYTES = 128 << 10
# A packet is closed once it holds this much.
PACKET_BYTES = 16 << 20
# Each tensor in a packet starts at a multiple of this many bytes.
ALIGNMENT = 16

_Item = TypeVar("_Item")


class Route(NamedTuple):
    """A copy of ``sources`` to each list in ``destinations``. Every list is on one device."""

    destinations: Sequence[Tensors]
    sources: Tensors

    def only(self, indices: Sequence[int]) -> "Route":
        """Return the route of the tensors at these indices, which must ascend."""
        destinations = [pick(targets, indices) for targets in self.destinations]
        return Route(destinations, pick(self.sources, indices))


class Section(NamedTuple):
    """The bytes of a packet that hold the tensors of one dtype."""

    dtype: torch.dtype
    start: int
    stop: int


def pick(items: Sequence[_Item], indices: Sequence[int]) -> Sequence[_Item]:
    """Return the items at these indices, which must ascend.

    If that is all of them, the result is ``items`` itself, so a ``TensorList`` keeps its metadata.
    """
    if len(indices) == len(items):
        return items
    return [items[index] for index in indices]


def is_uniform(devices: Sequence[torch.device]) -> bool:
    """Return whether all devices are the same."""
    return not devices or devices.count(devices[0]) == len(devices)


def by_devices(
    lists: Sequence[Tensors], devices: Sequence[Sequence[torch.device]]
) -> Iterator[Sequence[Tensors]]:
    """Split equally long lists, all at the same indices, into parts that are each on one device.

    Args:
        devices: For each list, the device of each of its tensors.
    """
    if all(map(is_uniform, devices)):
        yield lists
        return
    groups: dict[tuple[torch.device, ...], list[int]] = {}
    for index, devices_at_index in enumerate(zip(*devices, strict=True)):
        groups.setdefault(devices_at_index, []).append(index)
    for indices in groups.values():
        yield [pick(tensors, indices) for tensors in lists]


def bucket_ranges(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Yield ranges of consecutive indices. Each ends as soon as its sizes add up to ``limit``."""
    first = 0
    if sum(sizes) > limit:
        total = 0
        for index, size in enumerate(sizes):
            if total >= limit:
                yield range(first, index)
                first = index
                total = 0
            total += size
    yield range(first, len(sizes))


def layout(counts: Sequence[int], dtypes: Sequence[torch.dtype]) -> tuple[list[int], int]:
    """Return the offset of each tensor in a packet, and the packet's size, in bytes."""
    sizes = map(operator.mul, counts, map(operator.attrgetter("itemsize"), dtypes))
    padded_sizes = [size + -size % ALIGNMENT for size in sizes]
    *offsets, packet_size = itertools.accumulate(padded_sizes, initial=0)
    return offsets, packet_size


def layout_by_dtype(
    counts: Sequence[int], dtypes: Sequence[torch.dtype]
) -> tuple[list[int], list[Section]]:
    """Return the offsets and the sections of a packet that keeps each dtype's tensors together."""
    offsets = [0] * len(counts)
    sections = []
    end = 0
    for dtype in dict.fromkeys(dtypes):
        start = end
        for index, count in enumerate(counts):
            if dtypes[index] is dtype:
                offsets[index] = end
                end += count * dtype.itemsize
                end += -end % ALIGNMENT
        sections.append(Section(dtype, start, end))
    return offsets, sections


def _transfer_dtypes(targets: Tensors, sources: Tensors) -> list[torch.dtype]:
    """Return the dtype in which each tensor travels, which is the narrower of its two."""
    target_dtypes = memory.dtypes(targets)
    source_dtypes = memory.dtypes(sources)
    if target_dtypes == source_dtypes:
        return source_dtypes
    return [
        target if target.itemsize <= source.itemsize else source
        for target, source in zip(target_dtypes, source_dtypes, strict=True)
    ]


def _new_buffer(size: int, device: torch.device, peer: torch.device) -> Tensor:
    """Allocate a packet's bytes on ``device``, for a copy to or from ``peer``."""
    is_pinned = device == CPU and takes_pinned_memory(peer)
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=is_pinned)


def _pack(route: Route) -> Packet:
    """Return a packet of the route's sources, on their device."""
    device = route.sources[0].device
    targets = route.destinations[0]
    dtypes = _transfer_dtypes(targets, route.sources)
    offsets, size = layout(memory.counts(route.sources), dtypes)
    packet = Packet(_new_buffer(size, device, peer=targets[0].device), offsets, dtypes)
    backend_for(device).pack(packet, route.sources)
    return packet


def _send_packed(route: Route) -> None:
    """Copy the route's tensors as one packet, on the current streams."""
    packet = _pack(route)
    for targets in route.destinations:
        device = targets[0].device
        received = _new_buffer(packet.buffer.numel(), device, peer=packet.buffer.device)
        send([received], [packet.buffer], non_blocking=takes_pinned_memory(device))
        backend_for(device).unpack(targets, packet._replace(buffer=received))


def _ship_packed(route: Route, shipment: Shipment) -> None:
    """Add the route's tensors to a shipment, as one packet."""
    packet = _pack(route)
    received = [
        torch.empty_like(packet.buffer, device=targets[0].device) for targets in route.destinations
    ]
    shipment.add(received, packet.buffer)
    for targets, buffer in zip(route.destinations, received, strict=True):
        unpack = backend_for(buffer.device).unpack
        shipment.afterwards(functools.partial(unpack, targets, packet._replace(buffer=buffer)))


def _send_unpacked(route: Route, non_blocking: bool) -> None:
    """Copy each of the route's tensors by itself, on the current streams."""
    destinations, sources = route
    if memory.dtypes(destinations[0]) == memory.dtypes(sources):
        for targets in destinations:
            send(targets, sources, non_blocking)
        return
    for index, dtype in enumerate(_transfer_dtypes(destinations[0], sources)):
        sent = sources[index].to(dtype)
        for targets in destinations:
            target = targets[index]
            if target.dtype == dtype:
                send([target], [sent], non_blocking)
            else:
                received = torch.empty_like(target, dtype=dtype)
                send([received], [sent], non_blocking)
                target.copy_(received)


def _split_by_size(route: Route) -> tuple[list[Route], Route]:
    """Return a route for each packet of small tensors, and one for the tensors that go unpacked."""
    sizes = memory.sizes_in_bytes(route.sources)
    small: Sequence[int] = range(len(sizes))
    if max(sizes) > SMALL_BYTES:
        small = [index for index, size in enumerate(sizes) if size <= SMALL_BYTES]
    # A single tensor is packed only for an upload: from pinned memory the host need not wait.
    if len(small) == 1 and not route.sources[0].is_cpu:
        small = []
    packed = []
    unpacked = route
    if small:
        buckets = bucket_ranges(pick(sizes, small), PACKET_BYTES)
        packed = [route.only(pick(small, bucket)) for bucket in buckets]
        unpacked = route.only([index for index, size in enumerate(sizes) if size > SMALL_BYTES])
    if unpacked.sources:
        memory.check_all_allocated(unpacked.sources)
    return packed, unpacked


def _send_in_turn(route: Route, non_blocking: bool) -> None:
    """Make a route's copies one after another, on the current streams."""
    if len(route.sources) == 1 and not route.sources[0].is_cpu:
        # This would not be packed whatever its size, so the sizes need not be read.
        memory.check_all_allocated(route.sources)
        _send_unpacked(route, non_blocking)
        return
    packed, unpacked = _split_by_size(route)
    for packet_route in packed:
        _send_packed(packet_route)
    if unpacked.sources:
        _send_unpacked(unpacked, non_blocking)


def _send_side_by_side(routes: Sequence[Route]) -> None:
    """Make the copies of all routes at once, in shipments.

    The first shipment has all the large tensors. To save memory, each shipment has at most one
    packet of each route.
    """
    shipment = Shipment()
    packed_by_route = []
    for route in routes:
        packed, unpacked = _split_by_size(route)
        packed_by_route.append(packed)
        for source, *targets in zip(unpacked.sources, *unpacked.destinations, strict=True):
            shipment.add(targets, source)
    shipment_count = max([1, *map(len, packed_by_route)])
    for index in range(shipment_count):
        for packed in packed_by_route:
            if index < len(packed):
                _ship_packed(packed[index], shipment)
        shipment.send()
        shipment = Shipment()


def _can_be_shipped(route: Route) -> bool:
    """Return whether a route is between accelerators, and has no cast."""
    devices = [tensors[0].device for tensors in (route.sources, *route.destinations)]
    if not running.can_run_on(devices):
        return False
    dtypes = memory.dtypes(route.sources)
    return all(memory.dtypes(targets) == dtypes for targets in route.destinations)


def _queue_pinned(route: Route, pinned: PinnedCopies) -> Route:
    """Queue the large copies between pinned memory and an accelerator, and return the rest."""
    remaining = []
    copies = zip(route.sources, *route.destinations, strict=True)
    for index, (source, *targets) in enumerate(copies):
        if source.nbytes > SMALL_BYTES and pinned.can_take(targets, source):
            pinned.queue(targets, source)
        else:
            remaining.append(index)
    return route.only(remaining)


def _is_worth_overlapping(routes: Sequence[Route]) -> bool:
    """Return whether several pairs of devices each carry more than a small tensor, on average."""
    if sum(len(route.destinations) for route in routes) < 2:
        return False
    total_bytes = sum(
        sum(memory.sizes_in_bytes(route.sources)) * len(route.destinations) for route in routes
    )
    if total_bytes <= SMALL_BYTES:
        return False
    pairs = {
        (route.sources[0].device, targets[0].device)
        for route in routes
        for targets in route.destinations
    }
    return len(pairs) > 1 and total_bytes > SMALL_BYTES * len(pairs)


def _send_overlapped(routes: Sequence[Route], non_blocking: bool) -> None:
    """Make at once those copies between devices that can be, and the others in turn."""
    shippable = []
    others = []
    for route in routes:
        if _can_be_shipped(route):
            shippable.append(route)
        else:
            others.append(route)
    _send_side_by_side(shippable)
    with PinnedCopies(non_blocking) as pinned:
        # All pinned copies are queued first, since the host may wait for one of the others.
        remaining = [_queue_pinned(route, pinned) for route in others]
        for route in remaining:
            if route.sources:
                _send_in_turn(route, non_blocking)


def broadcast_all(routes: Iterable[Route], non_blocking: bool = False) -> None:
    """Make the copies of all routes, which must not depend on each other.

    ``non_blocking`` concerns uploads only. A result on the host is complete on return.
    """
    between_devices = []
    for destinations, sources in routes:
        source_device = sources[0].device
        elsewhere = []
        for targets in destinations:
            if targets[0].device == source_device:
                backend_for(source_device).copy_many(targets, sources)
            else:
                elsewhere.append(targets)
        if elsewhere:
            between_devices.append(Route(elsewhere, sources))
    if not between_devices:
        return
    refuse_capture()
    if _is_worth_overlapping(between_devices):
        _send_overlapped(between_devices, non_blocking)
    else:
        for route in between_devices:
            _send_in_turn(route, non_blocking)


def broadcast_to(
    destinations: Sequence[Tensors], sources: Tensors, non_blocking: bool = False
) -> None:
    """Copy ``sources`` to each list in ``destinations``. Every list is on one device."""
    broadcast_all([Route(destinations, sources)], non_blocking)


def routes_of(destinations: Sequence[Tensors], sources: Tensors) -> list[Route]:
    """Group a copy of ``sources`` to each list into routes. Each tensor may be on any device."""
    if not sources:
        return []
    lists = (sources, *destinations)
    parts = by_devices(lists, list(map(memory.devices, lists)))
    return [Route(part_destinations, part_sources) for part_sources, *part_destinations in parts]


def copy_all(destinations: Sequence[Tensors], sources: Tensors, non_blocking: bool = False) -> None:
    """Copy ``sources`` to each list in ``destinations``. Each tensor may be on any device."""
    broadcast_all(routes_of(destinations, sources), non_blocking)
