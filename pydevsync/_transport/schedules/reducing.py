"""Schedules for reductions.

Each piece has an owner, which fetches its terms, combines them from first to last, and sends the
result to the outputs. So an element is computed once, whatever the schedule. The owners work in
stages, one piece each: while the terms of a stage arrive, the results of the one before leave.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydevsync._transport.schedules.steps import (
    Job,
    PieceSizes,
    Schedule,
    Segment,
    Step,
    cut,
    divided_up,
    length_of,
    round_of,
)

# Results that leave their owner take one stage longer. With this many, that adds a quarter.
_RELAY_STAGES = 4
# An owner has working memory for this many stages.
_STAGES_IN_FLIGHT = 2


class Leaf(NamedTuple):
    """Its buffers are the terms and then the outputs, after those of the leaves before it."""

    size: int
    terms: tuple[int, ...]
    outputs: tuple[int, ...]


class _Piece(NamedTuple):
    segments: list[Segment]
    terms: tuple[int, ...]
    outputs: tuple[int, ...]


def _owners(terms: Sequence[int], outputs: Sequence[int], is_alone: bool) -> list[int]:
    """A lone output would receive every term, so the senders combine them on the way."""
    senders = sorted(set(terms).difference(outputs))
    if is_alone and len(set(outputs)) == 1 and len(senders) > 1:
        return senders
    return sorted(set(outputs))


def _pieces_by_owner(leaves: Sequence[Leaf], sizes: PieceSizes) -> dict[int, list[_Piece]]:
    alike: dict[tuple[tuple[int, ...], ...], list[tuple[int, int]]] = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        alike[leaf.terms, leaf.outputs].append((number, leaf.size))
    pieces: dict[int, list[_Piece]] = collections.defaultdict(list)
    for (terms, outputs), members in alike.items():
        owners = _owners(terms, outputs, is_alone=len(alike) == 1)
        share = divided_up(sum(size for _, size in members), len(owners))
        stages = divided_up(share, sizes.largest)
        if owners[0] not in outputs:
            stages = max(stages, min(share // sizes.smallest, _RELAY_STAGES))
        for owner, segments in zip(itertools.cycle(owners), cut(members, stages * len(owners))):
            pieces[owner].append(_Piece(segments, terms, outputs))
    return pieces


class _Owner:
    """The steps of one owner. Its scratch has a slot for each array that is elsewhere."""

    def __init__(
        self, device: int, pieces: list[_Piece], first_buffers: Sequence[int], scratch: int
    ) -> None:
        self.device = device
        self.pieces = pieces
        self._first_buffers = first_buffers
        self._scratch = scratch
        self._slot_size = max(length_of(piece.segments) for piece in pieces)
        self._slots = max(len(self._fetched(piece)) for piece in pieces)
        self._slots += any(device not in piece.outputs for piece in pieces)
        self.scratch_size = min(len(pieces), _STAGES_IN_FLIGHT) * self._slots * self._slot_size
        # By stage, the numbers of the steps that have been queued.
        self.fetches: dict[int, list[int]] = collections.defaultdict(list)
        self.reductions: dict[int, list[int]] = collections.defaultdict(list)
        self.deliveries: dict[int, list[int]] = collections.defaultdict(list)

    def _fetched(self, piece: _Piece) -> list[int]:
        return [term for term, device in enumerate(piece.terms) if device != self.device]

    def _in_slot(self, stage: int, slot: int, segment: Segment) -> tuple[int, int]:
        slot += stage % _STAGES_IN_FLIGHT * self._slots
        return self._scratch, slot * self._slot_size + segment.offset

    def _in_array(self, array: int, segment: Segment) -> tuple[int, int]:
        return self._first_buffers[segment.leaf] + array, segment.start

    def _results(self, stage: int, segment: Segment) -> tuple[tuple[int, int], ...]:
        """Return where a segment's result is written: the owner's outputs, or its last slot."""
        piece = self.pieces[stage]
        outputs = enumerate(piece.outputs, start=len(piece.terms))
        own = [self._in_array(array, segment) for array, device in outputs if device == self.device]
        return tuple(own) or (self._in_slot(stage, self._slots - 1, segment),)

    def fetch(self, stage: int) -> Iterator[Step]:
        piece = self.pieces[stage]
        earlier_readers = tuple(self.reductions[stage - _STAGES_IN_FLIGHT])
        for slot, term in enumerate(self._fetched(piece)):
            jobs = tuple(
                Job(
                    leaf=segment.leaf,
                    size=segment.size,
                    reads=(self._in_array(term, segment),),
                    writes=(self._in_slot(stage, slot, segment),),
                )
                for segment in piece.segments
            )
            yield Step(piece.terms[term], self.device, jobs, writes_after=earlier_readers)

    def reduce(self, stage: int) -> Step:
        piece = self.pieces[stage]
        slots = {term: slot for slot, term in enumerate(self._fetched(piece))}
        jobs = []
        for segment in piece.segments:
            reads = tuple(
                self._in_slot(stage, slots[term], segment)
                if term in slots
                else self._in_array(term, segment)
                for term in range(len(piece.terms))
            )
            jobs.append(Job(segment.leaf, segment.size, reads, self._results(stage, segment)))
        is_in_slot = self.device not in piece.outputs
        earlier_readers = self.deliveries[stage - _STAGES_IN_FLIGHT] if is_in_slot else ()
        return Step(
            source=self.device,
            target=self.device,
            jobs=tuple(jobs),
            reads_after=tuple(self.fetches[stage]),
            writes_after=tuple(earlier_readers),
        )

    def deliver(self, stage: int) -> Iterator[Step]:
        piece = self.pieces[stage]
        for array, device in enumerate(piece.outputs, start=len(piece.terms)):
            if device == self.device:
                continue
            jobs = tuple(
                Job(
                    leaf=segment.leaf,
                    size=segment.size,
                    reads=self._results(stage, segment)[:1],
                    writes=(self._in_array(array, segment),),
                )
                for segment in piece.segments
            )
            yield Step(self.device, device, jobs, reads_after=tuple(self.reductions[stage]))


@functools.lru_cache(maxsize=64)
def schedule_of(leaves: tuple[Leaf, ...], devices: int, sizes: PieceSizes) -> Schedule:
    counts = (len(leaf.terms) + len(leaf.outputs) for leaf in leaves)
    *first_buffers, first_scratch = itertools.accumulate(counts, initial=0)
    owners = [
        _Owner(device, pieces, first_buffers, scratch=first_scratch + device)
        for device, pieces in _pieces_by_owner(leaves, sizes).items()
    ]
    steps: list[Step] = []

    def queue(step: Step, numbers: list[int]) -> None:
        numbers.append(len(steps))
        steps.append(step)

    for stage in range(1 + max(len(owner.pieces) for owner in owners)):
        fetching = [owner for owner in owners if stage < len(owner.pieces)]
        delivering = [owner for owner in owners if 0 < stage <= len(owner.pieces)]
        copies = []
        for owner in fetching:
            copies += [(step, owner.fetches[stage]) for step in owner.fetch(stage)]
        for owner in delivering:
            copies += [(step, owner.deliveries[stage - 1]) for step in owner.deliver(stage - 1)]
        copies.sort(key=lambda copy: round_of(copy[0].source, copy[0].target, devices))
        for step, numbers in copies:
            queue(step, numbers)
        for owner in fetching:
            queue(owner.reduce(stage), owner.reductions[stage])

    scratch = {owner.device: owner.scratch_size for owner in owners}
    return Schedule(steps, [scratch.get(device, 0) for device in range(devices)])
