"""DataParallel's policy for splitting a call into chunks, and for merging their outputs.

The rules are in ``pydevsync._batches``, whose words are used here. A *spec* is one way to split
a call. Shapes alone cannot always tell the right one, so the first call with a new layout of
arguments gets a *trial*, which tries the specs against the model on one device. The public
``check`` argument turns trials on and off.
"""

import contextlib
import copy
import dataclasses
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._align.context import auto_align
from pydevsync._align.mode import is_aligning
from pydevsync._backends import is_capturing
from pydevsync._batches import advice, sandbox, split_rules, stated
from pydevsync._batches.hints import Replicated, without_hints
from pydevsync._batches.merge_rules import Chunking, chunking_of
from pydevsync._batches.merging import MergeDecisions, Merger
from pydevsync._batches.split_rules import Arguments, SplitSpec
from pydevsync._batches.splitting import split
from pydevsync._batches.trial import Trial, TrialResult
from pydevsync._batches.trial_cache import TrialCache
from pydevsync._parallel import per_device
from pydevsync._parallel.calls import CALLER, Args, Call, Kwargs, in_declared_order
from pydevsync._parallel.sending import is_integer_vector_on_cpu, send_chunk

checks_allowed = True  # install(check=False) turns it off, for the whole process

# "stack", "mean", "sum", or a function that returns the weight of a chunk, given its arguments.
Scalars = str | Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Options:
    """What a wrapper says about its batches. The names are those of its arguments."""

    dim: int
    scalars: Scalars
    gather_outputs: bool
    in_dims: Any
    out_dims: Any
    check: bool
    has_torchs_name: bool


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What the splitting needs to know of the step in progress, and of its model."""

    model: nn.Module
    method: str | None  # None for ``forward``
    target: Callable[..., object]  # the model, or that method
    is_compiled: bool
    is_recurrent: bool
    is_scripted: bool
    has_off_device_tensors: bool
    warn: Callable[[str], None]


class Chunks(NamedTuple):
    """A call that has been split. The first three fields have an item for each chunk."""

    args: list[Args]
    kwargs: list[Kwargs]
    sizes: list[int]  # in rows of the batch
    hinted_dims: frozenset[int] = frozenset()  # those along which a hint has split something
    leaves_tensors_on_cpu: bool = False  # whether some tensor was not sent to its device
    # What a trial has shown of the outputs.
    merge_decisions: MergeDecisions = types.MappingProxyType({})


def check_dims(in_dims: object, out_dims: object) -> None:
    """Raise TypeError if these cannot be a wrapper's arguments."""
    stated.check_form(in_dims, caller=CALLER, name="in_dims")
    stated.check_form(out_dims, caller=CALLER, name="out_dims")


def aligned_if(is_needed: bool) -> contextlib.AbstractContextManager[object]:
    """Return ``auto_align()`` if it is needed and is not on already, or else an empty context."""
    return auto_align() if is_needed and not is_aligning() else contextlib.nullcontext()


def chunks_of_subclass(
    inputs: Sequence[object], kwargs_by_chunk: Sequence[Kwargs] | None, dim: int
) -> Chunks:
    """Describe what a subclass's own ``scatter`` has returned, in any form that torch takes."""
    if not inputs and not kwargs_by_chunk:
        inputs = [()]
        kwargs_by_chunk = None
    args_by_chunk: list[Any] = [
        args if isinstance(args, (list, tuple)) else (args,) for args in inputs
    ]
    if kwargs_by_chunk is None:
        kwargs_by_chunk = [{} for _ in inputs]
    sizes = [
        split_rules.batch_length([*args, *kwargs.values()], dim)
        for args, kwargs in zip(args_by_chunk, kwargs_by_chunk, strict=True)
    ]
    return Chunks(args_by_chunk, list(kwargs_by_chunk), sizes)


def _with_out_dims(output: object, options: Options) -> object:
    """Return an output with the hints that ``out_dims`` states."""
    if options.out_dims is None:
        return output
    return stated.with_hints(output, options.out_dims, caller=CALLER, path="output")


def _can_run_trial(step: StepInfo) -> bool:
    # If only some ranks ran a trial, its collectives would meet the real ones of the others.
    may_call_collectives = dist.is_available() and dist.is_initialized()
    is_recorded = step.is_compiled or _torch_private.is_traced() or is_capturing()
    return not (may_call_collectives or is_recorded or step.method == "generate")


def _may_have_lengths(tensors: Sequence[Tensor], step: StepInfo | None) -> bool:
    """Return whether an integer vector on the CPU may be lengths, which must stay there.

    Lengths look like labels. So they stay only if the model is recurrent, or if the program has
    moved other tensors and not these.
    """
    if step is None:
        return False
    were_others_moved = not all(tensor.is_cpu for tensor in tensors)
    # A scripted model could not fetch a vector that turns out to be labels.
    return step.is_recurrent or (were_others_moved and not step.is_scripted)


