"""Proxies for ``torch.cuda.FloatTensor`` and its like, whose constructors cannot be patched."""

import operator
import sys
from collections.abc import Iterator
from types import ModuleType

import torch

from pydevsync._patches import Handler, Patch, PatchContext, replaced

FEATURE = "the repair of the old tensor types"
_SPARSE_PREFIXES = ("BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_PREFIXES_BY_MODULE = {
    "torch.cuda": (*_SPARSE_PREFIXES, "Bool"),
    "torch.cuda.sparse": _SPARSE_PREFIXES,
}


class _CudaTypeProxy(type):
    """The metaclass of the proxies. A call of one goes to ``construct(original, ...)``.

    In all else a proxy answers as torch's type does, so a tensor on the CPU is no instance of it.
    """

    original: type
    construct: Handler

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls.construct(cls.original, *args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(cls.original, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or cls.original == other

    def __hash__(cls) -> int:
        return hash(cls.original)


def _replaced_by_proxy(module: ModuleType, name: str, construct: Handler) -> PatchContext:
    attributes = {
        "original": getattr(module, name),
        "construct": construct,
        "__module__": module.__name__,
        "__qualname__": name,
    }
    # Tensor.type reads a class's name from C, where that of torch's own includes the module.
    proxy = _CudaTypeProxy(f"{module.__name__}.{name}", (), attributes)
    return replaced(module, name, proxy)


def patches(construct: Handler) -> Iterator[Patch]:
    """Yield the patches that turn a call of each CUDA type into ``construct(type, ...)``."""
    for module_name, prefixes in _PREFIXES_BY_MODULE.items():
        for prefix in prefixes:
            yield Patch(
                owner=module_name,
                name=f"{prefix}Tensor",
                reason="No function mode sees the constructor, which needs a GPU.",
                feature=FEATURE,
                value=construct,
                method=_replaced_by_proxy,
                optional=True,
            )


def as_cuda_type(tensor_type: object) -> type | None:
    """Return torch's own CUDA type for itself, its name or its proxy, and otherwise None."""
    if isinstance(tensor_type, str) and tensor_type.startswith("torch.cuda."):
        tensor_type = operator.attrgetter(tensor_type.removeprefix("torch."))(torch)
    # Under virtual GPUs, the proxy of install() stands for another proxy.
    while isinstance(tensor_type, _CudaTypeProxy):
        tensor_type = tensor_type.original
    if isinstance(tensor_type, type) and getattr(tensor_type, "is_cuda", False) is True:
        return tensor_type
    return None


def cpu_type(cuda_type: object) -> type:
    """Return ``torch.FloatTensor`` for ``torch.cuda.FloatTensor``, and so on."""
    original = as_cuda_type(cuda_type)
    assert original is not None
    cpu_module = sys.modules[original.__module__.replace(".cuda", "")]
    return getattr(cpu_module, original.__name__)
