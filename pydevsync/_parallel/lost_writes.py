"""Finds what a replica wrote to its own state that the model will never see.

Only the first replica is the model. Another's write does no harm if the model made the same one, as
with a cached mask or a weight that a hook computes. So the two are compared by value. That makes
the host wait, so it is done in a first step, and the first times that each write is seen.
"""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._backends import is_capturing
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.batching import Chunks
from pydevsync._parallel.calls import CALLER
from pydevsync._parallel.counterparts import ABSENT, Pair, pairs
from pydevsync._parallel.replicas import Replica, Replicas

# Two chunks may give the same value by chance, so a write is compared this many times.
_COMPARISONS = 2
# A larger tensor is not taken for a count of rows.
_MAX_COUNTER_ELEMENTS = 4096
_VALUES = (type(None), bool, int, float, complex, str, bytes, set, numpy.ndarray, numpy.generic)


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


def _is_new_layer(value: object) -> bool:
    """Return whether ``value`` is, or has, a parameter that is no copy of one of the model's."""
    parameters = value.parameters() if isinstance(value, nn.Module) else [value]
    # The copies that were sent are plain tensors, which only pass for parameters.
    return any(type(parameter) is nn.Parameter for parameter in parameters)


def _looks_like_state(written: Tensor, replica: Replica) -> bool:
    """Guess, where values cannot tell, that a scalar or a write in place is more than a cache."""
    return written.dim() == 0 or any(written is tensor for tensor in replica.written_tensors())


def _are_equal(original: object, copy: object) -> bool:
    if isinstance(original, set) and isinstance(copy, set):
        return all(item in original for item in copy if isinstance(item, _VALUES))
    return _tree.equal(original, copy)


def _may_count_rows(value: object) -> bool:
    if not isinstance(value, Tensor):
        return type(value) is int
    if value.requires_grad or value.is_complex() or value.dtype == torch.bool:
        return False
    return _is_readable(value) and value.numel() <= _MAX_COUNTER_ELEMENTS


