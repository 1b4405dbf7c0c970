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
from pydevsync._transport.links import bytes_of, flat

# A smaller tensor is not worth NCCL's launches.
LARGE_BYTES = 1 << 20

# Two calls at once on communicators that share a device can hang, and torch does not guard them.
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def serves(devices: Sequence[torch.device], size: int) -> bool:
    """Return whether NCCL is to take ``size`` bytes on each of these devices."""
    if size <= LARGE_BYTES or len(devices) < 2 or len(set(devices)) < len(devices):
        return False
    if any(device.type != devices[0].type for device in devices):
        return False
    backend = backend_for(devices[0])
    if not (isinstance(backend, CudaBackend) and backend.has_nccl()):
        return False
    return all(itertools.starmap(health.is_direct, itertools.permutations(devices, 2)))


def _by_device(tensors: Tensors) -> list[Tensor]:
    return sorted(tensors, key=lambda tensor: tensor.device.index)


def broadcast(targets: Tensors, source: Tensor) -> None:
    # torch ignores ``root``, and sends from the first tensor (pytorch/pytorch#179908).
    tensors = list(map(bytes_of, [source, *_by_device(targets)]))
    with _lock:
        torch.cuda.nccl.broadcast(tensors)


def all_gather(outputs: Tensors, pieces: Tensors) -> None:
    """Fill the output beside each piece with all the pieces, in the order of their devices."""
    inputs = list(map(bytes_of, _by_device(pieces)))
    wholes = list(map(bytes_of, _by_device(outputs)))
    with _lock:
        torch.cuda.nccl.all_gather(inputs, wholes)


def serves_sum(outputs: Tensors, terms: Tensors, op: str) -> bool:
    """NCCL adds 16-bit values in 16 bits, and has its own idea of a maximum with NaN."""
    if op not in ("sum", "mean") or terms[0].dtype not in (torch.float32, torch.float64):
        return False
    devices = memory.devices(terms)
    wanted = memory.devices(outputs)
    if len(wanted) == 1 and wanted[0] not in devices:
        devices = [*devices, *wanted]
    return (len(wanted) == 1 or wanted == devices) and serves(devices, terms[0].nbytes)


def add_up(outputs: Tensors, terms: Tensors, op: str) -> None:
    """Reduce into one output on any device, or into one beside each term."""
    inputs = list(map(flat, terms))
    outputs = _by_device(list(map(flat, outputs)))
    if outputs[0].device not in memory.devices(inputs):
        # Every device of the communicator needs a term. Adding -0.0 changes no number, even -0.0.
        inputs.append(outputs[0].fill_(-0.0))
    inputs = _by_device(inputs)
    with _lock:
        if len(outputs) > 1:
            torch.cuda.nccl.all_reduce(inputs, outputs)
        else:
            root = memory.devices(inputs).index(outputs[0].device)
            torch.cuda.nccl.reduce(inputs, outputs[0], root)
    if op == "mean":
        for output in outputs:
            output.div_(len(terms))
