"""Queues a schedule: in one native call on CUDA, and around torch's copies elsewhere."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.cuda import CudaBackend
from pydevsync._backends.interface import Tensors
from pydevsync._transport import health
from pydevsync._transport.links import bytes_of, through_host
from pydevsync._transport.schedules import ordering
from pydevsync._transport.schedules.ordering import CURRENT, RECEIVING, SENDING, stream_of
from pydevsync._transport.schedules.steps import Job, PieceSizes, Schedule, Step
from pydevsync._transport.streams import on_streams, set_stream

PIECE_SIZES = PieceSizes(smallest=1 << 20, largest=8 << 20)

Devices = Sequence[torch.device]
Pairs = frozenset[tuple[int, int]]


def can_run_on(devices: Iterable[torch.device]) -> bool:
    """Return whether all are accelerators with streams. A copy with the host has no schedule."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and all(device.type == accelerator.type for device in devices)


def numbered(devices: Iterable[torch.device]) -> dict[torch.device, int]:
    """Return the number that each device has in a schedule."""
    ordered = sorted(set(devices), key=lambda device: device.index)
    return {device: number for number, device in enumerate(ordered)}


@functools.cache
def _side_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """Return the streams that send and receive. Threads share them, which only adds order."""
    return torch.Stream(device), torch.Stream(device)


@functools.cache
def _sending_place(backend: CudaBackend, device: torch.device) -> tuple[int, int]:
    with on_streams(_side_streams(device)[:1]):
        return backend.place(device)


class _TorchQueue:
    """Queues instructions with torch's streams, events and copies."""

    def __init__(
        self, devices: Devices, buffers: Tensors, dtypes: Sequence[torch.dtype], op: str
    ) -> None:
        self._devices = devices
        self._buffers = list(map(bytes_of, buffers))
        self._dtypes = dtypes
        self._op = op
        self._streams = [
            stream
            for device in devices
            for stream in (torch.accelerator.current_stream(device.index), *_side_streams(device))
        ]
        self._kinds = [CURRENT] * len(devices)  # of the stream that is current on each device

    def _use(self, device: int, kind: int) -> None:
        if self._kinds[device] != kind:
            self._kinds[device] = kind
            set_stream(self._streams[stream_of(device, kind)])

    def _part(self, place: tuple[int, int], job: Job) -> Tensor:
        buffer, start = place
        return self._buffers[buffer][start : start + job.size]

    def _rows(self, step: Step, places: Iterable[Sequence[tuple[int, int]]]) -> list[Tensors]:
        columns = [
            [self._part(place, job).view(self._dtypes[job.leaf]) for place in of_job]
            for job, of_job in zip(step.jobs, places, strict=True)
        ]
        return list(zip(*columns, strict=True))

    def _queue(self, step: Step, staged: Pairs) -> None:
        if step.source == step.target:
            self._use(step.source, CURRENT)
            outputs = self._rows(step, (job.writes for job in step.jobs))
            terms = self._rows(step, (job.reads for job in step.jobs))
            backend_for(self._devices[step.source]).reduce_many(outputs, terms, self._op)
            return
        self._use(step.source, SENDING)
        self._use(step.target, RECEIVING)
        for job in step.jobs:
            target = self._part(job.writes[0], job)
            source = self._part(job.reads[0], job)
            if (step.source, step.target) in staged:
                through_host(target, source)
            else:
                target.copy_(source)

    def run(self, schedule: Schedule, staged: Pairs) -> None:
        devices = len(self._devices)
        instructions = ordering.instructions_for(schedule, devices, staged, has_barriers=True)
        events: dict[int, torch.Event] = {}
        try:
            for waits, step, records in instructions:
                for stream, event in waits:
                    self._streams[stream].wait_event(events[event])
                if step is not None:
                    self._queue(step, staged)
                for stream, event in records:
                    events[event] = self._streams[stream].record_event()
        except BaseException:
            # The buffers are about to be freed, while copies may still use them.
            for current in self._streams[CURRENT :: ordering.STREAMS_PER_DEVICE]:
                for other in self._streams:
                    current.wait_stream(other)
            raise
        finally:
            for device in range(devices):
                self._use(device, CURRENT)


def run(
    schedule: Schedule,
    devices: Devices,
    buffers: Tensors,
    dtypes: Sequence[torch.dtype],
    op: str = "sum",
) -> None:
    """Queue all steps. What they write is ordered on the caller's current streams.

    Args:
        devices: By their numbers in the schedule.
        buffers: Ordinary tensors without gaps.
        dtypes: Of each leaf. Only reductions need them.
    """
    scratch = [
        torch.empty(size, dtype=torch.uint8, device=device)
        for size, device in zip(schedule.scratch, devices, strict=False)
    ]
    buffers = memory.TensorList([*buffers, *scratch])
    staged = frozenset(
        (source, target)
        for source, target in schedule.pairs
        if not health.is_direct(devices[source], devices[target])
    )
    backend = backend_for(devices[0])
    if (
        isinstance(backend, CudaBackend)
        and all(backend_for(device) is backend for device in devices)
        and not staged
        and memory.DTYPE_CODES.keys() >= set(dtypes)
        and schedule.most_arrays <= backend.max_arrays
    ):
        backend.run_schedule(
            ordering.instructions_for(schedule, len(devices), staged, has_barriers=False),
            current=list(map(backend.place, devices)),
            sending=[_sending_place(backend, device) for device in devices],
            buffers=buffers,
            dtypes=dtypes,
            op=op,
        )
    else:
        _TorchQueue(devices, buffers, dtypes, op).run(schedule, staged)
