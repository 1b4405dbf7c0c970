"""Divides a model into the parts that a map names, none of which is split between devices."""

import collections
import dataclasses
from collections.abc import Iterator

from torch import Tensor, nn

from pydevsync import _torch_private

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclasses.dataclass(frozen=True)
class Part:
    """One key of the map: a module, or a tensor that belongs to a module which is split.

    Attributes:
        is_table: Whether it has only buffers and is no layer of a stack, as rotary tables are.
    """

    name: str
    value: nn.Module | Tensor
    is_table: bool = False

    def tensors(self) -> list[Tensor]:
        if isinstance(self.value, Tensor):
            return [self.value]
        return [*self.value.parameters(), *self.value.buffers()]


def _entries(module: nn.Module, kind: str) -> dict[str, object]:
    """Return a module's children, parameters or buffers, also those that it has twice."""
    return {name: value for name, value in getattr(module, kind).items() if value is not None}


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_tensors(module: nn.Module) -> bool:
    return _has_parameters(module) or next(module.buffers(), None) is not None


def _layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the children with parameters, if the module is a list."""
    return list(filter(_has_parameters, module.children())) if isinstance(module, _LISTS) else []


def _repeated_classes(module: nn.Module) -> set[type]:
    counts = collections.Counter(map(type, _layers_of(module)))
    return {cls for cls, count in counts.items() if count > 1}


def _is_stage(module: nn.Module) -> bool:
    """Whether a module is only a sequence of blocks, as a stage of a ResNet is."""
    repeated = _repeated_classes(module)
    return any(type(layer) in repeated and any(layer.children()) for layer in _layers_of(module))


class _Division:
    def __init__(self, model: nn.Module) -> None:
        self._declared: set[str] = set()
        for module in model.modules():
            self._declared.update(getattr(module, "_no_split_modules", None) or ())

    def _is_declared(self, module: nn.Module) -> bool:
        return type(module).__name__ in self._declared

    def _is_whole(self, module: nn.Module, *, is_repeated: bool, in_stage: bool) -> bool:
        if self._is_declared(module):
            return True
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return False
        if is_repeated and in_stage:
            return True
        if any(map(self._is_declared, module.modules())):
            return False
        if is_repeated:
            return not _is_stage(module)
        return all(len(_layers_of(inner)) < 2 for inner in module.modules())

    def parts_in(self, module: nn.Module, prefix: str, *, in_stage: bool = False) -> Iterator[Part]:
        for kind in (_torch_private.MODULE_PARAMETERS, _torch_private.MODULE_BUFFERS):
            for name, tensor in _entries(module, kind).items():
                assert isinstance(tensor, Tensor)
                yield Part(prefix + name, tensor)
        repeated = _repeated_classes(module)
        for name, child in _entries(module, _torch_private.MODULE_CHILDREN).items():
            assert isinstance(child, nn.Module)
            if not _has_tensors(child):
                continue
            is_repeated = type(child) in repeated
            if self._is_whole(child, is_repeated=is_repeated, in_stage=in_stage):
                is_table = not _has_parameters(child) and not isinstance(module, _LISTS)
                yield Part(prefix + name, child, is_table)
            else:
                yield from self.parts_in(
                    child, f"{prefix}{name}.", in_stage=in_stage or is_repeated
                )


def parts_of(model: nn.Module) -> list[Part]:
    """Return the parts, which together hold every parameter and buffer.

    A block is a module that transformers lists in ``_no_split_modules``, or one of several of its
    class in a list. Any other module is split only if there is a list of layers in it.
    """
    parts = list(_Division(model).parts_in(model, ""))
    if all(isinstance(part.value, Tensor) for part in parts):
        return [Part("", model)]
    return parts
