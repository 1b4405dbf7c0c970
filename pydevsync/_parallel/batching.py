"""DataParallel's policy for cutting a call into chunks, and for merging their outputs."""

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
from pydevsync._batches import advice, cut_rules, sandbox, stated
from pydevsync._batches.cut_rules import Arguments, Reading
from pydevsync._batches.hints import Replicated, without_hints
from pydevsync._batches.memory import Memory
from pydevsync._batches.merge_rules import Chunking, chunking_of
from pydevsync._batches.merging import Known, Merger
from pydevsync._batches.splitting import split
from pydevsync._batches.trial import Outcome, Trial
from pydevsync._parallel import per_device
from pydevsync._parallel.calls import CALLER, Call, in_declared_order
from pydevsync._parallel.sending import Placer, is_integer_vector_on_cpu

checks_allowed = True  # install(check=False) turns it off, for the whole process


@dataclasses.dataclass(frozen=True)
class Options:
    """What a wrapper says about its batches. The names are those of its arguments."""

    dim: int
    scalars: str | Callable[..., Any]
    gather_outputs: bool
    in_dims: Any
    out_dims: Any
    check: bool
    has_torchs_name: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """The call that is in progress."""

    model: nn.Module
    method: str | None  # None for ``forward``
    target: Callable[..., Any]  # the model, or that method
    is_compiled: bool
    is_recurrent: bool
    is_scripted: bool
    has_off_device_tensors: bool
    warn: Callable[[str], None]


class Chunks(NamedTuple):
    args: list[tuple[Any, ...]]
    kwargs: list[dict[str, Any]]
    rows: list[int]
    hinted_dims: frozenset[int] = frozenset()
    left_on_host: bool = False  # whether some tensor was not sent to its device
    known: Known = types.MappingProxyType({})


def check_dims(in_dims: object, out_dims: object) -> None:
    """Raise TypeError if these cannot be a wrapper's arguments."""
    stated.check_form(in_dims, caller=CALLER, name="in_dims")
    stated.check_form(out_dims, caller=CALLER, name="out_dims")


def chunks_of(inputs: Sequence[Any], keywords: Sequence[dict[str, Any]], dim: int) -> Chunks:
    """Describe the chunks that a subclass has cut by itself."""
    calls = zip(inputs, keywords, strict=True)
    rows = [cut_rules.batch_length([*given, *named.values()], dim) for given, named in calls]
    return Chunks(list(inputs), list(keywords), rows)


def _with_out_dims(output: Any, options: Options) -> Any:
    if options.out_dims is None:
        return output
    return stated.with_hints(output, options.out_dims, caller=CALLER, path="output")


def _samples_for(count: int, devices: int, options: Options) -> list[int]:
    # Stacked scalars show the chunks, so those must be torch's.
    as_torch = options.scalars == "stack" and options.gather_outputs
    return cut_rules.chunk_sizes(count, devices, as_torch=as_torch)


def _can_try(step: Step) -> bool:
    # If only some ranks ran a trial, its collectives would meet the real ones of the others.
    may_call_collectives = dist.is_available() and dist.is_initialized()
    is_recorded = step.is_compiled or _torch_private.is_traced() or is_capturing()
    return not (may_call_collectives or is_recorded or step.method == "generate")


@dataclasses.dataclass
class _Cut:
    """The cutting of one call."""

    call: Call
    devices: Sequence[torch.device]
    options: Options
    placer: Placer
    leaves_tensors_on_host: bool
    per_device_pieces: dict[str, Sequence[Tensor]] = dataclasses.field(default_factory=dict)

    def with_pieces(self, paths: Collection[str]) -> "_Cut":
        """Return a cut that gives each device its own piece of these arguments."""
        pieces = per_device.pieces_of(
            self.call.arguments, paths, devices=len(self.devices), dim=self.options.dim
        )
        call = copy.copy(self.call)
        # The rules and the trial see only the first piece, as one device would.
        call.arguments = call.arguments | {
            path: Replicated(each[0]) for path, each in pieces.items()
        }
        return dataclasses.replace(self, call=call, per_device_pieces=pieces)

    def run_trial(self, step: Step, memory: Memory) -> Outcome:
        device = self.devices[0]
        scalars: Any = self.options.scalars if self.options.gather_outputs else "stack"
        needs_alignment = step.has_off_device_tensors or self.leaves_tensors_on_host

        def call_model(chunk: Arguments) -> Any:
            args, kwargs = self.call.unpack(chunk)
            with contextlib.ExitStack() as stack:
                if needs_alignment and not is_aligning():
                    stack.enter_context(auto_align())
                return _with_out_dims(step.target(*args, **kwargs), self.options)

        def weigh(chunk: Arguments) -> Any:
            args, kwargs = self.call.unpack(self.placer.place(chunk, device))
            return scalars(*args, **kwargs)

        has_gradients = torch.is_grad_enabled()
        try:
            with sandbox.isolated(device):
                model = sandbox.Sandbox(
                    call_model,
                    place=lambda chunk: self.placer.place(chunk, device),
                    roots=[step.model, without_hints(self.call.arguments)],
                    has_gradients=has_gradients,
                )
                trial = Trial(
                    self.call.arguments,
                    model,
                    dim=self.options.dim,
                    samples_for=lambda count: _samples_for(count, len(self.devices), self.options),
                    scalars=weigh if callable(scalars) else scalars,
                    earlier=memory.earlier_dims(),
                )
                return trial.run()
        except Exception as error:
            # The trial is an extra, so none of its own failures may end a program that would run.
            default = cut_rules.default_reading(self.call.arguments, self.options.dim)
            problem = advice.for_no_trial(advice.describe_error(error))
            return Outcome(default, {}, is_final=True, problem=problem)

    def chunks(self, reading: Reading, known: Known) -> Chunks:
        samples = _samples_for(cut_rules.sample_count(reading), len(self.devices), self.options)
        chunking = chunking_of(reading, samples, self.options.dim)
        rows = list(chunking.rows)
        chunks = Chunks([], [], rows, chunking.hinted_dims, self.leaves_tensors_on_host, known)
        for index, chunk in enumerate(split(self.call.arguments, reading, samples)):
            device = self.devices[index]
            chunk.update({path: pieces[index] for path, pieces in self.per_device_pieces.items()})
            placed = self.placer.place(chunk, device, copies=device in self.devices[:index])
            args, kwargs = self.call.unpack(placed)
            chunks.args.append(args)
            chunks.kwargs.append(kwargs)
        return chunks


