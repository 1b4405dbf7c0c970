"""``nn.SyncBatchNorm`` across the replicas of a step, whose threads meet at each layer.

The first replica is the model itself, which must stay as its owner made it. So it is the class's
``forward`` that is patched, once a wrapper needs that. Any other layer goes on to torch's.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._parallel import batch_statistics
from pydevsync._parallel.batch_statistics import Statistics
from pydevsync._parallel.calls import CALLER
from pydevsync._parallel.meeting import Abandoned, Meetings, Missed
from pydevsync._parallel.recomputation import History
from pydevsync._parallel.workers import Pool, Task, run_all
from pydevsync._patches import Patch, applied, lasting_stack
from pydevsync._tracing import eager
from pydevsync._transport.streams import current_streams, on_streams

Layers = Sequence[nn.SyncBatchNorm]
_NO_BACKWARD_PASS = -1

# It has every layer that a wrapper has run.
_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()
_open_groups: list[int] = []  # the ids of those whose step is in progress
_this_thread = threading.local()
_patch_lock = threading.Lock()


def can_synchronize(layer: nn.Module) -> bool:
    """Return whether this is a SyncBatchNorm that does not meet other processes instead."""
    if not isinstance(layer, nn.SyncBatchNorm):
        return False
    has_ranks = dist.is_available() and dist.is_initialized()
    return not has_ranks or dist.get_world_size(layer.process_group) <= 1


def _take_over(layers: Layers) -> None:
    with _patch_lock:
        _patch_for_good()
    for layer in layers:
        if layer not in _histories:
            _histories[layer] = History()


@contextlib.contextmanager
def in_trial(layers: Layers) -> Iterator[None]:
    """Let the model's layers take a chunk of one value, as they will among the replicas."""
    _take_over(layers)
    outer = getattr(_this_thread, "is_in_trial", False)
    _this_thread.is_in_trial = True
    try:
        yield
    finally:
        _this_thread.is_in_trial = outer


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """What a replica brings to a meeting."""

    moments: Tensor
    count: int
    streams: list[torch.Stream]


def _merge(chunks: Sequence[_Chunk], targets: list[torch.device]) -> tuple[list[Statistics], int]:
    count = sum(chunk.count for chunk in chunks)
    if count == 1:
        raise ValueError("Expected more than 1 value per channel when training, over all chunks")
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_streams([stream for chunk in chunks for stream in chunk.streams]))
        if _torch_private.has_saved_tensor_hooks():
            # This work belongs to all the replicas, so no checkpoint of one must count it.
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            stack.enter_context(hooks)
        return batch_statistics.merge([chunk.moments for chunk in chunks], count, targets), count


@dataclasses.dataclass
class _Member:
    """One replica of a group, while it runs."""

    group: "Group"
    position: int
    indices: dict[int, int]  # of its layers among the model's, by their ids
    backward_pass: int  # the one inside which the whole step runs, if any
    calls: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def meet(self, layer: nn.SyncBatchNorm, chunk: _Chunk) -> tuple[Statistics, int]:
        index = self.indices[id(layer)]
        self.calls[index] += 1
        key = index, self.calls[index]
        combine = functools.partial(self.group.combine, index)
        try:
            return self.group.meetings.attend(self.position, key, chunk, combine)
        except Missed:
            raise RuntimeError(
                f"{CALLER}: the replicas reach their SyncBatchNorm layers in different orders, so "
                f"{layer} has not seen the whole batch. Make every chunk run these layers in one "
                "order, even if it has no rows for some of them."
            ) from None


