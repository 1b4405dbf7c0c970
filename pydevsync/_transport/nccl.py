"""Hands large broadcasts, gathers and sums to NCCL, through ``torch.cuda.nccl``.

torch makes and keeps a communicator for each order of devices, so they are sorted if possible.
NCCL runs on the current streams. Every function here takes tensors without gaps.
"""

import itertools
import os
import threading
from collections.abc import Sequence

import torch
import torch.cuda.nccl
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.cuda import CudaBackend
from pydevsync._backends.interface import Tensors
from pydevsync._transport import health
from pydevsync._transport.links import byte_view, flat_view

# A smaller tensor is not worth NCCL's launches.
LARGE_BYTES = 1 << 20

# Two calls at once on communicators that share a device can hang, and torch does not guard them.
_lock = threading.Lock()


def _renew_lock() -> None:
    """Give a forked child a lock of its own, since a thread that it lacks may hold the old one."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def serves(devices: Sequence[torch.device], size: int) -> bool:
    """Return whether NCCL is to take ``size`` bytes on each of these devices."""
    if size <= LARGE_BYTES or len(devices) < 2:
        return False
    if len(set(devices)) < len(devices):
        return False
    if any(device.type != devices[0].type for device in devices):
        return False
    backend = backend_for(devices[0])
    if not (isinstance(backend, CudaBackend) and backend.has_nccl()):
        return False
    return all(itertools.starmap(health.is_direct, itertools.permutations(devices, 2)))


def _sort_by_device(tensors: Tensors) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: tensor.device.index)


def broadcast(targets: Tensors, source: Tensor) -> None:
    """Copy a tensor to targets with the same strides, which are each on a device of their own."""
    # torch ignores ``root``, and sends from the first tensor (pytorch/pytorch#179908).
    tensors = list(map(byte_view, [source, *_sort_by_device(targets)]))
    with _lock:
        torch.cuda.nccl.broadcast(tensors)


def all_gather(outputs: Tensors, pieces: Tensors) -> None:
    """Fill the output on each piece's device with all the pieces, in the order of their devices."""
    input_bytes = list(map(byte_view, _sort_by_device(pieces)))
    output_bytes = list(map(byte_view, _sort_by_device(outputs)))
    with _lock:
        torch.cuda.nccl.all_gather(input_bytes, output_bytes)


def serves_sum(outputs: Tensors, inputs: Tensors, op: str) -> bool:
    """Return whether NCCL is to take this reduction.

    It gets only sums and means in float32 or float64. NCCL adds 16-bit values in 16 bits, and has
    its own idea of a maximum with NaN.
    """
    if op not in ("sum", "mean") or inputs[0].dtype not in (torch.float32, torch.float64):
        return False
    devices = memory.devices(inputs)
    output_devices = memory.devices(outputs)
    if len(output_devices) == 1:
        if output_devices[0] not in devices:
            devices = [*devices, *output_devices]
    elif output_devices != devices:
        return False
    return serves(devices, inputs[0].nbytes)


def sum_into(outputs: Tensors, inputs: Tensors, op: str) -> None:
    """Write the sum or the mean to one output on any device, or to one on each input's device."""
    flat_inputs = list(map(flat_view, inputs))
    flat_outputs = _sort_by_device(list(map(flat_view, outputs)))
    first_output = flat_outputs[0]
    if first_output.device not in memory.devices(flat_inputs):
        # Every device of the communicator needs an input. Adding -0.0 changes nothing, even -0.0.
        flat_inputs.append(first_output.fill_(-0.0))
    flat_inputs = _sort_by_device(flat_inputs)
    with _lock:
        if len(flat_outputs) > 1:
            torch.cuda.nccl.all_reduce(flat_inputs, flat_outputs)
        else:
            root = memory.devices(flat_inputs).index(first_output.device)
            torch.cuda.nccl.reduce(flat_inputs, first_output, root)
    if op == "mean":
        for output in flat_outputs:
            output.div_(len(inputs))
