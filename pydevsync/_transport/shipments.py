"""Copies that run at once: between accelerators, and between them and pinned memory."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory, takes_pinned_memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport import nccl
from pydevsync._transport.schedules import copying, running
from pydevsync._transport.streams import current_streams


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    backend_for(target.device).copy_many([target], [source])


@dataclasses.dataclass
class Shipment:
    """Copies between accelerators, which are collected and then go by NCCL or by a schedule."""

    # Each source with its targets, which lie as it does and are each on a device of their own.
    _copies: list[Tensors] = dataclasses.field(default_factory=list)
    _finishing: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def add(self, targets: Tensors, source: Tensor) -> None:
        """Add a copy without a cast, from an ordinary tensor to others that are elsewhere."""
        if not source.numel():
            return
        if not memory.lie_alike(source, source):
            source = source.contiguous()
        received: dict[torch.device, Tensor] = {}
        for target in targets:
            device = target.device
            if device not in received:
                is_alike = memory.lie_alike(target, source)
                received[device] = target if is_alike else torch.empty_like(source, device=device)
            if received[device] is not target:
                self.afterwards(functools.partial(_copy_on_device, target, received[device]))
        self._copies.append([source, *received.values()])

    def afterwards(self, work: Callable[[], None]) -> None:
        """Add work that reads what the copies bring."""
        self._finishing.append(work)

    def send(self) -> None:
        has_one_source = len({tensors[0].device for tensors in self._copies}) == 1
        scheduled = []
        for source, *targets in self._copies:
            devices = memory.devices([source, *targets])
            if has_one_source and len(targets) > 1 and nccl.serves(devices, source.nbytes):
                nccl.broadcast(targets, source)
            else:
                scheduled.append([source, *targets])
        if scheduled:
            _send_by_schedule(scheduled)
        for work in self._finishing:
            work()


def _send_by_schedule(copies: list[list[Tensor]]) -> None:
    buffers = [tensor for tensors in copies for tensor in tensors]
    numbers = running.numbered(memory.devices(buffers))
    leaves = tuple(
        copying.Leaf(
            size=source.nbytes,
            source=numbers[source.device],
            targets=tuple(numbers[target.device] for target in targets),
        )
        for source, *targets in copies
    )
    schedule = copying.schedule_of(leaves, len(numbers), running.PIECE_SIZES)
    running.run(schedule, list(numbers), buffers, dtypes=())


class PinnedCopies:
    """Uploads and downloads on the current streams. The host waits for them when the block ends.

    Args:
        non_blocking: The caller keeps the source of an upload unchanged, so that needs no wait.
    """

    def __init__(self, non_blocking: bool) -> None:
        self._non_blocking = non_blocking
        self._awaited: set[torch.device] = set()

    def __enter__(self) -> "PinnedCopies":
        return self

    def __exit__(self, *exception: object) -> None:
        for stream in current_streams(self._awaited):
            stream.synchronize()

    def can_take(self, targets: Tensors, source: Tensor) -> bool:
        for target in targets:
            host, far = (source, target) if source.is_cpu else (target, source)
            if not (host.is_cpu and takes_pinned_memory(far.device) and host.is_pinned()):
                return False
            if target.dtype != source.dtype or not memory.lie_alike(target, source):
                return False
        return True

    def queue(self, targets: Tensors, source: Tensor) -> None:
        memory.addresses([source])  # torch's copy would read a freed tensor
        for target in targets:
            if target.is_cpu:
                self._awaited.add(source.device)
            elif not self._non_blocking:
                self._awaited.add(target.device)
            target.copy_(source, non_blocking=True)
