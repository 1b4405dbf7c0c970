"""Copies whole tensors from one device to another: directly, or through the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU, backend_for, is_capturing, memory, takes_pinned_memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport.health import is_direct

# Above this, copying to pinned memory first costs more than waiting for the upload does.
_PINNED_UPLOAD_BYTES = 1 << 20
# A copy through the host goes in pieces of this size, and has pinned memory for this many of them.
_PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 3


def refuse_capture() -> None:
    """Raise during a capture, whose replays would not repeat the host's part of a transfer."""
    if is_capturing():
        raise RuntimeError(
            "pydevsync: a transfer between devices cannot be captured in a CUDA graph. Make it "
            "before the capture, or after the replay."
        )


def flat_view(tensor: Tensor) -> Tensor:
    """Return a 1-D view of a tensor without gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def byte_view(tensor: Tensor) -> Tensor:
    """Return a view of the bytes of a tensor without gaps, in the order of its memory."""
    return flat_view(tensor).view(torch.uint8)


class _PinnedPiece(NamedTuple):
    """Pinned memory for one piece, and the event after which it may be written again."""

    buffer: Tensor
    uploaded: torch.Event


def _stage(target: Tensor, source: Tensor) -> None:
    """Copy contiguous bytes between two accelerators, through a ring of pinned buffers.

    So one piece is downloaded while another is uploaded. Events order the two streams, and the host
    does not wait. torch's ``copy_`` keeps its allocator from reusing a pinned buffer too early.
    """
    sender = torch.accelerator.current_stream(source.device.index)
    receiver = torch.accelerator.current_stream(target.device.index)
    ring: list[_PinnedPiece] = []
    pieces = zip(target.split(_PIECE_BYTES), source.split(_PIECE_BYTES), strict=True)
    for target_piece, source_piece in pieces:
        if len(ring) < _PIECES_IN_FLIGHT:
            buffer = torch.empty_like(source_piece, device=CPU, pin_memory=True)
        else:
            buffer, uploaded = ring.pop(0)
            sender.wait_event(uploaded)
        on_host = buffer[: len(source_piece)]
        on_host.copy_(source_piece, non_blocking=True)
        receiver.wait_stream(sender)
        target_piece.copy_(on_host, non_blocking=True)
        ring.append(_PinnedPiece(buffer, uploaded=receiver.record_event()))


def copy_through_host(target: Tensor, source: Tensor) -> None:
    """Copy between two accelerators by way of the host's memory, without a cast."""
    if target.device.type != source.device.type or not takes_pinned_memory(source.device):
        target.copy_(source.to(CPU))
    elif memory.have_same_order(target, source):
        _stage(byte_view(target), byte_view(source))
    else:
        received = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        copy_through_host(received, source.contiguous())
        target.copy_(received)


def send(targets: Tensors, sources: Tensors, non_blocking: bool) -> None:
    """Copy materialized tensors from one device to another, without a cast.

    ``non_blocking`` concerns uploads only. A result on the host is complete on return.
    """
    target_device = targets[0].device
    source_device = sources[0].device
    if CPU in (target_device, source_device):
        is_upload = source_device == CPU
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=non_blocking and is_upload)
    elif is_direct(source_device, target_device):
        backend_for(source_device).copy_between(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            if source.numel():
                copy_through_host(target, source)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Return ``tensor.to(device)`` for any tensor, by a route that is safe in both passes."""
    source = tensor.device
    if source == device:
        return tensor
    if not torch.compiler.is_compiling():
        refuse_capture()
    if not tensor.is_cpu:
        # A fake tensor has no bytes that could be lost, and must not start a probe.
        if not torch.compiler.is_compiling() and _torch_private.is_fake(tensor):
            return tensor.to(device)
        gets_gradient = tensor.requires_grad and torch.is_grad_enabled()
        if is_direct(source, device) and (not gets_gradient or is_direct(device, source)):
            return tensor.to(device)
        return tensor.to(CPU).to(device)
    if (
        _torch_private.is_traced()
        or not (takes_pinned_memory(device) and memory.is_dense(tensor))
        or tensor.nbytes > _PINNED_UPLOAD_BYTES
    ):
        return tensor.to(device)
    # From a pinned copy of our own the host need not wait for the upload, and the caller may still
    # change the tensor at once.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)
