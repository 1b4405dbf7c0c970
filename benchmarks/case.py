"""Describes a benchmark case, and the options that choose the cases of a run.

A *case* is one piece of work, such as a loss on logits of one size. Its *contenders* are the ways
of doing that work: ours, and those of the *peers* that a user would otherwise write.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# The name of our contender. The names of its variants start with it too.
OURS = "pydevsync"

# The groups of cases that ``--group`` selects.
HEADLINE = "headline"  # the main results
VARIANTS = "variants"  # those that show which setting to tune

# Does the work once, and returns tensors, alone or in containers, to compare with the peer's.
Work = Callable[[], object]
# By name, each contender's work, or the reason why it cannot run here.
Contenders = dict[str, Work | str]
# By name, measurements other than time, such as a count of copies.
Figures = dict[str, float]
# A measured case, as it is written to the JSON file.
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of a run.

    Attributes:
        quick: Use small sizes, which show only that the cases run.
        seconds: How long the contenders of a case take turns.
        compile: Let ``torch.compile`` compete.
        patterns: If there are any, a case must have one of them in its name.
        group: If given, a case must belong to it.
    """

    device: torch.device
    quick: bool
    seconds: float
    compile: bool = True
    patterns: tuple[str, ...] = ()
    group: str | None = None

    def selects(self, name: str, group: str | None = None) -> bool:
        """Return whether the run includes the case of this name and group."""
        if self.group is not None and group != self.group:
            return False
        return not self.patterns or any(pattern in name for pattern in self.patterns)


class Comparison(NamedTuple):
    """Asks for the time of ``contender`` as a multiple of the time of the contender ``unit``.

    ``at_most`` is the largest multiple that we aim for.
    """

    contender: str
    unit: str
    at_most: float | None = None


@dataclasses.dataclass
class Case:
    """One piece of work, done in several ways.

    Attributes:
        contenders: Ours is named ``OURS``. Results are checked against the first peer that runs.
        targets: By peer, the least speed-up that we aim for.
        memory_traffic: The bytes that must cross the memory bus, from which the share of a copy's
            bandwidth is computed.
        memory_traffic_of: The same, for contenders that must move another amount.
        bus_bytes: The bytes of a collective as nccl-tests counts them for its bus bandwidth.
        tolerance: The largest error of a result, relative to the peer's largest value.
        unchecked: Contenders that compute something else, and only show a bound.
        optional: Peers that are left out, with the reason, if they raise or give another result.
        unprofiled: Peers whose memory does not come from torch.
        reset: Runs untimed before each call.
        profile_memory: Measure each contender's peak memory.
        agree_on_count: In a job of several ranks, turns this rank's count of calls into the one
            that all ranks will use.
        observe: Takes the work of any contender, and returns further figures about it.
        observe_ours: Returns further figures that only our contender has.
        observed_at_most: By figure of our contender, the most that we aim for.
        observed_at_least: By figure of our contender, the least that we aim for.
    """

    name: str
    contenders: Contenders
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    memory_traffic: int = 0
    memory_traffic_of: dict[str, int] = dataclasses.field(default_factory=dict)
    bus_bytes: float = 0
    tolerance: float = 1e-4
    unchecked: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    unprofiled: tuple[str, ...] = ()
    reset: Callable[[], object] | None = None
    profile_memory: bool = True
    agree_on_count: Callable[[int], int] = lambda count: count
    observe: Callable[[Work], Figures] | None = None
    observe_ours: Callable[[], Figures] | None = None
    observed_at_most: Figures = dataclasses.field(default_factory=dict)
    observed_at_least: Figures = dataclasses.field(default_factory=dict)


class LazyCase(NamedTuple):
    """A case whose tensors are made only if the run selects it."""

    name: str
    build: Callable[[], Case]
    group: str | None = None
