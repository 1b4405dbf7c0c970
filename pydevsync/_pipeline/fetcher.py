"""What one micro-batch knows of its tensors: when each was complete, and where it has been sent."""

import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._pipeline import copies


class _Sent(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"  # the source's, whose end removes this entry
    source_version: int
    copy: Tensor
    copy_version: int


class Fetcher:
    """Makes the copies of one micro-batch.

    While it does not have the turn, other micro-batches queue work on its devices. A copy need not
    wait for that if its source was made before, and the device has not been used since.
    """

    def __init__(
        self, inputs: Iterable[Tensor], events: Mapping[torch.device, torch.Event]
    ) -> None:
        self.made: list[weakref.ref[Tensor]] = []  # in this turn
        self.used_devices: set[torch.device] = set()  # in this turn
        self._earlier = {id(tensor): weakref.ref(tensor) for tensor in inputs}
        self._events = dict(events)
        self._sent: dict[tuple[object, ...], _Sent] = {}
        self._distrusted: set[int] = set()  # ids of storages

    def distrust(self, tensor: Tensor) -> None:
        """Note that a tensor may be written without a new version, as through its ``.data``."""
        if _torch_private.has_storage(tensor):
            self._distrusted.add(id(tensor.untyped_storage()))

    def end_turn(self) -> None:
        for reference in self.made:
            if (tensor := reference()) is not None:
                self._earlier[id(tensor)] = reference
        for device in self.used_devices & self._events.keys():
            self._events[device] = copies.current_stream(device).record_event()
        self.made.clear()
        self.used_devices.clear()

    def forget_events(self) -> None:
        """Make every copy wait for its source's current stream, as torch's does."""
        self._events.clear()

    def end_forward(self) -> None:
        """Keep only the copies, for a checkpoint's replay."""
        self.made.clear()
        self._earlier.clear()

    def _ready_event(self, source: Tensor) -> torch.Event | None:
        reference = self._earlier.get(id(source))
        if reference is None or reference() is not source or source.device in self.used_devices:
            return None
        return self._events.get(source.device)

    def values_of(self, source: Tensor, device: torch.device) -> Tensor:
        """Return a new tensor on ``device`` with the values of an ordinary one, and no gradient.

        accelerate sends a mask anew for every layer. It crosses the link once, and is then cloned.
        """
        ready = self._ready_event(source)
        if source.is_inference() or torch.is_inference_mode_enabled():  # writes leave no version
            return copies.fetch(source, device, ready)
        storage = source.untyped_storage()
        key = id(storage), source.storage_offset(), source.shape, source.stride(), source.dtype
        version = _torch_private.version_of(source)
        sent = self._sent.get((device, *key))
        if (
            sent is not None
            and sent.source_version == version
            and sent.copy_version == _torch_private.version_of(sent.copy)
            and self._distrusted.isdisjoint((id(storage), id(sent.copy.untyped_storage())))
        ):
            return sent.copy.clone()
        copy = copies.fetch(source.detach(), device, ready)
        self._remember((device, *key), storage, version, copy)
        return copy

    def _remember(
        self, key: tuple[object, ...], storage: torch.UntypedStorage, version: int, copy: Tensor
    ) -> None:
        fetcher = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := fetcher()) is not None:
                alive._sent.pop(key, None)

        self._sent[key] = _Sent(
            storage=weakref.ref(storage, forget),
            source_version=version,
            copy=copy.detach(),
            copy_version=_torch_private.version_of(copy),
        )
