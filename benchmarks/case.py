"""What a benchmark case is, and which cases a run wants."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

OURS = "pydevsync"
# The rows that hold the project's main targets, and those that show which setting to tune.
HEADLINE, VARIANTS = "headline", "variants"

Work = Callable[[], Any]
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    """The options of a run.

    Attributes:
        seconds: How long the contenders of a case take turns.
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
        if self.group is not None and group != self.group:
            return False
        return not self.patterns or any(pattern in name for pattern in self.patterns)


class Comparison(NamedTuple):
    """One contender's time in units of another's, and the most that we aim for."""

    contender: str
    unit: str
    at_most: float | None = None


@dataclasses.dataclass
class Case:
    """One piece of work, done in several ways.

    Attributes:
        contenders: By name, the work, or the reason why it cannot run here. Ours is ``OURS``, and
            the first of the others that runs is the one that results are checked against.
        targets: By peer, the least speed-up that we aim for.
        traffic: The bytes that must cross the memory bus, for the share of the bandwidth limit.
        traffic_of: The same for contenders that need to move another amount.
        bus_bytes: The bytes of a collective as nccl-tests counts them for its bus bandwidth.
        unchecked: Contenders that only show a bound, and compute something else.
        optional: Peers that are left out, with the reason, if they raise or give another result.
        unprofiled: Peers whose memory does not come from torch.
        reset: Runs untimed before each call.
        agree: In a job of several ranks, turns a count of calls into the one that all will use.
        observe: Runs a contender once and returns further figures about it.
        observed_at_most: By figure, the most that we aim for.
    """

    name: str
    contenders: dict[str, Work | str]
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    traffic: int = 0
    traffic_of: dict[str, int] = dataclasses.field(default_factory=dict)
    bus_bytes: float = 0
    tolerance: float = 1e-4
    unchecked: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    unprofiled: tuple[str, ...] = ()
    reset: Work | None = None
    profile_memory: bool = True
    agree: Callable[[int], int] = int
    observe: Callable[[Work], dict[str, float]] | None = None
    observed_at_most: dict[str, float] = dataclasses.field(default_factory=dict)


class LazyCase(NamedTuple):
    """A case whose tensors are made only if the run selects it."""

    name: str
    build: Callable[[], Case]
    group: str | None = None
