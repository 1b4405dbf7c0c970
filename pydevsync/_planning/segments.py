"""The work and the memory of a device, for any segment of the groups that it might hold."""

import collections
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from pydevsync._planning.groups import Group
from pydevsync._planning.record import ROOT_MODULE, Allocation, Record, Use

# A plan leaves this fraction of a peak free, for the small workspaces of kernels.
_MARGIN = 0.02
# Where sizes depend on values, the order of large and small ones matters too.
_MARGIN_WITH_GUESSES = 0.04
# Only products count as work. The bytes that other operators write decide between equals.
_OPERATIONS_PER_BYTE = 1e-3

# A table has a row for each allocation, and these columns.
_Table = NDArray[numpy.int64]
_COLUMN_COUNT = 4
_SIZE, _START, _END, _USE = range(_COLUMN_COUNT)
_USE_CODES = {use: code for code, use in enumerate(Use)}


class Segment(NamedTuple):
    """What one device holds: the groups from ``start`` to before ``stop``.

    Attributes:
        has_root: Whether it also holds ``ROOT_MODULE``, in case no group does.
    """

    start: int
    stop: int
    has_root: bool = False

    @property
    def groups(self) -> range:
        return range(self.start, self.stop)


class _Copy(NamedTuple):
    """A possible copy and its source, each with its row in the table and its group."""

    allocation: Allocation
    row: int
    group: int
    source: Allocation
    source_row: int
    source_group: int


class _PrefixSums:
    """Holds a number for each group, and adds up those of any segment in constant time."""

    def __init__(self, values: Iterable[int]) -> None:
        self._totals = list(itertools.accumulate(values, initial=0))

    def over(self, segment: Segment) -> int:
        return self._totals[segment.stop] - self._totals[segment.start]


def _bytes_alive_at(time: int, allocations: list[Allocation]) -> int:
    """Return the bytes that exist at a time, without any copies."""
    return sum(
        allocation.size
        for allocation in allocations
        if allocation.source is None and allocation.is_alive_at(time)
    )


def _sum_by_group(by_owner: collections.Counter[int], groups: list[Group]) -> _PrefixSums:
    return _PrefixSums(sum(by_owner[owner] for owner in group.owners) for group in groups)


