"""The six functions of ``torch.cuda.comm``, with its chunk sizes, aliasing and errors.

Here they work on any accelerator, avoid bad peer pairs, keep complex tensors complex, and are
differentiable. ``buffer_size`` is accepted and unused: small tensors always travel packed.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from pydevsync._collectives import functions
from pydevsync._collectives.operands import check_sizes, resolve_devices, without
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


def _destination(destination: DeviceLike | None, caller: str) -> torch.device:
    if destination is None or (isinstance(destination, int) and destination < 0):
        return current_device()
    return resolve_device(destination, caller, "destination")


def _fill(out: Sequence[Tensor], values: Sequence[Tensor], caller: str) -> tuple[Tensor, ...]:
    for index, (target, value) in enumerate(zip(out, values, strict=True)):
        if target.shape != value.shape:
            raise RuntimeError(
                f"{caller}: out[{index}] is {describe(target)}, but must have the shape "
                f"{tuple(value.shape)}."
            )
    arrived = [
        migrate_tensors(value, target.device) for target, value in zip(out, values, strict=True)
    ]
    return tuple(map(Tensor.copy_, out, arrived))


def broadcast(
    tensor: Tensor,
    devices: Iterable[DeviceLike] | None = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """A copy on each device, or in each of ``out``. For its own device, the tensor itself."""
    if devices is not None and out is None:
        return tuple(row[0] for row in broadcast_coalesced([tensor], devices))
    if devices is not None or out is None:
        raise RuntimeError("broadcast: exactly one of 'devices' and 'out' must be specified.")
    return _fill(out, [tensor] * len(out), "broadcast")


def broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Iterable[DeviceLike], buffer_size: int = 10485760
) -> list[list[Tensor]]:
    """A list of copies for each device. A tensor that is there already stands for itself."""
    return [
        migrate_tensors(list(tensors), to) for to in resolve_devices(list(devices), "broadcast")
    ]


def reduce_add(inputs: Sequence[Tensor], destination: DeviceLike | None = None) -> Tensor:
    """The sum, on ``destination`` or else the current device. One input stands for itself."""
    return reduce_add_coalesced([[tensor] for tensor in inputs], destination)[0]


def reduce_add_coalesced(
    inputs: Iterable[Iterable[Tensor]],
    destination: DeviceLike | None = None,
    buffer_size: int = 10485760,
) -> tuple[Tensor, ...]:
    """:func:`reduce_add` for each position in the lists. A sum is sparse if all its terms are."""
    rows, device = [list(row) for row in inputs], _destination(destination, "reduce_add")
    for index, row in enumerate(rows):
        if any(tensor.is_cpu for tensor in row):
            raise AssertionError(
                f"reduce_add expects all inputs to be on GPUs, but input {index} is on CPU. "
                "pydevsync.reduce takes any devices."
            )
    if any(all(t.device != device for t in terms) for terms in zip(*rows, strict=True)):
        raise RuntimeError(
            f"reduce_add expects destination to be on the same GPU with one of the tensors, but "
            f"it is {device}. pydevsync.reduce takes any devices."
        )
    return tuple(rows[0] if len(rows) == 1 else functions.reduce(rows, device))


def scatter(
    tensor: Tensor,
    devices: Iterable[DeviceLike] | None = None,
    chunk_sizes: Iterable[int] | None = None,
    dim: int = 0,
    streams: Sequence[torch.Stream | None] | None = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Cut as ``Tensor.chunk`` does, so the last devices may get nothing.

    The chunk for the tensor's own device is a view. Each copy is queued on its stream, if given.
    """
    if (devices is None) == (out is None) or (out is not None and chunk_sizes is not None):
        raise RuntimeError("scatter: give either 'devices', with any 'chunk_sizes', or 'out'.")
    if out is not None:
        devices, chunk_sizes = [t.device for t in out], [t.shape[dim] for t in out]
    places = resolve_devices(list(devices or ()), "scatter")
    chunks: Sequence[Tensor]
    if chunk_sizes is None:
        chunks = tensor.chunk(len(places), dim)
    else:
        sizes = list(chunk_sizes)
        try:
            check_sizes(sizes, len(places), "scatter")
        except ValueError as error:
            raise RuntimeError(*error.args) from None
        chunks = tensor.split_with_sizes(sizes, dim)
    chosen = [(s, to) for s, to in zip(streams or (), places, strict=False) if s is not None]
    for stream, place in chosen:
        if stream.device != place:
            raise RuntimeError(f"scatter: the stream for {place} belongs to {stream.device}.")
    with on_streams([stream for stream, place in chosen if place != tensor.device]):
        if out is not None:
            return _fill(out, chunks, "scatter")
        return tuple(map(migrate_tensors, chunks, places))


def gather(
    tensors: Iterable[Tensor],
    dim: int = 0,
    destination: DeviceLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Concatenate into ``out``, on ``destination``, or else on the current device."""
    if out is not None and destination is not None:
        raise RuntimeError("gather: 'destination' must not be specified when 'out' is specified.")
    if destination == -1:
        message = 'Using -1 to represent CPU tensor is deprecated. Use "cpu" instead.'
        warnings.warn(message, DeviceFutureWarning, stacklevel=2)
        destination = "cpu"
    pieces = list(tensors)
    if len({(t.dim(), *without(t.shape, dim)) for t in pieces if t.dim()}) > 1:
        shapes = [tuple(piece.shape) for piece in pieces]
        raise RuntimeError(f"gather: the shapes {shapes} may differ in dimension {dim} only.")
    device = _destination(destination, "gather") if out is None else out.device
    whole = functions.gather([piece.to(pieces[0].dtype) for piece in pieces], device, dim=dim)
    return whole if out is None else _fill([out], [whole], "gather")[0]
