"""One-way copies: the receiver waits for the sender, but the sender does not wait for the receiver.

torch's copy makes the current streams of its two devices wait for each other, so an early stage
could not run ahead of a busy later one. Here the receiver's current stream is an idle side stream
while the copy is queued. The sender's stream follows the copy, so later writes cannot spoil it.

The ``consumer`` is the stream on which the copy will be used.
"""

import functools
from typing import Literal, Protocol

import torch
from torch import Tensor

from pydevsync._backends import memory, takes_pinned_memory
from pydevsync._transport import health, links
from pydevsync._transport.streams import on_streams, set_stream


def current_stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device.index)


@functools.cache
def _side_stream(
    device: torch.device, direction: Literal["to", "from"], peer: torch.device
) -> torch.Stream:
    """Return a stream for one direction of one pair, so that no copy queues behind a late one."""
    return torch.Stream(device)


def _queue_copy(source: Tensor, device: torch.device, consumer: torch.Stream) -> Tensor:
    """Return a copy that is complete on the side stream by which ``device`` receives it."""
    previous_stream = current_stream(device)
    set_stream(_side_stream(device, "from", source.device))
    try:
        copy = torch.empty_like(source, device=device)
        links.send([copy], [source], non_blocking=False)
    finally:
        set_stream(previous_stream)
    # Its memory belongs to the side stream, which must not reuse it before the consumer is done.
    copy.record_stream(consumer)
    return copy


def copy_one_way(source: Tensor, device: torch.device, ready: torch.Event | None) -> Tensor:
    """Return a copy of a materialized tensor, for the current stream of ``device``.

    Args:
        ready: An event after the last write to the source. Without it, the copy waits for all that
            has been queued on the source's device, which may be the work of other micro-batches.
    """
    consumer = current_stream(device)
    if ready is None:
        copy = _queue_copy(source, device, consumer)
    else:
        outgoing = _side_stream(source.device, "to", device)
        outgoing.wait_event(ready)
        with on_streams([outgoing]):
            copy = _queue_copy(source, device, consumer)
        # A later write to the source must follow the copy.
        current_stream(source.device).wait_stream(outgoing)
    consumer.wait_stream(_side_stream(device, "from", source.device))
    return copy


def send_back(gradient: Tensor, consumer: torch.Stream) -> Tensor:
    """Return a gradient on the device of ``consumer``, from inside a node of the backward pass.

    It is complete on this node's stream, and autograd makes the consumer wait for that when it
    runs the next node. A wait from here could land in the middle of another micro-batch's work.
    Only a gradient from the host is waited for here, since its node has no stream.
    """
    device = consumer.device
    # Grad mode is on here for a second derivative, which needs a differentiable copy.
    if torch.is_grad_enabled() or not memory.is_materialized(gradient) or gradient.is_conj():
        return links.move(gradient, device)
    copy = _queue_copy(gradient, device, consumer)
    incoming = _side_stream(device, "from", gradient.device)
    if gradient.is_cpu:
        consumer.wait_stream(incoming)
    elif not health.is_direct(gradient.device, device):
        # A copy through the host ends on the receiver's side stream alone.
        current_stream(gradient.device).wait_stream(incoming)
    return copy


class _CopyContext(Protocol):
    consumer: torch.Stream

    def set_materialize_grads(self, value: bool) -> None: ...


class _Copy(torch.autograd.Function):
    """Makes a finished copy the output of a node that sends its gradient back to the source.

    The copy comes in a list, since autograd would turn an input that is returned into a view.
    """

    @staticmethod
    def forward(ctx: _CopyContext, source: Tensor, boxed_copy: list[Tensor]) -> Tensor:
        ctx.consumer = current_stream(source.device)
        ctx.set_materialize_grads(False)
        return boxed_copy.pop()

    @staticmethod
    def backward(ctx: _CopyContext, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        return send_back(gradient, ctx.consumer), None


def attach_gradient(source: Tensor, copy: Tensor) -> Tensor:
    """Return ``copy``, with a gradient that goes back to ``source`` if that needs one."""
    if not (source.requires_grad and torch.is_grad_enabled()):
        return copy
    return _Copy.apply(source, [copy])


def download(source: Tensor) -> Tensor:
    """Copy a tensor to the host. Its gradient returns without waiting for the device's work."""
    return attach_gradient(source, source.detach().cpu())


def upload(source: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host to a device, without waiting for that one's earlier work."""
    if takes_pinned_memory(device):
        source = torch.empty_like(source, pin_memory=True).copy_(source)
    return source.to(device, non_blocking=True)
