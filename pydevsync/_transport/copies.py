"""Lists of tensors between any devices. Small ones travel packed."""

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

# A copy of this size takes about as long as starting one does.
SMALL_BYTES = 128 << 10
PACKET_BYTES = 16 << 20
ALIGNMENT = 16

Item = TypeVar("Item")


class Route(NamedTuple):
    """``sources`` go to each list in ``rows``. Every list is on one device."""

    rows: Sequence[Tensors]
    sources: Tensors

    def only(self, leaves: Sequence[int]) -> "Route":
        return Route([pick(row, leaves) for row in self.rows], pick(self.sources, leaves))


class Section(NamedTuple):
    """The bytes of a packet that hold the tensors of one dtype."""

    dtype: torch.dtype
    start: int
    stop: int


def pick(items: Sequence[Item], indices: Sequence[int]) -> Sequence[Item]:
    """``indices`` ascend."""
    return items if len(indices) == len(items) else [items[index] for index in indices]


def is_uniform(devices: Sequence[torch.device]) -> bool:
    return not devices or devices.count(devices[0]) == len(devices)


def by_devices(
    rows: Sequence[Tensors], places: Sequence[Sequence[torch.device]]
) -> Iterator[Sequence[Tensors]]:
    """Cut equally long lists, which are on ``places``, into parts that are each on one device."""
    if all(map(is_uniform, places)):
        yield rows
        return
    groups: dict[tuple[torch.device, ...], list[int]] = {}
    for index, key in enumerate(zip(*places, strict=True)):
        groups.setdefault(key, []).append(index)
    for indices in groups.values():
        yield [pick(row, indices) for row in rows]


