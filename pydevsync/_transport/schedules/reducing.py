"""Schedules for reductions.

Each piece has an *owner*, which fetches its inputs, combines them from first to last, and delivers
the result to the outputs. So an element is computed once, whatever the schedule. The owners work in
*stages*, one piece each: while the inputs of a stage arrive, the results of the one before leave.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydevsync._transport.schedules.steps import (
    Job,
    Location,
    PieceSizes,
    Schedule,
    Segment,
    Step,
    ceil_div,
    length_of,
    round_of,
    split_into_pieces,
)

# Results that leave their owner take one stage longer. With this many, that adds a quarter.
_RELAY_STAGES = 4
# An owner has working memory for this many stages.
_STAGES_IN_FLIGHT = 2

_Devices = tuple[int, ...]


class Leaf(NamedTuple):
    """A tensor to reduce, with the devices of its inputs and its outputs.

    Its buffers are the inputs and then the outputs, numbered after those of the leaves before it.
    """

    size: int
    inputs: _Devices
    outputs: _Devices


class _Piece(NamedTuple):
    """Segments of leaves whose inputs and outputs are on the same devices."""

    segments: list[Segment]
    inputs: _Devices
    outputs: _Devices


def _choose_owners(inputs: _Devices, outputs: _Devices, *, is_only_group: bool) -> list[int]:
    """Return the devices that share the work on a group of leaves.

    Usually they are those of the outputs. But a single output's link would carry every input, so
    there the senders combine them on the way, unless other groups keep their links busy.
    """
    senders = sorted(set(inputs).difference(outputs))
    if is_only_group and len(set(outputs)) == 1 and len(senders) > 1:
        return senders
    return sorted(set(outputs))


def _assign_pieces(leaves: Sequence[Leaf], piece_sizes: PieceSizes) -> dict[int, list[_Piece]]:
    """Split the leaves into pieces, and return those of each owner in the order of its stages."""
    # By the devices of their inputs and outputs, the numbers and sizes of the leaves.
    groups: dict[tuple[_Devices, _Devices], dict[int, int]] = collections.defaultdict(dict)
    for number, leaf in enumerate(leaves):
        groups[leaf.inputs, leaf.outputs][number] = leaf.size

    pieces_by_owner: dict[int, list[_Piece]] = collections.defaultdict(list)
    for (inputs, outputs), leaf_sizes in groups.items():
        owners = _choose_owners(inputs, outputs, is_only_group=len(groups) == 1)
        bytes_per_owner = ceil_div(sum(leaf_sizes.values()), len(owners))
        stages = ceil_div(bytes_per_owner, piece_sizes.largest)
        if owners[0] not in outputs:
            stages = max(stages, min(bytes_per_owner // piece_sizes.smallest, _RELAY_STAGES))
        pieces = split_into_pieces(leaf_sizes, stages * len(owners))
        for owner, segments in zip(itertools.cycle(owners), pieces):
            pieces_by_owner[owner].append(_Piece(segments, inputs, outputs))
    return pieces_by_owner


class _Owner:
    """Makes the steps of one owner.

    For each stage in flight, its scratch buffer has a *slot* for each input that it fetches. If it
    has no output of its own, a last slot holds the result.

    Args:
        pieces: Its piece for each stage.
        first_buffers: The number of each leaf's first buffer.
        scratch_buffer: The number of its scratch buffer.
    """

    def __init__(
        self, device: int, pieces: list[_Piece], first_buffers: Sequence[int], scratch_buffer: int
    ) -> None:
        self.device = device
        self.pieces = pieces
        self._first_buffers = first_buffers
        self._scratch_buffer = scratch_buffer
        self._slot_size = max(length_of(piece.segments) for piece in pieces)
        self._slots_per_stage = max(len(self._remote_inputs(piece)) for piece in pieces)
        if any(device not in piece.outputs for piece in pieces):
            self._slots_per_stage += 1
        stages_in_flight = min(len(pieces), _STAGES_IN_FLIGHT)
        self.scratch_size = stages_in_flight * self._slots_per_stage * self._slot_size
        # By stage, the numbers of its steps in the schedule. make_schedule fills these in.
        self.fetches: dict[int, list[int]] = collections.defaultdict(list)
        self.reductions: dict[int, list[int]] = collections.defaultdict(list)
        self.deliveries: dict[int, list[int]] = collections.defaultdict(list)

    def _remote_inputs(self, piece: _Piece) -> list[int]:
        """Return the indices of the inputs that are on other devices."""
        return [index for index, device in enumerate(piece.inputs) if device != self.device]

    def _in_slot(self, stage: int, slot: int, segment: Segment) -> Location:
        first_slot = (stage % _STAGES_IN_FLIGHT) * self._slots_per_stage
        return self._scratch_buffer, (first_slot + slot) * self._slot_size + segment.offset

    def _in_input(self, index: int, segment: Segment) -> Location:
        return self._first_buffers[segment.leaf] + index, segment.start

    def _in_output(self, piece: _Piece, index: int, segment: Segment) -> Location:
        return self._first_buffers[segment.leaf] + len(piece.inputs) + index, segment.start

    def _result_locations(self, stage: int, segment: Segment) -> tuple[Location, ...]:
        """Return where a segment's result is written: the owner's outputs, or its last slot."""
        piece = self.pieces[stage]
        if self.device not in piece.outputs:
            return (self._in_slot(stage, self._slots_per_stage - 1, segment),)
        return tuple(
            self._in_output(piece, index, segment)
            for index, device in enumerate(piece.outputs)
            if device == self.device
        )

    def fetch(self, stage: int) -> Iterator[Step]:
        """Yield the copies of a stage's remote inputs to their slots."""
        piece = self.pieces[stage]
        earlier_readers = tuple(self.reductions[stage - _STAGES_IN_FLIGHT])
        for slot, index in enumerate(self._remote_inputs(piece)):
            jobs = tuple(
                Job(
                    leaf=segment.leaf,
                    size=segment.size,
                    reads=(self._in_input(index, segment),),
                    writes=(self._in_slot(stage, slot, segment),),
                )
                for segment in piece.segments
            )
            yield Step(piece.inputs[index], self.device, jobs, writes_after=earlier_readers)

    def reduce(self, stage: int) -> Step:
        """Return the step that combines a stage's inputs."""
        piece = self.pieces[stage]
        slot_by_input = {index: slot for slot, index in enumerate(self._remote_inputs(piece))}
        jobs = []
        for segment in piece.segments:
            reads = []
            for index in range(len(piece.inputs)):
                if index in slot_by_input:
                    reads.append(self._in_slot(stage, slot_by_input[index], segment))
                else:
                    reads.append(self._in_input(index, segment))
            writes = self._result_locations(stage, segment)
            jobs.append(Job(segment.leaf, segment.size, tuple(reads), writes))
        writes_to_slot = self.device not in piece.outputs
        earlier_readers = self.deliveries[stage - _STAGES_IN_FLIGHT] if writes_to_slot else []
        return Step(
            source=self.device,
            target=self.device,
            jobs=tuple(jobs),
            reads_after=tuple(self.fetches[stage]),
            writes_after=tuple(earlier_readers),
        )

    def deliver(self, stage: int) -> Iterator[Step]:
        """Yield the copies of a stage's result to the outputs on other devices."""
        piece = self.pieces[stage]
        for index, device in enumerate(piece.outputs):
            if device == self.device:
                continue
            jobs = tuple(
                Job(
                    leaf=segment.leaf,
                    size=segment.size,
                    reads=(self._result_locations(stage, segment)[0],),
                    writes=(self._in_output(piece, index, segment),),
                )
                for segment in piece.segments
            )
            yield Step(self.device, device, jobs, reads_after=tuple(self.reductions[stage]))


