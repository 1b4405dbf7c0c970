"""Counts a step's labels before the model's body runs, so that a fused head can skip the rest.

Counting at the loss would make the host wait for the whole body. But the model moves, shifts and
reshapes its labels on the way there. None of that adds a label, so the early count is an upper
bound for each tensor that is made from them in those ways alone. For any other it is not used.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory, takes_pinned_memory

_IGNORE_INDEX = -100  # in every model of transformers
_KEEP_EACH_LABEL_ONCE = frozenset(
    [Tensor.to, Tensor.contiguous, Tensor.clone, Tensor.view, Tensor.reshape, Tensor.flatten]
)


def _adds_no_label(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if func is Tensor.__getitem__:
        parts = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(part is ... or isinstance(part, slice) for part in parts)
    if func is F.pad:
        return kwargs.get("mode") == "constant" and kwargs.get("value") == _IGNORE_INDEX
    return func in _KEEP_EACH_LABEL_ONCE


class LabelCount:
    """The number of labels that are not ignored, on its way to the host."""

    def __init__(self, labels: Tensor) -> None:
        self._count = (labels != _IGNORE_INDEX).sum()
        self._arrived: torch.Event | None = None
        if not labels.is_cpu:
            pinned = torch.empty_like(self._count, device="cpu", pin_memory=True)
            self._count = pinned.copy_(self._count, non_blocking=True)
            self._arrived = torch.accelerator.current_stream(labels.device.index).record_event()
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._add(labels)

    def _add(self, labels: Tensor) -> None:
        self._versions[id(labels)] = labels, _torch_private.version_of(labels)

    def _covers(self, value: object) -> bool:
        if id(value) not in self._versions:
            return False
        labels, version = self._versions[id(value)]
        return _torch_private.version_of(labels) == version

    def follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Note the result of a torch function, if the count still holds for it."""
        if not (args and self._covers(args[0]) and _adds_no_label(func, args, kwargs)):
            return
        if result.dtype == torch.int64:
            self._add(result)

    def bound_for(self, target: Tensor, ignore_index: int) -> Tensor | None:
        """Return at least the number of labels in ``target``, on the CPU, or None if not known."""
        if ignore_index != _IGNORE_INDEX or not self._covers(target):
            return None
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._count


def start_count(labels: object, skip_ignored: bool | None) -> LabelCount | None:
    """Begin to count the labels, if that is wanted and possible. By default it makes no wait."""
    if skip_ignored is False or _torch_private.is_traced() or not isinstance(labels, Tensor):
        return None
    if not memory.is_dense(labels) or labels.dtype != torch.int64 or labels.is_inference():
        return None
    if labels.is_cpu or (skip_ignored and takes_pinned_memory(labels.device)):
        return LabelCount(labels)
    return None