class Group:
    """The SyncBatchNorm layers of one step.

    Args:
        layers: Those of the model, and then the same layers of each further replica.
        primary_device: The model's.
    """

    def __init__(self, layers: Sequence[Layers], primary_device: torch.device) -> None:
        self.meetings = Meetings(len(layers))
        self.grad_enabled = torch.is_grad_enabled()
        self.met_reentrant_checkpoint = False
        self._layers = layers
        self._primary_device = primary_device
        for of_replica in layers:
            _take_over(of_replica)

    def run(self, pool: Pool, tasks: Sequence[Task], devices: Sequence[torch.device]) -> list[Any]:
        """Run each replica's task on a thread of its own."""
        if len(tasks) == 1:
            return run_all(pool, tasks, devices)
        members = [functools.partial(self._run, *each) for each in enumerate(tasks)]
        _open_groups.append(id(self))
        try:
            return run_all(pool, members, devices, on_failure=self.meetings.abandon)
        finally:
            self.meetings.abandon()  # after an interrupt, some may be waiting yet
            _open_groups.remove(id(self))

    def _run(self, position: int, task: Task) -> Any:
        indices = {id(layer): index for index, layer in enumerate(self._layers[position])}
        outer = getattr(_this_thread, "member", None)
        _this_thread.member = _Member(self, position, indices, _torch_private.backward_pass_id())
        try:
            return task()
        except Abandoned:
            return None  # the step raises the error of the replica that failed
        except BaseException:
            self.meetings.abandon()  # before it leaves, or the others would go on without it
            raise
        finally:
            _this_thread.member = outer
            self.meetings.leave()

    def combine(self, index: int, chunks: dict[int, _Chunk]) -> dict[int, tuple[Statistics, int]]:
        targets = [chunk.moments.device for chunk in chunks.values()]
        if 0 not in chunks:
            targets.append(self._primary_device)
        statistics, count = _merge(list(chunks.values()), targets)
        if 0 not in chunks:
            # The model has skipped the layer, but only its running statistics are kept.
            layer = self._layers[0][index]
            batch_statistics.update_running_statistics(layer, statistics.pop(), count)
        return {position: (each, count) for position, each in zip(chunks, statistics, strict=True)}

    def has_unmet_subclass(self) -> bool:
        """Return whether a layer with a ``forward`` of its own has not gone on to torch's."""
        met = {index for index, _ in self.meetings.held}
        return any(
            index not in met and type(layer).forward is not nn.SyncBatchNorm.forward
            for index, layer in enumerate(self._layers[0])
        )


def _is_valid_input(layer: nn.SyncBatchNorm, input: Tensor) -> bool:
    """Return False where torch has an error to raise."""
    if input.dim() < 2 or input.shape[1] == 0 or not input.is_floating_point():
        return False
    has_state = layer.weight is not None or layer.running_mean is not None
    return not has_state or input.shape[1] == layer.num_features


def _normalize(
    layer: nn.SyncBatchNorm, input: Tensor, statistics: Statistics, count: int
) -> Tensor:
    batch_statistics.update_running_statistics(layer, statistics, count)
    return batch_statistics.normalize(layer, input, statistics)


def _run_layer(
    torch_forward: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor
) -> Tensor:
    history = _histories.get(layer)
    if history is None or not _is_valid_input(layer, input):
        return torch_forward(layer, input)
    if getattr(_this_thread, "is_in_trial", False) and _torch_private.is_traced():
        # The trial's mode puts in the whole batch's statistics, so the size needs no check.
        state = layer.weight, layer.bias, layer.running_mean, layer.running_var
        return torch.batch_norm(
            input, *state, training=True, momentum=0.0, eps=layer.eps, cudnn_enabled=False
        )
    member: _Member | None = getattr(_this_thread, "member", None)
    if member is not None and id(layer) not in member.indices:
        member = None
    pack_hook = _torch_private.pack_hook()

    pass_of_forward = _NO_BACKWARD_PASS if member is None else member.backward_pass
    if _torch_private.backward_pass_id() != pass_of_forward:  # a checkpoint is recomputing
        if pack_hook is None or not history.has_call_with(input):
            return torch_forward(layer, input)
        return _normalize(layer, input, *history.replay(input, batch_statistics.moments_of(input)))

    if member is None:
        # In a checkpoint, a layer that runs alone is recorded too, or it would replay another call.
        if pack_hook is None or not can_synchronize(layer):
            return torch_forward(layer, input)
    elif member.group.grad_enabled and _torch_private.is_in_function_forward():
        # A reentrant checkpoint has a backward pass of its own for each replica.
        member.group.met_reentrant_checkpoint = True
        return torch_forward(layer, input)

    moments = batch_statistics.moments_of(input)
    streams = current_streams([input.device])
    chunk = _Chunk(moments, batch_statistics.values_per_channel(input), streams)
    if member is None:
        (statistics,), count = _merge([chunk], [input.device])
    else:
        statistics, count = member.meet(layer, chunk)
    if pack_hook is not None:
        history.record(
            input, moments=moments, statistics=statistics, count=count, pack_hook=pack_hook
        )
    return _normalize(layer, input, statistics, count)


def _forward(
    torch_forward: Callable[..., Tensor], layer: nn.SyncBatchNorm, input: Tensor
) -> Tensor:
    uses_running_statistics = not layer.training and layer.running_mean is not None
    if uses_running_statistics or (torch.compiler.is_compiling() and not _open_groups):
        return torch_forward(layer, input)
    return eager(_run_layer)(torch_forward, layer, input)


PATCHES = (
    Patch(
        owner="torch.nn:SyncBatchNorm",
        name="forward",
        reason="The replicas of a step share their statistics.",
        feature="SyncBatchNorm in DataParallel",
        value=_forward,
    ),
)


@functools.cache
def _patch_for_good() -> None:
    """A checkpoint may run a layer at any time after the step, so the patch is never undone."""
    lasting_stack().enter_context(applied(PATCHES))
