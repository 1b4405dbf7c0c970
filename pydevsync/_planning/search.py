"""Finds where to cut the sequence of groups, so that each device gets one run of them."""

import math
import operator
from collections.abc import Callable

from pydevsync._planning.loads import Loads, Share

Cost = Callable[[int, Share], float]


class Search:
    """Compares all the ways to cut.

    Args:
        limits: The bytes of each device, in the order of the stages.
        root_stage: The stage that gets ``ROOT``, if no group has it.
    """

    def __init__(self, loads: Loads, limits: list[int], root_stage: int) -> None:
        self._loads = loads
        self._limits = limits
        self._root_stage = root_stage

    def _cheapest(
        self, combine: Callable[[float, float], float], *, at_least: Cost, exactly: Cost
    ) -> list[Share] | None:
        """Return the shares with the lowest combined cost, or None if no cost is finite.

        A peak takes time to find, so an exact cost is asked for only if its bound could win.
        """
        count = self._loads.count
        # For each count of groups, the best way to give them to the stages so far.
        best: dict[int, tuple[float, list[Share]]] = {0: (0.0, [])}
        for stage in range(len(self._limits)):
            earlier = best
            best = {stop: (cost, [*way, Share(stop, stop)]) for stop, (cost, way) in best.items()}
            is_last = stage == len(self._limits) - 1
            for stop in range(count if is_last else 1, count + 1):
                has_root = stage == self._root_stage
                shares = [Share(start, stop, has_root) for start in earlier if start < stop]
                bounds = [combine(earlier[each.start][0], at_least(stage, each)) for each in shares]
                lowest = best[stop][0] if stop in best else math.inf
                for bound, share in sorted(zip(bounds, shares, strict=True)):
                    if bound >= lowest:
                        break
                    cost_before, way = earlier[share.start]
                    cost = combine(cost_before, exactly(stage, share))
                    if cost < lowest:
                        lowest = cost
                        best[stop] = cost, [*way, share]
        return best[count][1] if count in best else None

    def _least_excess(self, stage: int, share: Share) -> float:
        return self._loads.least_needed(share) - self._limits[stage]

    def excess(self, stage: int, share: Share) -> int:
        """Return the bytes that a device lacks for a share, which are negative if it fits."""
        return self._loads.needed(share) - self._limits[stage]

    def _cheapest_that_fits(
        self, combine: Callable[[float, float], float], cost: Callable[[Share], float]
    ) -> list[Share] | None:
        def at_least(stage: int, share: Share) -> float:
            return cost(share) if self._least_excess(stage, share) <= 0 else math.inf

        def exactly(stage: int, share: Share) -> float:
            return cost(share) if self.excess(stage, share) <= 0 else math.inf

        return self._cheapest(combine, at_least=at_least, exactly=exactly)

    def most_even(self) -> list[Share] | None:
        """Return the shares that fit and give the busiest device least work, or None if none fit.

        Among those, the other devices' work is as even as it can be.
        """
        work = self._loads.work
        shares = self._cheapest_that_fits(max, work)
        if shares is None:
            return None
        most = max(map(work, shares))

        def squared_work(share: Share) -> float:
            return work(share) ** 2 if work(share) <= most else math.inf

        return self._cheapest_that_fits(operator.add, squared_work)

    def nearest_to_fitting(self) -> list[Share]:
        """Return the shares for which the device that lacks most lacks least."""
        shares = self._cheapest(max, at_least=self._least_excess, exactly=self.excess)
        assert shares is not None
        return shares
