"""The primitives behind ``torch.cuda.comm`` and ``nn.DataParallel``, which only a CUDA build has.

They copy as torch/csrc/cuda/comm.cpp does, and raise with its words.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal
from unittest import mock

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors

Streams = Sequence[torch.Stream | None] | None
_Role = Literal["input", "output"]
_CPU_INDEX = -1


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _check_on_accelerator(tensors: Sequence[Tensor], role: _Role) -> None:
    noun = "tensor" if role == "input" else "output tensor"
    for position, tensor in enumerate(tensors):
        _check(
            not tensor.is_cpu,
            f"Expected all {role} tensors to be CUDA tensors, but {noun} at index {position} has "
            f"device '{tensor.device}'",
        )


def _check_sizes(tensors: Sequence[Tensor], shape: Sequence[int], dim: int, role: _Role) -> int:
    """Check that the tensors have ``shape`` but for ``dim``, and return their length along it."""
    for position, tensor in enumerate(tensors):
        expected = list(shape)
        _check(
            tensor.dim() == len(expected),
            f"Expected all {role} tensors to have the same number of dimensions, but tensor at "
            f"index {position} has {tensor.dim()} dimensions, (expected {len(expected)})",
        )
        expected[dim] = tensor.size(dim)
        _check(
            list(tensor.shape) == expected,
            f"{role.capitalize()} tensor at index {position} has invalid shape "
            f"{list(tensor.shape)}, but expected {expected}",
        )
    return sum(tensor.size(dim) for tensor in tensors)


def _stream_context(streams: Streams, position: int) -> contextlib.AbstractContextManager[object]:
    stream = streams[position] if streams else None
    return contextlib.nullcontext() if stream is None else stream


def _broadcast_out(tensor: Tensor, outputs: Sequence[Tensor]) -> list[Tensor]:
    _check_on_accelerator(outputs, "output")
    for position, output in enumerate(outputs):
        _check(
            output.shape == tensor.shape,
            f"Expected all output tensors to have same shape as the source tensor "
            f"{list(tensor.shape)}, but output tensor at index {position} has shape "
            f"{list(output.shape)}",
        )
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _broadcast(tensor: Tensor, device_indices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(index, non_blocking=True) for index in device_indices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], device_indices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    _check(
        all(tensor.get_device() == device_indices[0] for tensor in tensors),
        f"All tensors must be on devices[0]: {device_indices[0]}",
    )
    results = [list(tensors)]
    # A tensor that is listed twice is copied twice, so each gets an object of its own.
    sources = [tensor.detach() for tensor in tensors]
    buckets = list(_take_tensors(sources, buffer_size))
    flat_buckets = [_flatten_dense_tensors(bucket) for bucket in buckets]
    for index in device_indices[1:]:
        copies = {}
        for bucket, flat in zip(buckets, flat_buckets, strict=True):
            pieces = _unflatten_dense_tensors(flat.to(index, non_blocking=True), bucket)
            for source, piece in zip(bucket, pieces, strict=True):
                copies[id(source)] = piece.data  # with a version counter of its own
        results.append([copies[id(source)] for source in sources])
    return results


def _scatter(
    tensor: Tensor,
    device_indices: Sequence[int],
    chunk_sizes: Sequence[int] | None,
    dim: int,
    streams: Streams,
) -> list[Tensor]:
    _check(len(device_indices) > 0, "Expected at least one device to scatter to")
    if chunk_sizes is None:
        chunks = tensor.chunk(len(device_indices), dim)
    else:
        _check(
            len(chunk_sizes) == len(device_indices),
            "Expected devices and chunk_sizes to be of same length, but got len(devices) = "
            f"{len(device_indices)} and len(chunk_sizes) = {len(chunk_sizes)}",
        )
        chunks = tensor.split_with_sizes(chunk_sizes, dim)
    results = []
    for position, chunk in enumerate(chunks):
        with _stream_context(streams, position):
            results.append(chunk.to(device_indices[position], non_blocking=True))
    return results


def _scatter_out(
    tensor: Tensor, outputs: Sequence[Tensor], dim: int, streams: Streams
) -> list[Tensor]:
    _check(len(outputs) > 0, "Expected at least one output tensor to scatter to")
    _check_on_accelerator(outputs, "output")
    length = _check_sizes(outputs, tensor.shape, dim, "output")
    _check(
        length == tensor.size(dim),
        f"Total size for output tensors along scatter dim {dim} does not match that of the source "
        f"tensor. Expected {tensor.size(dim)}, but got {length}",
    )
    chunks = tensor.split_with_sizes([output.size(dim) for output in outputs], dim)
    for position, chunk in enumerate(chunks):
        with _stream_context(streams, position):
            outputs[position].copy_(chunk, non_blocking=True)
    return list(outputs)


def _gathered_shape(tensors: Sequence[Tensor], dim: int) -> list[int]:
    _check(len(tensors) > 0, "Expected at least one tensor to gather from")
    _check_on_accelerator(tensors, "input")
    shape = list(tensors[0].shape)
    shape[dim] = _check_sizes(tensors, shape, dim, "input")
    return shape


def _gather_out(tensors: Sequence[Tensor], output: Tensor, dim: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    _check(
        list(output.shape) == shape,
        f"Expected out tensor to have shape {shape}, but got {list(output.shape)}",
    )
    start = 0
    for tensor in tensors:
        output.narrow(dim, start, tensor.size(dim)).copy_(tensor, non_blocking=not output.is_cpu)
        start += tensor.size(dim)
    return output


def _is_only_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _gather(tensors: Sequence[Tensor], dim: int, device_index: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    memory_format = torch.contiguous_format
    if all(map(_is_only_channels_last, tensors)):
        memory_format = torch.channels_last
    device = torch.device("cpu" if device_index == _CPU_INDEX else device_index)
    output = torch.empty(shape, dtype=tensors[0].dtype, device=device, memory_format=memory_format)
    return _gather_out(tensors, output, dim)


# By their names in torch._C.
PRIMITIVES: dict[str, Any] = {
    "_broadcast": _broadcast,
    "_broadcast_out": _broadcast_out,
    "_broadcast_coalesced": _broadcast_coalesced,
    "_scatter": _scatter,
    "_scatter_out": _scatter_out,
    "_gather": _gather,
    "_gather_out": _gather_out,
}


def stock_data_parallel() -> contextlib.AbstractContextManager[object]:
    """Let torch's own ``nn.DataParallel`` run on ``virt`` devices, inside the block."""
    return mock.patch.multiple(torch._C, create=True, **PRIMITIVES)
