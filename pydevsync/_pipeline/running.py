"""Runs the forward passes of one call's micro-batches."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._batches.hints import without_hints
from pydevsync._batches.split_rules import Arguments
from pydevsync._parallel.workers import CallerState, Pool
from pydevsync._pipeline import checkpoints, copies
from pydevsync._pipeline.backward_order import BackwardOrder, reserve_lowest_sequence_number
from pydevsync._pipeline.copier import Copier
from pydevsync._pipeline.means import Mean
from pydevsync._pipeline.micro_batch import CallState, MicroBatch, activated
from pydevsync._pipeline.options import CALLER
from pydevsync._pipeline.schedule import Progress, Schedule


class MicroBatchResult(NamedTuple):
    """The model's output for one micro-batch, and the means that it computed on the way."""

    output: object
    means: list[Mean]


def tensors_in(tree: object, name: str) -> list[Tensor]:
    """Return the tensors in a tree, also those inside hints. An error calls the tree ``name``."""
    leaves, _ = _tree.flatten(without_hints(tree), CALLER, name)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def run_micro_batches(
    forward: Callable[[Arguments], object],
    chunks: Sequence[Arguments],
    devices: Sequence[torch.device],
    *,
    pool: Pool,
    backward_order: BackwardOrder,
    may_refuse: bool,
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> list[MicroBatchResult]:
    """Queue the work of every chunk, and return the outputs, which stay where the model left them.

    Args:
        devices: The model's accelerators, starting with that of its first weight.
        may_refuse: Whether to raise ``MustRunUncut`` if the model does what no trial can judge.
        context: Returns a context that is entered on the thread of each micro-batch.
    """
    caller_state = CallerState(devices)
    caller_device_index = torch.accelerator.current_device_index()
    streams = {device: copies.current_stream(device) for device in devices}
    start_events = {device: stream.record_event() for device, stream in streams.items()}
    call_state = CallState(streams=streams, may_refuse=may_refuse, backward_order=backward_order)

    def run_one(
        chunk: Arguments, schedule: Schedule[MicroBatchResult], progress: Progress
    ) -> MicroBatchResult:
        torch.accelerator.set_device_index(caller_device_index)
        reserve_lowest_sequence_number()
        copier = Copier(tensors_in(chunk, "arguments"), start_events)
        micro_batch = MicroBatch(copier, call_state, schedule, progress)
        with caller_state.restored(), context(), activated(micro_batch):
            output = forward(chunk)
        copier.end_forward()
        return MicroBatchResult(output, micro_batch.means)

    with checkpoints.patched():
        tasks = [functools.partial(run_one, chunk) for chunk in chunks]
        return Schedule(tasks, first_device=devices[0], pool=pool).run()
