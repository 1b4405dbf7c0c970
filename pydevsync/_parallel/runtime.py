"""What a DataParallel wrapper keeps between steps, and the order of one step."""

import contextlib
import dataclasses
import operator
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pydevsync._align.context import auto_align
from pydevsync._align.mode import is_aligning
from pydevsync._batches.hints import without_hints
from pydevsync._collectives.operands import resolve_devices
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
from pydevsync._parallel.calls import CALLER
from pydevsync._parallel.output_gradients import OutputLinks
from pydevsync._parallel.replicas import Replicas
from pydevsync._parallel.survey import Opaque

if TYPE_CHECKING:
    from pydevsync._parallel.data_parallel import DataParallel


def target_of(module: nn.Module, method: str | None) -> Callable[..., Any]:
    """Return the module itself, or its method of this name."""
    return module if method is None else operator.attrgetter(method)(module)


def _aligned(is_needed: bool) -> contextlib.AbstractContextManager[object]:
    return auto_align() if is_needed and not is_aligning() else contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class Call:
    """The call that is in progress."""

    method: str | None  # None for ``forward``
    is_compiled: bool
    replicas: Replicas
    device_ids: list[Any]  # the wrapper's, but starting where the model is
    devices: list[torch.device]  # those that they name


class Runtime(Opaque):
    """Runs the steps of one wrapper. A copy of the wrapper starts with a new one."""

    def __init__(self) -> None:
        self.batching = batching.Batching()
        self.deleted_attributes: set[str] = set()  # of the model, through the wrapper
        self._warned: set[str] = set()
        self._lost_writes = lost_writes.LostWrites()
        self._output_links = OutputLinks()
        self._recording_hooks: set[str] = set()
        self._start_in_process()

    def _start_in_process(self) -> None:
        """Make anew what a fork leaves unusable, since it copies no other thread."""
        self._process = os.getpid()
        self.call: Call | None = None
        self.chunks: Chunks | None = None  # it goes from ``scatter`` to ``gather``
        self.cache = ReplicaCache()
        self._pool = workers.Pool()
        self._batch_norm_group: sync_batch_norm.Group | None = None

    def free_replicas(self) -> None:
        self._notice_fork()
        self.cache.clear()

    def _notice_fork(self) -> None:
        if self._process != os.getpid():
            self._start_in_process()

    def warn(self, text: str) -> None:
        """Give a warning, unless this wrapper has given it before."""
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"{CALLER}: {text}", DeviceWarning, stacklevel=2)

    def resolve(self, device_ids: Any) -> list[torch.device]:
        """Return the devices that these ids name. Within a step they are mostly known already."""
        call = self.call
        if call is not None and type(device_ids) is list and device_ids:
            count = len(device_ids)
            if device_ids == call.device_ids[:count]:
                return call.devices[:count]
        return resolve_devices(device_ids, CALLER)

    def run_tasks(
        self, tasks: Sequence[workers.Task], devices: Sequence[torch.device]
    ) -> list[Any]:
        self._notice_fork()
        workers.separate_generators(devices)
        replicas = None if self.call is None else self.call.replicas
        layers = [] if replicas is None else replicas.synchronized_layers()
        if len(layers) != len(tasks):  # there are none, or a subclass has made other replicas
            return workers.run_all(self._pool, tasks, devices)
        self._batch_norm_group = sync_batch_norm.Group(layers, devices[0])
        return self._batch_norm_group.run(self._pool, tasks, devices)

    def describe_step(self, model: nn.Module) -> batching.Step | None:
        if self.call is None:
            return None
        return batching.Step(
            model=model,
            method=self.call.method,
            target=target_of(model, self.call.method),
            is_compiled=self.call.is_compiled,
            is_recurrent=self.call.replicas.is_recurrent,
            is_scripted=self.call.replicas.is_scripted,
            has_off_device_tensors=self.call.replicas.has_off_device_tensors,
            warn=self.warn,
        )

    def step(
        self,
        wrapper: "DataParallel",
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        method: str | None,
        is_compiled: bool,
    ) -> Any:
        """Run the wrapper's model, or one of its methods, on all of the wrapper's devices."""
        self._notice_fork()
        with self.cache.held_for_step():
            devices = resolve_devices(wrapper.device_ids, CALLER)
            replicas = self._current_replicas(wrapper, devices)
            if replicas is None:
                return self._run_spread_model(wrapper, method, args, kwargs)
            device_ids: list[Any] = list(wrapper.device_ids)
            if replicas.survey.primary_device != devices[0]:
                devices = placement.starting_from(replicas.survey.primary_device, devices)
                device_ids = list(devices)
            if len(devices) > 1 and replicas.batch_norms.synchronized() and workers.run_in_turn():
                self.warn(batch_norms.ON_ONE_DEVICE)
                device_ids = device_ids[:1]
            self.call = Call(method, is_compiled, replicas, device_ids, devices[: len(device_ids)])
            self.chunks = None
            try:
                output = self._run_chunks(wrapper, self.call, args, kwargs)
            except KeyboardInterrupt:
                # The workers may still be using these replicas.
                self._pool = workers.Pool()
                self.cache.clear()
                raise
            finally:
                self.call = None
                self.chunks = None
                self._batch_norm_group = None
            self.cache.put(replicas)
            return output

    def _current_replicas(
        self, wrapper: "DataParallel", devices: list[torch.device]
    ) -> Replicas | None:
        """Return replicas of the model as it is now, or None if it is to run as it is."""
        model = wrapper.module
        kept = self.cache.take(model, devices)
        if kept is not None:
            return kept
        primary_device = self.primary_device(wrapper, devices)
        if primary_device is None:
            self.cache.clear()
            return None
        return Replicas(model, primary_device, devices)

    def primary_device(
        self, wrapper: "DataParallel", devices: list[torch.device]
    ) -> torch.device | None:
        """Return the device from which the model is replicated, or None if it is not to be.

        Raises:
            RuntimeError: The model cannot be replicated.
        """
        model = wrapper.module
        primary_device = devices[0]
        if wrapper._has_torchs_name:
            holding = placement.devices_of(model)
            if placement.is_spread(holding):
                self.warn(
                    f"the model is spread over {placement.device_names(holding)}, so it runs as it "
                    "is, on the whole batch, with no replicas."
                )
                return None
            primary_device = next(iter(holding), primary_device)
        if len(devices) > 1:
            placement.check_copyable(model, CALLER)
        placement.check_on_device(model, primary_device, CALLER)
        if primary_device not in devices:
            self.warn(
                f"the model is on {primary_device}, so the first chunk runs there and not on "
                f'{devices[0]}. To use {devices[0]}, move the model with .to("{devices[0]}").'
            )
        return primary_device

    def _run_spread_model(
        self,
        wrapper: "DataParallel",
        method: str | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        args, kwargs = without_hints((args, kwargs))
        with _aligned(True):
            output = without_hints(target_of(wrapper.module, method)(*args, **kwargs))
        if not wrapper.gather_outputs:
            return [output]
        if placement.devices_of(wrapper.module) == {torch.device("meta")}:
            return output
        return migrate_tensors(output, wrapper.output_device)

    def _run_chunks(
        self, wrapper: "DataParallel", call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if call.method == "generate":
            kwargs = generation.with_options_replicated(kwargs, wrapper.module)
        sync_layers = call.replicas.batch_norms.synchronized()
        with sync_batch_norm.in_trial(sync_layers) if sync_layers else contextlib.nullcontext():
            inputs, keywords = wrapper.scatter(args, kwargs, call.device_ids)
        if self.chunks is None:  # a subclass has cut them itself
            inputs, keywords = _completed(inputs, keywords)
            self.chunks = batching.chunks_of(inputs, keywords, wrapper.dim)
        chunks = self.chunks
        if len(inputs) > 1 and (warning := call.replicas.batch_norms.warning()):
            self.warn(warning)
        modules = wrapper.replicate(wrapper.module, call.device_ids[: len(inputs)])
        # What was left on the CPU may turn out to be needed on the device after all.
        needs_alignment = call.replicas.has_off_device_tensors or chunks.left_on_host
        with self._watching(wrapper, call, chunks), _aligned(needs_alignment):
            outputs = wrapper.parallel_apply(modules, inputs, keywords)
        if len(inputs) > 1 and sync_layers:
            self._warn_unless_synchronized()

        if not wrapper.gather_outputs:
            return without_hints(outputs)
        if len(call.device_ids) == 1:
            return migrate_tensors(without_hints(outputs[0]), wrapper.output_device)
        if call.method == "generate":
            outputs = generation.padded_sequences(outputs, wrapper.module, kwargs)
        merged = wrapper.gather(outputs, wrapper.output_device)
        if wrapper._overrides("gather"):
            return merged
        return self._output_links.linked(merged, outputs)

    def _warn_unless_synchronized(self) -> None:
        group = self._batch_norm_group
        if group is not None and group.met_reentrant_checkpoint:
            self.warn(batch_norms.IN_REENTRANT_CHECKPOINT)
        elif group is None or group.has_unmet_subclass():
            self.warn(batch_norms.OVERRIDDEN)

    @contextlib.contextmanager
    def _watching(self, wrapper: "DataParallel", call: Call, chunks: Chunks) -> Iterator[None]:
        """Warn of what the replicas, or their hooks, write inside the block."""
        replicas = call.replicas
        # A subclass that prepares its own replicas has its own way to join their state.
        is_watched = bool(replicas.copies) and not wrapper._overrides("replicate")
        if is_watched:
            hook_watch = self.cache.hook_watch(replicas, self._recording_hooks)
            hook_watch.before_step()
            check = wrapper._batching_options().check and batching.checks_allowed
            self._lost_writes.before_step(replicas, method=call.method, check=check)
            if paths := self._lost_writes.name_earlier(replicas, self.cache.resident.lost_writes):
                self.warn(lost_writes.describe(paths))
        yield
        replicas.note_changes()
        if not is_watched:
            return
        devices = [replicas.survey.primary_device, *(copy.device for copy in replicas.copies)]
        if paths := hook_watch.after_step(devices):
            self.warn(hooks.describe(paths))
        if paths := self._lost_writes.after_step(replicas, chunks):
            self.warn(lost_writes.describe(paths))


def _completed(inputs: Sequence[Any], keywords: Sequence[dict[str, Any]] | None) -> tuple[Any, Any]:
    """Return the chunks of a subclass, in any form that torch takes, as tuples and dicts."""
    if not inputs and not keywords:
        return [()], [{}]
    inputs = [given if isinstance(given, (list, tuple)) else (given,) for given in inputs]
    return inputs, [{} for _ in inputs] if keywords is None else keywords