class LostWrites:
    """Judges the steps of one wrapper, and remembers which writes it has seen."""

    def __init__(self) -> None:
        self._inspected: set[object] = set()  # the kinds of step in which all was compared
        self._comparisons: collections.Counter[str] = collections.Counter()
        self._reported: set[str] = set()
        self._named_keys: set[int] = set()
        self._saw_new_write = False
        # These belong to the step in progress.
        self._can_read = False
        self._compares_all = False
        self._before: dict[str, Any] = {}
        self._first_calls: list[object] = []

    def before_step(self, replicas: Replicas, *, method: str | None, check: bool) -> None:
        """Decide how closely to look, and record the counters that the step may raise."""
        self._can_read = check and not _torch_private.is_traced() and not is_capturing()
        size = len(replicas.survey.modules)
        kind = (method, torch.is_grad_enabled(), size, replicas.modules_in_training)
        # A write through .data leaves no mark, so only the values can show it.
        self._compares_all = self._can_read and kind not in self._inspected
        if self._compares_all:
            self._inspected.add(kind)
        self._before = {}
        if self._compares_all or (self._can_read and self._saw_new_write):
            for path, value, _ in self._pairs(replicas, replicas.copies[-1], with_integers=True):
                if _may_count_rows(value):
                    self._before[path] = value.clone() if isinstance(value, Tensor) else value
        self._saw_new_write = False

    def name_earlier(self, replicas: Replicas, keys: set[int]) -> list[str]:
        """Return the new paths of the tensors, by id, whose fingerprints show a lost write."""
        keys = keys - replicas.batch_norms.buffer_ids - self._named_keys
        if not keys or not self._can_read:
            return []
        self._named_keys |= keys
        found = self._pairs(replicas, replicas.copies[-1], with_integers=False)
        paths = [pair.path for pair in found if id(pair.original) in keys]
        paths = [path for path in paths if _without_indices(path) not in self._reported]
        self._reported.update(map(_without_indices, paths))
        return paths

    def after_step(self, replicas: Replicas, chunks: Chunks) -> list[str]:
        """Return the paths of the lost writes that have not been returned before."""
        self._first_calls = list(zip(chunks.args[:2], chunks.kwargs[:2], strict=True))
        lost: dict[str, str] = {}
        compared: set[str] = set()
        for replica, rows in zip(replicas.copies, chunks.rows[1:], strict=False):
            for pair, is_written in self._candidates(replicas, replica):
                name = _without_indices(pair.path)
                if name in self._reported or name in lost:
                    continue
                with torch.no_grad():
                    if self._is_lost(pair, replica, is_written, (chunks.rows[0], rows)):
                        lost[name] = pair.path
                if is_written:
                    compared.add(name)
        self._saw_new_write = not compared <= {*self._comparisons, *lost}
        self._comparisons.update(compared)
        self._reported.update(lost)
        self._before = {}
        self._first_calls = []
        return list(lost.values())

    def _pairs(self, replicas: Replicas, replica: Replica, with_integers: bool) -> Iterator[Pair]:
        return pairs(
            replicas.survey.root,
            replica.root,
            devices=(replicas.survey.primary_device, replica.device),
            with_integers=with_integers,
        )

    def _candidates(self, replicas: Replicas, replica: Replica) -> Iterator[tuple[Pair, bool]]:
        """Yield what may differ, each with whether it is known to have been written."""
        written = set(map(id, replica.written_tensors()))
        compares_all = self._compares_all and replica is replicas.copies[-1]
        if not (written or replica.is_changed or compares_all):
            return
        unwritten = set(map(id, replica.tensors.values())) - written
        for pair in self._pairs(replicas, replica, with_integers=bool(self._before)):
            if id(pair.original) in replicas.batch_norms.buffer_ids:
                continue  # batch norm has a warning of its own
            if id(pair.copy) not in unwritten:
                yield pair, True
            elif compares_all:
                yield pair, False

    def _is_lost(
        self, pair: Pair, replica: Replica, is_written: bool, rows: tuple[int, int]
    ) -> bool:
        path, original, copy = pair
        if copy is ABSENT:
            return False
        if _is_new_layer(copy):
            return True
        if isinstance(original, torch.device) or isinstance(copy, torch.device):
            return False
        if isinstance(copy, Tensor):
            return self._is_lost_tensor(pair, replica, is_written, rows)
        if type(copy) is int and type(original) is int:
            return self._is_lost_integer(pair, rows)
        if path.endswith("._is_replica") or (type(copy) is str and copy == str(replica.device)):
            return False
        if isinstance(copy, _VALUES) and isinstance(original, _VALUES):
            return not _are_equal(original, copy)
        # Only this replica's chunk has led to the value.
        is_data = isinstance(copy, (*_VALUES, dict, list, tuple)) and copy is not None
        return is_data and (original is ABSENT or original is None)

    def _is_lost_tensor(
        self, pair: Pair, replica: Replica, is_written: bool, rows: tuple[int, int]
    ) -> bool:
        path, original, copy = pair
        if not isinstance(original, Tensor):
            return is_written
        if not (self._can_read and _is_readable(original) and _is_readable(copy)):
            return is_written and _looks_like_state(copy, replica)
        if is_written and self._comparisons[_without_indices(path)] >= _COMPARISONS:
            return False
        if _tensors_differ(original, copy):
            return True
        if is_written and _looks_like_state(copy, replica) and self._has_equal_chunks():
            return True
        # Chunks of one size raise a count of rows alike, and yet the model has only its own share.
        before = self._before.get(path)
        if rows[0] != rows[1] or not _may_count_rows(original):
            return False
        if not isinstance(before, Tensor) or before.shape != original.shape:
            return False
        growth = (original.cpu().double() - before.cpu().double()).sum().item()
        return growth > 0 and growth % max(rows[0], 1) == 0

    def _has_equal_chunks(self) -> bool:
        """Return whether the first two chunks are the same, so that equal writes prove nothing."""
        first, second = (
            [
                leaf
                for leaf in _tree.flatten(call, CALLER, "arguments")[0]
                if isinstance(leaf, Tensor)
            ]
            for call in self._first_calls
        )
        if len(first) != len(second) or not all(map(_is_readable, first)):
            return False
        return not any(map(_tensors_differ, first, second))

    def _is_lost_integer(self, pair: Pair, rows: tuple[int, int]) -> bool:
        path, original, copy = pair
        before = self._before.get(path)
        if (original, copy) == rows and before != 0:  # it notes the size of the present chunk
            return False
        if original != copy:
            return True
        if type(before) is not int or rows[0] != rows[1] or rows[0] < 2:
            return False
        return original - before == rows[0]


def describe(paths: Sequence[str]) -> str:
    """Return the warning for these lost writes."""
    named = ", ".join(paths[:3])
    if len(paths) > 3:
        named += f" and {len(paths) - 3} more"
    return (
        f"the model writes {named} in forward; only the first chunk's write is kept. Return the "
        "values from forward and store them outside it, and build layers before the first call."
    )
