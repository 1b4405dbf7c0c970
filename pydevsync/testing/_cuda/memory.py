"""The virtual GPUs' memory statistics and limits."""

import collections
import ctypes
import enum
import types

import torch

from pydevsync._import_hook import AfterImport
from pydevsync.testing._cuda.runtime import library


class _CudaError(enum.IntEnum):
    """The one status that our stand-in for the CUDA runtime returns."""

    success = 0


def _memory_stats(index: int) -> dict[str, object]:
    return torch._C._accelerator_getDeviceStats(index)


def _set_memory_fraction(fraction: float, index: int) -> None:
    _check_index(index)
    library().pds_set_memory_fraction(index, ctypes.c_double(fraction))


def _memory_fraction(index: int) -> float:
    _check_index(index)
    return library().pds_memory_fraction(index)


def _check_index(index: int) -> None:
    if not 0 <= index < torch.cuda.device_count():
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")


def _skip_warm_up(modeling_utils: types.ModuleType) -> None:
    """Stop transformers from warming the allocator's cache.

    There is no cache, and below 1.2 GiB it would ask for a negative size.
    """
    vars(modeling_utils)["caching_allocator_warmup"] = lambda *args, **kwargs: None


def provide(bytes_each: int) -> None:
    """Give each device its capacity, and answer ``torch.cuda`` from the generic statistics."""
    library().pds_set_capacity(ctypes.c_int64(bytes_each))
    native = torch._C
    vars(native).update(
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=lambda index: native._accelerator_resetPeakStats(index),
        _cuda_resetAccumulatedMemoryStats=(
            lambda index: native._accelerator_resetAccumulatedStats(index)
        ),
        _cuda_setMemoryFraction=_set_memory_fraction,
        _cuda_getMemoryFraction=_memory_fraction,
        _cuda_getAllocatorBackend=lambda: "native",
        # Nothing is cached, on a device or on the host.
        _cuda_emptyCache=lambda: None,
        _host_emptyCache=lambda: None,
        _accelerator_emptyHostCache=lambda: None,
        _cuda_hostMemoryStats=lambda: collections.OrderedDict(),
        _cuda_resetPeakHostMemoryStats=lambda: None,
        _cuda_resetAccumulatedHostMemoryStats=lambda: None,
    )
    vars(torch.cuda)["_cudart"] = types.SimpleNamespace(
        cudaError=_CudaError,
        cudaMemGetInfo=lambda index: native._accelerator_getMemoryInfo(index),
        cudaProfilerStart=lambda: _CudaError.success,
        cudaProfilerStop=lambda: _CudaError.success,
    )
    AfterImport("transformers.modeling_utils", _skip_warm_up)
