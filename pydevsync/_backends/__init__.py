"""Chooses the back end for each device, at its first use."""

import warnings

import torch

from pydevsync import _settings
from pydevsync._backends import loading
from pydevsync._backends.interface import Backend
from pydevsync._backends.reference import REFERENCE
from pydevsync._errors import BackendUnavailable, DeviceWarning

CPU = torch.device("cpu")

_chosen: dict[torch.device, Backend] = {}
_host_memory_types = {"cpu"}
_warned: set[str] = set()


def share_host_memory(device_type: str) -> None:
    """Declare that the CPU kernels can run on tensors of this device type."""
    _host_memory_types.add(device_type)


def takes_pinned_memory(device: torch.device) -> bool:
    """Whether an accelerator copies to and from pinned memory in stream order."""
    return device.type in ("cuda", "xpu") or device.type in _host_memory_types


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def backend_for(device: torch.device) -> Backend:
    """Native kernels where there are any, else plain torch. An accelerator must have its index."""
    return _chosen.get(device) or _chosen.setdefault(device, _choose(device))


def load_backend(device: torch.device) -> Backend:
    """The back end that ``device`` should have. Raises BackendUnavailable with the reason alone."""
    choice = _settings.kernels()
    if choice != "reference" and device.type in _host_memory_types:
        return loading.load_cpu(choice)
    if choice != "reference" and device.type == "cuda":
        return loading.load_cuda(device)
    return REFERENCE


def _choose(device: torch.device) -> Backend:
    try:
        return load_backend(device)
    except BackendUnavailable as error:
        reason = str(error)
    problem = f"pydevsync: the native kernels cannot run on {device}: {reason}."
    if _settings.strict():
        raise BackendUnavailable(
            f"{problem} Nothing was computed, because PYDEVSYNC_STRICT=1 forbids falling back to "
            "plain torch."
        )
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(
            f"{problem} Plain torch is used instead, which is slower. To choose that without this "
            "warning, set PYDEVSYNC_KERNELS=reference.",
            DeviceWarning,
            stacklevel=2,
        )
    return REFERENCE
