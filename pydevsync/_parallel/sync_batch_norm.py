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
from pydevsync._tracing import compile_disabled
from pydevsync._transport.streams import current_streams, on_streams

_Layers = Sequence[nn.SyncBatchNorm]
_Forward = Callable[[nn.SyncBatchNorm, Tensor], Tensor]
_NO_BACKWARD_PASS = -1  # torch's id of the backward pass outside of any
_MODEL_POSITION = 0  # among the replicas


class _ThreadState(threading.local):
    is_in_trial = False
    member: "_Member | None" = None  # the replica that this thread is running


# It has every layer that a wrapper has run.
_histories: weakref.WeakKeyDictionary[nn.Module, History] = weakref.WeakKeyDictionary()
_running_group_ids: list[int] = []
_this_thread = _ThreadState()
_patch_lock = threading.Lock()


def can_synchronize(layer: nn.SyncBatchNorm) -> bool:
    """Return whether a layer may meet the replicas. It may not if it meets other processes."""
    has_ranks = dist.is_available() and dist.is_initialized()
    return not has_ranks or dist.get_world_size(layer.process_group) <= 1


def _take_over(layers: _Layers) -> None:
    """Make these layers run our ``forward`` from now on."""
    with _patch_lock:
        _patch_for_good()
    for layer in layers:
        if layer not in _histories:
            _histories[layer] = History()


@contextlib.contextmanager
def in_trial(layers: _Layers) -> Iterator[None]:
    """Let the model's layers take a chunk of one value, as they will among the replicas."""
    _take_over(layers)
    was_in_trial = _this_thread.is_in_trial
    _this_thread.is_in_trial = True
    try:
        yield
    finally:
        _this_thread.is_in_trial = was_in_trial


@dataclasses.dataclass(frozen=True)
class _ChunkMoments:
    """What a replica brings to a meeting."""

    moments: Tensor
    count: int  # of the values for each channel
    streams: list[torch.Stream]  # its thread's, since another thread may do the merging


def _merge(chunks: Sequence[_ChunkMoments], targets: list[torch.device]) -> list[Statistics]:
    """Return the statistics of all the chunks, on each of the target devices."""
    count = sum(chunk.count for chunk in chunks)
    if count == 1:
        raise ValueError("Expected more than 1 value per channel when training, over all chunks")
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_streams([stream for chunk in chunks for stream in chunk.streams]))
        if _torch_private.has_saved_tensor_hooks():
            # This work belongs to all the replicas, so no checkpoint of one must count it.
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
            stack.enter_context(hooks)
        return batch_statistics.merge([chunk.moments for chunk in chunks], count, targets)


@dataclasses.dataclass
class _Member:
    """One replica of a group, while it runs."""

    group: "Group"
    position: int
    layer_indices: dict[int, int]  # of its layers among the model's, by their ids
    backward_pass_id: int  # of the pass inside which the whole step runs, if any
    call_counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)

    def meet(self, layer: nn.SyncBatchNorm, chunk: _ChunkMoments) -> Statistics:
        """Wait for the other replicas at this call of the layer, and return the batch's result."""
        layer_index = self.layer_indices[id(layer)]
        self.call_counts[layer_index] += 1
        key = (layer_index, self.call_counts[layer_index])
        combine = functools.partial(self.group.combine, layer_index)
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
        layers_by_replica: Those of the model, and then the same layers of each further replica.
        primary_device: The model's.
    """

    def __init__(self, layers_by_replica: Sequence[_Layers], primary_device: torch.device) -> None:
        self.meetings: Meetings[_ChunkMoments, Statistics] = Meetings(len(layers_by_replica))
        self.grad_enabled = torch.is_grad_enabled()
        self.has_seen_reentrant_checkpoint = False
        self._layers_by_replica = layers_by_replica
        self._primary_device = primary_device
        for layers in layers_by_replica:
            _take_over(layers)

    def run(
        self, pool: Pool, tasks: Sequence[Task], devices: Sequence[torch.device]
    ) -> list[object]:
        """Run each replica's task on a thread of its own."""
        if len(tasks) == 1:
            return run_all(pool, tasks, devices)
        member_tasks = [
            functools.partial(self._run_member, position, task)
            for position, task in enumerate(tasks)
        ]
        _running_group_ids.append(id(self))
        try:
            return run_all(pool, member_tasks, devices, on_failure=self.meetings.abandon)
        finally:
            self.meetings.abandon()  # after an interrupt, some may be waiting yet
            _running_group_ids.remove(id(self))

    def _run_member(self, position: int, task: Task) -> object:
        layers = self._layers_by_replica[position]
        outer_member = _this_thread.member
        _this_thread.member = _Member(
            group=self,
            position=position,
            layer_indices={id(layer): index for index, layer in enumerate(layers)},
            backward_pass_id=_torch_private.backward_pass_id(),
        )
        try:
            return task()
        except Abandoned:
            return None  # the step raises the error of the replica that failed
        except BaseException:
            self.meetings.abandon()  # before it leaves, or the others would go on without it
            raise
        finally:
            _this_thread.member = outer_member
            self.meetings.leave()

    def combine(self, layer_index: int, chunks: dict[int, _ChunkMoments]) -> dict[int, Statistics]:
        """Return the batch's statistics for each replica that has come, by its position."""
        model_has_skipped_layer = _MODEL_POSITION not in chunks
        targets = [chunk.moments.device for chunk in chunks.values()]
        if model_has_skipped_layer:
            targets.append(self._primary_device)
        statistics = _merge(list(chunks.values()), targets)
        if model_has_skipped_layer:
            # Its running statistics are the only ones that are kept, so they must not miss this.
            layer = self._layers_by_replica[_MODEL_POSITION][layer_index]
            batch_statistics.update_running_statistics(layer, statistics.pop())
        return dict(zip(chunks, statistics, strict=True))

    def has_unsynchronized_subclass(self) -> bool:
        """Return whether a layer with a ``forward`` of its own has not gone on to torch's."""
        met_indices = {layer_index for layer_index, _ in self.meetings.completed}
        return any(
            index not in met_indices and type(layer).forward is not nn.SyncBatchNorm.forward
            for index, layer in enumerate(self._layers_by_replica[_MODEL_POSITION])
        )


