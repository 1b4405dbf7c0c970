"""Carries the streams of several devices from one thread, or pass, to another."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from pydevsync._backends import takes_pinned_memory


def current_streams(devices: Iterable[torch.device]) -> list[torch.Stream]:
    """Return the current stream of each device that has streams, in order and without repeats."""
    return [
        torch.accelerator.current_stream(device.index)
        for device in dict.fromkeys(devices)
        if device.type != "cpu" and takes_pinned_memory(device)
    ]


def set_stream(stream: torch.Stream) -> None:
    """Make a stream current on its device, and keep the current device."""
    with torch.accelerator.device_index(stream.device_index):
        torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def on_streams(streams: Sequence[torch.Stream]) -> Iterator[None]:
    """Make each stream current on its device, for this thread, until the block ends.

    ``with stream`` would not do: it keeps what it must restore on the stream object, which several
    threads may be using at once.
    """
    with contextlib.ExitStack() as stack:
        for stream in streams:
            previous = torch.accelerator.current_stream(stream.device_index)
            if stream != previous:
                set_stream(stream)
                stack.callback(set_stream, previous)
        yield


@contextlib.contextmanager
def backward_on(streams: Sequence[torch.Stream]) -> Iterator[None]:
    """Run a backward pass on the streams that its forward pass used.

    Autograd orders a node with one stream only, that of its first output on an accelerator, which
    is ``streams[0]``. So the others must wait for it before, and it for them after.
    """
    if len(streams) > 1:
        ready = streams[0].record_event()
        for stream in streams[1:]:
            stream.wait_event(ready)
    try:
        with on_streams(streams):
            yield
    finally:
        for stream in streams[1:]:
            streams[0].wait_stream(stream)
