"""Runs the micro-batches of one call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._batches.cut_rules import Arguments
from pydevsync._batches.hints import without_hints
from pydevsync._parallel.workers import CallerState, Pool
from pydevsync._pipeline import checkpoints, copies
from pydevsync._pipeline.backward_order import Arrivals, spend_lowest_number
from pydevsync._pipeline.fetcher import Fetcher
from pydevsync._pipeline.means import Mean
from pydevsync._pipeline.micro_batch import MicroBatch, Shared, running
from pydevsync._pipeline.schedule import Position, Schedule

CALLER = "enable_pipeline"


class Result(NamedTuple):
    output: Any
    means: list[Mean]


def tensors_in(tree: Any, name: str) -> list[Tensor]:
    leaves, _ = _tree.flatten(without_hints(tree), CALLER, name)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def run_micro_batches(
    forward: Callable[[Arguments], Any],
    chunks: Sequence[Arguments],
    devices: Sequence[torch.device],
    *,
    pool: Pool,
    arrivals: Arrivals,
    may_refuse: bool,
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> list[Result]:
    """Queue the work of every chunk, and return the outputs, which stay where the model left them.

    Args:
        devices: The model's accelerators, starting with that of its first weight.
        may_refuse: Whether to raise ``Uncuttable`` if the model does what no trial can judge.
        context: Is entered on the thread of each micro-batch.
    """
    state = CallerState(devices)
    device_index = torch.accelerator.current_device_index()
    streams = {device: copies.current_stream(device) for device in devices}
    start_events = {device: stream.record_event() for device, stream in streams.items()}
    shared = Shared(streams, may_refuse, arrivals)

    def run(chunk: Arguments, schedule: Schedule, position: Position) -> Result:
        torch.accelerator.set_device_index(device_index)
        spend_lowest_number()
        fetcher = Fetcher(tensors_in(chunk, "arguments"), start_events)
        micro_batch = MicroBatch(fetcher, shared, schedule, position)
        with state.restored(), context(), running(micro_batch):
            output = forward(chunk)
        micro_batch.fetcher.end_forward()
        return Result(output, micro_batch.means)

    with checkpoints.patched():
        tasks = [functools.partial(run, chunk) for chunk in chunks]
        return Schedule(tasks, devices[0], pool).run()
