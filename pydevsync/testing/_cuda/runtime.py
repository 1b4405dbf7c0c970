"""The virtual GPUs' count, properties and current device, and their start."""

import ctypes
import dataclasses
import functools
import types
import uuid
from typing import Any

import torch

from pydevsync.testing import _library, _machine
from pydevsync.testing._cuda.report import report_at_exit

_NVTX_FUNCTIONS = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """The properties of a virtual GPU, which are an A100's but for the name and the memory."""

    uuid: uuid.UUID
    pci_bus_id: int
    total_memory: int
    name: str = "Virtual GPU"
    gcnArchName: str = "Virtual GPU"
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936
    L2_cache_size: int = 40 << 20
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    pci_device_id: int = 0
    pci_domain_id: int = 0
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def library() -> ctypes.CDLL:
    return _library.load("cuda")


class _Driver:
    """Decides which devices are visible, and starts them.

    Like CUDA's driver, it reads CUDA_VISIBLE_DEVICES until it is started, and then no more.
    """

    def __init__(self, count: int, bytes_each: int) -> None:
        self._count = count
        self._bytes_each = bytes_each
        self._started = False
        self._visible = list(range(count))
        library().pds_set_device_count(count)

    def _read_visible_devices(self) -> list[int]:
        """Return the indices in CUDA_VISIBLE_DEVICES, up to the first that names no device."""
        visible = []
        for index in torch.cuda._parse_visible_devices():
            if not isinstance(index, int) or not 0 <= index < self._count:
                break
            visible.append(index)
        return visible

    def device_count(self) -> int:
        if not self._started:
            self._visible = self._read_visible_devices()
            library().pds_set_device_count(len(self._visible))
        return len(self._visible)

    def start(self) -> None:
        if not self.device_count():
            raise RuntimeError("No CUDA GPUs are available")
        if self._started:
            return
        self._started = True
        library().pds_refuse_later_forks()
        generators: Any = tuple(
            torch.Generator(torch.device("cuda", index)) for index in range(len(self._visible))
        )
        torch.cuda.default_generators = generators
        for generator in generators:
            generator.seed()
            library().pds_set_default_generator(ctypes.c_void_p(generator._cdata))
        report_at_exit(len(self._visible))
        _machine.drain_autograd_at_exit("cuda")

    def properties(self, index: int) -> DeviceProperties:
        serial_number = self._visible[index] + 1
        return DeviceProperties(
            uuid=uuid.UUID(int=serial_number),
            pci_bus_id=serial_number,
            total_memory=self._bytes_each,
        )


def current_device() -> int:
    return torch._C._accelerator_getDeviceIndex()


def _set_device(index: int) -> None:
    torch._C._accelerator_setDeviceIndex(index)


def _exchange_device(index: int) -> int:
    """Make a device current, and return the one that was. A negative index changes nothing."""
    if index < 0:
        return -1
    previous = current_device()
    _set_device(index)
    return previous


def _can_access_peer(index: int, peer: int) -> bool:
    return index != peer and library().pds_can_access_peer(index, peer)


def _synchronize() -> None:
    torch._C._accelerator_synchronizeDevice(current_device())


def provide(count: int, bytes_each: int) -> None:
    """Make torch believe that it is built for CUDA 12.8, and has ``count`` GPUs."""
    driver = _Driver(count, bytes_each)
    # torch.compile refuses one object under two names, so each name gets a function of its own.
    vars(torch._C).update(
        _has_cuda=True,
        _cuda_init=driver.start,
        _cuda_getDeviceCount=driver.device_count,
        _cuda_isInBadFork=lambda: library().pds_forked(),
        _cuda_getDevice=current_device,
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=functools.partial(_exchange_device),
        _cuda_canDeviceAccessPeer=_can_access_peer,
        _cuda_hasPrimaryContext=lambda index: torch.cuda.is_initialized(),
        _cuda_synchronize=_synchronize,
        _cuda_getArchFlags=lambda: "sm_80",
        _cuda_getCompiledVersion=lambda: 12080,
        _cuda_sleep=lambda cycles: None,
        _cuda_ipc_collect=lambda: None,
        _cuda_clearCublasWorkspaces=lambda: None,
    )
    vars(torch.cuda).update(
        _is_in_bad_fork=torch._C._cuda_isInBadFork,  # type: ignore[attr-defined]
        _exchange_device=torch._C._cuda_exchangeDevice,
        _maybe_exchange_device=torch._C._cuda_maybeExchangeDevice,
        _device_count_nvml=lambda: -1,  # so that the real driver is not asked
        _get_device_properties=driver.properties,
        _CudaDeviceProperties=DeviceProperties,
    )
    torch.version.cuda = "12.8"
    # Otherwise each recurrent layer warns that this build lacks cuDNN.
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    idle_nvtx = {name: lambda *args: 0 for name in _NVTX_FUNCTIONS}
    vars(torch.cuda.nvtx)["_nvtx"] = types.SimpleNamespace(**idle_nvtx)
