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

Pair = tuple[int, int]
_faults: dict[Pair, str] = {}  # "" for a pair that works
_mapped: dict[Pair, bool] = {}
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _fresh(count: int) -> Tensor:
    """Whole numbers above 0, drawn without touching torch's generators."""
    noise = torch.frombuffer(bytearray(os.urandom(2 * count)), dtype=torch.int16)
    return noise.float() + 32_769


def _delivers(
    source: torch.device, target: torch.device, transfer: Callable[[Tensor, Tensor], object]
) -> bool:
    for count in _PROBE_ELEMENTS:
        data = _fresh(count)
        received = (-data).to(target)
        transfer(received, data.to(source))
        if not torch.equal(received.to(CPU), data):
            return False
    return True


def _probe_copies(source: torch.device, target: torch.device) -> str:
    def by_backend(to: Tensor, data: Tensor) -> None:
        backend_for(source).copy_between([to], [data])

    try:
        works = _delivers(source, target, Tensor.copy_) and _delivers(source, target, by_backend)
    except RuntimeError as error:
        if "peer mapping resources exhausted" not in str(error):
            raise
        return f"{source} cannot map any more peers"
    return "" if works else "a direct copy delivered wrong data"


def fault_of(source: torch.device, target: torch.device) -> str:
    """Why copies between two accelerators go through the host, or "" if they need not."""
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
        if pair in _faults:
            return _faults[pair]
        try:
            fault = _faults[pair] = _probe_copies(source, target)
        except torch.OutOfMemoryError:
            # The way through the host needs no more memory. A later copy tries the probe again.
            return "there is no memory to probe the pair"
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
    """Whether torch's copy can be trusted."""
    if source == target or "cpu" in (source.type, target.type):
        return True
    return source.type == target.type and not fault_of(source, target)


def _probe_kernels(home: torch.device, peer: torch.device) -> bool:
    backend = backend_for(home)
    if not (
        isinstance(backend, CudaBackend)
        and backend.can_map_peers()
        and sum(ok for (index, _), ok in _mapped.items() if index == home.index) < _MAX_PEERS
        and torch.get_device_module(home).can_device_access_peer(home.index, peer.index)
        # These copies are also what makes torch map the memory, in its allocator's own way.
        and is_direct(home, peer)
        and is_direct(peer, home)
    ):
        return False

    def read(to: Tensor, data: Tensor) -> None:
        backend.reduce_many([[to]], [[data]], "sum")

    def write(to: Tensor, data: Tensor) -> None:
        backend.reduce_many([[torch.empty_like(data)], [to]], [[data]], "sum")

    return _delivers(peer, home, read) and _delivers(home, peer, write)


def kernels_reach(home: torch.device, devices: Sequence[torch.device]) -> bool:
    """Whether a kernel on ``home`` may read and write the memory of all these devices."""
    if not (_settings.peer_kernels() and _settings.p2p()):
        return False
    if any(device.type != home.type for device in devices):
        return False
    for peer in set(devices) - {home}:
        if (pair := (home.index, peer.index)) not in _mapped:
            with _lock, _torch_private.unobserved():
                _mapped[pair] = _probe_kernels(home, peer)
        if not _mapped[pair]:
            return False
    return True
