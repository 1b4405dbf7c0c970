"""Keeps the copies of a model's tensors on their devices, and sends only those that have changed.

A new version or layout says that a tensor has changed. Nothing says that it has not, since a
write through ``.data``, numpy or a fused optimizer leaves no version. So a copy is used again only
if its fingerprint equals the original's at that moment, which also sees what a replica has written.

A changed tensor gets a new copy, because the graph of an earlier step may have saved the old one.
Only a caller that knows better, through reuse.py, has it overwritten.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan
from pydevsync._parallel.fingerprints import in_memory_order, read_fingerprints
from pydevsync._transport.copies import spread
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


def _lies_like(original: Tensor, copy: Tensor) -> bool:
    if copy.dtype != original.dtype or copy.shape != original.shape:
        return False
    if copy.stride() == original.stride():
        return True
    has_gaps = not memory.lie_alike(original, original)
    return has_gaps or memory.lie_alike(original, copy)


class _Write(NamedTuple):
    """The fingerprints of a copy before and after a step."""

    before: int
    after: int


class _Selection(NamedTuple):
    """Some of the model's tensors, or one replica's copies of them."""

    keys: list[int]
    tensors: memory.TensorList


def _select(tensors: ById, keys: list[int]) -> _Selection:
    return _Selection(keys, memory.TensorList(map(tensors.__getitem__, keys)))


@dataclasses.dataclass(eq=False)
class _Store:
    """The copies for one replica."""

    device: torch.device
    streams: list[torch.Stream]  # the device's one, in whose order the copies are made and freed
    copies: ById = dataclasses.field(default_factory=dict)
    # Those that the copies had when the replica last got them, if they were compared then.
    fingerprints: dict[int, int] = dataclasses.field(default_factory=dict)

    def keep_only(self, keys: list[int]) -> None:
        if list(self.copies) != keys:
            self.copies = {key: self.copies[key] for key in keys if key in self.copies}

    def comparable(self, originals: _Selection) -> _Selection:
        """Return the copies for the kernel, after dropping those of another dtype or layout.

        An assignment to ``.data``, of the original or of the copy, changes those without a version.
        """
        copies = _Selection(list(self.copies), memory.TensorList(self.copies.values()))
        if not memory.are_materialized(copies.tensors):
            self.copies = {}
            return _select({}, [])
        if (
            copies.keys == originals.keys
            and memory.are_alike(copies.tensors, originals.tensors)
            and memory.are_contiguous(copies.tensors)
            and memory.are_contiguous(originals.tensors)
            and set(memory.devices(copies.tensors)) == {self.device}
        ):
            return copies
        views = {}
        for key, original in zip(*originals, strict=True):
            copy = self.copies.get(key)
            if copy is not None and copy.device == self.device and _lies_like(original, copy):
                views[key] = in_memory_order(copy, original)
        self.keep_only(list(views))
        return _select(views, list(views))


class ResidentWeights:
    """The copies of one wrapper, which all its modes share. Call it with grad mode off.

    Attributes:
        lost_writes: The ids of the tensors to whose copies a replica has written, in the step
            before the last call, what the model's own tensor did not get.
        generation: It rises whenever the stores come to hold other tensor objects.
    """

    def __init__(self) -> None:
        self.lost_writes: set[int] = set()
        self.generation = 0
        self._stores: list[_Store] = []
        self._versions: dict[int, int] = {}
        self._changes_in_a_row: dict[int, int] = {}
        self._steps = 0

    def clear(self) -> None:
        self._stores = []
        self.lost_writes = set()
        self.generation += 1

    def forget(self, key: int) -> None:
        """Drop the copies of the tensor with this id."""
        self.generation += 1
        for store in self._stores:
            store.copies.pop(key, None)

    def copies_of(self, originals: ById, devices: Sequence[torch.device]) -> list[ById]:
        """Return, for each device, tensors with the present values of the originals.

        The tensors are new objects without a graph, so nothing that an earlier step has attached
        to its own, such as a hook, is carried over.

        Args:
            originals: Leaves on one device.
        """
        self.generation += 1
        stores = self._stores_for(devices)
        everything = _select(originals, list(originals))
        self._drop_stale(stores, originals, everything)
        for store in stores:
            aliases = map(Tensor.detach, store.copies.values())
            store.copies = dict(zip(store.copies, aliases, strict=True))
        for (keys, tensors), group in _missing(stores, originals, everything):
            plan = Plan([memory.devices(tensors)], [[store.device] * len(keys) for store in group])
            for store, sent in zip(group, exchange([tensors], plan), strict=True):
                store.copies.update(zip(keys, sent, strict=True))
        return [store.copies for store in stores]

    def overwrite(self, originals: ById, copies: Sequence[ById]) -> None:
        """Write the present values into the copies that were returned last, where they differ."""
        stores = self._stores[: len(copies)]
        everything = _select(originals, list(originals))
        self._drop_stale(stores, originals, everything)
        by_store = dict(zip(stores, copies, strict=True))
        for (keys, tensors), group in _missing(stores, originals, everything):
            targets = [_select(by_store[store], keys).tensors for store in group]
            spread(targets, tensors)
            for store, written in zip(group, targets, strict=True):
                torch.autograd.graph.increment_version(written)
                store.copies.update(zip(keys, written, strict=True))

    def _drop_stale(self, stores: list[_Store], originals: ById, everything: _Selection) -> None:
        """Leave in the stores only the copies that are shown to equal their originals."""
        self._steps += 1
        self.lost_writes = set()
        keys = self._maybe_unchanged(everything)
        for store in self._stores[len(stores) :]:
            store.keep_only(keys)  # a short batch leaves these devices idle
        candidates = everything if keys == everything.keys else _select(originals, keys)
        if not _is_worth_comparing(candidates.tensors, everything.tensors):
            keys = []
        for store in stores:
            store.keep_only(keys)
        fingerprints = self._drop_different(stores, candidates) if keys else {}
        for store in stores:
            store.fingerprints = fingerprints

    def _stores_for(self, devices: Sequence[torch.device]) -> list[_Store]:
        for position, device in enumerate(devices):
            wanted = _Store(device, current_streams([device]))
            if position == len(self._stores):
                self._stores.append(wanted)
            store = self._stores[position]
            if store.device != wanted.device or store.streams != wanted.streams:
                self._stores[position] = wanted
        return self._stores[: len(devices)]

    def _maybe_unchanged(self, originals: _Selection) -> list[int]:
        """Return the ids of the tensors that may be as they were at the last step."""
        earlier = self._versions
        versions = _torch_private.versions_of(originals.tensors)
        self._versions = dict(zip(originals.keys, versions, strict=True))
        keys = [key for key, version in self._versions.items() if earlier.get(key) == version]
        if self._changes_in_a_row and self._steps % PATIENCE:
            keys = [key for key in keys if self._changes_in_a_row.get(key, 0) < PATIENCE]
        return keys

    def _drop_different(self, stores: list[_Store], originals: _Selection) -> dict[int, int]:
        """Drop the copies that have come to differ, and return the originals' fingerprints."""
        compared = [(store, store.comparable(originals)) for store in stores]
        compared = [(store, copies) for store, copies in compared if copies.keys]
        if not compared:
            return {}
        tensors = originals.tensors
        if not memory.are_contiguous(tensors):
            tensors = memory.TensorList(map(in_memory_order, tensors, tensors))
        lists = [tensors, *(copies.tensors for _, copies in compared)]
        of_originals, *of_copies = read_fingerprints(lists)
        expected = dict(zip(originals.keys, of_originals, strict=True))

        changed: set[int] = set()
        writes: dict[int, list[_Write]] = {}
        for (store, copies), values in zip(compared, of_copies, strict=True):
            for key, value in zip(copies.keys, values, strict=True):
                if value != expected[key]:
                    del store.copies[key]
                    changed.add(key)
                    if store.fingerprints.get(key, value) != value:
                        writes.setdefault(key, []).append(_Write(store.fingerprints[key], value))

        counts = self._changes_in_a_row
        self._changes_in_a_row = {key: counts[key] for key in counts if key not in expected}
        self._changes_in_a_row |= {key: counts.get(key, 0) + 1 for key in changed}
        if writes:
            for key, original in zip(*originals, strict=True):
                if key in writes and _is_lost(writes[key], original, expected[key], len(compared)):
                    self.lost_writes.add(key)
        return expected


