"""Notices that a model has left its device, without a hook in the model.

``Module.to`` gives each parameter new memory, which frees the old unless something else holds it.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn

from pydevsync import _torch_private


class _OnFreed(Protocol):
    def __call__(self, parameter_id: int, *, has_model_moved: bool) -> None: ...


def _notify(watch_ref: "weakref.ref[MoveWatch]", parameter_id: int, _storage_ref: object) -> None:
    """Tell a watch, if it is still alive, that the memory of a parameter has been freed."""
    watch = watch_ref()
    if watch is not None:
        watch.report_freed(parameter_id)


class MoveWatch:
    """Watches the memory of a model's parameters, through weak references to their storages.

    Args:
        on_freed: A bound method, whose object is not kept alive. It gets the id of a parameter
            whose memory has been freed, and whether the model is known to have moved. It is called
            on whichever thread frees the memory.
    """

    def __init__(self, tensors: Iterable[Tensor], device: torch.device, on_freed: _OnFreed) -> None:
        self._parameters = {
            id(tensor): tensor
            for tensor in tensors
            if isinstance(tensor, nn.Parameter)
            and tensor.device == device
            and not _torch_private.has_own_dispatch(tensor)
            and _torch_private.has_storage(tensor)
        }
        self._device = device
        self._on_freed = weakref.WeakMethod(on_freed)
        self._storage_refs: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._unwatched_ids = list(self._parameters)
        self.renew()

    def renew(self) -> None:
        """Watch the new memory of the parameters that have been given some."""
        while self._unwatched_ids:
            parameter_id = self._unwatched_ids.pop()
            storage = self._parameters[parameter_id].untyped_storage()
            callback = functools.partial(_notify, weakref.ref(self), parameter_id)
            self._storage_refs[parameter_id] = weakref.ref(storage, callback)

    def report_freed(self, parameter_id: int) -> None:
        self._unwatched_ids.append(parameter_id)
        # This parameter still names its old device, but one that came before it has its new one.
        # Another thread may have emptied the list by now.
        first_freed_id = next(iter(self._unwatched_ids), parameter_id)
        on_freed = self._on_freed()
        if on_freed is not None:
            has_model_moved = self._parameters[first_freed_id].device != self._device
            on_freed(parameter_id, has_model_moved=has_model_moved)
