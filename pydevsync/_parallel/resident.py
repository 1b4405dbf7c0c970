"""Keeps the copies of a model's tensors on their devices, and sends only those that have changed.

A new version or layout says that a tensor has changed. Nothing says that it has not, since a
write through ``.data``, numpy or a fused optimizer leaves no version. So a copy is used again only
if its fingerprint equals the original's at that moment, which also sees what a replica has written.

A changed tensor gets a new copy, because the graph of an earlier step may have saved the old one.
Only a caller that knows better, through reuse.py, has it overwritten.

All of this runs at every step, so it works on whole lists with ``map`` where it can.
"""

import dataclasses
import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan
from pydevsync._parallel.fingerprints import in_memory_order, read_fingerprints
from pydevsync._transport.copies import broadcast_to
from pydevsync._transport.streams import current_streams

# A comparison makes the host wait. That is worth it only to save this many bytes for each device,
# and this share of the bytes that are sent in any case.
_MIN_SAVED_BYTES = 4096
_MIN_SAVED_SHARE = 1 / 16
# A tensor that this many comparisons in a row have found changed, as a fused optimizer's are, is
# compared only once in so many steps.
PATIENCE = 8

# The model's tensors, or one replica's copies of them, by the id of the model's tensor. It does no
# harm if another tensor comes to have that id, since every copy is compared before it is used.
TensorsById = dict[int, Tensor]


class _Selection(NamedTuple):
    """Some entries of a ``TensorsById``, as the list that kernels and transfers take."""

    ids: list[int]
    tensors: memory.TensorList


def _select(tensors: TensorsById, ids: list[int]) -> _Selection:
    return _Selection(ids, memory.TensorList(map(tensors.__getitem__, ids)))


def _has_layout_of(original: Tensor, copy: Tensor) -> bool:
    """Return whether a copy has the dtype, shape and order in memory that a new one would have."""
    if copy.dtype != original.dtype or copy.shape != original.shape:
        return False
    if copy.stride() == original.stride():
        return True
    original_has_gaps = not memory.has_no_gaps(original)
    return original_has_gaps or memory.have_same_order(original, copy)


@dataclasses.dataclass(eq=False)
class _Store:
    """The copies for one replica."""

    device: torch.device
    # The device's current stream, if it has one, in whose order the copies are made and freed.
    streams: list[torch.Stream]
    copies: TensorsById = dataclasses.field(default_factory=dict)
    # Those that the copies had when the replica last got them, if they were compared then.
    fingerprints: dict[int, int] = dataclasses.field(default_factory=dict)

    def keep_only(self, ids: list[int]) -> None:
        if list(self.copies) != ids:
            self.copies = {
                tensor_id: self.copies[tensor_id] for tensor_id in ids if tensor_id in self.copies
            }

    def prepare_comparison(self, originals: _Selection) -> _Selection:
        """Drop the copies of another dtype or layout, and return the rest for the kernel.

        An assignment to ``.data``, of the original or of the copy, changes those without a version.
        """
        copies = _Selection(list(self.copies), memory.TensorList(self.copies.values()))
        if not memory.are_materialized(copies.tensors):
            self.copies = {}
            return _select({}, [])
        if (
            copies.ids == originals.ids
            and memory.are_alike(copies.tensors, originals.tensors)
            and memory.are_contiguous(copies.tensors)
            and memory.are_contiguous(originals.tensors)
            and set(memory.devices(copies.tensors)) == {self.device}
        ):
            return copies
        views = {}
        for tensor_id, original in zip(originals.ids, originals.tensors, strict=True):
            copy = self.copies.get(tensor_id)
            if copy is not None and copy.device == self.device and _has_layout_of(original, copy):
                views[tensor_id] = in_memory_order(copy, original)
        self.keep_only(list(views))
        return _select(views, list(views))


class _Broadcast(NamedTuple):
    """Some originals, and the stores that lack exactly those."""

    originals: _Selection
    stores: list[_Store]


class _Write(NamedTuple):
    """The fingerprints of a copy before and after the step in which its replica wrote to it."""

    before: int
    after: int


