"""The order of one call: whether to cut it, how, and the merging of its outputs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import is_capturing
from pydevsync._batches import cut_rules, memory, stated
from pydevsync._batches.cut_rules import Arguments, Reading
from pydevsync._batches.hints import without_hints
from pydevsync._batches.merge_rules import chunking_of
from pydevsync._batches.merging import Merger, Unmergeable
from pydevsync._batches.splitting import split
from pydevsync._errors import DeviceWarning
from pydevsync._parallel import batching
from pydevsync._parallel.calls import Call, in_declared_order
from pydevsync._parallel.output_gradients import OutputLinks
from pydevsync._parallel.workers import Pool
from pydevsync._patches import replaced
from pydevsync._pipeline import mode, scalars, stages
from pydevsync._pipeline.backward_order import Arrivals
from pydevsync._pipeline.micro_batch import Uncuttable
from pydevsync._pipeline.options import Options, count_for
from pydevsync._pipeline.running import CALLER, run_micro_batches, tensors_in
from pydevsync._pipeline.verdicts import Examination, Verdict
from pydevsync._transport import health
from pydevsync._tree.kinds import is_transformers_cache


def _must_keep_its_order() -> bool:
    """Return whether something follows the call's operations, or will replay them."""
    return (
        _torch_private.is_traced()
        or is_capturing()
        or _torch_private.has_saved_tensor_hooks()
        or _torch_private.is_inside_autograd_function()
        or _torch_private.backward_pass_id() >= 0
    )


def _has_cache(arguments: Arguments) -> bool:
    return any(is_transformers_cache(type(value)) for value in arguments.values())


def _state_of(arguments: Arguments) -> tuple[object, ...]:
    """Return what may switch a model to other work: flags, and which numbers are missing or 0."""
    given = [path for path, value in arguments.items() if value is not None]
    zeros = [path for path, value in arguments.items() if type(value) in (int, float) and not value]
    return tuple(given), tuple(zeros), *memory.flags(arguments).items()


def _device_for(hook: Any, path: str) -> torch.device | None:
    """Return where accelerate's hook will send an item of the output, which is joined there."""
    skipped = hook.skip_keys or ()
    keys = [skipped] if isinstance(skipped, str) else skipped
    is_item = path.count("[") <= 1 and "." not in path
    is_skipped = any(path == f"output[{key!r}]" for key in keys)
    return hook.input_device if is_item and not is_skipped else None


def _staging(devices: Sequence[torch.device]) -> contextlib.AbstractContextManager[object]:
    if all(itertools.starmap(health.is_direct, itertools.permutations(devices, 2))):
        return contextlib.nullcontext()
    return mode.lowest(mode.StagingMode())


@dataclasses.dataclass
class _Step:
    """One call that may be cut."""

    module: nn.Module
    inner: Callable[..., Any]
    options: Options
    call: Call
    devices: list[torch.device]
    floating_shapes: set[tuple[int, ...]]

    def forward(self, chunk: Arguments) -> Any:
        args, kwargs = self.call.unpack(chunk)
        output = self.inner(*args, **kwargs)
        if self.options.out_dims is None:
            return output
        return stated.with_hints(output, self.options.out_dims, caller=CALLER, path="output")

    def reading(self, dims: cut_rules.Dims | None) -> Reading:
        dim = self.options.dim
        batch, chosen = cut_rules.default_batch(self.call.arguments, dim)
        return cut_rules.read(self.call.arguments, dim=dim, batch=batch, chosen=dims or chosen)

    def count(self, reading: Reading) -> int:
        asked = self.options.micro_batches
        return count_for(reading, self.floating_shapes, len(self.devices), asked)

    def weigh(self, chunk: Arguments) -> Any:
        assert callable(self.options.scalars)
        args, kwargs = self.call.unpack(chunk)
        return self.options.scalars(*args, **kwargs)

    @contextlib.contextmanager
    def outputs_left_in_place(self) -> Iterator[Any]:
        """Yield accelerate's hook that returns outputs to the inputs' device, which then does not.

        The first device would otherwise hold the logits twice, in pieces and joined.
        """
        hook = vars(self.module).get("_hf_hook")
        if not getattr(hook, "io_same_device", False):
            yield None
            return
        with replaced(hook, "io_same_device", False):
            yield hook


