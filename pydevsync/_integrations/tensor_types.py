"""Stand-ins for ``torch.cuda.FloatTensor`` and its kind, whose constructors are out of reach."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pydevsync import _torch_private
from pydevsync._patches import Handler, Patch, replaced


class _CudaTensorType(type):
    """It answers as torch's type does, so a tensor on the CPU is no instance of it."""

    original: Any
    construct: Handler

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.construct(cls.original, *args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(cls.original, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or cls.original == other

    def __hash__(cls) -> int:
        return hash(cls.original)


def patches(construct: Handler) -> Iterator[Patch]:
    """Yield the patches that turn a call of each CUDA type into ``construct(type, ...)``."""
    if not _torch_private.supports(_torch_private.Feature.LEGACY_TYPES):
        return
    for tensor_type in _torch_private.legacy_tensor_types():
        if not tensor_type.is_cuda:
            continue
        module = tensor_type.__module__
        name = tensor_type.__name__
        attributes = {
            "original": getattr(sys.modules[module], name),
            "construct": construct,
            "__module__": module,
            "__qualname__": name,
        }
        # Tensor.type reads a class's name from C, where that of torch's own includes the module.
        yield replaced(
            sys.modules[module], name, _CudaTensorType(f"{module}.{name}", (), attributes)
        )


def as_cuda_type(tensor_type: Any) -> Any:
    """Return torch's own CUDA type for itself, its name or its stand-in, and otherwise None."""
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        tensor_type = operator.attrgetter(tensor_type.removeprefix("torch."))(torch)
    while isinstance(tensor_type, _CudaTensorType):
        tensor_type = tensor_type.original
    if isinstance(tensor_type, type) and getattr(tensor_type, "is_cuda", False) is True:
        return tensor_type
    return None


def cpu_type(cuda_type: Any) -> Any:
    """Return ``torch.FloatTensor`` for ``torch.cuda.FloatTensor``, and so on."""
    own = as_cuda_type(cuda_type)
    return getattr(sys.modules[own.__module__.replace(".cuda", "")], own.__name__)