class ResidentWeights:
    """The copies of one wrapper, which all its modes share. Call it with grad mode off.

    Attributes:
        lost_write_ids: The ids of the tensors to whose copies a replica has written, in the step
            before the last call, what the model's own tensor did not get.
        generation: A number that rises whenever the stores come to hold other tensor objects.
    """

    def __init__(self) -> None:
        self.lost_write_ids: set[int] = set()
        self.generation = 0
        self._stores: list[_Store] = []
        self._versions: dict[int, int] = {}
        self._changes_in_a_row: dict[int, int] = {}
        self._step_count = 0

    def clear(self) -> None:
        self._stores = []
        self.lost_write_ids = set()
        self.generation += 1

    def forget(self, tensor_id: int) -> None:
        """Drop the copies of the tensor with this id."""
        self.generation += 1
        for store in self._stores:
            store.copies.pop(tensor_id, None)

    def copies_of(
        self, originals: TensorsById, devices: Sequence[torch.device]
    ) -> list[TensorsById]:
        """Return, for each device, tensors with the present values of the originals.

        The tensors are new objects without a graph, so nothing that an earlier step has attached
        to its own, such as a hook, is carried over.

        Args:
            originals: Leaves on one device.
        """
        self.generation += 1
        stores = self._stores_for(devices)
        all_originals = _select(originals, list(originals))
        self._drop_stale(stores, originals, all_originals)
        for store in stores:
            aliases = map(Tensor.detach, store.copies.values())
            store.copies = dict(zip(store.copies, aliases, strict=True))
        for missing, receivers in _plan_broadcasts(stores, originals, all_originals):
            plan = Plan(
                sources=[memory.devices(missing.tensors)],
                targets=[[store.device] * len(missing.ids) for store in receivers],
            )
            for store, copies in zip(receivers, exchange([missing.tensors], plan), strict=True):
                store.copies.update(zip(missing.ids, copies, strict=True))
        return [store.copies for store in stores]

    def overwrite(self, originals: TensorsById, copies_by_replica: Sequence[TensorsById]) -> None:
        """Write the present values into the copies that were returned last, where they differ."""
        stores = self._stores[: len(copies_by_replica)]
        all_originals = _select(originals, list(originals))
        self._drop_stale(stores, originals, all_originals)
        copies_by_store = dict(zip(stores, copies_by_replica, strict=True))
        for missing, receivers in _plan_broadcasts(stores, originals, all_originals):
            targets = [_select(copies_by_store[store], missing.ids).tensors for store in receivers]
            broadcast_to(targets, missing.tensors)
            for store, written in zip(receivers, targets, strict=True):
                torch.autograd.graph.increment_version(written)
                store.copies.update(zip(missing.ids, written, strict=True))

    def _stores_for(self, devices: Sequence[torch.device]) -> list[_Store]:
        """Return a store for each device. It is empty if the device or its stream has changed."""
        for position, device in enumerate(devices):
            streams = current_streams([device])
            if position == len(self._stores):
                self._stores.append(_Store(device, streams))
            store = self._stores[position]
            if store.device != device or store.streams != streams:
                self._stores[position] = _Store(device, streams)
        return self._stores[: len(devices)]

    def _drop_stale(
        self, stores: list[_Store], originals: TensorsById, all_originals: _Selection
    ) -> None:
        """Leave in the stores only the copies that are shown to equal their originals."""
        self._step_count += 1
        self.lost_write_ids = set()
        ids = self._find_maybe_unchanged(all_originals)
        for idle_store in self._stores[len(stores) :]:  # a short batch does not reach these
            idle_store.keep_only(ids)
        candidates = all_originals if ids == all_originals.ids else _select(originals, ids)
        if not _is_worth_comparing(candidates.tensors, all_originals.tensors):
            ids = []
        for store in stores:
            store.keep_only(ids)
        fingerprints = self._drop_different(stores, candidates) if ids else {}
        for store in stores:
            store.fingerprints = fingerprints

    def _find_maybe_unchanged(self, originals: _Selection) -> list[int]:
        """Record the versions, and return the ids of the tensors that may be as they last were."""
        last_versions = self._versions
        versions = _torch_private.versions_of(originals.tensors)
        self._versions = dict(zip(originals.ids, versions, strict=True))
        ids = [
            tensor_id
            for tensor_id, version in self._versions.items()
            if last_versions.get(tensor_id) == version
        ]
        changes_in_a_row = self._changes_in_a_row
        compares_all = self._step_count % PATIENCE == 0
        if changes_in_a_row and not compares_all:
            ids = [tensor_id for tensor_id in ids if changes_in_a_row.get(tensor_id, 0) < PATIENCE]
        return ids

    def _drop_different(self, stores: list[_Store], originals: _Selection) -> dict[int, int]:
        """Drop the copies that have come to differ, and return the originals' fingerprints."""
        compared: dict[_Store, _Selection] = {}
        for store in stores:
            copies = store.prepare_comparison(originals)
            if copies.ids:
                compared[store] = copies
        if not compared:
            return {}
        tensors = originals.tensors
        if not memory.are_contiguous(tensors):
            tensors = memory.TensorList(map(in_memory_order, tensors, tensors))
        tensor_lists = [tensors, *(copies.tensors for copies in compared.values())]
        of_originals, *of_stores = read_fingerprints(tensor_lists)
        expected = dict(zip(originals.ids, of_originals, strict=True))

        changed_ids: set[int] = set()
        writes: dict[int, list[_Write]] = {}
        for (store, copies), fingerprints in zip(compared.items(), of_stores, strict=True):
            for tensor_id, fingerprint in zip(copies.ids, fingerprints, strict=True):
                if fingerprint == expected[tensor_id]:
                    continue
                del store.copies[tensor_id]
                changed_ids.add(tensor_id)
                before = store.fingerprints.get(tensor_id)
                if before is not None and before != fingerprint:
                    writes.setdefault(tensor_id, []).append(_Write(before, after=fingerprint))

        self._count_changes(expected.keys(), changed_ids)
        if writes:
            for tensor_id, original in zip(originals.ids, originals.tensors, strict=True):
                if tensor_id in writes and _is_write_lost(
                    writes[tensor_id], original, expected[tensor_id], replica_count=len(compared)
                ):
                    self.lost_write_ids.add(tensor_id)
        return expected

    def _count_changes(self, compared_ids: Container[int], changed_ids: set[int]) -> None:
        """Raise the count of each changed tensor, and reset that of any other compared one."""
        last_counts = self._changes_in_a_row
        self._changes_in_a_row = {
            tensor_id: count
            for tensor_id, count in last_counts.items()
            if tensor_id not in compared_ids
        }
        for tensor_id in changed_ids:
            self._changes_in_a_row[tensor_id] = last_counts.get(tensor_id, 0) + 1