class _PendingStep(NamedTuple):
    """A step that has no number yet, and the owner's list to which its number must be added."""

    step: Step
    numbers: list[int]


def _steps_of_stage(
    owners: Sequence[_Owner], stage: int, device_count: int
) -> Iterator[_PendingStep]:
    """Yield a stage's fetches and the previous one's deliveries in rounds, and then its reductions.

    Each step must get its number before the next is asked for, since a later one may wait for it.
    """
    fetching = [owner for owner in owners if stage < len(owner.pieces)]
    delivering = [owner for owner in owners if 0 < stage <= len(owner.pieces)]
    copies = []
    for owner in fetching:
        for step in owner.fetch(stage):
            copies.append(_PendingStep(step, owner.fetches[stage]))
    for owner in delivering:
        for step in owner.deliver(stage - 1):
            copies.append(_PendingStep(step, owner.deliveries[stage - 1]))
    copies.sort(key=lambda copy: round_of(copy.step.source, copy.step.target, device_count))
    yield from copies
    for owner in fetching:
        yield _PendingStep(owner.reduce(stage), owner.reductions[stage])


@functools.lru_cache(maxsize=64)
def make_schedule(leaves: tuple[Leaf, ...], device_count: int, piece_sizes: PieceSizes) -> Schedule:
    """Return the schedule that reduces these leaves. It is cached, and must not be changed."""
    buffer_counts = (len(leaf.inputs) + len(leaf.outputs) for leaf in leaves)
    *first_buffers, first_scratch_buffer = itertools.accumulate(buffer_counts, initial=0)
    owners = [
        _Owner(device, pieces, first_buffers, scratch_buffer=first_scratch_buffer + device)
        for device, pieces in _assign_pieces(leaves, piece_sizes).items()
    ]

    steps: list[Step] = []
    # The last stage only delivers.
    stage_count = max(len(owner.pieces) for owner in owners) + 1
    for stage in range(stage_count):
        for step, numbers in _steps_of_stage(owners, stage, device_count):
            numbers.append(len(steps))
            steps.append(step)

    scratch_sizes = [0] * device_count
    for owner in owners:
        scratch_sizes[owner.device] = owner.scratch_size
    return Schedule(steps, scratch_sizes)
