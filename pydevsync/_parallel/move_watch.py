"""Notices that a model has left its device, without a hook in the model.

``Module.to`` gives each parameter new memory, which frees the old unless something else holds it.
"""

import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from pydevsync import _torch_private


def _on_freed(watch: "weakref.ref[MoveWatch]", key: int, _storage: object) -> None:
    if (alive := watch()) is not None:
        alive.note_freed(key)


class MoveWatch:
    """Watches the memory of a model's parameters.

    Args:
        report: A method, whose object is not kept alive. It gets the id of a parameter whose memory
            has been freed, and whether the model is known to have moved. It is called on whichever
            thread frees the memory.
    """

    def __init__(
        self, tensors: Iterable[Tensor], device: torch.device, report: Callable[[int, bool], None]
    ) -> None:
        self._parameters = {
            id(tensor): tensor
            for tensor in tensors
            if isinstance(tensor, nn.Parameter)
            and tensor.device == device
            and not _torch_private.has_own_dispatch(tensor)
            and _torch_private.has_storage(tensor)
        }
        self._device = device
        self._report = weakref.WeakMethod(report)
        self._storages: dict[int, object] = {}
        self._freed = list(self._parameters)
        self.renew()

    def renew(self) -> None:
        """Watch the new memory of the parameters that have been given some."""
        while self._freed:
            key = self._freed.pop()
            callback = functools.partial(_on_freed, weakref.ref(self), key)
            self._storages[key] = weakref.ref(self._parameters[key].untyped_storage(), callback)

    def note_freed(self, key: int) -> None:
        self._freed.append(key)
        # This parameter still names its old device, but one that came before it has its new one.
        first = self._parameters[next(iter(self._freed), key)]
        if (report := self._report()) is not None:
            report(key, first.device != self._device)
