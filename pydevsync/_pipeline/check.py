"""Finds out whether a call may run in micro-batches, by DataParallel's trial and then a dry run.

The trial runs the chunks one after another, and restores the model between them. The dry run runs
them as the pipeline will, so it also shows what they do to each other through the model.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._batches import advice, split_rules
from pydevsync._batches.comparison import (
    REDUCED_STRICTNESS,
    Comparison,
    Record,
    compare,
    relative_error,
)
from pydevsync._batches.hints import without_hints
from pydevsync._batches.merge_rules import chunking_of
from pydevsync._batches.merging import MergeDecisions
from pydevsync._batches.sandbox import Sandbox, isolated
from pydevsync._batches.split_rules import Arguments, Dims, SplitSpec
from pydevsync._batches.splitting import split
from pydevsync._batches.trial import SMALL_BATCH_CHUNKS, SMALL_BATCH_SIZE, Trial, TrialResult
from pydevsync._batches.trial_cache import MAX_TRIALS
from pydevsync._batches.undo import Location
from pydevsync._parallel.workers import Pool
from pydevsync._pipeline import scalars, stages
from pydevsync._pipeline.dry_run import DryRun, python_values_in
from pydevsync._pipeline.micro_batch import MustRunUncut
from pydevsync._pipeline.options import CALLER
from pydevsync._pipeline.running import tensors_in
from pydevsync._pipeline.step import Step

# A term of a loss may start at zero, and a refusal may be due to one batch.
_CALLS_THAT_ARE_CHECKED_AGAIN = (100, 1000, 10_000)


@dataclasses.dataclass
class CheckResult:
    """What is known of the calls with one layout.

    Attributes:
        uncut_reason: Why they run uncut, if they do.
        dims: Those of the split spec, or None for the default spec.
        merge_decisions: How their outputs are merged.
        rules: By its path, the reduction rules that fit an output whose shape does not follow the
            rows.
        is_final: Whether another call could show no more about how to split.
        check_count: How many checks there have been.
        call_count: How many calls there have been.
    """

    uncut_reason: str | None = None
    dims: Dims | None = None
    merge_decisions: MergeDecisions = dataclasses.field(default_factory=dict)
    rules: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    is_final: bool = True
    check_count: int = 1
    call_count: int = 1

    def is_new_check_due(self) -> bool:
        """Return whether the call that was counted last is to be checked too."""
        if self.call_count in _CALLS_THAT_ARE_CHECKED_AGAIN:
            return True
        if self.uncut_reason is not None:
            return self.call_count == 2  # the first batch may have been the cause
        return not self.is_final and self.check_count < MAX_TRIALS


def run_check(
    step: Step, pool: Pool, *, earlier: CheckResult | None, on_all_rows: bool
) -> CheckResult | None:
    """Return what a call shows, or None if the model fails on it, split or not.

    Args:
        earlier: The last result for this layout, whose reduction rules can only be narrowed.
        on_all_rows: Make the dry run on the whole call, even if a small batch would be valid.
    """
    grad_enabled = torch.is_grad_enabled()
    try:
        with isolated(step.devices[0]):
            check = _Check(step, pool, grad_enabled=grad_enabled)
            return check.run(earlier, on_all_rows=on_all_rows)
    except MustRunUncut as error:
        return CheckResult(uncut_reason=str(error))
    except Exception as error:
        # The check is an extra, so none of its own failures may end a program that would run.
        return CheckResult(uncut_reason=f"it could not be tried ({advice.describe_error(error)}).")


class _WatchedForward:
    """Calls the model without a pipeline, and notes what a record of its output would not show.

    Attributes:
        writes_to_arguments: Whether any call so far has changed its arguments.
        python_values: Those in the output of the last call.
    """

    def __init__(self, forward: Callable[[Arguments], object]) -> None:
        self.writes_to_arguments = False
        self.python_values: list[int | str] = []
        self._forward = forward

    def __call__(self, arguments: Arguments) -> object:
        before = _ids_and_versions(arguments)
        output = self._forward(arguments)
        if _ids_and_versions(arguments) != before:
            self.writes_to_arguments = True
        self.python_values = python_values_in(output)
        return output


class _Check:
    """The trial and the dry runs of one call. It raises ``MustRunUncut`` if they fail."""

    def __init__(self, step: Step, pool: Pool, *, grad_enabled: bool) -> None:
        self._step = step
        self._pool = pool
        self._arguments = step.call.arguments
        self._micro_batch_count = step.micro_batch_count(step.split_spec())
        self._forward = _WatchedForward(step.forward)
        self._sandbox = Sandbox(
            self._forward,
            place=lambda arguments: arguments,
            roots=[step.module, without_hints(self._arguments)],
            has_gradients=grad_enabled,
        )

    def run(self, earlier: CheckResult | None, *, on_all_rows: bool) -> CheckResult | None:
        trial = self._run_trial()
        if trial.problem is not None:
            raise MustRunUncut(trial.problem)
        if not trial.agrees:
            return None
        if self._sandbox.has_seen_batch_norm:
            raise MustRunUncut(stages.BATCH_NORM_REASON)
        if self._forward.writes_to_arguments:
            raise MustRunUncut("the model writes to its arguments.")
        all_samples = split_rules.sample_count(trial.spec)
        if all_samples < 2:
            raise MustRunUncut("only the call in one piece gives its result.")

        result = CheckResult(
            dims=split_rules.dims_of(trial.spec),
            merge_decisions=trial.merge_decisions,
            rules={} if earlier is None else dict(earlier.rules),
            is_final=trial.is_final,
        )
        if trial.small_batch_agrees and all_samples > SMALL_BATCH_SIZE and not on_all_rows:
            self._dry_run(trial.spec, SMALL_BATCH_CHUNKS, result)
            if all(len(rules) == 1 for rules in result.rules.values()):
                return result
        self._dry_run(trial.spec, self._sample_counts(all_samples), result)
        return result

    def _sample_counts(self, all_samples: int) -> list[int]:
        """Return the micro-batches' counts of samples in a real call with that many."""
        return split_rules.chunk_sizes(all_samples, self._micro_batch_count, as_torch=False)

    def _run_trial(self) -> TrialResult:
        scalars_option = self._step.options.scalars
        if scalars_option is None:
            # The trial judges no reduction then. The dry run finds them.
            scalars_option = "stack"
        trial = Trial(
            self._arguments,
            self._sandbox,
            dim=self._step.options.dim,
            samples_for=self._sample_counts,
            scalars=self._step.weight_of if callable(scalars_option) else scalars_option,
            earlier=[],
        )
        return trial.run()

    def _dry_run(self, spec: SplitSpec, sample_counts: Sequence[int], result: CheckResult) -> None:
        """Compare a pipelined run with the same rows in one piece, and narrow ``result.rules``."""
        sandbox = self._sandbox
        (whole_call,) = split(self._arguments, spec, [sum(sample_counts)])
        uncut = sandbox.run_and_record_writes(whole_call)
        chunking = chunking_of(spec, sample_counts, self._step.options.dim)
        dry_run = DryRun(self._step, self._pool, sandbox, chunking, result.merge_decisions)
        pipelined = dry_run.run(split(self._arguments, spec, sample_counts))

        location = _first_differing_write(uncut.writes, pipelined.writes, sandbox.tolerance)
        if location is not None:
            raise MustRunUncut(
                f"the model, or a hook, keeps a tensor in {location.name} that would hold only "
                "some of the micro-batches. Return it from forward instead."
            )
        if dry_run.python_values != self._forward.python_values:
            raise MustRunUncut("a Python value in its output depends on the whole batch.")
        assert isinstance(pipelined.output, list)  # with an item for each micro-batch
        comparison = compare(
            uncut.output,
            pipelined.output,
            weightings=list(dry_run.weights.values()),
            tolerance=sandbox.tolerance,
        )
        if comparison.differences:
            path, difference = next(iter(comparison.differences.items()))
            raise MustRunUncut(f"in a pipeline its {path} {difference}.")
        if self._step.options.scalars is None:
            self._narrow_rules(result, comparison, dry_run)

    def _narrow_rules(self, result: CheckResult, comparison: Comparison, dry_run: DryRun) -> None:
        """Keep those reduction rules of each reduced output that also fit this dry run."""
        for path, output in comparison.fixed_shape.items():
            # A single number has no decision, and is always reduced.
            decision = result.merge_decisions.get((path, output.whole.dim()))
            if decision is not None and decision.action != "reduce":
                continue
            result.rules[path] = scalars.fitting_rules(
                output.whole,
                output.pieces,
                dry_run.weights_for(path),
                candidates=result.rules.get(path),
                tolerance=self._sandbox.tolerance / REDUCED_STRICTNESS,
            )
            if not result.rules[path]:
                raise MustRunUncut(advice.explain_no_reduction_fits(path))


def _ids_and_versions(arguments: Arguments) -> list[tuple[int, int]]:
    """Return a list that changes if a leaf of the arguments is replaced or written."""
    leaves, _ = _tree.flatten(arguments, CALLER, "arguments")
    return [
        (id(leaf), _torch_private.version_of(leaf) if isinstance(leaf, Tensor) else 0)
        for leaf in leaves
    ]


def _first_differing_write(
    writes: Mapping[Location, Record], other_writes: Mapping[Location, Record], tolerance: float
) -> Location | None:
    """Return the first location in which two runs have left different tensors."""
    for location in {**writes, **other_writes}:
        tensors = tensors_in(writes.get(location), "state")
        other_tensors = tensors_in(other_writes.get(location), "state")
        if len(tensors) != len(other_tensors):
            return location
        if any(error > tolerance for error in map(relative_error, tensors, other_tensors)):
            return location
    return None
