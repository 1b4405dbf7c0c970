"""Copies for which the receiver waits, and the sender does not wait for the receiver.

torch's copy makes the current streams of its two devices wait for each other, so an early stage
could not run ahead of a busy later one. Here the receiver's current stream is an idle side stream
while the copy is queued. The sender's stream follows the copy, so later writes cannot spoil it.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from pydevsync._backends import memory, takes_pinned_memory
from pydevsync._transport import health, links
from pydevsync._transport.streams import on_streams, set_stream


@functools.cache
def _side_stream(device: torch.device, other: torch.device, receives: bool) -> torch.Stream:
    """Return a stream for one direction of one pair, so that no copy queues behind a late one."""
    return torch.Stream(device)


def current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device.index)


def _queue(source: Tensor, device: torch.device, consumer: torch.Stream) -> Tensor:
    """Return a copy that is complete on the incoming side stream, for use on ``consumer``."""
    current = current_stream(device)
    set_stream(_side_stream(device, source.device, receives=True))
    try:
        copy = torch.empty_like(source, device=device)
        links.send([copy], [source], non_blocking=False)
    finally:
        set_stream(current)
    copy.record_stream(consumer)
    return copy


def fetch(source: Tensor, device: torch.device, ready: torch.Event | None) -> Tensor:
    """Return a copy of an ordinary tensor, for the current stream of ``device``.

    Args:
        ready: Follows the last write to the source. Without it, the copy waits for all that has
            been queued on the source's device, which may be the work of other micro-batches.
    """
    consumer = current_stream(device)
    if ready is None:
        copy = _queue(source, device, consumer)
    else:
        outgoing = _side_stream(source.device, device, receives=False)
        outgoing.wait_event(ready)
        with on_streams([outgoing]):
            copy = _queue(source, device, consumer)
        current_stream(source.device).wait_stream(outgoing)
    consumer.wait_stream(_side_stream(device, source.device, receives=True))
    return copy


def send_back(gradient: Tensor, consumer: torch.Stream) -> Tensor:
    """Return a gradient on the device of ``consumer``, from inside a node of the backward pass.

    It is complete on this node's stream, and autograd makes the consumer wait for that when it
    runs the next node. A wait from here could land in the middle of another micro-batch's work.
    """
    device = consumer.device
    if torch.is_grad_enabled() or not (memory.is_materialized(gradient) and not gradient.is_conj()):
        return links.move(gradient, device)
    copy = _queue(gradient, device, consumer)
    if not health.is_direct(gradient.device, device):
        incoming = _side_stream(device, gradient.device, receives=True)
        current_stream(gradient.device).wait_stream(incoming)
    return copy


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, values: list[Tensor]) -> Tensor:
        ctx.consumer = current_stream(source.device)
        ctx.set_materialize_grads(False)
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return None if gradient is None else send_back(gradient, ctx.consumer), None


def as_copy_of(source: Tensor, values: Tensor) -> Tensor:
    """Return ``values``, with a gradient that goes back to ``source``."""
    if not (source.requires_grad and torch.is_grad_enabled()):
        return values
    return _Copy.apply(source, [values])


def upload(source: Tensor, device: torch.device) -> Tensor:
    """Return a copy of a tensor on the host, without waiting for the device's earlier work."""
    if takes_pinned_memory(device):
        source = torch.empty_like(source, pin_memory=True).copy_(source)
    return source.to(device, non_blocking=True)
