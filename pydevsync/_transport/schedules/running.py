"""Queues a schedule: in one native call on CUDA, and around torch's copies elsewhere."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.arguments import StreamArgs
from pydevsync._backends.cuda import CudaBackend
from pydevsync._backends.interface import Tensors
from pydevsync._transport import health
from pydevsync._transport.links import byte_view, copy_through_host
from pydevsync._transport.schedules import ordering
from pydevsync._transport.schedules.ordering import (
    CURRENT,
    RECEIVING,
    SENDING,
    STREAMS_PER_DEVICE,
    Pairs,
    stream_of,
)
from pydevsync._transport.schedules.steps import Job, Location, PieceSizes, Schedule, Step
from pydevsync._transport.streams import on_streams, set_stream

PIECE_SIZES = PieceSizes(smallest=1 << 20, largest=8 << 20)


def can_run_on(devices: Iterable[torch.device]) -> bool:
    """Return whether all are accelerators with streams. A copy with the host has no schedule."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and all(device.type == accelerator.type for device in devices)


def number_devices(devices: Iterable[torch.device]) -> dict[torch.device, int]:
    """Return the number that each device has in a schedule."""
    ordered = sorted(set(devices), key=lambda device: device.index)
    return {device: number for number, device in enumerate(ordered)}


@functools.cache
def _side_streams(device: torch.device) -> tuple[torch.Stream, torch.Stream]:
    """Return the streams that send and receive. Threads share them, which only adds order."""
    return torch.Stream(device), torch.Stream(device)


@functools.cache
def _native_sending_stream(backend: CudaBackend, device: torch.device) -> StreamArgs:
    """Return a device's sending stream, in the form that the native module takes."""
    sending, _ = _side_streams(device)
    with on_streams([sending]):
        return backend.stream_on(device)


class _TorchQueue:
    """Queues a schedule with torch's streams, events and copies. Its arguments are ``run``'s."""

    def __init__(
        self,
        devices: Sequence[torch.device],
        buffers: Tensors,
        dtypes: Sequence[torch.dtype],
        op: str,
    ) -> None:
        self._devices = devices
        self._buffers = list(map(byte_view, buffers))
        self._dtypes = dtypes
        self._op = op
        # In the order of stream_of.
        self._streams = [
            stream
            for device in devices
            for stream in (torch.accelerator.current_stream(device.index), *_side_streams(device))
        ]
        # The role of the stream that is current on each device.
        self._roles = [CURRENT] * len(devices)

    def _switch_stream(self, device: int, role: int) -> None:
        if self._roles[device] != role:
            self._roles[device] = role
            set_stream(self._streams[stream_of(device, role)])

    def _bytes_at(self, location: Location, job: Job) -> Tensor:
        buffer, start = location
        return self._buffers[buffer][start : start + job.size]

    def _values_at(self, locations: Sequence[Location], job: Job) -> list[Tensor]:
        dtype = self._dtypes[job.leaf]
        return [self._bytes_at(location, job).view(dtype) for location in locations]

    def _queue_reduction(self, step: Step) -> None:
        self._switch_stream(step.source, CURRENT)
        outputs_by_job = [self._values_at(job.writes, job) for job in step.jobs]
        inputs_by_job = [self._values_at(job.reads, job) for job in step.jobs]
        # The back end takes lists that each have one tensor of every job.
        outputs = list(zip(*outputs_by_job, strict=True))
        inputs = list(zip(*inputs_by_job, strict=True))
        backend_for(self._devices[step.source]).reduce_many(outputs, inputs, self._op)

    def _queue(self, step: Step, staged: Pairs) -> None:
        if step.source == step.target:
            self._queue_reduction(step)
            return
        self._switch_stream(step.source, SENDING)
        self._switch_stream(step.target, RECEIVING)
        for job in step.jobs:
            target = self._bytes_at(job.writes[0], job)
            source = self._bytes_at(job.reads[0], job)
            if (step.source, step.target) in staged:
                copy_through_host(target, source)
            else:
                target.copy_(source)

    def run(self, schedule: Schedule, staged: Pairs) -> None:
        """Queue all steps. The copies between the pairs in ``staged`` go through the host."""
        device_count = len(self._devices)
        instructions = ordering.instructions_for(schedule, device_count, staged, has_barriers=True)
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
            for current in self._streams[CURRENT::STREAMS_PER_DEVICE]:
                for other in self._streams:
                    current.wait_stream(other)
            raise
        finally:
            for device in range(device_count):
                self._switch_stream(device, CURRENT)


def run(
    schedule: Schedule,
    devices: Sequence[torch.device],
    buffers: Tensors,
    dtypes: Sequence[torch.dtype],
    op: str = "sum",
) -> None:
    """Queue all steps. What they write is ordered on the caller's current streams.

    Args:
        devices: The device for each number in the schedule.
        buffers: The tensor for each of the leaves' buffers. Each is materialized and has no gaps.
        dtypes: The dtype of each leaf. Only reductions need them.
    """
    scratch = [
        torch.empty(size, dtype=torch.uint8, device=device)
        for size, device in zip(schedule.scratch_sizes, devices, strict=False)
    ]
    buffers = memory.TensorList([*buffers, *scratch])
    # The pairs whose copies must go through the host, which the native call cannot do.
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
        and schedule.max_arrays <= backend.max_arrays
    ):
        backend.run_schedule(
            ordering.instructions_for(schedule, len(devices), staged, has_barriers=False),
            current_streams=list(map(backend.stream_on, devices)),
            sending_streams=[_native_sending_stream(backend, device) for device in devices],
            buffers=buffers,
            dtypes=dtypes,
            op=op,
        )
    else:
        _TorchQueue(devices, buffers, dtypes, op).run(schedule, staged)
