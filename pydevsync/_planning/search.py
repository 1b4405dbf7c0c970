"""Finds where to cut the sequence of groups, so that each device gets one segment of it.

A stage is a device's position in that sequence. The search is dynamic programming: the best cut of
the first groups over some stages extends the best cut of fewer groups over one stage fewer.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from pydevsync._planning.segments import Segment, SegmentCosts

# Takes a stage and its segment. An infinite cost rules the segment out.
_Cost = Callable[[int, Segment], float]


class _Objective(NamedTuple):
    """What a search minimizes.

    Attributes:
        lower_bound: Is quick to find, and at most ``cost``.
        combine: Joins the cost of the earlier stages with that of the next.
    """

    cost: _Cost
    lower_bound: _Cost
    combine: Callable[[float, float], float]


class _Cut(NamedTuple):
    """The segments of the first stages, and their combined cost."""

    cost: float
    segments: list[Segment]


class Search:
    """Compares all the ways to cut.

    Args:
        limits: The bytes of each device, in the order of the stages.
        root_stage: The stage that gets ``ROOT_MODULE``, if no group has it.
    """

    def __init__(self, costs: SegmentCosts, limits: list[int], root_stage: int) -> None:
        self._costs = costs
        self._limits = limits
        self._root_stage = root_stage

    def most_even(self) -> list[Segment] | None:
        """Return the segments that fit and give the busiest device least work, or None if none fit.

        Among those, the other devices' work is as even as it can be.
        """
        work = self._costs.work
        segments = self._cheapest_that_fits(work, combine=max)
        if segments is None:
            return None
        busiest = max(map(work, segments))

        def squared_work(segment: Segment) -> float:
            return work(segment) ** 2 if work(segment) <= busiest else math.inf

        return self._cheapest_that_fits(squared_work, combine=operator.add)

    def nearest_to_fitting(self) -> list[Segment]:
        """Return the segments for which the device that lacks most lacks least."""
        objective = _Objective(self._shortfall, lower_bound=self._least_shortfall, combine=max)
        segments = self._cheapest(objective)
        assert segments is not None
        return segments

    def _shortfall(self, stage: int, segment: Segment) -> int:
        """Return the bytes that a device lacks for a segment, which are at most 0 if it fits."""
        return self._costs.needed(segment) - self._limits[stage]

    def _least_shortfall(self, stage: int, segment: Segment) -> int:
        return self._costs.needed_at_least(segment) - self._limits[stage]

    def _cheapest_that_fits(
        self, cost: Callable[[Segment], float], *, combine: Callable[[float, float], float]
    ) -> list[Segment] | None:
        def cost_if_fitting(stage: int, segment: Segment) -> float:
            return cost(segment) if self._shortfall(stage, segment) <= 0 else math.inf

        def lower_bound(stage: int, segment: Segment) -> float:
            return cost(segment) if self._least_shortfall(stage, segment) <= 0 else math.inf

        return self._cheapest(_Objective(cost_if_fitting, lower_bound, combine))

    def _cheapest(self, objective: _Objective) -> list[Segment] | None:
        """Return the segments with the lowest combined cost, or None if no cost is finite."""
        group_count = self._costs.group_count
        last_stage = len(self._limits) - 1
        # For each count of groups, the best way to give them to the stages so far.
        cuts = {0: _Cut(cost=0.0, segments=[])}
        for stage in range(last_stage + 1):
            earlier_cuts = cuts
            cuts = {}
            # The last stage must take all that is left.
            first_stop = group_count if stage == last_stage else 0
            for stop in range(first_stop, group_count + 1):
                cut = self._best_extension(objective, earlier_cuts, stage=stage, stop=stop)
                if cut is not None:
                    cuts[stop] = cut
        return cuts[group_count].segments if group_count in cuts else None

    def _best_extension(
        self, objective: _Objective, earlier_cuts: dict[int, _Cut], *, stage: int, stop: int
    ) -> _Cut | None:
        """Return the best cut in which this stage's segment ends at ``stop``, if any is finite.

        A peak takes time to find, so an exact cost is asked for only if its bound could win.
        """
        best = None
        lowest_cost = math.inf
        if stop in earlier_cuts:
            # The stage may stay empty.
            earlier = earlier_cuts[stop]
            best = _Cut(earlier.cost, [*earlier.segments, Segment(stop, stop)])
            lowest_cost = earlier.cost

        has_root = stage == self._root_stage
        candidates = []
        for start, earlier in earlier_cuts.items():
            if start < stop:
                segment = Segment(start, stop, has_root)
                bound = objective.combine(earlier.cost, objective.lower_bound(stage, segment))
                candidates.append((bound, segment))
        for bound, segment in sorted(candidates):
            if bound >= lowest_cost:
                break
            earlier = earlier_cuts[segment.start]
            cost = objective.combine(earlier.cost, objective.cost(stage, segment))
            if cost < lowest_cost:
                lowest_cost = cost
                best = _Cut(cost, [*earlier.segments, segment])
        return best
