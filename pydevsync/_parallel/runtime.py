"""What a DataParallel wrapper keeps between steps, and the order of one step.

A step goes through the wrapper's ``scatter``, ``replicate``, ``parallel_apply`` and ``gather``, as
in torch, since a subclass may override them. torch fixes their signatures, so they find the rest of
the step's state in the runtime.
"""

import contextlib
import dataclasses
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pydevsync._batches.hints import without_hints
from pydevsync._collectives.operands import resolve_devices
from pydevsync._devices import DeviceLike
from pydevsync._errors import DeviceWarning
from pydevsync._migration import migrate_tensors
from pydevsync._parallel import (
    batch_norms,
    batching,
    generation,
    hooks,
    lost_writes,
    placement,
    sync_batch_norm,
    workers,
)
from pydevsync._parallel.batching import Chunks
from pydevsync._parallel.cache import ReplicaCache
from pydevsync._parallel.calls import CALLER, Args, Kwargs
from pydevsync._parallel.contents import Opaque
from pydevsync._parallel.output_gradients import OutputLinks
from pydevsync._parallel.replicas import Replicas

if TYPE_CHECKING:
    from pydevsync._parallel.data_parallel import DataParallel


def target_of(module: nn.Module, method: str | None) -> Callable[..., object]:
    """Return what a step calls: the module itself, or its method of this name."""
    return module if method is None else operator.attrgetter(method)(module)


@dataclasses.dataclass(frozen=True)
class Step:
    """The call of the wrapper that is in progress."""

    method: str | None  # None for ``forward``
    is_compiled: bool
    replicas: Replicas
    device_ids: list[Any]  # the wrapper's, but starting where the model is
    devices: list[torch.device]  # those that they name


