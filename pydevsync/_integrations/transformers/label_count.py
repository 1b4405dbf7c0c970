"""Counts a step's labels before the model's body runs, so that a fused head can skip the rest.

Counting at the loss would make the host wait for the whole body. But the model moves, shifts and
reshapes its labels on the way there. None of that adds a label, so the early count is an upper
bound for each tensor that is made from them in those ways alone. For any other it is not used.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.arguments import Args, Kwargs, TorchFunction
from pydevsync._backends import memory, takes_pinned_memory

_IGNORE_INDEX = -100  # in every model of transformers
_KEEP_EACH_LABEL_ONCE = frozenset(
    [Tensor.to, Tensor.contiguous, Tensor.clone, Tensor.view, Tensor.reshape, Tensor.flatten]
)


def _adds_no_label(func: TorchFunction, args: Args, kwargs: Kwargs) -> bool:
    """Return whether a call's result surely has no more labels than its first argument."""
    if func is Tensor.__getitem__:
        index = args[1]
        index_parts = index if isinstance(index, tuple) else (index,)
        return all(part is ... or isinstance(part, slice) for part in index_parts)
    if func is F.pad:
        return kwargs.get("mode") == "constant" and kwargs.get("value") == _IGNORE_INDEX
    return func in _KEEP_EACH_LABEL_ONCE


class _CoveredLabels(NamedTuple):
    """A tensor for which the count holds, as long as it keeps this version."""

    tensor: Tensor  # It is kept alive, so that no other tensor gets its id.
    version: int


class LabelCount:
    """The number of labels that are not ignored, on its way to the host."""

    def __init__(self, labels: Tensor) -> None:
        self._count = (labels != _IGNORE_INDEX).sum()
        self._copy_done: torch.Event | None = None
        if not labels.is_cpu:
            pinned = torch.empty_like(self._count, device="cpu", pin_memory=True)
            self._count = pinned.copy_(self._count, non_blocking=True)
            self._copy_done = torch.accelerator.current_stream(labels.device.index).record_event()
        self._covered: dict[int, _CoveredLabels] = {}  # by the tensor's id
        self._cover(labels)

    def _cover(self, labels: Tensor) -> None:
        self._covered[id(labels)] = _CoveredLabels(labels, _torch_private.version_of(labels))

    def _covers(self, value: object) -> bool:
        if id(value) not in self._covered:
            return False
        covered = self._covered[id(value)]
        return _torch_private.version_of(covered.tensor) == covered.version

    def follow(self, func: TorchFunction, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Note the result of a torch function, if the count still holds for it."""
        if not (args and self._covers(args[0]) and _adds_no_label(func, args, kwargs)):
            return
        if result.dtype == torch.int64:
            self._cover(result)

    def upper_bound_for(self, target: Tensor, ignore_index: int) -> Tensor | None:
        """Return at least the number of labels in ``target``, on the CPU, or None if not known."""
        if ignore_index != _IGNORE_INDEX or not self._covers(target):
            return None
        if self._copy_done is not None:
            self._copy_done.synchronize()
        return self._count


def start_count(labels: object, skip_ignored: bool | None) -> LabelCount | None:
    """Begin to count the labels, or return None if that is not asked for or not possible.

    By default only labels on the CPU are counted, since for others the host would have to wait.
    """
    if skip_ignored is False or _torch_private.is_traced() or not isinstance(labels, Tensor):
        return None
    if not memory.is_dense(labels) or labels.dtype != torch.int64 or labels.is_inference():
        return None
    if labels.is_cpu or (skip_ignored and takes_pinned_memory(labels.device)):
        return LabelCount(labels)
    return None