def _is_worth_comparing(candidates: memory.TensorList, all_originals: memory.TensorList) -> bool:
    saved_bytes = sum(memory.sizes_in_bytes(candidates))
    sent_bytes = sum(memory.sizes_in_bytes(all_originals)) - saved_bytes
    saves_enough = saved_bytes >= max(_MIN_SAVED_BYTES, _MIN_SAVED_SHARE * sent_bytes)
    return saves_enough and memory.are_materialized(candidates)


def _plan_broadcasts(
    stores: list[_Store], originals: TensorsById, all_originals: _Selection
) -> list[_Broadcast]:
    """Group the stores by the originals that they lack, so that one broadcast serves each group."""
    stores_by_missing_ids: dict[tuple[int, ...], list[_Store]] = {}
    for store in stores:
        if len(store.copies) < len(originals):
            missing_ids = tuple(itertools.filterfalse(store.copies.__contains__, originals))
            stores_by_missing_ids.setdefault(missing_ids, []).append(store)
    broadcasts = []
    for missing_ids, receivers in stores_by_missing_ids.items():
        # The list of all has cached its metadata already.
        lacks_all = len(missing_ids) == len(originals)
        missing = all_originals if lacks_all else _select(originals, list(missing_ids))
        broadcasts.append(_Broadcast(missing, receivers))
    return broadcasts


def _is_write_lost(
    writes: list[_Write], original: Tensor, fingerprint: int, *, replica_count: int
) -> bool:
    """Return whether the model missed a write, and did not just change again after making it too.

    Args:
        writes: One for each replica that wrote.
        fingerprint: The original's, now.
        replica_count: How many replicas were compared.
    """
    if len(writes) < replica_count or len({write.after for write in writes}) > 1:
        return True  # the write depends on the chunk
    if original.requires_grad:
        return False  # an optimizer may have changed it since
    return replica_count == 1 or all(write.before == fingerprint for write in writes)
