"""Finds the pairs of accelerators between which a direct transfer cannot be trusted.

Some boards report peer access and then deliver zeros or garbage, even through torch's own copy.
So each ordered pair is probed once, with fresh data that is checked on the host.
"""

import os
import threading
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import CPU, backend_for, is_capturing
from pydevsync._backends.cuda import CudaBackend
from pydevsync._errors import DeviceWarning

# Drivers take different routes for different sizes.
_PROBE_ELEMENTS = (4, 16_384, 262_147)
# Without NVSwitch a GPU can map this many others.
_MAX_PEERS = 8

# The indices of two accelerators, in order.
_Pair = tuple[int, int]
# Why copies from the first to the second cannot be direct, or "" if they can.
_faults: dict[_Pair, str] = {}
# Whether kernels on the first can read and write the memory of the second.
_mapped: dict[_Pair, bool] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    """Give a forked child a lock of its own, since a thread that it lacks may hold the old one."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _random_values(count: int) -> Tensor:
    """Return whole numbers above 0, drawn without touching torch's generators."""
    noise = torch.frombuffer(bytearray(os.urandom(2 * count)), dtype=torch.int16)
    return noise.float() + (1 - torch.iinfo(torch.int16).min)


def _delivers(
    source: torch.device, target: torch.device, transfer: Callable[[Tensor, Tensor], object]
) -> bool:
    """Return whether ``transfer(received, sent)`` brings the right values, at every size."""
    for count in _PROBE_ELEMENTS:
        data = _random_values(count)
        received = (-data).to(target)
        transfer(received, data.to(source))
        if not torch.equal(received.to(CPU), data):
            return False
    return True


def _probe_copies(source: torch.device, target: torch.device) -> str:
    """Try torch's copy and our own. Return what is wrong with them, or "" if both work."""

    def our_copy(received: Tensor, sent: Tensor) -> None:
        backend_for(source).copy_between([received], [sent])

    try:
        works = _delivers(source, target, Tensor.copy_) and _delivers(source, target, our_copy)
    except RuntimeError as error:
        if "peer mapping resources exhausted" not in str(error):
            raise
        return f"{source} cannot map any more peers"
    return "" if works else "a direct copy delivered wrong data"


def fault_of(source: torch.device, target: torch.device) -> str:
    """Return why copies between two accelerators go through the host, or "" if they need not.

    A pair is probed at its first use, but not while torch.compile traces or a CUDA graph is being
    captured. Until then it counts as working.
    """
    if _settings.p2p() and torch.compiler.is_compiling():
        return _faults.get((source.index, target.index), "")
    return probed_fault_of(source, target)


def probed_fault_of(source: torch.device, target: torch.device) -> str:
    """Do as :func:`fault_of`, for a caller that torch.compile runs but does not trace."""
    if not _settings.p2p():
        return "PYDEVSYNC_P2P is 0"
    pair = source.index, target.index
    if pair in _faults or is_capturing():
        return _faults.get(pair, "")
    with _lock, _torch_private.unobserved():
        if pair in _faults:  # another thread has just probed it
            return _faults[pair]
        try:
            fault = _probe_copies(source, target)
        except torch.OutOfMemoryError:
            # The way through the host needs no more memory. A later copy tries the probe again.
            return "there is no memory to probe the pair"
        _faults[pair] = fault
    if fault:
        warnings.warn(
            f"pydevsync: copies from {source} to {target} will go through the host, because "
            f"{fault}. torch's own .to() between them is not safe. Check the IOMMU and ACS "
            "settings of the board; `pydevsync selftest` tests every pair.",
            DeviceWarning,
            stacklevel=2,
        )
    return fault


def is_direct(source: torch.device, target: torch.device) -> bool:
    """Return whether torch's own copy from one device to another can be trusted."""
    if source == target or "cpu" in (source.type, target.type):
        return True
    return source.type == target.type and not fault_of(source, target)


def _probe_kernels(device: torch.device, peer: torch.device) -> bool:
    """Return whether a kernel on ``device`` gets the right values to and from a peer's memory."""
    backend = backend_for(device)
    if not (isinstance(backend, CudaBackend) and backend.can_map_peers()):
        return False
    mapped_peers = [
        other
        for (index, other), is_mapped in _mapped.items()
        if is_mapped and index == device.index
    ]
    if len(mapped_peers) >= _MAX_PEERS:
        return False
    if not torch.get_device_module(device).can_device_access_peer(device.index, peer.index):
        return False
    # The copies of these probes are also what makes torch map the memory, in its allocator's way.
    if not (is_direct(device, peer) and is_direct(peer, device)):
        return False

    # A sum of one input is a copy, by a kernel on the device of the first output.
    def read(received: Tensor, sent: Tensor) -> None:
        backend.reduce_many([[received]], [[sent]], "sum")

    def write(received: Tensor, sent: Tensor) -> None:
        backend.reduce_many([[torch.empty_like(sent)], [received]], [[sent]], "sum")

    return _delivers(peer, device, read) and _delivers(device, peer, write)


def kernels_reach(device: torch.device, peers: Sequence[torch.device]) -> bool:
    """Return whether a kernel on ``device`` may read and write the memory of all the peers."""
    if not (_settings.peer_kernels() and _settings.p2p()):
        return False
    if any(peer.type != device.type for peer in peers):
        return False
    for peer in set(peers) - {device}:
        pair = (device.index, peer.index)
        if pair not in _mapped:
            with _lock, _torch_private.unobserved():
                _mapped[pair] = _probe_kernels(device, peer)
        if not _mapped[pair]:
            return False
    return True
