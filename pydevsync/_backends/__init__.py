"""The back ends, which compute the losses, copies and reductions on the tensors of one device.

``backend_for`` chooses one for each device, at its first use. Start with interface.py, which says
what every back end computes. The other files are:

- reference*.py: the back end in plain torch, for any device. It is built on formulas.py and
  token_formulas.py, which state the mathematics, and on slices.py.
- native*.py: what the native back ends share, which is to turn tensors into the tuples of
  arguments.py. They get addresses from memory.py, with the help of layouts.py.
- cpu.py and cuda.py: the calls of the two native modules, which loading.py imports and checks.
- products.py: the matrix products of the fused head.
"""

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
_warned_reasons: set[str] = set()


def share_host_memory(device_type: str) -> None:
    """Declare that the CPU kernels can run on tensors of this device type."""
    _host_memory_types.add(device_type)


def takes_pinned_memory(device: torch.device) -> bool:
    """Return whether an accelerator copies to and from pinned memory in stream order."""
    return device.type in ("cuda", "xpu") or device.type in _host_memory_types


def is_capturing() -> bool:
    """Return whether the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def backend_for(device: torch.device) -> Backend:
    """Return the native back end for a device if there is one, and otherwise the reference.

    An accelerator must be given with its index.
    """
    backend = _chosen.get(device)
    if backend is None:
        # If two threads get here at once, both take the back end that was stored first.
        backend = _chosen.setdefault(device, _load_or_fall_back(device))
    return backend


def load_backend(device: torch.device) -> Backend:
    """Return the back end that ``device`` should have, without falling back to another.

    Raises:
        BackendUnavailable: Its kernels cannot run. The message does not name the device.
    """
    choice = _settings.kernels()
    if choice == "reference":
        return REFERENCE
    if device.type in _host_memory_types:
        return loading.load_cpu(choice)
    if device.type == "cuda":
        return loading.load_cuda(device)
    return REFERENCE


def _load_or_fall_back(device: torch.device) -> Backend:
    """Load a device's back end. If that fails, warn and use the reference, or raise if strict."""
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
    if reason not in _warned_reasons:
        _warned_reasons.add(reason)
        warnings.warn(
            f"{problem} Plain torch is used instead, which is slower. To choose that without this "
            "warning, set PYDEVSYNC_KERNELS=reference.",
            DeviceWarning,
            stacklevel=2,
        )
    return REFERENCE
