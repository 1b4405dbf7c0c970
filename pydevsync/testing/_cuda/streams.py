"""The native bases of ``torch.cuda.Stream`` and ``torch.cuda.Event``, on torch's generic ones."""

import importlib
import time
from typing import Any, NamedTuple

import torch

from pydevsync.testing._cuda import refusals
from pydevsync.testing._cuda.runtime import current_device

_CUDA = 1  # c10::DeviceType::CUDA
_INDEX_BITS = 8  # the low bits of a raw handle, which hold the device's index plus one
_DEFAULT_STREAM_ID = 0


class _StreamIdentity(NamedTuple):
    """A stream, as ``torch._C`` hands it to ``torch.cuda``."""

    stream_id: int
    device_index: int
    device_type: int = _CUDA


def _handle(stream: torch.Stream) -> int:
    """Return the raw handle, as csrc/emulator/runtime.h reads it. A default stream's is 0."""
    if stream.stream_id == _DEFAULT_STREAM_ID:
        return 0
    return (stream.stream_id << _INDEX_BITS) | (stream.device_index + 1)


def _stream_from_handle(handle: int, device_index: int) -> _StreamIdentity:
    return _StreamIdentity(handle >> _INDEX_BITS, device_index)


class _StreamBase(torch.Stream):
    """A new stream, or an existing one that is named by its raw handle or by its identity."""

    priority: int

    def __new__(
        cls, priority: int = 0, stream_ptr: int | None = None, **identity: int
    ) -> "_StreamBase":
        if stream_ptr is not None:
            identity = _stream_from_handle(stream_ptr, current_device())._asdict()
        make: Any = super().__new__
        if identity:
            stream = make(cls, **identity)
        else:
            stream = make(cls, torch.device("cuda", current_device()))
        stream.priority = priority
        return stream

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Ignore the arguments, which ``__new__`` has taken."""

    @property
    def cuda_stream(self) -> int:
        return _handle(self)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class _EventBase(torch.Event):
    """An event that tells the time by the host's clock, since the devices work at once."""

    _is_timed: bool
    _recorded_at: float | None = None

    def __new__(
        cls, enable_timing: bool, blocking: bool, interprocess: bool, external: bool
    ) -> "_EventBase":
        make: Any = super().__new__
        event = make(cls, "cuda")
        event._is_timed = enable_timing
        return event

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Ignore the arguments, which ``__new__`` has taken."""

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        """Return the milliseconds until another event. torch's method refuses a subclass."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def ipc_handle(self) -> bytes:
        raise refusals.refusal("send an event to another process")


def _current_stream(index: int) -> _StreamIdentity:
    stream = torch._C._accelerator_getStream(index)
    return _StreamIdentity(stream.stream_id, stream.device_index)


def _default_stream(index: int) -> _StreamIdentity:
    return _StreamIdentity(_DEFAULT_STREAM_ID, _current_stream(index).device_index)


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    torch._C._accelerator_setStream(torch.Stream(stream_id, device_index, device_type))


def provide() -> None:
    vars(torch._C).update(
        _CudaStreamBase=_StreamBase,
        _CudaEventBase=_EventBase,
        _cuda_getCurrentStream=_current_stream,
        _cuda_getDefaultStream=_default_stream,
        _cuda_getCurrentRawStream=lambda index: _handle(torch._C._accelerator_getStream(index)),
        _cuda_getStreamFromExternal=_stream_from_handle,
        _cuda_setStream=_set_stream,
    )
    # torch has built its classes on empty bases, so they are built again.
    streams = importlib.reload(torch.cuda.streams)
    for name in ("Stream", "ExternalStream", "Event"):
        setattr(torch.cuda, name, getattr(streams, name))