def _placer_for(tensors: Sequence[Tensor], step: Step | None) -> Placer:
    """Lengths look like labels, so they stay if the model is recurrent or others were moved."""
    if step is None:
        return Placer(CALLER, keeps_integer_vectors=False)
    were_others_moved = not all(tensor.is_cpu for tensor in tensors)
    # A scripted model could not fetch a vector that turns out to be labels.
    keeps = step.is_recurrent or (were_others_moved and not step.is_scripted)
    return Placer(CALLER, keeps_integer_vectors=keeps)


class Batching:
    """It cuts and merges for one wrapper, and remembers what its trials have shown."""

    def __init__(self) -> None:
        self._memory = Memory()
        self._seen_paths: set[str] = set()
        self._per_device_paths: set[str] = set()

    def split(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        devices: Sequence[torch.device],
        options: Options,
        model: nn.Module,
        step: Step | None,
    ) -> Chunks:
        """Return the chunks, each on its device. There is no ``step`` if a subclass calls this."""
        target = model if step is None else step.target
        if len(kwargs) > 1 and not any(isinstance(value, Tensor) for value in args):
            kwargs = in_declared_order(kwargs, target)
        call = Call(args, kwargs)
        tensors = call.tensors()
        if options.in_dims is not None and (step is None or step.method is None):
            call.state_dims(options.in_dims, target)
        placer = _placer_for(tensors, step)
        stays = placer.keeps_integer_vectors and any(map(is_integer_vector_on_cpu, tensors))
        cut = _Cut(call, devices, options, placer, leaves_tensors_on_host=stays)
        try:
            if step is None or len(devices) < 2:
                cut = cut.with_pieces(())
                return cut.chunks(cut_rules.default_reading(cut.call.arguments, options.dim), {})
            return self._split_in_step(cut, step)
        except cut_rules.Misfit as misfit:
            raise ValueError(f"{CALLER}: {misfit}") from None

    def _split_in_step(self, cut: _Cut, step: Step) -> Chunks:
        options = cut.options
        can_try = options.check and checks_allowed and _can_try(step)
        if can_try and options.has_torchs_name:
            self._find_per_device_paths(cut, step)
        cut = cut.with_pieces(self._per_device_paths)

        def run_trial() -> Outcome | None:
            if not can_try:
                return None
            outcome = cut.run_trial(step, self._memory)
            if outcome.warning is not None:
                step.warn(outcome.warning)
            return outcome

        reading, known = self._memory.reading_for(
            cut.call.arguments,
            dim=options.dim,
            state=(step.method, step.model.training),
            run_trial=run_trial,
        )
        return cut.chunks(reading, known)

    def _find_per_device_paths(self, cut: _Cut, step: Step) -> None:
        """Look once at each argument, and keep those of which one piece makes a right call."""
        arguments = cut.call.arguments
        new_paths = arguments.keys() - self._seen_paths
        if not new_paths:
            return
        self._seen_paths |= new_paths
        repeated = per_device.repeated_paths(
            arguments, new_paths, devices=len(cut.devices), dim=cut.options.dim
        )
        if not repeated:
            return

        def agrees(paths: set[str]) -> bool:
            return cut.with_pieces(paths).run_trial(step, self._memory).agrees

        # Equal numbers may be equal by chance, as the weights of two classes are.
        are_constants = all(per_device.is_constant(arguments[path]) for path in repeated)
        if are_constants and agrees(self._per_device_paths):
            return
        if agrees(self._per_device_paths | repeated):
            self._per_device_paths |= repeated

    def merge(
        self,
        outputs: Sequence[Any],
        *,
        chunks: Chunks | None,
        device: torch.device,
        options: Options,
    ) -> Any:
        """Return the output that one device would have given."""
        scalars = options.scalars
        if chunks is None or len(chunks.rows) != len(outputs):  # called apart from a step
            rows = [cut_rules.batch_length([output], options.dim) for output in outputs]
            chunks = Chunks([], [], rows)
            scalars = "stack"
        weights: Sequence[Any] = chunks.rows
        if callable(scalars):
            calls = zip(chunks.args, chunks.kwargs, strict=True)
            weights = [scalars(*args, **kwargs) for args, kwargs in calls]
            scalars = "mean"
        merger = Merger(
            caller=CALLER,
            chunking=Chunking(chunks.rows, options.dim, chunks.hinted_dims, scalars == "stack"),
            device=device,
            scalars=scalars,
            weights=weights,
            known=chunks.known,
            falls_back_on_torch=options.has_torchs_name,
        )
        return merger.merge([_with_out_dims(output, options) for output in outputs])
