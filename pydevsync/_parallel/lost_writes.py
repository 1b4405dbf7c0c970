"""Finds the *lost writes*: what a replica wrote to its own state that the model will never see.

Only the first replica is the model. Another's write does no harm if the model made the same one, as
with a cached mask or a weight that a hook computes. So the two are compared by value. That makes
the host wait, so it is done in a first step, and the first times that each write is seen.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.batching import Chunks
from pydevsync._parallel.calls import CALLER
from pydevsync._parallel.counterparts import ABSENT, Pair, walk_pairs
from pydevsync._parallel.replicas import Replica, Replicas
from pydevsync._parallel.weights import is_recorded

# Two chunks may give the same value by chance, so a write is compared this many times.
_MAX_COMPARISONS = 2
# A larger tensor is not taken for a count of rows.
_MAX_COUNTER_ELEMENTS = 4096
# The warning names no more paths than this.
_MAX_NAMED_PATHS = 3
# Instances of these are compared by value.
_DATA_TYPES = (type(None), bool, int, float, complex, str, bytes, set, numpy.ndarray, numpy.generic)


def _without_indices(path: str) -> str:
    """Return one name for all the items of a list, which may get a new one at each step."""
    return re.sub(r"\[\d+\]", "[]", path)


def _is_readable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not tensor.is_meta and not _torch_private.has_own_dispatch(tensor)


def _tensors_differ(original: Tensor, copy: Tensor) -> bool:
    if original.shape != copy.shape or original.dtype != copy.dtype:
        return True
    copy = migrate_tensors(copy.detach(), original.device)
    if torch.equal(original, copy):
        return False
    if not original.is_floating_point():
        return True
    # Two devices may round the same computation differently.
    return not torch.allclose(original.float(), copy.float(), atol=1e-7, equal_nan=True)


def _has_new_parameter(value: object) -> bool:
    """Return whether ``value`` is, or has, a parameter that is no copy of one of the model's."""
    parameters = value.parameters() if isinstance(value, nn.Module) else [value]
    # The copies that were sent have the class Tensor, and only pass for parameters.
    return any(type(parameter) is nn.Parameter for parameter in parameters)


def _looks_like_state(written: Tensor, replica: Replica) -> bool:
    """Guess, where values cannot tell, that a scalar or a write in place is more than a cache."""
    return written.dim() == 0 or any(written is tensor for tensor in replica.written_tensors())


def _model_has_value(original: object, copy: object) -> bool:
    """Return whether the model's value equals the replica's, or for sets, includes it."""
    if isinstance(original, set) and isinstance(copy, set):
        return all(item in original for item in copy if isinstance(item, _DATA_TYPES))
    return _tree.equal(original, copy)


def _may_count_rows(tensor: Tensor) -> bool:
    if tensor.requires_grad or tensor.is_complex() or tensor.dtype == torch.bool:
        return False
    return _is_readable(tensor) and tensor.numel() <= _MAX_COUNTER_ELEMENTS


def _tensors_of_chunk(chunks: Chunks, index: int) -> list[Tensor]:
    leaves, _ = _tree.flatten((chunks.args[index], chunks.kwargs[index]), CALLER, "arguments")
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _are_first_chunks_equal(chunks: Chunks) -> bool:
    """Return whether the first two chunks are the same, so that equal writes prove nothing."""
    first = _tensors_of_chunk(chunks, 0)
    second = _tensors_of_chunk(chunks, 1)
    if len(first) != len(second) or not all(map(_is_readable, first)):
        return False
    return not any(map(_tensors_differ, first, second))


def _pairs_of(replicas: Replicas, replica: Replica, *, with_integers: bool) -> Iterator[Pair]:
    return walk_pairs(
        replicas.model,
        replica.root,
        model_device=replicas.primary_device,
        replica_device=replica.device,
        with_integers=with_integers,
    )


