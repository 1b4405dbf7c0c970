"""The collectives of ``torch.cuda.nccl``, which work among the virtual GPUs of one process.

torch also passes each of them streams and communicators, which they do not need.
"""

import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

_VERSION = (2 << 32) | (27 << 16) | 5  # 2.27.5, as torch packs it
# The operators, in the order of ncclRedOp_t.
_OPERATORS = (torch.add, torch.mul, torch.maximum, torch.minimum)


def _combine(inputs: Collection[Tensor], op: int) -> Tensor:
    """Return the reduction of the inputs, flat, on the device of the first."""
    device = next(iter(inputs)).device
    flat_inputs = [tensor.detach().to(device).flatten() for tensor in inputs]
    return functools.reduce(_OPERATORS[op], flat_inputs)


def _write(outputs: Collection[Tensor], values: Sequence[Tensor]) -> None:
    for output, value in zip(outputs, values, strict=True):
        output.detach().view(-1).copy_(value)


def _reduce(inputs: Sequence[Tensor], output: Tensor, root: int, op: int, *unused: object) -> None:
    _write([output], [_combine(inputs, op)])


def _all_reduce(
    inputs: Collection[Tensor], outputs: Collection[Tensor], op: int, *unused: object
) -> None:
    _write(outputs, [_combine(inputs, op)] * len(outputs))


def _reduce_scatter(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: int, *unused: object
) -> None:
    _write(outputs, _combine(inputs, op).chunk(len(outputs)))


def _broadcast(inputs: Sequence[Tensor], root: int, *unused: object) -> None:
    _write(inputs, [inputs[root].detach().flatten()] * len(inputs))


def _all_gather(inputs: Sequence[Tensor], outputs: Sequence[Tensor], *unused: object) -> None:
    gathered = torch.cat([tensor.detach().to(outputs[0].device).flatten() for tensor in inputs])
    _write(outputs, [gathered] * len(outputs))


def provide() -> None:
    vars(torch._C).update(
        _nccl_version=lambda: _VERSION,
        _nccl_version_suffix=lambda: b"",
        _nccl_reduce=_reduce,
        _nccl_all_reduce=_all_reduce,
        _nccl_reduce_scatter=_reduce_scatter,
        _nccl_broadcast=_broadcast,
        _nccl_all_gather=_all_gather,
    )
