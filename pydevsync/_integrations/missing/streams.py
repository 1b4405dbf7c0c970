"""Streams and events for the CPU, which has done its work by the time that a call returns."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from pydevsync._align.missing import devices
from pydevsync._integrations.missing.handlers import without_cuda
from pydevsync._patches import Handler, Patch, wrapped_in_place


class HostEvent:
    """The stand-in for ``torch.cuda.Event``, which times with the host's clock."""

    device = torch.device("cpu")

    def __init__(self) -> None:
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "HostEvent") -> float:
        """Return the milliseconds from this event to ``end_event``."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._seconds - self._seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """Return at once, since there is nothing to wait for."""

    def synchronize(self) -> None:
        """Return at once, since there is nothing to wait for."""


class HostStream(torch.Stream):
    """The stand-in for ``torch.cuda.Stream``. ``Tensor.record_stream`` needs the base class."""

    def record_event(self, event: Any = None) -> Any:
        if event is None:
            event = HostEvent()
        event.record(self)
        return event

    def wait_event(self, event: object) -> None:
        """Return at once, since there is nothing to wait for."""

    def wait_stream(self, stream: object) -> None:
        """Return at once, since there is nothing to wait for."""

    def __enter__(self) -> "HostStream":
        return self

    def __exit__(self, *exception: object) -> None:
        """Do nothing, since no stream was made current."""


def _new_host_stream(*args: object, **kwargs: object) -> HostStream:
    return HostStream(torch.device("cpu"))


def _new_event(new: Callable[..., object], cls: type, *args: object, **kwargs: object) -> object:
    if not devices.cuda_is_missing():
        return new(cls, *args, **kwargs)
    devices.announce_cpu()
    return HostEvent()


def _set_stream(set_stream: Callable[[object], None], stream: object) -> None:
    if not isinstance(stream, HostStream):
        set_stream(stream)


def _is_capturing(is_capturing: Callable[[], bool]) -> bool:
    """Return whether a CUDA graph is being captured.

    No repair is announced, since transformers asks this in programs that name no GPU.
    """
    return not devices.cuda_is_missing() and is_capturing()


_CUDA_HANDLERS: dict[str, Handler] = {
    "current_stream": without_cuda(_new_host_stream),
    "default_stream": without_cuda(_new_host_stream),
    "set_stream": _set_stream,
    "is_current_stream_capturing": _is_capturing,
}
_stream_patch = functools.partial(
    Patch,
    reason="Without a GPU there is nothing to wait for, and events use the host's clock.",
    feature="streams and events without a GPU",
)
PATCHES = (
    _stream_patch(
        owner="torch.cuda:Stream",
        name="__new__",
        value=without_cuda(_new_host_stream, device_position=1),  # after the class
    ),
    _stream_patch(owner="torch.cuda:Event", name="__new__", value=_new_event),
    *(
        _stream_patch(owner="torch.cuda", name=name, value=handler, method=wrapped_in_place)
        for name, handler in _CUDA_HANDLERS.items()
    ),
)
