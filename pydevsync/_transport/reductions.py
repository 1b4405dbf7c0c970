"""Reductions whose terms and outputs are on any devices.

Each element is combined once, on one device, and then copied; so all outputs have the same bits.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.cuda import CudaBackend
from pydevsync._backends.interface import Tensors
from pydevsync._transport import health
from pydevsync._transport.copies import batches, pick, spread
from pydevsync._transport.links import refuse_capture

# A tensor up to this size is reduced on one device. For a larger one bandwidth matters more than
# the number of calls.
_LARGE_BYTES = 1 << 20
# The most of each term that another device holds at a time.
_PIECE_BYTES = 16 << 20


def _at_first_output(outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
    home, fetched = outputs[0][0].device, []
    for row in terms:
        fetched.append(
            row
            if row[0].device == home
            else memory.empty_like(outputs[0], memory.devices(outputs[0]), None)
        )
        if fetched[-1] is not row:
            spread([fetched[-1]], row)
    backend_for(home).reduce_many(outputs[:1], fetched, op)
    spread(outputs[1:], outputs[0])


def _reduce_small(outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
    home = outputs[0][0].device
    backend, devices = backend_for(home), [row[0].device for row in (*outputs, *terms)]
    if (
        isinstance(backend, CudaBackend)
        and len(devices) <= backend.max_arrays
        and min(memory.codes(outputs[0])) >= 0
        and health.kernels_reach(home, devices)
    ):
        backend.reduce_many(outputs, terms, op)
    else:
        _at_first_output(outputs, terms, op)


def _nccl_for(outputs: Tensors, terms: Tensors, op: str) -> CudaBackend | None:
    """NCCL adds 16-bit values in 16 bits, and has its own idea of a maximum with NaN."""
    devices, wanted = memory.devices(terms), memory.devices(outputs)
    backend = backend_for(devices[0])
    fits = (
        op in ("sum", "mean")
        and terms[0].dtype in (torch.float32, torch.float64)
        and len(set(devices)) == len(devices) > 1
        and len({device.type for device in devices}) == 1
        and (wanted == devices or (len(wanted) == 1 and wanted[0] in devices))
    )
    if fits and isinstance(backend, CudaBackend):
        healthy = all(itertools.starmap(health.is_direct, itertools.permutations(devices, 2)))
        return backend if healthy and backend.nccl_takes(terms) else None
    return None


def _reduce_large(outputs: Tensors, terms: Tensors, op: str) -> None:
    """One tensor. Without NCCL the outputs' devices take turns to own a piece of it."""
    order = memory.order_of(outputs[0])
    outputs = [tensor.permute(order).view(-1) for tensor in outputs]
    terms = [tensor.permute(order).contiguous().view(-1) for tensor in terms]
    if backend := _nccl_for(outputs, terms, op):
        backend.nccl_sum(outputs, terms)
        for output in outputs if op == "mean" else ():
            output.div_(len(terms))
        return
    length = min(-(-len(terms[0]) // len(outputs)), _PIECE_BYTES // terms[0].itemsize)
    for turn, start in enumerate(range(0, len(terms[0]), length)):
        owner = turn % len(outputs)
        pieces: list[list[list[Tensor]]] = [
            [[tensor[start : start + length]] for tensor in tensors]
            for tensors in ([*outputs[owner:], *outputs[:owner]], terms)
        ]
        _at_first_output(pieces[0], pieces[1], op)


def reduce_all(outputs: Sequence[Tensors], terms: Sequence[Tensors], op: str) -> None:
    """``Backend.reduce_many`` with each list on a device of its own. The outputs have no gaps."""
    home = outputs[0][0].device
    if all(row[0].device == home for row in (*outputs, *terms)):
        return backend_for(home).reduce_many(outputs, terms, op)
    refuse_capture()
    sizes = memory.sizes_in_bytes(outputs[0])
    if small := [index for index, size in enumerate(sizes) if size <= _LARGE_BYTES]:
        rows = [pick(row, small) for row in (*outputs, *terms)]
        for batch in batches(pick(sizes, small), _PIECE_BYTES):
            part = [pick(row, batch) for row in rows]
            _reduce_small(part[: len(outputs)], part[len(outputs) :], op)
    for index, size in enumerate(sizes):
        if size > _LARGE_BYTES:
            _reduce_large([row[index] for row in outputs], [row[index] for row in terms], op)
