"""Stand-ins for ``torch.cuda.FloatTensor`` and its kind, whose constructors are out of reach."""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from pydevsync._patches import Change, Handler, Patch, replaced

FEATURE = "the repair of the old tensor types"
_KINDS = ("BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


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


def _replaced_by_stand_in(module: Any, name: str, construct: Handler) -> Change:
    attributes = {
        "original": getattr(module, name),
        "construct": construct,
        "__module__": module.__name__,
        "__qualname__": name,
    }
    # Tensor.type reads a class's name from C, where that of torch's own includes the module.
    return replaced(module, name, _CudaTensorType(f"{module.__name__}.{name}", (), attributes))


def patches(construct: Handler) -> Iterator[Patch]:
    """Yield the patches that turn a call of each CUDA type into ``construct(type, ...)``."""
    for owner, kinds in [("torch.cuda", (*_KINDS, "Bool")), ("torch.cuda.sparse", _KINDS)]:
        for kind in kinds:
            yield Patch(
                owner=owner,
                name=f"{kind}Tensor",
                reason="No function mode sees the constructor, which needs a GPU.",
                feature=FEATURE,
                value=construct,
                method=_replaced_by_stand_in,
                optional=True,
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