def _is_worth_comparing(candidates: memory.TensorList, everything: memory.TensorList) -> bool:
    saved = sum(memory.sizes_in_bytes(candidates))
    sent = sum(memory.sizes_in_bytes(everything)) - saved
    return saved >= max(MIN_BYTES, MIN_SHARE * sent) and memory.are_materialized(candidates)


def _missing(
    stores: list[_Store], originals: ById, everything: _Selection
) -> Iterator[tuple[_Selection, list[_Store]]]:
    """Yield the originals that some stores lack, with those stores, for one broadcast each."""
    groups: dict[tuple[int, ...], list[_Store]] = {}
    for store in stores:
        if len(store.copies) < len(originals):
            missing = itertools.filterfalse(store.copies.__contains__, originals)
            groups.setdefault(tuple(missing), []).append(store)
    for keys, group in groups.items():
        yield everything if len(keys) == len(originals) else _select(originals, list(keys)), group


def _is_lost(writes: list[_Write], original: Tensor, fingerprint: int, replicas: int) -> bool:
    """Return whether the model missed a write, and did not just change again after making it too.

    Args:
        writes: One for each replica that wrote.
        fingerprint: The original's, now.
        replicas: How many were compared.
    """
    if len(writes) < replicas or len({write.after for write in writes}) > 1:
        return True  # the write depends on the chunk
    if original.requires_grad:
        return False  # an optimizer may have changed it since
    return replicas == 1 or all(write.before == fingerprint for write in writes)
