"""``torch.cuda.FloatTensor`` and its kind, as constructors and as the default type."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pydevsync import _torch_private
from pydevsync._align.missing import copies, devices
from pydevsync._patches import Patch, replaced, wrapped_in_place


def _cpu_type(name: str) -> Any:
    """Return ``torch.FloatTensor`` for ``"torch.cuda.FloatTensor"``, and so on."""
    return operator.attrgetter(name.removeprefix("torch.cuda."))(torch)


class _CudaTensorType(type):
    """The class of a stand-in for one of torch's types, whose own constructor is out of reach.

    It answers as torch's type does, so a tensor on the CPU is no instance of it.
    """

    original: Any
    full_name: str

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not devices.cuda_is_missing():
            if "device" in kwargs:
                kwargs["device"] = devices.existing(kwargs["device"], "cuda")
            return cls.original(*args, **kwargs)
        if devices.stand_in(kwargs.pop("device", None), "cuda") is None:
            devices.announce_cpu()
        tensor = _cpu_type(cls.full_name)(*args, **kwargs)
        # Given a numpy array, the CPU's constructor shares its memory and CUDA's copies it.
        if args and hasattr(args[0], "__array_interface__"):
            tensor = tensor.clone()
        copies.mark(tensor)
        return tensor

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(cls.original, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


def _stand_in_type(module: str, name: str) -> type:
    attributes = {
        "original": getattr(sys.modules[module], name),
        "full_name": f"{module}.{name}",
        "__module__": module,
        "__qualname__": name,
    }
    # Tensor.type reads the name of a class from C, where that of torch's own includes the module.
    return _CudaTensorType(f"{module}.{name}", (), attributes)


def _set_default_tensor_type(set_default: Callable[[Any], None], t: Any) -> None:
    if isinstance(t, str) and t.startswith("torch.cuda."):
        t = operator.attrgetter(t.removeprefix("torch."))(torch)
    if isinstance(t, _CudaTensorType):
        t = t.original
    if getattr(t, "is_cuda", False) is True and devices.cuda_is_missing():
        devices.announce_cpu()
        t = _cpu_type(f"{t.__module__}.{t.__name__}")
    set_default(t)


def patches() -> Iterator[Patch]:
    for tensor_type in _torch_private.legacy_tensor_types():
        if tensor_type.is_cuda:
            module = tensor_type.__module__
            name = tensor_type.__name__
            yield replaced(sys.modules[module], name, _stand_in_type(module, name))
    yield wrapped_in_place(torch, "set_default_tensor_type", _set_default_tensor_type)