@dataclasses.dataclass
class _Splitter:
    """Splits one call, and runs its trial."""

    call: Call
    devices: Sequence[torch.device]
    options: Options
    keeps_integer_vectors: bool  # on the CPU
    leaves_tensors_on_cpu: bool  # whether the call has such a vector to keep
    per_device_pieces: dict[str, Sequence[Tensor]] = dataclasses.field(default_factory=dict)

    def with_per_device_arguments(self, paths: Collection[str]) -> "_Splitter":
        """Return a splitter that gives each device its own piece of these arguments."""
        pieces_by_path = per_device.pieces_of(
            self.call.arguments, paths, device_count=len(self.devices), dim=self.options.dim
        )
        # The rules and the trial see only the first piece, as one device would.
        first_pieces = {path: Replicated(pieces[0]) for path, pieces in pieces_by_path.items()}
        call = copy.copy(self.call)
        call.arguments = call.arguments | first_pieces
        return dataclasses.replace(self, call=call, per_device_pieces=pieces_by_path)

    def default_spec(self) -> SplitSpec:
        return split_rules.default_spec(self.call.arguments, self.options.dim)

    def split(self, spec: SplitSpec, merge_decisions: MergeDecisions) -> Chunks:
        """Split the call as the spec says, and send each chunk to its device."""
        sample_counts = self._samples_per_chunk(split_rules.sample_count(spec))
        chunking = chunking_of(spec, sample_counts, self.options.dim)
        args_by_chunk = []
        kwargs_by_chunk = []
        for index, chunk in enumerate(split(self.call.arguments, spec, sample_counts)):
            device = self.devices[index]
            chunk.update({path: pieces[index] for path, pieces in self.per_device_pieces.items()})
            shares_device = device in self.devices[:index]
            args, kwargs = self.call.unpack(self._send(chunk, device, always_copy=shares_device))
            args_by_chunk.append(args)
            kwargs_by_chunk.append(kwargs)
        return Chunks(
            args=args_by_chunk,
            kwargs=kwargs_by_chunk,
            sizes=list(chunking.rows),
            hinted_dims=chunking.hinted_dims,
            leaves_tensors_on_cpu=self.leaves_tensors_on_cpu,
            merge_decisions=merge_decisions,
        )

    def run_trial(self, step: StepInfo, trial_cache: TrialCache) -> TrialResult:
        """Try the specs of the call against the model, on the first device."""
        device = self.devices[0]
        scalars = self.options.scalars if self.options.gather_outputs else "stack"
        needs_alignment = step.has_off_device_tensors or self.leaves_tensors_on_cpu

        def call_model(chunk: Arguments) -> object:
            args, kwargs = self.call.unpack(chunk)
            with aligned_if(needs_alignment):
                return _with_out_dims(step.target(*args, **kwargs), self.options)

        def weigh(chunk: Arguments) -> Any:
            assert callable(scalars)
            args, kwargs = self.call.unpack(self._send(chunk, device))
            return scalars(*args, **kwargs)

        grad_enabled = torch.is_grad_enabled()
        try:
            with sandbox.isolated(device):
                sandboxed_model = sandbox.Sandbox(
                    call_model,
                    place=lambda chunk: self._send(chunk, device),
                    roots=[step.model, without_hints(self.call.arguments)],
                    has_gradients=grad_enabled,
                )
                trial = Trial(
                    self.call.arguments,
                    sandboxed_model,
                    dim=self.options.dim,
                    samples_for=self._samples_per_chunk,
                    scalars=weigh if callable(scalars) else scalars,
                    earlier=trial_cache.earlier_dims(),
                )
                return trial.run()
        except Exception as error:
            # The trial is an extra, so none of its own failures may end a program that would run.
            spec = self.default_spec()
            problem = advice.explain_no_trial(advice.describe_error(error))
            return TrialResult(spec, {}, is_final=True, problem=problem)

    def _samples_per_chunk(self, sample_count: int) -> list[int]:
        # Stacked scalars show the chunks, so those must be torch's.
        as_torch = self.options.scalars == "stack" and self.options.gather_outputs
        return split_rules.chunk_sizes(sample_count, len(self.devices), as_torch=as_torch)

    def _send(
        self, chunk: Arguments, device: torch.device, *, always_copy: bool = False
    ) -> Arguments:
        return send_chunk(
            chunk, device, keep_integer_vectors=self.keeps_integer_vectors, always_copy=always_copy
        )


