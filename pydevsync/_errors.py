"""The package's exceptions, and how its messages name a tensor."""

import torch


class BackendUnavailable(RuntimeError):
    """Native kernels that should have run cannot, and ``PYDEVSYNC_STRICT=1`` forbids going on."""

    __module__ = "pydevsync"


class DeviceMismatch(RuntimeError):
    """Operands are on devices that cannot be brought together safely."""

    __module__ = "pydevsync"


class DeviceWarning(UserWarning, RuntimeWarning):
    """The class of all the package's warnings. A filter for either of its bases also takes it."""

    __module__ = "pydevsync"


class DeviceFutureWarning(DeviceWarning, FutureWarning):
    """Stands where torch gives a ``FutureWarning``, so that a filter for either class takes it."""


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without ``torch.``, such as ``float32``."""
    return str(dtype).removeprefix("torch.")


def describe(value: object) -> str:
    """Return how a message names a value, such as ``float32 (4, 7) on cuda:1`` or ``a list``."""
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else tuple(value.shape)
        return f"{dtype_name(value.dtype)} {shape} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"
