"""The work and the memory of a device, for any run of groups that it might hold."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from pydevsync._planning.groups import Group
from pydevsync._planning.record import ROOT, Allocation, Record, Use

# A plan leaves this part of a peak free, for the small workspaces of kernels.
_MARGIN = 0.02
# Where sizes depend on values, the order of large and small ones matters too.
_MARGIN_WITH_GUESSES = 0.04
_USES = list(Use)
# The columns of a table of allocations.
_SIZE, _START, _END, _USE = range(4)
# Only products count as work. The bytes that other operators write decide between equals.
_OPERATIONS_PER_BYTE = 1e-3


class Share(NamedTuple):
    """What one device holds: the groups from ``start`` to before ``stop``, and perhaps ``ROOT``."""

    start: int
    stop: int
    has_root: bool = False


def _running_totals_at(time: int, by_group: list[list[Allocation]]) -> list[int]:
    """Return the bytes that the groups before each one hold at a time, without any copies."""

    def is_held(allocation: Allocation) -> bool:
        has_ended = allocation.end is not None and allocation.end <= time
        return allocation.start <= time and not has_ended and allocation.source is None

    sizes = [sum(each.size for each in group if is_held(each)) for group in by_group]
    return [0, *itertools.accumulate(sizes)]


class Loads:
    """Answers for any share from one record, since a peak depends on no other device's share.

    Args:
        worst_case: The loads of another step of the same model, which must fit too.
    """

    def __init__(
        self, record: Record, groups: list[Group], worst_case: "Loads | None" = None
    ) -> None:
        self.count = len(groups)
        self._worst_case = worst_case
        self._margin = _MARGIN_WITH_GUESSES if record.has_guesses else _MARGIN
        self._end = len(record.allocations) + 1
        # Unless a group has ROOT, it is like one more group after the last.
        self._group_of = {ROOT: self.count}
        for index, group in enumerate(groups):
            self._group_of.update(dict.fromkeys(group.places, index))

        by_group: list[list[Allocation]] = [[] for _ in range(self.count + 1)]
        for allocation in record.allocations:
            by_group[self._group(allocation)].append(allocation)
        ordered = list(itertools.chain.from_iterable(by_group))
        rows = {allocation: row for row, allocation in enumerate(ordered)}
        self._first_rows = [0, *itertools.accumulate(map(len, by_group))]
        self._table = numpy.array([self._row(each) for each in ordered], dtype=numpy.int64)
        self._table = self._table.reshape(-1, 4)
        # Latest first, so that the life of a copy's copy passes on to the original.
        copies = [each for each in reversed(record.allocations) if each.source is not None]
        self._copies = [
            (rows[copy], self._group(copy), rows[copy.source], self._group(copy.source))
            for copy in copies
            if copy.source is not None
        ]
        self._with_gradient = [copy for copy in copies if copy.has_gradient]

        operations = [sum(record.operations[place] for place in each.places) for each in groups]
        written = [sum(record.written_bytes[place] for place in each.places) for each in groups]
        self._operations = [0, *itertools.accumulate(operations)]
        self._written = [0, *itertools.accumulate(written)]
        self._after_forward = _running_totals_at(record.forward_end, by_group)
        self._after_step = _running_totals_at(len(record.allocations), by_group)
        self._needed: dict[Share, int] = {}

    def _group(self, allocation: Allocation) -> int:
        place = allocation.place
        return self._group_of[allocation.nearby_place if place is None else place]

    def _row(self, allocation: Allocation) -> tuple[int, int, int, int]:
        end = self._end if allocation.end is None else allocation.end
        return allocation.size, allocation.start, end, _USES.index(allocation.use)

    def operations(self, share: Share) -> int:
        return self._operations[share.stop] - self._operations[share.start]

    def work(self, share: Share) -> float:
        written = self._written[share.stop] - self._written[share.start]
        return self.operations(share) + _OPERATIONS_PER_BYTE * written

    def least_needed(self, share: Share) -> int:
        """Return a bound that is quick to find, from two times at which much memory is in use."""
        least = max(
            totals[share.stop] - totals[share.start]
            for totals in (self._after_forward, self._after_step)
        )
        return least + math.ceil(least * self._margin)

    def needed(self, share: Share) -> int:
        """Return the smallest limit that is safe for a share."""
        if share not in self._needed:
            peak = self.peak(share)
            margin = max(math.ceil(peak * self._margin), self._reordering_bytes(share))
            at_worst = 0 if self._worst_case is None else self._worst_case.needed(share)
            self._needed[share] = max(peak + margin, at_worst)
        return self._needed[share]

    def _reordering_bytes(self, share: Share) -> int:
        """Return what another order of the backward pass may add to a peak.

        If several gradients come from other devices, as in an encoder-decoder model, the work for
        one may start while another still waits beside its activation. And the gradients of a
        tensor that several parts take are summed sooner where it is not copied.
        """
        held = range(share.start, share.stop)
        incoming = []
        uses: collections.Counter[Allocation] = collections.Counter()
        for copy in self._with_gradient:
            assert copy.source is not None
            if self._group(copy.source) in held:
                uses[copy.source] += 1
                if self._group(copy) not in held:
                    incoming.append(copy.size)
        early_sum = max((source.size for source, count in uses.items() if count > 1), default=0)
        return max(early_sum, 2 * max(incoming)) if len(incoming) > 1 else early_sum

    def _allocations(self, share: Share) -> NDArray[numpy.int64]:
        """Return the rows of a device's allocations. A copy within the device is not made."""
        held = set(range(share.start, share.stop))
        if share.has_root:
            held.add(self.count)
        table = self._table.copy()
        for row, group, source_row, source_group in self._copies:
            if group in held and source_group in held:
                table[row, _SIZE] = 0
                table[source_row, _END] = max(table[source_row, _END], table[row, _END])
        rows = table[self._first_rows[share.start] : self._first_rows[share.stop]]
        if share.has_root:
            return numpy.concatenate([rows, table[self._first_rows[self.count] :]])
        return rows

    def _bytes_over_time(self, table: NDArray[numpy.int64]) -> NDArray[numpy.float64]:
        taken = numpy.bincount(table[:, _START], table[:, _SIZE], minlength=self._end + 1)
        freed = numpy.bincount(table[:, _END], table[:, _SIZE], minlength=self._end + 1)
        return numpy.cumsum(taken - freed, dtype=numpy.float64)

    def peak(self, share: Share) -> int:
        return int(self._bytes_over_time(self._allocations(share)).max())

    def accumulating_peak(self, share: Share) -> int:
        """Return the peak of a step that starts with the gradients of an earlier one."""
        table = self._allocations(share)
        table[table[:, _USE] == _USES.index(Use.GRADIENTS), _START] = 0
        return int(self._bytes_over_time(table).max())

    def bytes_at_peak(self, share: Share) -> dict[Use, int]:
        table = self._allocations(share)
        time = self._bytes_over_time(table).argmax()
        live = table[(table[:, _START] <= time) & (time < table[:, _END])]
        return {use: int(live[live[:, _USE] == _USES.index(use), _SIZE].sum()) for use in Use}
