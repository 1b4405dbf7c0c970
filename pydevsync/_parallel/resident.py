"""Keeps the copies of a model's tensors on their devices, and sends only those that have changed.

A new version, dtype or shape says that a tensor has changed. Nothing says that it has not, since a
write through ``.data``, numpy or a fused optimizer leaves no version. So a copy is used again only
if its fingerprint equals the original's at that moment, which also sees what a replica has written.

A copy is never overwritten, because the graph of an earlier step may have saved it.
"""

import dataclasses
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan
from pydevsync._parallel.fingerprints import in_memory_order, read_fingerprints
from pydevsync._transport.streams import current_streams

# A comparison makes the host wait. That is worth it only to save this many bytes for each device,
# and this share of the bytes that are sent in any case.
MIN_BYTES = 4096
MIN_SHARE = 1 / 16
# A tensor that this many comparisons in a row have found changed, as a fused optimizer's are, is
# compared only once in so many steps.
PATIENCE = 8

# Tensors by the id of the model's tensor. It does no harm if another tensor comes to have that id,
# since every copy is compared before it is used.
ById = dict[int, Tensor]
_LAYOUT = operator.attrgetter("dtype", "shape", "device")


@dataclasses.dataclass
class _Store:
    """The copies for one replica."""

    device: torch.device
    streams: list[torch.Stream]  # the device's one, in whose order the copies are made and freed
    copies: ById = dataclasses.field(default_factory=dict)
    # Those that the copies had when the replica last got them, if they were compared then.
    fingerprints: dict[int, int] = dataclasses.field(default_factory=dict)

    def keep_only(self, keys: Sequence[int]) -> None:
        if list(self.copies) != keys:
            self.copies = {key: self.copies[key] for key in keys if key in self.copies}

    def drop_rebound(self, originals: ById) -> None:
        """Drop the copies to whose ``.data`` the replica has assigned another kind of tensor."""
        models = list(map(originals.__getitem__, self.copies))
        expected = [(model.dtype, model.shape, self.device) for model in models]
        found = list(map(_LAYOUT, self.copies.values()))
        if found != expected:
            for key, layout, right in zip(list(self.copies), found, expected, strict=True):
                if layout != right:
                    del self.copies[key]


def _states(tensors: Tensors) -> list[object]:
    versions = _torch_private.versions_of(tensors)
    strides = map(Tensor.stride, tensors)
    return list(zip(versions, memory.dtypes(tensors), memory.shapes(tensors), strides, strict=True))