class Pipeline:
    """What is kept between the calls of one module."""

    def __init__(self) -> None:
        self._verdicts: dict[object, Verdict] = {}
        self._warned: set[object] = set()
        self._output_links = OutputLinks()
        self._process = -1

    def _start_in_process(self) -> None:
        """Make anew what a fork leaves unusable, since it copies no other thread."""
        if self._process != os.getpid():
            self._lock = threading.RLock()
            self._pool = Pool()
            self._process = os.getpid()

    def call(
        self,
        module: nn.Module,
        inner: Callable[..., Any],
        options: Options,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Return what ``inner(*args, **kwargs)`` would."""
        if len(kwargs) > 1 and not any(isinstance(value, Tensor) for value in args):
            kwargs = in_declared_order(kwargs, inner)
        call = Call(args, kwargs)

        def uncut() -> Any:
            plain_args, plain_kwargs = call.unpack(without_hints(call.arguments))
            return inner(*plain_args, **plain_kwargs)

        if _must_keep_its_order():
            return uncut()
        survey = stages.survey(module)
        if len(survey.devices) < 2:
            return uncut()
        self._start_in_process()
        with self._lock, _staging(survey.devices):
            if _has_cache(call.arguments):
                return uncut()
            tensors = tensors_in(call.arguments, "arguments")
            floating = {tuple(tensor.shape) for tensor in tensors if tensor.is_floating_point()}
            if options.in_dims is not None:
                call.state_dims(options.in_dims, inner, caller=CALLER)
            step = _Step(module, inner, options, call, survey.devices, floating)
            try:
                return self._cut_if_possible(step, survey, uncut)
            except cut_rules.Misfit as misfit:
                raise ValueError(f"{CALLER}: {misfit}") from None

    def _cut_if_possible(
        self, step: _Step, survey: stages.ObjectGraph, uncut: Callable[[], Any]
    ) -> Any:
        default = step.reading(None)
        if step.count(default) < 2:
            return uncut()
        if not (step.options.check and batching.checks_allowed):
            return self._run(step, None, was_tried=True)
        layout = cut_rules.layout_of(default, step.options.dim)
        key = survey.state, torch.is_grad_enabled(), _state_of(step.call.arguments), layout

        for is_again in (False, True):
            verdict = self._verdict(step, survey, key, on_all_rows=is_again)
            if verdict is None:
                break
            reason = verdict.refusal
            if reason is None:
                is_last_try = verdict.trials > memory.MAX_TRIES
                try:
                    return self._run(step, verdict, was_tried=is_again or is_last_try)
                except scalars.Undecided as path:
                    if not (is_again or is_last_try):
                        continue
                    reason = f"its values do not show how {path} is merged. State that in scalars."
                    verdict.refusal = reason if is_last_try else None
                except Unmergeable as error:
                    reason = verdict.refusal = error.problem
                except Uncuttable as obstacle:
                    reason = verdict.refusal = str(obstacle)
            self._warn(f"{type(step.module).__name__} runs uncut, since {reason}", key)
            break
        return uncut()

    def _warn(self, text: str, key: object) -> None:
        """Give a warning, unless there has been one with this text or for these calls."""
        if self._warned.isdisjoint((text, key)):
            self._warned |= {text, key}
            message = f"{CALLER}: {text} check=False cuts it all the same."
            warnings.warn(message, DeviceWarning, stacklevel=2)

    def _verdict(
        self, step: _Step, survey: stages.ObjectGraph, key: object, *, on_all_rows: bool
    ) -> Verdict | None:
        if survey.refusal is not None:
            return Verdict(refusal=survey.refusal)
        earlier = self._verdicts.get(key)
        if earlier is not None and not on_all_rows:
            earlier.calls += 1
            if not earlier.needs_a_trial():
                return earlier
        if earlier is None and len(self._verdicts) >= memory.MAX_LAYOUTS:
            del self._verdicts[next(iter(self._verdicts))]
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return Verdict(refusal="a trial's collectives could meet those of another rank's step.")

        count = step.count(step.reading(None))
        options = step.options
        examination = Examination(
            model=step.module,
            forward=step.forward,
            arguments=step.call.arguments,
            devices=step.devices,
            dim=options.dim,
            samples_for=lambda samples: cut_rules.chunk_sizes(samples, count, as_torch=False),
            stated_scalars=step.weigh if callable(options.scalars) else options.scalars,
            pool=self._pool,
        )
        with step.outputs_left_in_place():
            verdict = examination.verdict(earlier, on_all_rows=on_all_rows)
        if verdict is not None:
            verdict.trials = 1 + (0 if earlier is None else earlier.trials)
            verdict.calls = 1 if earlier is None else earlier.calls
            self._verdicts[key] = verdict
        return verdict

    def _run(self, step: _Step, verdict: Verdict | None, *, was_tried: bool) -> Any:
        """Cut a call and merge its outputs. There is no verdict if the check is off."""
        options = step.options
        is_checked = verdict is not None
        verdict = verdict or Verdict()
        reading = step.reading(verdict.dims)
        count = cut_rules.sample_count(reading)
        samples = cut_rules.chunk_sizes(count, step.count(reading), as_torch=False)
        chunks = split(step.call.arguments, reading, samples)
        arrivals = Arrivals()
        with step.outputs_left_in_place() as hook:
            results = run_micro_batches(
                step.forward,
                chunks,
                step.devices,
                pool=self._pool,
                arrivals=arrivals,
                may_refuse=is_checked,
            )

        chunking = chunking_of(reading, samples, options.dim)
        merger = Merger(
            caller=CALLER,
            chunking=dataclasses.replace(chunking, stacks_scalars=options.scalars == "stack"),
            device=None,
            scalars=options.scalars if isinstance(options.scalars, str) else "mean",
            weights=list(map(step.weigh, chunks)) if callable(options.scalars) else chunking.rows,
            known=verdict.known,
            falls_back_on_torch=False,
            before_joining=arrivals.chained,
        )
        if options.scalars is None:
            pieces = list(map(scalars.Piece, samples, chunks, (each.means for each in results)))
            merger.combine = scalars.Combiner(verdict.rules, pieces, was_tried)
        if hook is not None:
            args, kwargs = step.call.unpack(without_hints(step.call.arguments))
            hook.pre_forward(step.module, *args, **kwargs)  # it notes the inputs' device
            merger.device_for = functools.partial(_device_for, hook)
        outputs = [result.output for result in results]
        merged = self._output_links.linked(merger.merge(outputs), outputs)
        return merged if hook is None else hook.post_forward(step.module, merged)
