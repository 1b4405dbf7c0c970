"""Lists of tensors between any devices. Small ones travel packed."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pydevsync._backends import CPU, backend_for, memory, takes_pinned_memory
from pydevsync._backends.interface import Packet, Tensors
from pydevsync._transport.links import refuse_capture, send

# A copy of this size takes about as long as starting one does.
SMALL_BYTES = 128 << 10
_PACKET_BYTES = 16 << 20
ALIGNMENT = 16

Item = TypeVar("Item")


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


def _wire_dtypes(targets: Tensors, sources: Tensors) -> list[torch.dtype]:
    """A cast is made on whichever side sends fewer bytes."""
    wanted, present = memory.dtypes(targets), memory.dtypes(sources)
    if wanted == present:
        return present
    return [a if a.itemsize <= b.itemsize else b for a, b in zip(wanted, present, strict=True)]


def _buffer(size: int, device: torch.device, other: torch.device) -> Tensor:
    pinned = device == CPU and takes_pinned_memory(other)
    return torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)


def _send_packed(rows: Sequence[Tensors], sources: Tensors) -> None:
    home, first = sources[0].device, rows[0][0].device
    dtypes = _wire_dtypes(rows[0], sources)
    offsets, size = layout(memory.counts(sources), dtypes)
    packet = Packet(_buffer(size, home, first), offsets, dtypes)
    backend_for(home).pack(packet, sources)
    for targets in rows:
        device = targets[0].device
        received = _buffer(size, device, home)
        send([received], [packet.buffer], non_blocking=takes_pinned_memory(device))
        backend_for(device).unpack(targets, packet._replace(buffer=received))


def _send_each(rows: Sequence[Tensors], sources: Tensors, non_blocking: bool) -> None:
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


def spread(rows: Sequence[Tensors], sources: Tensors, non_blocking: bool = False) -> None:
    """Copy ``sources`` to each list in ``rows``. Every list is on one device."""
    home, far = sources[0].device, []
    for targets in rows:
        if targets[0].device == home:
            backend_for(home).copy_many(targets, sources)
        else:
            far.append(targets)
    if not far:
        return
    refuse_capture()
    sizes = memory.sizes_in_bytes(sources)
    small: Sequence[int] = range(len(sizes))
    if max(sizes) > SMALL_BYTES:
        small = [index for index, size in enumerate(sizes) if size <= SMALL_BYTES]
    # A lone upload is packed too, since from pinned memory the host need not wait for it.
    if len(small) == 1 and home != CPU:
        small = []
    if small:
        picked = [pick(row, small) for row in (sources, *far)]
        for batch in batches(pick(sizes, small), _PACKET_BYTES):
            _send_packed([pick(row, batch) for row in picked[1:]], pick(picked[0], batch))
    if len(small) < len(sizes):
        large = sorted(set(range(len(sizes))).difference(small))
        memory.addresses(pick(sources, large))  # torch's copy would read a freed tensor
        _send_each([pick(row, large) for row in far], pick(sources, large), non_blocking)


def copy_all(rows: Sequence[Tensors], sources: Tensors, non_blocking: bool = False) -> None:
    """``spread`` for ordinary tensors that are each on any device."""
    lists = (sources, *rows)
    for part in by_devices(lists, list(map(memory.devices, lists))) if sources else ():
        spread(part[1:], part[0], non_blocking)
