"""Copies that run at the same time.

A ``Shipment`` has those between accelerators, and ``PinnedCopies`` those to and from the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory, takes_pinned_memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport import nccl
from pydevsync._transport.schedules import copying, running
from pydevsync._transport.streams import current_streams


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    backend_for(target.device).copy_many([target], [source])


class _Copy(NamedTuple):
    """A source, and targets with its strides that are each on a device of their own."""

    source: Tensor
    targets: Tensors


class Shipment:
    """Copies between accelerators, which are collected and then go by NCCL or by a schedule."""

    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._after_copies: list[Callable[[], None]] = []

    def add(self, targets: Tensors, source: Tensor) -> None:
        """Add a copy without a cast, from a materialized tensor to others on other devices."""
        if not source.numel():
            return
        has_gaps = not memory.has_no_gaps(source)
        if has_gaps:
            source = source.contiguous()
        # Each device receives the bytes once, and fills its other targets from them.
        received: dict[torch.device, Tensor] = {}
        for target in targets:
            device = target.device
            if device not in received:
                if memory.have_same_order(target, source):
                    received[device] = target
                else:
                    received[device] = torch.empty_like(source, device=device)
            if received[device] is not target:
                self.afterwards(functools.partial(_copy_on_device, target, received[device]))
        self._copies.append(_Copy(source, list(received.values())))

    def afterwards(self, work: Callable[[], None]) -> None:
        """Add work that reads what the copies bring."""
        self._after_copies.append(work)

    def send(self) -> None:
        """Queue all the copies, and then the work that follows them."""
        has_one_source = len({copy.source.device for copy in self._copies}) == 1
        scheduled = []
        for copy in self._copies:
            source, targets = copy
            devices = memory.devices([source, *targets])
            if has_one_source and len(targets) > 1 and nccl.serves(devices, source.nbytes):
                nccl.broadcast(targets, source)
            else:
                scheduled.append(copy)
        if scheduled:
            _send_by_schedule(scheduled)
        for work in self._after_copies:
            work()


def _send_by_schedule(copies: Sequence[_Copy]) -> None:
    buffers = [tensor for source, targets in copies for tensor in (source, *targets)]
    device_numbers = running.number_devices(memory.devices(buffers))
    leaves = tuple(
        copying.Leaf(
            size=source.nbytes,
            source=device_numbers[source.device],
            targets=tuple(device_numbers[target.device] for target in targets),
        )
        for source, targets in copies
    )
    schedule = copying.make_schedule(leaves, len(device_numbers), running.PIECE_SIZES)
    running.run(schedule, list(device_numbers), buffers, dtypes=())


class PinnedCopies:
    """Uploads and downloads on the current streams. The host waits for them when the block ends.

    Args:
        non_blocking: The caller keeps the source of an upload unchanged, so that needs no wait.
    """

    def __init__(self, non_blocking: bool) -> None:
        self._non_blocking = non_blocking
        self._devices_to_await: set[torch.device] = set()

    def __enter__(self) -> "PinnedCopies":
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in current_streams(self._devices_to_await):
            stream.synchronize()

    def can_take(self, targets: Tensors, source: Tensor) -> bool:
        """Return whether each copy is a run of bytes between pinned memory and an accelerator."""
        for target in targets:
            on_host = source if source.is_cpu else target
            on_device = target if source.is_cpu else source
            if not (
                on_host.is_cpu and takes_pinned_memory(on_device.device) and on_host.is_pinned()
            ):
                return False
            if target.dtype != source.dtype or not memory.have_same_order(target, source):
                return False
        return True

    def queue(self, targets: Tensors, source: Tensor) -> None:
        """Queue copies for which ``can_take`` is true."""
        memory.check_all_allocated([source])
        for target in targets:
            if target.is_cpu:
                self._devices_to_await.add(source.device)
            elif not self._non_blocking:
                self._devices_to_await.add(target.device)
            target.copy_(source, non_blocking=True)