def _is_valid_input(layer: nn.SyncBatchNorm, input: Tensor) -> bool:
    """Return False where torch has an error to raise."""
    if input.dim() < 2 or input.shape[1] == 0 or not input.is_floating_point():
        return False
    has_state = layer.weight is not None or layer.running_mean is not None
    return not has_state or input.shape[1] == layer.num_features


def _update_and_normalize(layer: nn.SyncBatchNorm, input: Tensor, statistics: Statistics) -> Tensor:
    batch_statistics.update_running_statistics(layer, statistics)
    return batch_statistics.normalize(layer, input, statistics)


def _run_in_trial(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Run the layer without torch's check that a channel has several values.

    The trial's mode puts in the whole batch's statistics, so one value is enough.
    """
    return torch.batch_norm(
        input,
        weight=layer.weight,
        bias=layer.bias,
        running_mean=layer.running_mean,
        running_var=layer.running_var,
        training=True,
        momentum=0.0,
        eps=layer.eps,
        cudnn_enabled=False,
    )


def _run_layer(torch_forward: _Forward, layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Run a layer that takes the statistics of its input, with those of all replicas if it can."""
    history = _histories.get(layer)
    if history is None or not _is_valid_input(layer, input):
        return torch_forward(layer, input)
    if _this_thread.is_in_trial and _torch_private.is_traced():
        return _run_in_trial(layer, input)
    member = _this_thread.member
    if member is not None and id(layer) not in member.layer_indices:
        member = None  # the layer is not one of this replica's
    pack_hook = _torch_private.pack_hook()

    pass_id_of_forward = _NO_BACKWARD_PASS if member is None else member.backward_pass_id
    is_recomputing = _torch_private.backward_pass_id() != pass_id_of_forward  # for a checkpoint
    if is_recomputing:
        if pack_hook is None or not history.has_call_with(input):
            return torch_forward(layer, input)
        statistics = history.replay(input, batch_statistics.moments_of(input))
        return _update_and_normalize(layer, input, statistics)

    if member is None:
        # In a checkpoint, a layer that runs alone is recorded too, or it would replay another call.
        if pack_hook is None or not can_synchronize(layer):
            return torch_forward(layer, input)
    elif member.group.grad_enabled and _torch_private.is_in_function_forward():
        # A reentrant checkpoint has a backward pass of its own for each replica.
        member.group.has_seen_reentrant_checkpoint = True
        return torch_forward(layer, input)

    chunk = _ChunkMoments(
        moments=batch_statistics.moments_of(input),
        count=batch_statistics.values_per_channel(input),
        streams=current_streams([input.device]),
    )
    if member is None:
        (statistics,) = _merge([chunk], [input.device])
    else:
        statistics = member.meet(layer, chunk)
    if pack_hook is not None:
        history.record(input, moments=chunk.moments, statistics=statistics, pack_hook=pack_hook)
    return _update_and_normalize(layer, input, statistics)


def _forward(torch_forward: _Forward, layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    """Stand in for ``nn.SyncBatchNorm.forward``. Outside of a step, it breaks no compiled graph."""
    uses_running_statistics = not layer.training and layer.running_mean is not None
    if uses_running_statistics or (torch.compiler.is_compiling() and not _running_group_ids):
        return torch_forward(layer, input)
    return compile_disabled(_run_layer)(torch_forward, layer, input)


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
    """Apply the patch, once. It is never undone, since a checkpoint may run a layer at any time."""
    lasting_stack().enter_context(applied(PATCHES))
