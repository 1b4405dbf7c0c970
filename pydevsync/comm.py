"""The six functions of ``torch.cuda.comm``, with its chunk sizes, aliasing and errors.

Here they work on any accelerator, avoid bad peer pairs, keep complex tensors complex, and are
differentiable. ``buffer_size`` is accepted and unused: small tensors always travel packed.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pydevsync._collectives import functions
from pydevsync._collectives.operands import check_sizes, resolve_devices, without_dim
from pydevsync._devices import DeviceLike, current_device, resolve_device
from pydevsync._errors import DeviceFutureWarning, describe
from pydevsync._migration import migrate_tensors
from pydevsync._transport.streams import on_streams

__all__ = [
    "broadcast",
    "broadcast_coalesced",
    "gather",
    "reduce_add",
    "reduce_add_coalesced",
    "scatter",
]

_BUFFER_SIZE = 10 << 20  # torch's default


def _resolve_destination(destination: DeviceLike | None, caller: str) -> torch.device:
    """Return the device that ``destination`` names. None or a negative index is the current one."""
    if destination is None or (isinstance(destination, int) and destination < 0):
        return current_device()
    return resolve_device(destination, caller, "destination")


def _copy_into(out: Sequence[Tensor], values: Sequence[Tensor], caller: str) -> tuple[Tensor, ...]:
    """Copy each value into its tensor of ``out``, and return those. All are checked first."""
    for index, (target, value) in enumerate(zip(out, values, strict=True)):
        if target.shape != value.shape:
            raise RuntimeError(
                f"{caller}: out[{index}] is {describe(target)}, but must have the shape "
                f"{tuple(value.shape)}."
            )
    moved = [
        migrate_tensors(value, target.device) for target, value in zip(out, values, strict=True)
    ]
    return tuple(map(Tensor.copy_, out, moved))


def broadcast(
    tensor: Tensor,
    devices: Iterable[DeviceLike] | None = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Copy a tensor to each device, or into each tensor of ``out``.

    For the device that it is on already, the result is the tensor itself.
    """
    if devices is not None and out is None:
        return tuple(copy for (copy,) in broadcast_coalesced([tensor], devices))
    if devices is None and out is not None:
        return _copy_into(out, [tensor] * len(out), "broadcast")
    raise RuntimeError("broadcast: exactly one of 'devices' and 'out' must be specified.")


def broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Iterable[DeviceLike], buffer_size: int = _BUFFER_SIZE
) -> list[list[Tensor]]:
    """Return a list of copies for each device. A tensor that is there already is not copied."""
    targets = resolve_devices(list(devices), "broadcast")
    return [migrate_tensors(list(tensors), device) for device in targets]


def reduce_add(inputs: Sequence[Tensor], destination: DeviceLike | None = None) -> Tensor:
    """Return the sum, on ``destination`` or else the current device. A lone input is not copied."""
    return reduce_add_coalesced([[tensor] for tensor in inputs], destination)[0]


def reduce_add_coalesced(
    inputs: Iterable[Iterable[Tensor]],
    destination: DeviceLike | None = None,
    buffer_size: int = _BUFFER_SIZE,
) -> tuple[Tensor, ...]:
    """Return :func:`reduce_add` of each position in the lists.

    A sum is sparse if all of its addends are.
    """
    tensor_lists = [list(tensors) for tensors in inputs]
    device = _resolve_destination(destination, "reduce_add")
    for index, tensors in enumerate(tensor_lists):
        if any(tensor.is_cpu for tensor in tensors):
            raise AssertionError(
                f"reduce_add expects all inputs to be on GPUs, but input {index} is on CPU. "
                "pydevsync.reduce takes any devices."
            )
    for addends in zip(*tensor_lists, strict=True):
        if all(addend.device != device for addend in addends):
            raise RuntimeError(
                "reduce_add expects destination to be on the same GPU with one of the tensors, "
                f"but it is {device}. pydevsync.reduce takes any devices."
            )
    if len(tensor_lists) == 1:
        return tuple(tensor_lists[0])
    return tuple(functions.reduce(tensor_lists, device))


def _split(
    tensor: Tensor, count: int, chunk_sizes: Iterable[int] | None, dim: int
) -> Sequence[Tensor]:
    """Return the chunks for ``count`` devices, as views."""
    if chunk_sizes is None:
        return tensor.chunk(count, dim)
    sizes = list(chunk_sizes)
    try:
        check_sizes(sizes, count, "scatter")
    except ValueError as error:
        raise RuntimeError(*error.args) from None  # the type that torch raises
    return tensor.split_with_sizes(sizes, dim)


def _streams_for_copies(
    streams: Sequence[torch.Stream | None], targets: Sequence[torch.device], source: torch.device
) -> list[torch.Stream]:
    """Check the argument ``streams``, and return those of the devices that get a copy."""
    chosen = []
    for stream, device in zip(streams, targets, strict=False):
        if stream is None:
            continue
        if stream.device != device:
            raise RuntimeError(f"scatter: the stream for {device} belongs to {stream.device}.")
        if device != source:
            chosen.append(stream)
    return chosen


def scatter(
    tensor: Tensor,
    devices: Iterable[DeviceLike] | None = None,
    chunk_sizes: Iterable[int] | None = None,
    dim: int = 0,
    streams: Sequence[torch.Stream | None] | None = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Split a tensor over the devices as ``Tensor.chunk`` does, so the last ones may get nothing.

    The chunk for the tensor's own device is a view. Each copy is queued on its stream, if given.
    """
    if devices is None and chunk_sizes is None and out is not None:
        devices = [target.device for target in out]
        chunk_sizes = [target.shape[dim] for target in out]
    elif devices is None or out is not None:
        raise RuntimeError("scatter: give either 'devices', with any 'chunk_sizes', or 'out'.")
    targets = resolve_devices(list(devices), "scatter")
    chunks = _split(tensor, len(targets), chunk_sizes, dim)
    copy_streams = _streams_for_copies(streams, targets, tensor.device) if streams else []
    with on_streams(copy_streams):
        if out is not None:
            return _copy_into(out, chunks, "scatter")
        return tuple(map(migrate_tensors, chunks, targets))


def gather(
    tensors: Iterable[Tensor],
    dim: int = 0,
    destination: DeviceLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Concatenate tensors into ``out``, on ``destination``, or else on the current device."""
    if out is not None and destination is not None:
        raise RuntimeError("gather: 'destination' must not be specified when 'out' is specified.")
    if destination == -1:
        message = 'Using -1 to represent CPU tensor is deprecated. Use "cpu" instead.'
        warnings.warn(message, DeviceFutureWarning, stacklevel=2)
        destination = "cpu"
    pieces = list(tensors)
    # A scalar is left to functions.gather, which refuses it.
    shapes_apart_from_dim = {
        tuple(without_dim(piece.shape, dim)) for piece in pieces if piece.dim()
    }
    if len(shapes_apart_from_dim) > 1:
        shapes = [tuple(piece.shape) for piece in pieces]
        raise RuntimeError(f"gather: the shapes {shapes} may differ in dimension {dim} only.")
    device = _resolve_destination(destination, "gather") if out is None else out.device
    result = functions.gather([piece.to(pieces[0].dtype) for piece in pieces], device, dim=dim)
    if out is not None:
        (result,) = _copy_into([out], [result], "gather")
    return result