class SegmentCosts:
    """Answers for any segment from one record, since a peak depends on no other device's segment.

    Args:
        worst_case: The costs of another step of the same model, which must fit too.
    """

    def __init__(
        self, record: Record, groups: list[Group], worst_case: "SegmentCosts | None" = None
    ) -> None:
        self.group_count = len(groups)
        self._worst_case = worst_case
        self._margin = _MARGIN_WITH_GUESSES if record.has_guesses else _MARGIN
        self._end_of_time = len(record.allocations) + 1
        self._needed_by_segment: dict[Segment, int] = {}

        # Unless a group has the root module, it is like one more group after the last.
        self._root_group = len(groups)
        self._group_by_owner = {ROOT_MODULE: self._root_group}
        for index, group in enumerate(groups):
            self._group_by_owner.update(dict.fromkeys(group.owners, index))
        by_group: list[list[Allocation]] = [[] for _ in range(len(groups) + 1)]
        for allocation in record.allocations:
            by_group[self._group_of(allocation)].append(allocation)

        # The rows are sorted by group, so that those of a segment lie together.
        allocations = list(itertools.chain.from_iterable(by_group))
        self._first_rows = list(itertools.accumulate(map(len, by_group), initial=0))
        self._table = self._make_table(allocations)
        self._copies = self._find_copies(record, allocations)
        self._copies_with_gradient = [copy for copy in self._copies if copy.allocation.has_gradient]

        self._operations = _sum_by_group(record.operations, groups)
        self._written_bytes = _sum_by_group(record.written_bytes, groups)
        self._bytes_after_forward = _PrefixSums(
            _bytes_alive_at(record.forward_end, of_group) for of_group in by_group
        )
        self._bytes_after_step = _PrefixSums(
            _bytes_alive_at(len(record.allocations), of_group) for of_group in by_group
        )

    def _group_of(self, allocation: Allocation) -> int:
        owner = allocation.default_owner if allocation.owner is None else allocation.owner
        return self._group_by_owner[owner]

    def _make_table(self, allocations: list[Allocation]) -> _Table:
        rows = []
        for allocation in allocations:
            end = self._end_of_time if allocation.end is None else allocation.end
            rows.append((allocation.size, allocation.start, end, _USE_CODES[allocation.use]))
        return numpy.array(rows, dtype=numpy.int64).reshape(-1, _COLUMN_COUNT)

    def _find_copies(self, record: Record, allocations_by_row: list[Allocation]) -> list[_Copy]:
        """Return the latest first, so that the life of a copy's copy passes on to the original."""
        rows = {allocation: row for row, allocation in enumerate(allocations_by_row)}
        return [
            _Copy(
                allocation,
                row=rows[allocation],
                group=self._group_of(allocation),
                source=allocation.source,
                source_row=rows[allocation.source],
                source_group=self._group_of(allocation.source),
            )
            for allocation in reversed(record.allocations)
            if allocation.source is not None
        ]

    def operations(self, segment: Segment) -> int:
        """Return the floating-point operations of a segment's products."""
        return self._operations.over(segment)

    def work(self, segment: Segment) -> float:
        """Return the measure that the search evens out."""
        return self.operations(segment) + _OPERATIONS_PER_BYTE * self._written_bytes.over(segment)

    def needed_at_least(self, segment: Segment) -> int:
        """Return a quick lower bound of ``needed``, from two times with much memory in use."""
        size = max(self._bytes_after_forward.over(segment), self._bytes_after_step.over(segment))
        return size + math.ceil(size * self._margin)

    def needed(self, segment: Segment) -> int:
        """Return the smallest limit that is safe for a segment: its peak and a margin."""
        if segment not in self._needed_by_segment:
            peak = self.peak(segment)
            needed = peak + max(math.ceil(peak * self._margin), self._reordering_bytes(segment))
            if self._worst_case is not None:
                needed = max(needed, self._worst_case.needed(segment))
            self._needed_by_segment[segment] = needed
        return self._needed_by_segment[segment]

    def _reordering_bytes(self, segment: Segment) -> int:
        """Return what another order of the backward pass may add to a peak.

        If several gradients come from other devices, as in an encoder-decoder model, the work for
        one may start while another still waits beside its activation. And the gradients of a
        tensor that several parts take are summed sooner where it is not copied.
        """
        groups = segment.groups
        incoming_sizes = []
        gradient_counts: collections.Counter[Allocation] = collections.Counter()
        for copy in self._copies_with_gradient:
            if copy.source_group in groups:
                gradient_counts[copy.source] += 1
                if copy.group not in groups:
                    incoming_sizes.append(copy.allocation.size)
        sizes = [source.size for source, count in gradient_counts.items() if count > 1]
        if len(incoming_sizes) > 1:
            sizes.append(2 * max(incoming_sizes))
        return max(sizes, default=0)

    def _table_of(self, segment: Segment) -> _Table:
        """Return a new table of a device's allocations. A copy within the device is not made."""
        groups = set(segment.groups)
        if segment.has_root:
            groups.add(self._root_group)
        table = self._table.copy()
        for copy in self._copies:
            if copy.group in groups and copy.source_group in groups:
                table[copy.row, _SIZE] = 0
                source_end = max(table[copy.source_row, _END], table[copy.row, _END])
                table[copy.source_row, _END] = source_end
        rows = table[self._first_rows[segment.start] : self._first_rows[segment.stop]]
        if segment.has_root:
            root_rows = table[self._first_rows[self._root_group] :]
            return numpy.concatenate([rows, root_rows])
        return rows

    def _bytes_over_time(self, table: _Table) -> NDArray[numpy.float64]:
        times = self._end_of_time + 1
        allocated = numpy.bincount(table[:, _START], weights=table[:, _SIZE], minlength=times)
        freed = numpy.bincount(table[:, _END], weights=table[:, _SIZE], minlength=times)
        return numpy.cumsum(allocated - freed, dtype=numpy.float64)

    def peak(self, segment: Segment) -> int:
        return int(self._bytes_over_time(self._table_of(segment)).max())

    def accumulating_peak(self, segment: Segment) -> int:
        """Return the peak of a step that starts with the gradients of an earlier one."""
        table = self._table_of(segment)
        is_gradient = table[:, _USE] == _USE_CODES[Use.GRADIENTS]
        table[is_gradient, _START] = 0
        return int(self._bytes_over_time(table).max())

    def bytes_at_peak(self, segment: Segment) -> dict[Use, int]:
        table = self._table_of(segment)
        time = self._bytes_over_time(table).argmax()
        alive = table[(table[:, _START] <= time) & (time < table[:, _END])]
        return {
            use: int(alive[alive[:, _USE] == code, _SIZE].sum()) for use, code in _USE_CODES.items()
        }