class _Suspect(NamedTuple):
    """A place at which a replica may have made a lost write."""

    pair: Pair
    replica: Replica
    is_written: bool  # False if nothing but the values could show a write
    model_rows: int  # the size of the model's own chunk
    replica_rows: int


class LostWrites:
    """Judges the steps of one wrapper, and remembers which writes it has seen.

    It remembers a write by its *name*, which is its path without the indices of lists.
    """

    def __init__(self) -> None:
        self._fully_compared_modes: set[object] = set()
        self._comparison_counts: collections.Counter[str] = collections.Counter()  # by name
        self._reported_names: set[str] = set()
        self._located_tensor_ids: set[int] = set()
        self._saw_new_write = False
        # These belong to the step in progress.
        self._can_read_values = False
        self._compares_all = False
        self._counters_before: dict[str, Tensor | int] = {}  # by path

    def before_step(self, replicas: Replicas, *, method: str | None, check: bool) -> None:
        """Decide how closely to look, and record the counters that the step may raise."""
        self._can_read_values = check and not is_recorded()
        module_count = len(replicas.object_graph.modules)
        mode = (method, torch.is_grad_enabled(), module_count, replicas.training_module_count)
        # A write through .data leaves no mark, so only the values can show it.
        self._compares_all = self._can_read_values and mode not in self._fully_compared_modes
        if self._compares_all:
            self._fully_compared_modes.add(mode)
        self._counters_before = {}
        if self._compares_all or (self._can_read_values and self._saw_new_write):
            for path, original, _ in _pairs_of(replicas, replicas.copies[-1], with_integers=True):
                if type(original) is int:
                    self._counters_before[path] = original
                elif isinstance(original, Tensor) and _may_count_rows(original):
                    self._counters_before[path] = original.clone()
        self._saw_new_write = False

    def locate_earlier_writes(self, replicas: Replicas, tensor_ids: set[int]) -> list[str]:
        """Return the paths of the tensors whose fingerprints show a lost write in the last step.

        A path that has been returned before is left out.
        """
        new_ids = tensor_ids - replicas.batch_norms.buffer_ids - self._located_tensor_ids
        if not new_ids or not self._can_read_values:
            return []
        self._located_tensor_ids |= new_ids
        paths = [
            pair.path
            for pair in _pairs_of(replicas, replicas.copies[-1], with_integers=False)
            if id(pair.original) in new_ids
            and _without_indices(pair.path) not in self._reported_names
        ]
        self._reported_names.update(map(_without_indices, paths))
        return paths

    def after_step(self, replicas: Replicas, chunks: Chunks) -> list[str]:
        """Return the paths of the lost writes that have not been returned before."""
        lost_paths: dict[str, str] = {}  # by name
        compared_names: set[str] = set()
        for suspect in self._find_suspects(replicas, chunks):
            name = _without_indices(suspect.pair.path)
            if name in self._reported_names or name in lost_paths:
                continue
            with torch.no_grad():
                if self._is_lost(suspect, chunks):
                    lost_paths[name] = suspect.pair.path
            if suspect.is_written:
                compared_names.add(name)
        self._saw_new_write = any(
            name not in self._comparison_counts and name not in lost_paths
            for name in compared_names
        )
        self._comparison_counts.update(compared_names)
        self._reported_names.update(lost_paths)
        self._counters_before = {}
        return list(lost_paths.values())

    def _find_suspects(self, replicas: Replicas, chunks: Chunks) -> Iterator[_Suspect]:
        for replica, replica_rows in zip(replicas.copies, chunks.sizes[1:], strict=False):
            written_ids = set(map(id, replica.written_tensors()))
            compares_all = self._compares_all and replica is replicas.copies[-1]
            if not (written_ids or replica.is_changed or compares_all):
                continue
            unwritten_ids = set(map(id, replica.tensors.values())) - written_ids
            for pair in _pairs_of(replicas, replica, with_integers=bool(self._counters_before)):
                if id(pair.original) in replicas.batch_norms.buffer_ids:
                    continue  # batch norm has a warning of its own
                is_written = id(pair.copy) not in unwritten_ids
                if is_written or compares_all:
                    yield _Suspect(
                        pair=pair,
                        replica=replica,
                        is_written=is_written,
                        model_rows=chunks.sizes[0],
                        replica_rows=replica_rows,
                    )

    def _is_lost(self, suspect: _Suspect, chunks: Chunks) -> bool:
        path, original, copy = suspect.pair
        if copy is ABSENT:
            return False
        if _has_new_parameter(copy):
            return True
        if isinstance(original, torch.device) or isinstance(copy, torch.device):
            return False
        if isinstance(copy, Tensor):
            if not isinstance(original, Tensor):
                return suspect.is_written
            return self._is_lost_tensor(suspect, original, copy, chunks)
        if type(copy) is int and type(original) is int:
            return self._is_lost_integer(suspect, original, copy)
        names_own_device = type(copy) is str and copy == str(suspect.replica.device)
        if names_own_device or path.endswith("._is_replica"):
            return False
        if isinstance(copy, _DATA_TYPES) and isinstance(original, _DATA_TYPES):
            return not _model_has_value(original, copy)
        # If the model has no value here, only this replica's chunk has led to one.
        is_data = isinstance(copy, (*_DATA_TYPES, dict, list, tuple)) and copy is not None
        return is_data and (original is ABSENT or original is None)

    def _is_lost_tensor(
        self, suspect: _Suspect, original: Tensor, copy: Tensor, chunks: Chunks
    ) -> bool:
        if not (self._can_read_values and _is_readable(original) and _is_readable(copy)):
            return suspect.is_written and _looks_like_state(copy, suspect.replica)
        name = _without_indices(suspect.pair.path)
        if suspect.is_written and self._comparison_counts[name] >= _MAX_COMPARISONS:
            return False
        if _tensors_differ(original, copy):
            return True
        is_state = suspect.is_written and _looks_like_state(copy, suspect.replica)
        if is_state and _are_first_chunks_equal(chunks):
            return True
        return self._has_counted_rows(suspect, original)

    def _has_counted_rows(self, suspect: _Suspect, original: Tensor) -> bool:
        """Return whether the model's tensor has grown by a multiple of its chunk's size.

        Chunks of one size raise a count of rows alike, and yet the model has only its own share.
        """
        if suspect.model_rows != suspect.replica_rows or not _may_count_rows(original):
            return False
        before = self._counters_before.get(suspect.pair.path)
        if not isinstance(before, Tensor) or before.shape != original.shape:
            return False
        growth = (original.cpu().double() - before.cpu().double()).sum().item()
        return growth > 0 and growth % max(suspect.model_rows, 1) == 0

    def _is_lost_integer(self, suspect: _Suspect, original: int, copy: int) -> bool:
        before = self._counters_before.get(suspect.pair.path)
        # Unless it has started at zero, as a counter does, it only notes the size of the chunk.
        are_chunk_sizes = original == suspect.model_rows and copy == suspect.replica_rows
        if are_chunk_sizes and before != 0:
            return False
        if original != copy:
            return True
        # Equal values may yet be a count of rows. With one row, that looks like a count of steps.
        rows = suspect.model_rows
        if type(before) is not int or rows != suspect.replica_rows or rows < 2:
            return False
        return original - before == rows


def warning_for(paths: Sequence[str]) -> str:
    """Return the warning for these lost writes."""
    named = ", ".join(paths[:_MAX_NAMED_PATHS])
    if len(paths) > _MAX_NAMED_PATHS:
        named += f" and {len(paths) - _MAX_NAMED_PATHS} more"
    return (
        f"the model writes {named} in forward; only the first chunk's write is kept. Return the "
        "values from forward and store them outside it, and build layers before the first call."
    )
