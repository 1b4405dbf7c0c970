"""Copies between several pairs of accelerators at once, by NCCL or by a schedule."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport import nccl
from pydevsync._transport.schedules import copying, running


def _copy_on_device(target: Tensor, source: Tensor) -> None:
    backend_for(target.device).copy_many([target], [source])


@dataclasses.dataclass
class Shipment:
    """Copies that are collected, and then queued together."""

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
