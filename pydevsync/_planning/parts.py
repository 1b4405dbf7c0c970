"""Divides a model into the parts that a map names, none of which is split between devices.

A list is a ``Sequential``, a ``ModuleList`` or a ``ModuleDict``, and its layers are its children
that have parameters. A layer is repeated if its list has several of its class.
"""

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


def _entries(module: nn.Module, registry: str) -> dict[str, object]:
    """Return a module's children, parameters or buffers, also those that it has twice."""
    entries = getattr(module, registry)
    return {name: value for name, value in entries.items() if value is not None}


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_tensors(module: nn.Module) -> bool:
    return _has_parameters(module) or next(module.buffers(), None) is not None


def _layers_of(module: nn.Module) -> list[nn.Module]:
    """Return the children with parameters, if the module is a list."""
    if not isinstance(module, _LISTS):
        return []
    return [child for child in module.children() if _has_parameters(child)]


def _repeated_classes(module: nn.Module) -> set[type]:
    counts = collections.Counter(map(type, _layers_of(module)))
    return {cls for cls, count in counts.items() if count > 1}


def _is_sequence_of_blocks(module: nn.Module) -> bool:
    """Return whether a module is a list that repeats layers with children, as a ResNet's stage."""
    repeated = _repeated_classes(module)
    return any(type(layer) in repeated and any(layer.children()) for layer in _layers_of(module))


class _Divider:
    """Decides which modules of one model stay whole."""

    def __init__(self, model: nn.Module) -> None:
        self._no_split_names: set[str] = set()
        for module in model.modules():
            class_names = getattr(module, "_no_split_modules", None)
            if class_names:
                self._no_split_names.update(class_names)

    def _is_no_split(self, module: nn.Module) -> bool:
        return type(module).__name__ in self._no_split_names

    def _stays_whole(self, module: nn.Module, *, is_repeated: bool, inside_repeated: bool) -> bool:
        """Return whether a module is one part. The first rule that applies decides.

        Args:
            inside_repeated: Whether it lies in a repeated layer that has been split.
        """
        if self._is_no_split(module):
            return True
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            return False  # it has no forward for a hook to wrap
        if is_repeated and inside_repeated:
            return True
        if any(map(self._is_no_split, module.modules())):
            return False
        if is_repeated:
            return not _is_sequence_of_blocks(module)
        return all(len(_layers_of(inner)) < 2 for inner in module.modules())

    def parts_in(
        self, module: nn.Module, prefix: str, *, inside_repeated: bool = False
    ) -> Iterator[Part]:
        """Yield the parts of a module that is split: its own tensors, then its children's parts."""
        for registry in (_torch_private.MODULE_PARAMETERS, _torch_private.MODULE_BUFFERS):
            for name, tensor in _entries(module, registry).items():
                assert isinstance(tensor, Tensor)
                yield Part(prefix + name, tensor)
        repeated = _repeated_classes(module)
        for name, child in _entries(module, _torch_private.MODULE_CHILDREN).items():
            assert isinstance(child, nn.Module)
            if not _has_tensors(child):
                continue
            is_repeated = type(child) in repeated
            if self._stays_whole(child, is_repeated=is_repeated, inside_repeated=inside_repeated):
                is_table = not _has_parameters(child) and not isinstance(module, _LISTS)
                yield Part(prefix + name, child, is_table=is_table)
            else:
                yield from self.parts_in(
                    child, f"{prefix}{name}.", inside_repeated=inside_repeated or is_repeated
                )


def parts_of(model: nn.Module) -> list[Part]:
    """Return the parts, which together hold every parameter and buffer.

    A block is a module that transformers lists in ``_no_split_modules``, or one of several of its
    class in a list. Any other module is split only if there is a list of layers in it.
    """
    parts = list(_Divider(model).parts_in(model, prefix=""))
    if all(isinstance(part.value, Tensor) for part in parts):
        return [Part("", model)]
    return parts
