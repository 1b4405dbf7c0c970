"""The order of one call: whether to split it, how, and the merging of its outputs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._backends import is_capturing
from pydevsync._batches import split_rules
from pydevsync._batches.hints import without_hints
from pydevsync._batches.merge_rules import Chunking, chunking_of
from pydevsync._batches.merging import MergeDecisions, MergeError, Merger, Weights
from pydevsync._batches.split_rules import Arguments
from pydevsync._batches.splitting import split
from pydevsync._batches.trial_cache import MAX_LAYOUTS, MAX_TRIALS, flags_of
from pydevsync._errors import DeviceWarning
from pydevsync._parallel import batching
from pydevsync._parallel.calls import Call, in_declared_order
from pydevsync._parallel.output_gradients import OutputLinks
from pydevsync._parallel.workers import Pool
from pydevsync._pipeline import accelerate_hooks, scalars, stages
from pydevsync._pipeline.backward_order import BackwardOrder
from pydevsync._pipeline.check import CheckResult, run_check
from pydevsync._pipeline.copy_mode import StagingMode, below_other_modes
from pydevsync._pipeline.micro_batch import MustRunUncut
from pydevsync._pipeline.options import CALLER, Options
from pydevsync._pipeline.running import run_micro_batches, tensors_in
from pydevsync._pipeline.step import Step, run_uncut
from pydevsync._transport import health
from pydevsync._tree.kinds import is_transformers_cache

_PROCESS_GROUP_REASON = "a trial's collectives could meet those of another rank's step."


class Pipeline:
    """Runs the calls of one module, and keeps its threads and the results of its checks."""

    def __init__(self) -> None:
        # By the key of the calls for which each holds, oldest first.
        self._check_results: dict[object, CheckResult] = {}
        # The texts of the warnings so far, and the keys of their calls.
        self._warned: set[object] = set()
        self._output_links = OutputLinks()
        self._pid: int | None = None

    def _prepare_for_this_process(self) -> None:
        """Make the lock and the threads, and again after a fork, which copies no other thread."""
        if self._pid != os.getpid():
            self._lock = threading.RLock()
            self._pool = Pool()
            self._pid = os.getpid()

    def call(
        self,
        module: nn.Module,
        inner: Callable[..., object],
        options: Options,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        """Return what ``inner(*args, **kwargs)`` would, from micro-batches if possible."""
        # The first tensor gives the batch's length, so it must not depend on the keywords' order.
        if len(kwargs) > 1 and not any(isinstance(value, Tensor) for value in args):
            kwargs = in_declared_order(kwargs, inner)
        call = Call(args, kwargs)
        if _must_keep_order_of_operations():
            return run_uncut(inner, call)
        summary = stages.summarize(module)
        if len(summary.devices) < 2:
            return run_uncut(inner, call)

        self._prepare_for_this_process()
        with self._lock, _staging_if_needed(summary.devices):
            if _has_transformers_cache(call.arguments):
                return run_uncut(inner, call)
            tensors = tensors_in(call.arguments, "arguments")
            shapes = {tuple(tensor.shape) for tensor in tensors if tensor.is_floating_point()}
            if options.in_dims is not None:
                call.apply_in_dims(options.in_dims, inner, caller=CALLER)
            step = Step(module, inner, options, call, summary.devices, floating_shapes=shapes)
            try:
                return self._run_step(step, summary)
            except split_rules.HintMismatch as mismatch:
                raise ValueError(f"{CALLER}: {mismatch}") from None

    def _run_step(self, step: Step, summary: stages.ModelSummary) -> object:
        default_spec = step.split_spec()
        if step.micro_batch_count(default_spec) < 2:
            return run_uncut(step.inner, step.call)
        if not (step.options.check and batching.checks_allowed):
            return self._run_pipelined(step, checked=None, can_check_again=False)
        key = (
            summary.state,
            torch.is_grad_enabled(),
            _switches_in(step.call.arguments),
            split_rules.layout_of(default_spec, step.options.dim),
        )
        return self._run_checked(step, summary, key)

    def _run_checked(self, step: Step, summary: stages.ModelSummary, key: object) -> object:
        """Run a call in micro-batches if its check allows that, and otherwise uncut.

        If the reduction rules that have fitted so far differ for this call, it is checked on all
        its rows and run again. Every further run starts outside the ``except`` blocks, whose
        tracebacks hold the tensors of the failed one.
        """
        for is_retry in (False, True):
            checked = self._check_result(step, summary, key, is_retry=is_retry)
            if checked is None:  # the model fails on this call, and will raise its own error
                break
            reason = checked.uncut_reason
            if reason is None:
                has_no_checks_left = checked.check_count > MAX_TRIALS
                can_check_again = not (is_retry or has_no_checks_left)
                try:
                    return self._run_pipelined(step, checked, can_check_again=can_check_again)
                except scalars.AmbiguousReduction as error:
                    if can_check_again:
                        continue
                    reason = (
                        f"its values do not show how {error.path} is merged. State that in scalars."
                    )
                    if has_no_checks_left:
                        checked.uncut_reason = reason
                except MergeError as error:
                    reason = error.problem
                    checked.uncut_reason = reason
                except MustRunUncut as error:
                    reason = str(error)
                    checked.uncut_reason = reason
            self._warn_once(f"{type(step.module).__name__} runs uncut, since {reason}", key)
            break
        return run_uncut(step.inner, step.call)

    def _warn_once(self, text: str, key: object) -> None:
        """Give a warning, unless there has been one with this text or for calls with this key."""
        if text not in self._warned and key not in self._warned:
            self._warned.update((text, key))
            message = f"{CALLER}: {text} check=False cuts it all the same."
            warnings.warn(message, DeviceWarning, stacklevel=2)

    def _check_result(
        self, step: Step, summary: stages.ModelSummary, key: object, *, is_retry: bool
    ) -> CheckResult | None:
        """Return the result for a call, from an earlier check or a new one.

        Return None if the model fails on the call, split or not.
        """
        if summary.uncut_reason is not None:
            return CheckResult(uncut_reason=summary.uncut_reason)
        earlier = self._check_results.get(key)
        if earlier is not None and not is_retry:
            earlier.call_count += 1
            if not earlier.is_new_check_due():
                return earlier
        if earlier is None and len(self._check_results) >= MAX_LAYOUTS:
            oldest_key = next(iter(self._check_results))
            del self._check_results[oldest_key]
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            return CheckResult(uncut_reason=_PROCESS_GROUP_REASON)

        with accelerate_hooks.output_hook_paused(step.module):
            result = run_check(step, self._pool, earlier=earlier, on_all_rows=is_retry)
        if result is None:
            return None
        if earlier is not None:
            result.check_count = earlier.check_count + 1
            result.call_count = earlier.call_count
        self._check_results[key] = result
        return result

    def _run_pipelined(
        self, step: Step, checked: CheckResult | None, *, can_check_again: bool
    ) -> object:
        """Run a call in micro-batches, and merge their outputs.

        Args:
            checked: What the check has found, or None if the check is off.
            can_check_again: Whether a check of this very call could still tell more.

        Raises:
            AmbiguousReduction, Unmergeable, MustRunUncut: The micro-batches do not give the result.
        """
        may_refuse = checked is not None
        if checked is None:
            checked = CheckResult()
        spec = step.split_spec(checked.dims)
        sample_counts = split_rules.chunk_sizes(
            split_rules.sample_count(spec), step.micro_batch_count(spec), as_torch=False
        )
        chunks = split(step.call.arguments, spec, sample_counts)
        backward_order = BackwardOrder()
        with accelerate_hooks.output_hook_paused(step.module) as hook:
            results = run_micro_batches(
                step.forward,
                chunks,
                step.devices,
                pool=self._pool,
                backward_order=backward_order,
                may_refuse=may_refuse,
            )

        chunking = chunking_of(spec, sample_counts, step.options.dim)
        merger = _make_merger(step, chunks, chunking, checked.merge_decisions, backward_order)
        if step.options.scalars is None:
            sources = scalars.weight_sources(sample_counts, chunks, results)
            merger.choose_reduction = scalars.ReductionChooser(
                checked.rules, sources, can_check_again=can_check_again
            )
        if hook is not None:
            # This makes the hook note the inputs' device, which it did not do while it was paused.
            args, kwargs = step.call.unpack(without_hints(step.call.arguments))
            hook.pre_forward(step.module, *args, **kwargs)
            merger.device_for = functools.partial(accelerate_hooks.destination_of, hook)
        outputs = [result.output for result in results]
        merged = self._output_links.link(merger.merge(outputs), outputs)
        return merged if hook is None else hook.post_forward(step.module, merged)


def _make_merger(
    step: Step,
    chunks: Sequence[Arguments],
    chunking: Chunking,
    merge_decisions: MergeDecisions,
    backward_order: BackwardOrder,
) -> Merger:
    """Return a merger that follows the option ``scalars``, and leaves tensors on their devices."""
    scalars_option = step.options.scalars
    weights: Weights = chunking.rows
    if callable(scalars_option):
        weights = [step.weight_of(chunk) for chunk in chunks]
    return Merger(
        caller=CALLER,
        chunking=dataclasses.replace(chunking, stacks_scalars=scalars_option == "stack"),
        device=None,
        scalars=scalars_option if isinstance(scalars_option, str) else "mean",
        weights=weights,
        trial_decisions=merge_decisions,
        falls_back_on_torch=False,
        before_gather=backward_order.append,
    )


def _must_keep_order_of_operations() -> bool:
    """Return whether something follows the call's operations, or will replay them."""
    return (
        _torch_private.is_traced()
        or is_capturing()
        or _torch_private.has_saved_tensor_hooks()
        or _torch_private.is_inside_autograd_function()
        or _torch_private.backward_pass_id() >= 0  # inside a backward pass
    )


def _has_transformers_cache(arguments: Arguments) -> bool:
    return any(is_transformers_cache(type(value)) for value in arguments.values())


def _switches_in(arguments: Arguments) -> tuple[object, ...]:
    """Return what may switch a model to other work: flags, and which arguments are None or 0."""
    given = [path for path, value in arguments.items() if value is not None]
    zeros = [
        path for path, value in arguments.items() if type(value) in (int, float) and value == 0
    ]
    return tuple(given), tuple(zeros), *flags_of(arguments).items()


def _staging_if_needed(
    devices: Sequence[torch.device],
) -> contextlib.AbstractContextManager[object]:
    """Return a context that stages copies through the host, if any pair of devices is faulty."""
    pairs = itertools.permutations(devices, 2)
    if all(health.is_direct(source, target) for source, target in pairs):
        return contextlib.nullcontext()
    return below_other_modes(StagingMode())