def batches(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Runs of items whose sizes add up to about ``limit``."""
    first = total = 0
    for index, size in enumerate(sizes) if sum(sizes) > limit else ():
        if total >= limit:
            yield range(first, index)
            first, total = index, 0
        total += size
    yield range(first, len(sizes))


def layout(counts: Sequence[int], dtypes: Sequence[torch.dtype]) -> tuple[list[int], int]:
    """The offsets and the size of a packet."""
    sizes = map(operator.mul, counts, map(operator.attrgetter("itemsize"), dtypes))
    *offsets, size = itertools.accumulate([n + -n % ALIGNMENT for n in sizes], initial=0)
    return offsets, size


def layout_by_dtype(
    counts: Sequence[int], dtypes: Sequence[torch.dtype]
) -> tuple[list[int], list[Section]]:
    """Return the offsets in a packet that keeps the tensors of each dtype together."""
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


def _wire_dtypes(targets: Tensors, sources: Tensors) -> list[torch.dtype]:
    """A cast is made on whichever side sends fewer bytes."""
    wanted, present = memory.dtypes(targets), memory.dtypes(sources)
    if wanted == present:
        return present
    return [a if a.itemsize <= b.itemsize else b for a, b in zip(wanted, present, strict=True)]


def _buffer(size: int, device: torch.device, other: torch.device) -> Tensor:
    pinned = device == CPU and takes_pinned_memory(other)
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)


def _pack(route: Route) -> Packet:
    home = route.sources[0].device
    dtypes = _wire_dtypes(route.rows[0], route.sources)
    offsets, size = layout(memory.counts(route.sources), dtypes)
    packet = Packet(_buffer(size, home, route.rows[0][0].device), offsets, dtypes)
    backend_for(home).pack(packet, route.sources)
    return packet


def _send_packed(route: Route) -> None:
    packet = _pack(route)
    for targets in route.rows:
        device = targets[0].device
        received = _buffer(packet.buffer.numel(), device, packet.buffer.device)
        send([received], [packet.buffer], non_blocking=takes_pinned_memory(device))
        backend_for(device).unpack(targets, packet._replace(buffer=received))


def _ship_packed(route: Route, shipment: Shipment) -> None:
    packet = _pack(route)
    received = [torch.empty_like(packet.buffer, device=row[0].device) for row in route.rows]
    shipment.add(received, packet.buffer)
    for targets, buffer in zip(route.rows, received, strict=True):
        unpack = backend_for(buffer.device).unpack
        shipment.afterwards(functools.partial(unpack, targets, packet._replace(buffer=buffer)))


def _send_each(route: Route, non_blocking: bool) -> None:
    rows, sources = route
    dtypes = _wire_dtypes(rows[0], sources)
    if memory.dtypes(rows[0]) == memory.dtypes(sources):
        for targets in rows:
            send(targets, sources, non_blocking)
        return
    for index, dtype in enumerate(dtypes):
        sent = sources[index].to(dtype)
        for target in (targets[index] for targets in rows):
            received = target if target.dtype == dtype else torch.empty_like(target, dtype=dtype)
            send([received], [sent], non_blocking)
            if received is not target:
                target.copy_(received)


def _sorted_by_size(route: Route) -> tuple[list[Route], Route]:
    """Return the tensors of each packet, and those that travel alone."""
    sizes = memory.sizes_in_bytes(route.sources)
    small: Sequence[int] = range(len(sizes))
    if max(sizes) > SMALL_BYTES:
        small = [index for index, size in enumerate(sizes) if size <= SMALL_BYTES]
    # A lone upload is packed too, since from pinned memory the host need not wait for it.
    if len(small) == 1 and not route.sources[0].is_cpu:
        small = []
    packets = []
    large = route
    if small:
        runs = batches(pick(sizes, small), PACKET_BYTES)
        packets = [route.only(pick(small, run)) for run in runs]
        large = route.only([index for index, size in enumerate(sizes) if size > SMALL_BYTES])
    if large.sources:
        memory.addresses(large.sources)  # torch's copy would read a freed tensor
    return packets, large


def _send_in_turn(route: Route, non_blocking: bool) -> None:
    """Copy on the current streams."""
    if len(route.sources) == 1 and not route.sources[0].is_cpu:
        memory.addresses(route.sources)  # torch's copy would read a freed tensor
        _send_each(route, non_blocking)
        return
    packets, large = _sorted_by_size(route)
    for packet in packets:
        _send_packed(packet)
    if large.sources:
        _send_each(large, non_blocking)


def _send_side_by_side(routes: Sequence[Route]) -> None:
    """The first shipment has all large tensors. To save memory, each has one packet of a route."""
    shipment = Shipment()
    packets = []
    for of_route, large in map(_sorted_by_size, routes):
        packets.append(of_route)
        for source, *targets in zip(large.sources, *large.rows, strict=True):
            shipment.add(targets, source)
    for wave in list(itertools.zip_longest(*packets)) or [()]:
        for packet in filter(None, wave):
            _ship_packed(packet, shipment)
        shipment.send()
        shipment = Shipment()


def _can_be_shipped(route: Route) -> bool:
    devices = [row[0].device for row in (route.sources, *route.rows)]
    dtypes = memory.dtypes(route.sources)
    return running.can_run_on(devices) and all(memory.dtypes(row) == dtypes for row in route.rows)


def _without_pinned(route: Route, pinned: PinnedCopies) -> Route:
    """Queue the large copies between pinned memory and an accelerator, and return the rest."""
    left = []
    for index, (source, *targets) in enumerate(zip(route.sources, *route.rows, strict=True)):
        if source.nbytes > SMALL_BYTES and pinned.can_take(targets, source):
            pinned.queue(targets, source)
        else:
            left.append(index)
    return route.only(left)


def _is_worth_overlapping(routes: Sequence[Route]) -> bool:
    """They are if several pairs of devices each carry more than a small tensor, on average."""
    if sum(len(route.rows) for route in routes) < 2:
        return False
    total = sum(sum(memory.sizes_in_bytes(route.sources)) * len(route.rows) for route in routes)
    if total <= SMALL_BYTES:
        return False
    pairs = {(route.sources[0].device, row[0].device) for route in routes for row in route.rows}
    return len(pairs) > 1 and total > SMALL_BYTES * len(pairs)


def broadcast_all(routes: Iterable[Route], non_blocking: bool = False) -> None:
    """Make copies of ordinary tensors that do not depend on each other, side by side."""
    far_routes = []
    for rows, sources in routes:
        home = sources[0].device
        far = []
        for targets in rows:
            if targets[0].device == home:
                backend_for(home).copy_many(targets, sources)
            else:
                far.append(targets)
        if far:
            far_routes.append(Route(far, sources))
    if not far_routes:
        return
    refuse_capture()
    if not _is_worth_overlapping(far_routes):
        for route in far_routes:
            _send_in_turn(route, non_blocking)
        return
    _send_side_by_side(list(filter(_can_be_shipped, far_routes)))
    with PinnedCopies(non_blocking) as pinned:
        others = itertools.filterfalse(_can_be_shipped, far_routes)
        for route in [_without_pinned(route, pinned) for route in others]:
            if route.sources:
                _send_in_turn(route, non_blocking)


def spread(rows: Sequence[Tensors], sources: Tensors, non_blocking: bool = False) -> None:
    """Copy ``sources`` to each list in ``rows``. Every list is on one device."""
    broadcast_all([Route(rows, sources)], non_blocking)


def routes_of(rows: Sequence[Tensors], sources: Tensors) -> list[Route]:
    """Sort the copies of tensors that are each on any device."""
    if not sources:
        return []
    lists = (sources, *rows)
    parts = by_devices(lists, list(map(memory.devices, lists)))
    return [Route(part[1:], part[0]) for part in parts]


def copy_all(rows: Sequence[Tensors], sources: Tensors, non_blocking: bool = False) -> None:
    """``spread`` for ordinary tensors that are each on any device."""
    broadcast_all(routes_of(rows, sources), non_blocking)
