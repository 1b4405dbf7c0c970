"""The order of one call: whether to cut it, how, and the merging of its outputs."""

import contextlib
import dataclasses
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
from pydevsync._batches.merging import Combination, Merger, Unmergeable
from pydevsync._batches.splitting import split
from pydevsync._errors import DeviceWarning
from pydevsync._parallel import batching
from pydevsync._parallel.calls import Call, in_declared_order
from pydevsync._parallel.output_gradients import OutputLinks
from pydevsync._parallel.workers import Pool
from pydevsync._patches import replaced
from pydevsync._pipeline import mode, scalars, stages
from pydevsync._pipeline.backward_order import Arrivals
from pydevsync._pipeline.options import Options, count_for
from pydevsync._pipeline.running import WHO, run_micro_batches, tensors_in
from pydevsync._pipeline.verdicts import BATCH_NORM, Examination, Verdict
from pydevsync._transport import health
from pydevsync._tree.kinds import is_transformers_cache


class _Undecided(Exception):
    """The rules that have fitted an output so far give different values for this call."""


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
        return stated.with_hints(output, self.options.out_dims, caller=WHO, path="output")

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


class _ScalarMerge:
    """Combines the outputs of one call whose shapes do not follow the rows."""

    def __init__(self, verdict: Verdict, pieces: list[scalars.Piece], may_ask: bool) -> None:
        self._rules = verdict.rules
        self._pieces = pieces
        self._may_ask = may_ask
        self._weights: dict[str, list[float]] | None = None

    def __call__(self, path: str, values: Sequence[Tensor]) -> Combination:
        rules = self._rules.get(path)
        if rules is None or rules == [scalars.OWN_DIVISOR]:
            return Combination(*scalars.guess(values, self._pieces), values)
        weights: dict[str, Any] = {scalars.ROWS: [piece.rows for piece in self._pieces]}
        if len(rules) > 1 or rules[0] not in (scalars.SUM, scalars.FIRST, scalars.ROWS):
            weights = self._weights = self._weights or scalars.read_weights(self._pieces)
            if self._may_ask and not scalars.all_agree(rules, values, weights):
                raise _Undecided
        if rules[0] in (scalars.SUM, scalars.FIRST):
            return Combination(rules[0], (), values)
        chosen = weights.get(rules[0], weights[scalars.ROWS])
        # A mean over nothing is 0 / 0, whose gradient is NaN even where it is multiplied by 0.
        pairs = zip(values, chosen, strict=True)
        return Combination("mean", chosen, [v if weight else v.detach() for v, weight in pairs])


class Pipeline:
    """What is kept between the calls of one module."""

    def __init__(self) -> None:
        self._verdicts: dict[object, Verdict] = {}
        self._warned: set[str] = set()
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
                call.state_dims(options.in_dims, inner, caller=WHO)
            step = _Step(module, inner, options, call, survey.devices, floating)
            try:
                return self._cut_if_possible(step, survey, uncut)
            except cut_rules.Misfit as misfit:
                raise ValueError(f"{WHO}: {misfit}") from None

    def _cut_if_possible(self, step: _Step, survey: stages.Survey, uncut: Callable[[], Any]) -> Any:
        default = step.reading(None)
        if step.count(default) < 2:
            return uncut()
        if not (step.options.check and batching.checks_allowed):
            return self._run(step, Verdict(), may_ask=False)
        arguments = step.call.arguments
        given = tuple(path for path, value in arguments.items() if value is not None)
        layout = cut_rules.layout_of(default, step.options.dim)
        key = survey.state, torch.is_grad_enabled(), given, *memory.flags(arguments).items(), layout

        for is_first in (True, False):
            verdict = self._verdict(step, survey, key, on_all_rows=not is_first)
            if verdict is None:
                break
            if verdict.refusal is None:
                may_ask = is_first and verdict.trials <= memory.MAX_TRIES
                try:
                    return self._run(step, verdict, may_ask=may_ask)
                except _Undecided:
                    continue
                except Unmergeable as error:
                    verdict.refusal = error.problem
            self._warn(f"{type(step.module).__name__} runs uncut, since {verdict.refusal}")
            break
        return uncut()

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            message = f"{WHO}: {text} check=False cuts it all the same."
            warnings.warn(message, DeviceWarning, stacklevel=2)

    def _verdict(
        self, step: _Step, survey: stages.Survey, key: object, *, on_all_rows: bool
    ) -> Verdict | None:
        if survey.has_batch_norm:
            return Verdict(refusal=BATCH_NORM)
        earlier = self._verdicts.get(key)
        is_settled = earlier is not None and (
            earlier.is_final or earlier.trials >= memory.MAX_TRIES
        )
        if is_settled and not on_all_rows:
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
            self._verdicts[key] = verdict
        return verdict

    def _run(self, step: _Step, verdict: Verdict, *, may_ask: bool) -> Any:
        with step.outputs_left_in_place() as hook:
            merged = self._run_and_merge(step, verdict, may_ask)
        if hook is None:
            return merged
        args, kwargs = step.call.unpack(without_hints(step.call.arguments))
        hook.pre_forward(step.module, *args, **kwargs)  # it notes the inputs' device
        return hook.post_forward(step.module, merged)

    def _run_and_merge(self, step: _Step, verdict: Verdict, may_ask: bool) -> Any:
        options = step.options
        reading = step.reading(verdict.dims)
        samples = cut_rules.chunk_sizes(
            cut_rules.sample_count(reading), step.count(reading), as_torch=False
        )
        chunks = split(step.call.arguments, reading, samples)
        arrivals = Arrivals()
        results = run_micro_batches(
            step.forward, chunks, step.devices, pool=self._pool, arrivals=arrivals
        )

        chunking = chunking_of(reading, samples, options.dim)
        pieces = list(map(scalars.Piece, samples, chunks, (each.mean_losses for each in results)))
        merger = Merger(
            caller=WHO,
            chunking=dataclasses.replace(chunking, stacks_scalars=options.scalars == "stack"),
            device=None,
            scalars=options.scalars if isinstance(options.scalars, str) else "mean",
            weights=list(map(step.weigh, chunks)) if callable(options.scalars) else chunking.rows,
            known=verdict.known,
            falls_back_on_torch=False,
            before_joining=arrivals.chained,
            combine=_ScalarMerge(verdict, pieces, may_ask) if options.scalars is None else None,
        )
        outputs = [result.output for result in results]
        return self._output_links.linked(merger.merge(outputs), outputs)