class Runtime(Opaque):
    """Runs the steps of one wrapper. A copy of the wrapper starts with a new one.

    Attributes:
        step: The step in progress, or None.
        chunks: What ``scatter`` has made last, for ``gather``.
        deleted_attributes: The model's attributes that were deleted through the wrapper.
    """

    def __init__(self) -> None:
        self.batching = batching.Batching()
        self.deleted_attributes: set[str] = set()
        self._given_warnings: set[str] = set()
        self._lost_writes = lost_writes.LostWrites()
        self._output_links = OutputLinks()
        self._recording_hook_paths: set[str] = set()
        self._init_process_state()

    def _init_process_state(self) -> None:
        """Make anew what a fork leaves unusable, since it copies no other thread."""
        self._pid = os.getpid()
        self.step: Step | None = None
        self.chunks: Chunks | None = None
        self.cache = ReplicaCache()
        self._pool = workers.Pool()
        self._batch_norm_group: sync_batch_norm.Group | None = None

    def _reset_if_forked(self) -> None:
        if self._pid != os.getpid():
            self._init_process_state()

    def free_replicas(self) -> None:
        self._reset_if_forked()
        self.cache.clear()

    def warn(self, text: str) -> None:
        """Give a warning, unless this wrapper has given it before."""
        if text not in self._given_warnings:
            self._given_warnings.add(text)
            warnings.warn(f"{CALLER}: {text}", DeviceWarning, stacklevel=2)

    def resolve_devices(self, device_ids: Sequence[DeviceLike]) -> list[torch.device]:
        """Return the devices that these ids name. Within a step they are mostly known already."""
        step = self.step
        if step is not None and type(device_ids) is list and device_ids:
            count = len(device_ids)
            if device_ids == step.device_ids[:count]:
                return step.devices[:count]
        return resolve_devices(device_ids, CALLER)

    def run_tasks(
        self, tasks: Sequence[workers.Task], devices: Sequence[torch.device]
    ) -> list[object]:
        """Run one task on each device, and let the replicas' SyncBatchNorm layers meet."""
        self._reset_if_forked()
        workers.separate_generators(devices)
        layers_by_replica = [] if self.step is None else self.step.replicas.synchronized_layers()
        # They differ if there is no such layer, or if a subclass has made other replicas.
        if len(layers_by_replica) != len(tasks):
            return workers.run_all(self._pool, tasks, devices)
        self._batch_norm_group = sync_batch_norm.Group(layers_by_replica, devices[0])
        return self._batch_norm_group.run(self._pool, tasks, devices)

    def describe_step(self, model: nn.Module) -> batching.StepInfo | None:
        """Return what the splitting needs to know of the step, or None outside of one."""
        step = self.step
        if step is None:
            return None
        return batching.StepInfo(
            model=model,
            method=step.method,
            target=target_of(model, step.method),
            is_compiled=step.is_compiled,
            is_recurrent=step.replicas.is_recurrent,
            is_scripted=step.replicas.is_scripted,
            has_off_device_tensors=step.replicas.has_off_device_tensors,
            warn=self.warn,
        )

    def run_step(
        self,
        wrapper: "DataParallel",
        args: Args,
        kwargs: Kwargs,
        *,
        method: str | None,
        is_compiled: bool,
    ) -> object:
        """Run the wrapper's model, or one of its methods, on all of the wrapper's devices."""
        self._reset_if_forked()
        with self.cache.held_for_step():
            devices = resolve_devices(wrapper.device_ids, CALLER)
            replicas = self._current_replicas(wrapper, devices)
            if replicas is None:
                return _run_spread_model(wrapper, method, args, kwargs)
            device_ids: list[Any] = list(wrapper.device_ids)
            if replicas.primary_device != devices[0]:
                devices = placement.starting_from(replicas.primary_device, devices)
                device_ids = list(devices)
            replicas_must_meet = len(devices) > 1 and bool(replicas.batch_norms.synchronized())
            if replicas_must_meet and workers.must_run_in_turn():
                self.warn(batch_norms.ON_ONE_DEVICE)
                device_ids = device_ids[:1]
                devices = devices[:1]
            self.step = Step(
                method=method,
                is_compiled=is_compiled,
                replicas=replicas,
                device_ids=device_ids,
                devices=devices,
            )
            self.chunks = None
            try:
                output = self._run_chunks(wrapper, self.step, args, kwargs)
            except KeyboardInterrupt:
                # The workers may still be using these replicas.
                self._pool = workers.Pool()
                self.cache.clear()
                raise
            finally:
                self.step = None
                self.chunks = None
                self._batch_norm_group = None
            self.cache.put(replicas)
            return output

    def _current_replicas(
        self, wrapper: "DataParallel", devices: list[torch.device]
    ) -> Replicas | None:
        """Return replicas of the model as it is now, or None if it is spread over devices."""
        model = wrapper.module
        cached = self.cache.take(model, devices)
        if cached is not None:
            return cached
        primary_device = self.choose_primary_device(wrapper, devices)
        if primary_device is None:
            self.cache.clear()
            return None
        return Replicas(model, primary_device, devices)

    def choose_primary_device(
        self, wrapper: "DataParallel", devices: list[torch.device]
    ) -> torch.device | None:
        """Return the device from which the model is replicated, or None if it is to run as it is.

        Raises:
            RuntimeError: The model cannot be replicated.
        """
        model = wrapper.module
        primary_device = devices[0]
        if wrapper._has_torchs_name:
            model_devices = placement.devices_of(model)
            if placement.is_spread(model_devices):
                self.warn(
                    f"the model is spread over {placement.device_names(model_devices)}, so it runs "
                    "as it is, on the whole batch, with no replicas."
                )
                return None
            if model_devices:
                (primary_device,) = model_devices
        if len(devices) > 1:
            placement.check_copyable(model, CALLER)
        placement.check_on_device(model, primary_device, CALLER)
        if primary_device not in devices:
            self.warn(
                f"the model is on {primary_device}, so the first chunk runs there and not on "
                f'{devices[0]}. To use {devices[0]}, move the model with .to("{devices[0]}").'
            )
        return primary_device

    def _run_chunks(
        self, wrapper: "DataParallel", step: Step, args: Args, kwargs: Kwargs
    ) -> object:
        """Scatter, replicate, apply and gather."""
        if step.method == "generate":
            kwargs = generation.with_options_replicated(kwargs, wrapper.module)
        sync_layers = step.replicas.batch_norms.synchronized()
        with sync_batch_norm.in_trial(sync_layers) if sync_layers else contextlib.nullcontext():
            args_by_chunk, kwargs_by_chunk = wrapper.scatter(args, kwargs, step.device_ids)
        if self.chunks is None:  # a subclass has split them itself
            self.chunks = batching.chunks_of_subclass(args_by_chunk, kwargs_by_chunk, wrapper.dim)
            args_by_chunk = self.chunks.args
            kwargs_by_chunk = self.chunks.kwargs
        chunks = self.chunks
        chunk_count = len(args_by_chunk)
        if chunk_count > 1:
            warning = step.replicas.batch_norms.warning()
            if warning is not None:
                self.warn(warning)

        modules = wrapper.replicate(wrapper.module, step.device_ids[:chunk_count])
        # What was left on the CPU may turn out to be needed on the device after all.
        needs_alignment = step.replicas.has_off_device_tensors or chunks.leaves_tensors_on_cpu
        with self._watching_writes(wrapper, step, chunks), batching.aligned_if(needs_alignment):
            outputs = wrapper.parallel_apply(modules, args_by_chunk, kwargs_by_chunk)
        if chunk_count > 1 and sync_layers:
            self._warn_unless_synchronized()
        return self._gather(wrapper, step, outputs, kwargs)

    def _gather(
        self, wrapper: "DataParallel", step: Step, outputs: list[object], kwargs: Kwargs
    ) -> object:
        """Return the result of a step, given the outputs of its replicas."""
        if not wrapper.gather_outputs:
            return without_hints(outputs)
        if len(step.device_ids) == 1:
            return migrate_tensors(without_hints(outputs[0]), wrapper.output_device)
        if step.method == "generate":
            outputs = generation.pad_sequences(outputs, wrapper.module, kwargs)
        merged = wrapper.gather(outputs, wrapper.output_device)
        if wrapper._overrides("gather"):
            return merged
        return self._output_links.link(merged, outputs)

    def _warn_unless_synchronized(self) -> None:
        """Warn if a SyncBatchNorm layer has seen only its own chunk in this step."""
        group = self._batch_norm_group
        if group is not None and group.has_seen_reentrant_checkpoint:
            self.warn(batch_norms.IN_REENTRANT_CHECKPOINT)
        elif group is None or group.has_unsynchronized_subclass():
            self.warn(batch_norms.OVERRIDDEN)

    @contextlib.contextmanager
    def _watching_writes(
        self, wrapper: "DataParallel", step: Step, chunks: Chunks
    ) -> Iterator[None]:
        """Note which replicas the block changes, and warn of what they or their hooks write."""
        replicas = step.replicas
        # A subclass that prepares its own replicas has its own way to join their state.
        if not replicas.copies or wrapper._overrides("replicate"):
            yield
            replicas.detect_changes()
            return

        hook_watch = self.cache.hook_watch(replicas, self._recording_hook_paths)
        hook_watch.before_step()
        check = wrapper._batching_options().check and batching.checks_allowed
        self._lost_writes.before_step(replicas, method=step.method, check=check)
        written_ids = self.cache.resident.lost_write_ids
        if paths := self._lost_writes.locate_earlier_writes(replicas, written_ids):
            self.warn(lost_writes.warning_for(paths))

        yield

        replicas.detect_changes()
        devices = [replicas.primary_device, *(replica.device for replica in replicas.copies)]
        if paths := hook_watch.after_step(devices):
            self.warn(hooks.warning_for(paths))
        if paths := self._lost_writes.after_step(replicas, chunks):
            self.warn(lost_writes.warning_for(paths))


def _run_spread_model(
    wrapper: "DataParallel", method: str | None, args: Args, kwargs: Kwargs
) -> object:
    """Run a model that is spread over devices on the whole batch, under alignment."""
    args, kwargs = without_hints((args, kwargs))
    with batching.aligned_if(is_needed=True):
        output = without_hints(target_of(wrapper.module, method)(*args, **kwargs))
    if not wrapper.gather_outputs:
        return [output]
    if placement.devices_of(wrapper.module) == {torch.device("meta")}:
        return output
    return migrate_tensors(output, wrapper.output_device)
