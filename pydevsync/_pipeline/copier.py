"""What one micro-batch knows of its tensors: when each was complete, and where it has been sent."""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._pipeline import copies


class _CachedCopy(NamedTuple):
    """A copy, and the versions at which it equals its source.

    Attributes:
        source_storage: A weak reference, whose callback removes this entry.
    """

    source_storage: "weakref.ref[torch.UntypedStorage]"
    source_version: int
    copy: Tensor
    copy_version: int


class Copier:
    """Makes the copies of one micro-batch between accelerators.

    While it does not have the turn, other micro-batches queue work on its devices. A copy need not
    wait for that if its source was made in an earlier turn, and the device has not been used since.

    Args:
        inputs: The micro-batch's arguments, which were made before its first turn.
        events: For each device, an event after which those are complete.

    Attributes:
        tensors_of_turn: The tensors that were made or written in the present turn.
        devices_of_turn: Their devices. The micro-batch's mode adds to both at every operation.
    """

    def __init__(
        self, inputs: Iterable[Tensor], events: Mapping[torch.device, torch.Event]
    ) -> None:
        self.tensors_of_turn: list[weakref.ref[Tensor]] = []
        self.devices_of_turn: set[torch.device] = set()
        self._tensors_of_earlier_turns = {id(tensor): weakref.ref(tensor) for tensor in inputs}
        # For each device, an event after this micro-batch's work in the earlier turns.
        self._events = dict(events)
        self._cache: dict[tuple[object, ...], _CachedCopy] = {}
        self._unversioned_storage_ids: set[int] = set()

    def note_unversioned_access(self, tensor: Tensor) -> None:
        """Note that a tensor may be written without a new version, as through its ``.data``."""
        if _torch_private.has_storage(tensor):
            self._unversioned_storage_ids.add(id(tensor.untyped_storage()))

    def end_turn(self) -> None:
        """Record an event on each device that this turn has used, before others add their work."""
        for reference in self.tensors_of_turn:
            tensor = reference()
            if tensor is not None:
                self._tensors_of_earlier_turns[id(tensor)] = reference
        for device in self.devices_of_turn & self._events.keys():
            self._events[device] = copies.current_stream(device).record_event()
        self.tensors_of_turn.clear()
        self.devices_of_turn.clear()

    def forget_events(self) -> None:
        """Make every copy wait for its source's current stream, as torch's does."""
        self._events.clear()

    def end_forward(self) -> None:
        """Forget when the tensors were made, and keep only the copies for a checkpoint's replay."""
        self.tensors_of_turn.clear()
        self._tensors_of_earlier_turns.clear()

    def copy_to(self, source: Tensor, device: torch.device) -> Tensor:
        """Return a new tensor on ``device`` with the values of a materialized one, and no gradient.

        accelerate sends a mask anew for every layer. It crosses the link once, and is then cloned.
        """
        ready = self._ready_event(source)
        # In inference mode a write leaves no version, so nothing can be cached.
        if source.is_inference() or torch.is_inference_mode_enabled():
            return copies.copy_one_way(source, device, ready)
        storage = source.untyped_storage()
        view = source.storage_offset(), source.shape, source.stride(), source.dtype
        key = device, id(storage), view
        version = _torch_private.version_of(source)
        cached = self._cache.get(key)
        if cached is not None and self._is_current(cached, storage, version):
            return cached.copy.clone()
        copy = copies.copy_one_way(source.detach(), device, ready)
        self._add_to_cache(key, storage, version, copy)
        return copy

    def _ready_event(self, source: Tensor) -> torch.Event | None:
        """Return an event of an earlier turn after which a tensor is complete, if there is one."""
        reference = self._tensors_of_earlier_turns.get(id(source))
        is_from_earlier_turn = reference is not None and reference() is source
        if not is_from_earlier_turn or source.device in self.devices_of_turn:
            return None
        return self._events.get(source.device)

    def _is_current(self, cached: _CachedCopy, storage: torch.UntypedStorage, version: int) -> bool:
        """Return whether neither the source nor its cached copy can have been written since."""
        return (
            cached.source_version == version
            and cached.copy_version == _torch_private.version_of(cached.copy)
            and id(storage) not in self._unversioned_storage_ids
            and id(cached.copy.untyped_storage()) not in self._unversioned_storage_ids
        )

    def _add_to_cache(
        self, key: tuple[object, ...], storage: torch.UntypedStorage, version: int, copy: Tensor
    ) -> None:
        """Keep a copy for as long as its source's storage lives."""
        # A strong reference would be a cycle, and keep the copies until a garbage collection.
        copier_reference = weakref.ref(self)

        def remove_entry(_storage_reference: object) -> None:
            copier = copier_reference()
            if copier is not None:
                copier._cache.pop(key, None)

        self._cache[key] = _CachedCopy(
            source_storage=weakref.ref(storage, remove_entry),
            source_version=version,
            copy=copy.detach(),
            copy_version=_torch_private.version_of(copy),
        )
