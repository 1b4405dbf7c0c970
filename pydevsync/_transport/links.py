"""Whole tensors from one device to another: directly, or through the host."""

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU, backend_for, is_capturing, memory, takes_pinned_memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport.health import is_direct

# Above this, copying to pinned memory first costs more than waiting for the upload does.
_PINNED_UPLOAD_BYTES = 1 << 20
_PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 3


def refuse_capture() -> None:
    """Raise during a capture, whose replays would not repeat the host's part of a transfer."""
    if is_capturing():
        raise RuntimeError(
            "pydevsync: a transfer between devices cannot be captured in a CUDA graph. Make it "
            "before the capture, or after the replay."
        )


def flat(tensor: Tensor) -> Tensor:
    """Return a view of a tensor without gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def bytes_of(tensor: Tensor) -> Tensor:
    return flat(tensor).view(torch.uint8)


def _stage(target: Tensor, source: Tensor) -> None:
    """Through a ring of pinned pieces, so that one is downloaded while another is uploaded.

    Both are contiguous bytes. Events order the two streams, so the host does not wait. torch's
    ``copy_`` keeps each pinned piece from being reused too early.
    """
    sender, receiver = (torch.accelerator.current_stream(t.device.index) for t in (source, target))
    ring: list[tuple[Tensor, torch.Event]] = []
    for to, piece in zip(target.split(_PIECE_BYTES), source.split(_PIECE_BYTES), strict=True):
        if len(ring) < _PIECES_IN_FLIGHT:
            pinned = torch.empty_like(piece, device=CPU, pin_memory=True)
        else:
            pinned, uploaded = ring.pop(0)
            sender.wait_event(uploaded)
        part = pinned[: len(piece)]
        part.copy_(piece, non_blocking=True)
        receiver.wait_stream(sender)
        to.copy_(part, non_blocking=True)
        ring.append((pinned, receiver.record_event()))


def through_host(target: Tensor, source: Tensor) -> None:
    if target.device.type != source.device.type or not takes_pinned_memory(source.device):
        target.copy_(source.to(CPU))
    elif memory.lie_alike(target, source):
        _stage(bytes_of(target), bytes_of(source))
    else:
        received = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        through_host(received, source.contiguous())
        target.copy_(received)


def send(targets: Tensors, sources: Tensors, non_blocking: bool) -> None:
    """Copy ordinary tensors from one device to another, without a cast.

    ``non_blocking`` concerns uploads only. A result on the host is complete on return.
    """
    to, source = targets[0].device, sources[0].device
    if CPU in (to, source):
        for target, tensor in zip(targets, sources, strict=True):
            target.copy_(tensor, non_blocking=non_blocking and source == CPU)
    elif is_direct(source, to):
        backend_for(source).copy_between(targets, sources)
    else:
        for target, tensor in zip(targets, sources, strict=True):
            if tensor.numel():
                through_host(target, tensor)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)`` for any kind of tensor, avoiding bad pairs in backward too."""
    source = tensor.device
    if source == device:
        return tensor
    if not torch.compiler.is_compiling():
        refuse_capture()
    if not tensor.is_cpu:
        returns = tensor.requires_grad and torch.is_grad_enabled()
        stands_in = not torch.compiler.is_compiling() and _torch_private.is_fake(tensor)
        if stands_in or (is_direct(source, device) and (not returns or is_direct(device, source))):
            return tensor.to(device)
        return tensor.to(CPU).to(device)
    if (
        _torch_private.is_traced()
        or not (takes_pinned_memory(device) and memory.is_dense(tensor))
        or tensor.nbytes > _PINNED_UPLOAD_BYTES
    ):
        return tensor.to(device)
    # Through pinned memory of our own: the host does not wait, and the caller may change the
    # tensor at once.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)