class Batching:
    """Splits and merges for one wrapper, and remembers what its trials have shown."""

    def __init__(self) -> None:
        self._trial_cache = TrialCache()
        self._examined_paths: set[str] = set()
        self._per_device_paths: set[str] = set()  # those of them with a piece for each device

    def split(
        self,
        args: Args,
        kwargs: Kwargs,
        *,
        devices: Sequence[torch.device],
        options: Options,
        model: nn.Module,
        step: StepInfo | None,
    ) -> Chunks:
        """Return the chunks, each on its device.

        Args:
            step: None if a subclass calls ``scatter`` from a ``forward`` of its own.
        """
        target = model if step is None else step.target
        if len(kwargs) > 1 and not any(isinstance(value, Tensor) for value in args):
            kwargs = in_declared_order(kwargs, target)
        call = Call(args, kwargs)
        tensors = call.tensors()
        is_forward = step is None or step.method is None
        if options.in_dims is not None and is_forward:
            call.apply_in_dims(options.in_dims, target)
        may_have_lengths = _may_have_lengths(tensors, step)
        splitter = _Splitter(
            call=call,
            devices=devices,
            options=options,
            keeps_integer_vectors=may_have_lengths,
            leaves_tensors_on_cpu=may_have_lengths and any(map(is_integer_vector_on_cpu, tensors)),
        )
        try:
            if step is None or len(devices) < 2:
                splitter = splitter.with_per_device_arguments(())  # for Trainer's count
                return splitter.split(splitter.default_spec(), merge_decisions={})
            return self._split_in_step(splitter, step)
        except split_rules.HintMismatch as mismatch:
            raise ValueError(f"{CALLER}: {mismatch}") from None

    def _split_in_step(self, splitter: _Splitter, step: StepInfo) -> Chunks:
        """Split as an earlier trial has shown to be right, or as a new one does."""
        options = splitter.options
        can_run_trial = options.check and checks_allowed and _can_run_trial(step)
        if can_run_trial and options.has_torchs_name:
            self._find_per_device_paths(splitter, step)
        splitter = splitter.with_per_device_arguments(self._per_device_paths)

        def run_trial() -> TrialResult | None:
            if not can_run_trial:
                return None
            result = splitter.run_trial(step, self._trial_cache)
            if result.warning is not None:
                step.warn(result.warning)
            return result

        spec, merge_decisions = self._trial_cache.spec_for(
            splitter.call.arguments,
            dim=options.dim,
            state=(step.method, step.model.training),
            run_trial=run_trial,
        )
        return splitter.split(spec, merge_decisions)

    def _find_per_device_paths(self, splitter: _Splitter, step: StepInfo) -> None:
        """Look once at each argument, and keep those of which one piece makes a right call."""
        arguments = splitter.call.arguments
        new_paths = arguments.keys() - self._examined_paths
        if not new_paths:
            return
        self._examined_paths |= new_paths
        repeated_paths = per_device.repeated_paths(
            arguments, new_paths, device_count=len(splitter.devices), dim=splitter.options.dim
        )
        if not repeated_paths:
            return

        def trial_agrees(paths: set[str]) -> bool:
            per_device = splitter.with_per_device_arguments(paths)
            return per_device.run_trial(step, self._trial_cache).agrees

        # Equal numbers may be equal by chance, as the weights of two classes are.
        are_constants = all(per_device.is_constant(arguments[path]) for path in repeated_paths)
        if are_constants and trial_agrees(self._per_device_paths):
            return
        if trial_agrees(self._per_device_paths | repeated_paths):
            self._per_device_paths |= repeated_paths

    def merge(
        self,
        outputs: Sequence[object],
        *,
        chunks: Chunks | None,
        device: torch.device,
        options: Options,
    ) -> object:
        """Return the output that one device would have given."""
        scalars = options.scalars
        if chunks is None or len(chunks.sizes) != len(outputs):  # called apart from a step
            sizes = [split_rules.batch_length([output], options.dim) for output in outputs]
            chunks = Chunks(args=[], kwargs=[], sizes=sizes)
            scalars = "stack"
        weights = chunks.sizes
        if callable(scalars):
            calls = zip(chunks.args, chunks.kwargs, strict=True)
            weights = [scalars(*args, **kwargs) for args, kwargs in calls]
            scalars = "mean"
        chunking = Chunking(
            rows=chunks.sizes,
            dim=options.dim,
            hinted_dims=chunks.hinted_dims,
            stacks_scalars=scalars == "stack",
        )
        merger = Merger(
            caller=CALLER,
            chunking=chunking,
            device=device,
            scalars=scalars,
            weights=weights,
            trial_decisions=chunks.merge_decisions,
            falls_back_on_torch=options.has_torchs_name,
        )
        return merger.merge([_with_out_dims(output, options) for output in outputs])