class ResidentWeights:
    """The copies of one wrapper, which all its modes share. Call it with grad mode off.

    Attributes:
        lost_writes: The ids of the tensors to whose copies a replica has written, in the step
            before the last call, what the model's own tensor did not get.
    """

    def __init__(self) -> None:
        self.lost_writes: set[int] = set()
        self._stores: list[_Store] = []
        self._states: dict[int, object] = {}
        self._changes_in_a_row: dict[int, int] = {}
        self._steps = 0

    def clear(self) -> None:
        self._stores = []
        self.lost_writes = set()

    def forget(self, key: int) -> None:
        """Drop the copies of the tensor with this id."""
        for store in self._stores:
            store.copies.pop(key, None)

    def copies_of(self, originals: ById, devices: Sequence[torch.device]) -> list[ById]:
        """Return, for each device, tensors with the present values of the originals.

        The tensors are new objects without a graph, so nothing that an earlier step has attached
        to its own, such as a hook, is carried over.

        Args:
            originals: Leaves on one device.
        """
        stores = self._stores_for(devices)
        self._steps += 1
        self.lost_writes = set()
        candidates = self._candidates(originals)
        for store in self._stores[len(stores) :]:
            store.keep_only(candidates)  # a short batch leaves these devices idle
        if not self._is_worth_comparing(candidates, originals):
            candidates = []
        for store in stores:
            store.keep_only(candidates)
            store.drop_rebound(originals)
        self._drop_different(stores, {key: originals[key] for key in candidates})

        for store in stores:
            aliases = map(Tensor.detach, store.copies.values())
            store.copies = dict(zip(store.copies, aliases, strict=True))
        self._send_missing(stores, originals)
        return [store.copies for store in stores]

    def _stores_for(self, devices: Sequence[torch.device]) -> list[_Store]:
        for position, device in enumerate(devices):
            streams = current_streams([device])
            if position == len(self._stores):
                self._stores.append(_Store(device, streams))
            elif (device, streams) != (
                self._stores[position].device,
                self._stores[position].streams,
            ):
                self._stores[position] = _Store(device, streams)
        return self._stores[: len(devices)]

    def _candidates(self, originals: ById) -> list[int]:
        """Return the ids of the tensors that may be as they were at the last step."""
        earlier = self._states
        self._states = dict(zip(originals, _states(list(originals.values())), strict=True))
        keys = [key for key, state in self._states.items() if earlier.get(key) == state]
        if self._changes_in_a_row and self._steps % PATIENCE:
            keys = [key for key in keys if self._changes_in_a_row.get(key, 0) < PATIENCE]
        return keys

    def _is_worth_comparing(self, candidates: list[int], originals: ById) -> bool:
        if not candidates:
            return False
        tensors = list(map(originals.__getitem__, candidates))
        saved = sum(memory.sizes_in_bytes(tensors))
        sent = sum(memory.sizes_in_bytes(list(originals.values()))) - saved
        return saved >= max(MIN_BYTES, MIN_SHARE * sent) and memory.are_ordinary(tensors)

    def _drop_different(self, stores: list[_Store], originals: ById) -> None:
        """Drop the copies whose fingerprints differ from those of their originals."""
        holding = [store for store in stores if store.copies]
        expected: dict[int, int] = {}
        if holding:
            tensors = list(originals.values())
            lists = [in_memory_order(tensors, tensors)]
            for store in holding:
                models = list(map(originals.__getitem__, store.copies))
                lists.append(in_memory_order(list(store.copies.values()), models))
            of_originals, *of_copies = read_fingerprints(lists)
            expected = dict(zip(originals, of_originals, strict=True))

            changed: set[int] = set()
            written: dict[int, list[tuple[int, int]]] = {}
            for store, values in zip(holding, of_copies, strict=True):
                for key, value in dict(zip(store.copies, values, strict=True)).items():
                    if value != expected[key]:
                        del store.copies[key]
                        changed.add(key)
                        if store.fingerprints.get(key, value) != value:
                            written.setdefault(key, []).append((store.fingerprints[key], value))
            self._changes_in_a_row = {
                key: count for key, count in self._changes_in_a_row.items() if key not in expected
            } | {key: self._changes_in_a_row.get(key, 0) + 1 for key in changed}
            self.lost_writes = {
                key
                for key, writes in written.items()
                if _is_lost(writes, originals[key], expected[key], replicas=len(holding))
            }
        for store in stores:
            store.fingerprints = expected

    def _send_missing(self, stores: list[_Store], originals: ById) -> None:
        """Send each store what it lacks. Those that lack the same get it in one broadcast."""
        groups: dict[tuple[int, ...], list[_Store]] = {}
        for store in stores:
            missing = tuple(key for key in originals if key not in store.copies)
            if missing:
                groups.setdefault(missing, []).append(store)
        for keys, group in groups.items():
            tensors = memory.Row(map(originals.__getitem__, keys))
            plan = Plan([memory.devices(tensors)], [[store.device] * len(keys) for store in group])
            for store, sent in zip(group, exchange([tensors], plan), strict=True):
                store.copies.update(zip(keys, sent, strict=True))


def _is_lost(
    writes: list[tuple[int, int]], original: Tensor, fingerprint: int, *, replicas: int
) -> bool:
    """Return whether the model missed a write, and did not just change again after making it too.

    Args:
        writes: For each replica that wrote, its copy's fingerprint before and after.
        fingerprint: The original's, now.
        replicas: How many were compared.
    """
    if len(writes) < replicas or len({after for _, after in writes}) > 1:
        return True  # the write depends on the chunk
    if original.requires_grad:
        return False  # an optimizer may have changed it since
    return replicas == 1 or all(before == fingerprint for before, _ in writes)
