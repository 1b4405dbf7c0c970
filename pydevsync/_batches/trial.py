"""Finds out how a call may be split, by trying split specs against the model on one device.

A spec is tried on a *small batch*, the first five samples, and on all rows only if no small batch
decides. The first spec that agrees is then compared with its neighbours. If one of those agrees as
well, this call cannot tell them apart, and a later call gets a trial too.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._batches import advice, alternatives, split_rules
from pydevsync._batches.comparison import Comparison, Record, compare, reduce_pieces, relative_error
from pydevsync._batches.merging import MergeDecisions
from pydevsync._batches.sandbox import Sandbox
from pydevsync._batches.split_rules import Arguments, Dims, SplitSpec
from pydevsync._batches.splitting import split

# The counts of samples in the two chunks of a small batch. Batch norm needs two in each. With 2 and
# 2, an untrained in-batch loss would pass for a sum, since log 4 is log 2 + log 2.
SMALL_BATCH_CHUNKS = (2, 3)
SMALL_BATCH_SIZE = sum(SMALL_BATCH_CHUNKS)
# The label that torch's losses leave out by default.
IGNORE_INDEX = -100

_OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class TrialResult(NamedTuple):
    """The result of a trial.

    Attributes:
        spec: How to split the call.
        merge_decisions: How to merge its outputs, as far as the trial has shown it.
        is_final: Whether another call of this layout could show no more.
        agrees: Whether the spec has agreed, alone or not.
        problem: Why the result may be wrong, as a clause and the sentences that follow it.
        small_batch_agrees: Whether the spec agreed on a small batch, so that one is a valid call.
    """

    spec: SplitSpec
    merge_decisions: MergeDecisions
    is_final: bool
    agrees: bool = False
    problem: str | None = None
    small_batch_agrees: bool = False

    @property
    def warning(self) -> str | None:
        """The text of DataParallel's warning, if there is a problem."""
        return None if self.problem is None else advice.data_parallel_warning(self.problem)

    @property
    def is_proved(self) -> bool:
        """Whether the spec has agreed with one device, and no other has."""
        return self.agrees and self.is_final


class _ComparedSpec(NamedTuple):
    """A spec whose chunks have run, and how their outputs compare with that of the whole."""

    spec: SplitSpec
    chunks: Sequence[Arguments]
    comparison: Comparison


class _FailedSpec(NamedTuple):
    """A spec that has raised an error.

    Attributes:
        is_in_chunk: Whether a chunk raised it, and not the split or the same rows in one piece.
    """

    spec: SplitSpec
    error: Exception
    is_in_chunk: bool


_TriedSpec = _ComparedSpec | _FailedSpec


class _WholeCallFails(Exception):
    """The model raises ``error`` on all rows in one piece, so there is nothing to compare with."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error


@dataclasses.dataclass
class Trial:
    """The trial of one call.

    Attributes:
        samples_for: Returns the chunks' counts of samples in a real call with that many.
        scalars: ``"stack"``, ``"mean"``, ``"sum"``, or a function that returns a chunk's weight.
        earlier: The dimensions that were right for other calls of the model.
    """

    arguments: Arguments
    sandbox: Sandbox
    dim: int
    samples_for: Callable[[int], list[int]]
    scalars: str | Callable[[Arguments], SupportsFloat]
    earlier: Sequence[Dims]

    def __post_init__(self) -> None:
        self._default_spec = split_rules.default_spec(self.arguments, self.dim)
        self._torch_spec = alternatives.torch_spec(self.arguments, self.dim)
        self._forget_runs()

    def _forget_runs(self) -> None:
        self._whole_outputs: dict[object, Record | Exception] = {}
        self._tried_specs: dict[object, _TriedSpec] = {}
        self._random_paths: set[str] | None = None

    def run(self) -> TrialResult:
        """Return how to split and merge the call. The model's own errors are not raised."""
        try:
            return self._search()
        except _WholeCallFails as failure:
            error = failure.error
        if not isinstance(error, _OUT_OF_MEMORY):
            # The model may need its gradients or its own dtypes.
            self.sandbox.is_simplified = False
            self._forget_runs()
            try:
                return self._search()
            except _WholeCallFails as failure:
                error = failure.error
        return self._result_if_whole_call_fails(error)

    def _search(self) -> TrialResult:
        agreeing = self._first_that_agrees(self._candidates(), on_small_batch=True)
        if agreeing is not None:
            return self._choose_among_neighbours(agreeing, on_small_batch=True)

        # A small batch may not be a valid call, as where one row must be the longest.
        specs = [self._default_spec, self._torch_spec]
        for spec in self._candidates():
            tried = self._try_spec(spec, on_small_batch=True)
            if isinstance(tried, _FailedSpec) and not tried.is_in_chunk:
                specs.append(spec)
        agreeing = self._first_that_agrees(specs, on_small_batch=False)
        if agreeing is not None:
            return self._choose_among_neighbours(agreeing, on_small_batch=False)
        return self._result_if_none_agrees()

    def _candidates(self) -> Iterator[SplitSpec]:
        yield self._default_spec
        specs = alternatives.candidate_specs(self.arguments, self.dim, self.earlier)
        # Specs with one chunk come last. They are always right, and leave the other devices idle.
        yield from sorted(specs, key=_has_one_sample)

    def _first_that_agrees(
        self, specs: Iterable[SplitSpec], *, on_small_batch: bool
    ) -> _ComparedSpec | None:
        """Return the first spec that agrees conclusively, or else the first that may be right."""
        inconclusive = None
        for spec in specs:
            is_new = split_rules.dims_of(spec) not in self.earlier
            if inconclusive is not None and is_new and _has_one_sample(spec):
                continue
            tried = self._try_spec(spec, on_small_batch=on_small_batch)
            if isinstance(tried, _FailedSpec) or not self._agrees(tried):
                continue
            if not tried.comparison.is_inconclusive:
                return tried
            if inconclusive is None:
                inconclusive = tried
        return inconclusive

    def _agrees(self, tried: _ComparedSpec) -> bool:
        """Return whether a spec gives the whole call's output, and not for a trivial reason."""
        comparison = tried.comparison
        if comparison.differences:
            return False
        dims = split_rules.dims_of(tried.spec)
        default_dims = split_rules.dims_of(self._default_spec)
        if dims == default_dims or len(tried.chunks) == 1:
            return True
        # A spec that splits only what the model ignores gives each device the whole work.
        if not comparison.depends_on_rows:
            return False
        if not comparison.is_inconclusive or dims == split_rules.dims_of(self._torch_spec):
            return True
        # A loss with wrong labels is often near enough to pass for a mean with unknown weights.
        replicates_more = any(
            dim is None and default_dims.get(path) is not None for path, dim in dims.items()
        )
        return not replicates_more

    def _choose_among_neighbours(
        self, first: _ComparedSpec, *, on_small_batch: bool
    ) -> TrialResult:
        """Return the result for the best of a spec that agrees and its neighbours."""
        agreeing = [first]
        for spec in alternatives.neighbouring_specs(self.arguments, first.spec, self.dim):
            if split_rules.sample_count(spec) > 1:
                tried = self._try_spec(spec, on_small_batch=on_small_batch)
                if isinstance(tried, _ComparedSpec) and self._agrees(tried):
                    agreeing.append(tried)
        conclusive = [tried for tried in agreeing if not tried.comparison.is_inconclusive]
        if conclusive:
            agreeing = conclusive

        # A spec that is far less exact than the best is wrong, even within the tolerance.
        least_error = min(tried.comparison.max_error for tried in agreeing)
        error_limit = 10 * least_error + self.sandbox.tolerance / 100
        best, *rivals = [tried for tried in agreeing if tried.comparison.max_error <= error_limit]
        return TrialResult(
            spec=best.spec,
            merge_decisions=best.comparison.decisions,
            is_final=not rivals,
            agrees=True,
            problem=self._problem_with_scalars(best),
            small_batch_agrees=on_small_batch,
        )

    def _try_spec(self, spec: SplitSpec, *, on_small_batch: bool) -> _TriedSpec:
        """Run the chunks of a spec, and compare them with the same rows in one piece.

        Raises:
            _WholeCallFails: The model raises on all rows in one piece.
        """
        all_samples = split_rules.sample_count(spec)
        on_small_batch = on_small_batch and all_samples > SMALL_BATCH_SIZE
        dims_key = tuple(split_rules.dims_of(spec).items())
        if (dims_key, on_small_batch) in self._tried_specs:
            return self._tried_specs[dims_key, on_small_batch]

        sample_counts = SMALL_BATCH_CHUNKS if on_small_batch else self.samples_for(all_samples)
        try:
            (whole_call,) = split(self.arguments, spec, [sum(sample_counts)])
            chunks = split(self.arguments, spec, sample_counts)
        except Exception as error:  # a container may refuse it, as a TensorDict split in part does
            return _FailedSpec(spec, _without_traceback(error), is_in_chunk=False)

        # Each spec has its own small batch, but all rows are the same call under every spec.
        whole_key = dims_key if on_small_batch else None
        if whole_key not in self._whole_outputs:
            self._whole_outputs[whole_key] = self._run_model(whole_call)
        whole = self._whole_outputs[whole_key]
        if isinstance(whole, Exception):
            if not on_small_batch:
                raise _WholeCallFails(whole)
            return _FailedSpec(spec, whole, is_in_chunk=False)

        tried: _TriedSpec
        pieces = self._run_chunks(chunks)
        if isinstance(pieces, Exception):
            tried = _FailedSpec(spec, pieces, is_in_chunk=True)
        else:
            weightings = self._possible_weightings(spec, chunks, sample_counts)
            tolerance = self.sandbox.tolerance
            comparison = compare(whole, pieces, weightings=weightings, tolerance=tolerance)
            self._ignore_random_outputs(comparison, whole_call, whole)
            tried = _ComparedSpec(spec, chunks, comparison)
        self._tried_specs[dims_key, on_small_batch] = tried
        return tried

    def _run_model(self, arguments: Arguments) -> Record | Exception:
        """Return the recorded output, or the model's error, which then holds no tensors."""
        try:
            return self.sandbox.run(arguments)
        except Exception as error:
            return _without_traceback(error)

    def _run_chunks(self, chunks: Sequence[Arguments]) -> list[Record] | Exception:
        """Return the recorded output of each chunk, or the first error."""
        outputs = []
        for chunk in chunks:
            output = self._run_model(chunk)
            if isinstance(output, Exception):
                return output
            outputs.append(output)
        return outputs

    def _ignore_random_outputs(
        self, comparison: Comparison, whole_call: Arguments, whole: Record
    ) -> None:
        """Drop the differences of the outputs that also differ between two runs of one call."""
        if not comparison.differences:
            return
        if self._random_paths is None:
            repeated = self.sandbox.run(whole_call, expose_randomness=True)
            noise = compare(whole, [repeated], weightings=[], tolerance=self.sandbox.tolerance)
            self._random_paths = set(noise.differences)
        for path in self._random_paths & comparison.differences.keys():
            del comparison.differences[path]
            comparison.is_inconclusive = True

    def _possible_weightings(
        self, spec: SplitSpec, chunks: Sequence[Arguments], sample_counts: Sequence[int]
    ) -> list[Sequence[float]]:
        """Return the ways in which the chunks may count in one of the model's means."""
        weightings: list[Sequence[float]] = [sample_counts, *_label_weightings(chunks)]
        if callable(self.scalars):
            weights = self._scalars_weights(spec, chunks)
            weightings.append(sample_counts if weights is None else weights)
        return weightings

    def _scalars_weights(self, spec: SplitSpec, chunks: Sequence[Arguments]) -> list[float] | None:
        """Return the weights that ``scalars`` gives to the chunks, or None for a sum."""
        if callable(self.scalars):
            weights = [float(self.scalars(chunk)) for chunk in chunks]
            return weights if sum(weights) != 0 else None
        if self.scalars == "sum":
            return None
        dims = split_rules.dims_of(spec)
        rows: list[float] = []
        for chunk in chunks:
            # The overrides decide every path, so the batch's length plays no part.
            chunk_spec = split_rules.make_spec(chunk, dim=self.dim, batch=0, overrides=dims)
            rows.append(split_rules.split_lengths(chunk_spec)[0])
        return rows

    def _problem_with_scalars(self, tried: _ComparedSpec) -> str | None:
        """Return the problem if ``scalars`` reduces an output in another way than the model."""
        if self.scalars == "stack":
            return None
        for path, output in tried.comparison.reduced.items():
            weights = self._scalars_weights(tried.spec, tried.chunks)
            merged = reduce_pieces(output.stacked, weights)
            if relative_error(merged, output.whole) > self.sandbox.tolerance:
                return advice.explain_wrong_scalars(path)
        return None

    def _result_if_none_agrees(self) -> TrialResult:
        """Return the default spec, or torch's if only that one runs, and say what is wrong."""
        tried = self._try_spec(self._default_spec, on_small_batch=False)
        if isinstance(tried, _FailedSpec) and isinstance(tried.error, _OUT_OF_MEMORY):
            problem = advice.explain_no_trial(advice.describe_error(tried.error))
            return TrialResult(
                self._default_spec, merge_decisions={}, is_final=True, problem=problem
            )
        tried_as_torch = self._try_spec(self._torch_spec, on_small_batch=False)
        if isinstance(tried, _FailedSpec) and isinstance(tried_as_torch, _ComparedSpec):
            tried = tried_as_torch

        better_dim = self._find_better_dim()
        if isinstance(tried, _FailedSpec):
            problem = advice.explain_no_spec_agrees(tried.error, better_dim=better_dim)
            return TrialResult(tried.spec, merge_decisions={}, is_final=True, problem=problem)
        problem = advice.explain_no_spec_agrees(tried.comparison, better_dim=better_dim)
        return TrialResult(tried.spec, tried.comparison.decisions, is_final=True, problem=problem)

    def _find_better_dim(self) -> int | None:
        """Return the other of the first two dimensions, if a split along it agrees."""
        other_dim = 1 if self.dim == 0 else 0
        spec = split_rules.default_spec(self.arguments, other_dim)
        if split_rules.sample_count(spec) < 2:
            return None
        tried = self._try_spec(spec, on_small_batch=True)
        if isinstance(tried, _FailedSpec):
            return None
        comparison = tried.comparison
        if comparison.differences or comparison.is_inconclusive or not comparison.depends_on_rows:
            return None
        return other_dim

    def _result_if_whole_call_fails(self, error: Exception) -> TrialResult:
        """Return the default spec, or torch's if only that one runs, without any comparison."""
        problem = advice.explain_no_trial(advice.describe_error(error))
        self._forget_runs()
        for spec in (self._default_spec, self._torch_spec):
            sample_counts = self.samples_for(split_rules.sample_count(spec))
            first_chunk, *_ = split(self.arguments, spec, sample_counts)
            if not isinstance(self._run_model(first_chunk), Exception):
                return TrialResult(spec, merge_decisions={}, is_final=True, problem=problem)
        # The real call may well raise the same error, which a warning would only bury.
        return TrialResult(self._default_spec, merge_decisions={}, is_final=False)


def _has_one_sample(spec: SplitSpec) -> bool:
    return split_rules.sample_count(spec) == 1


def _without_traceback(error: Exception) -> Exception:
    """Return an error that is safe to keep.

    A traceback would hold every caller's tensors, in a cycle, until a garbage collection.
    """
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)


def _label_weightings(chunks: Sequence[Arguments]) -> list[list[float]]:
    """Return the counts by which a loss may divide in each chunk, for each tensor of integers.

    Such a tensor may hold labels, labels that the model shifts by one position, or a mask.
    """
    leaves_by_chunk = []
    for chunk in chunks:
        leaves, _ = _tree.flatten(chunk, "the trial", "arguments")
        leaves_by_chunk.append(leaves)
    weightings = []
    for pieces in zip(*leaves_by_chunk, strict=False):
        if not all(isinstance(piece, Tensor) and piece.dim() > 0 for piece in pieces):
            continue
        if pieces[0].dtype in (torch.int64, torch.int32, torch.bool):
            label_masks = [piece.long() != IGNORE_INDEX for piece in pieces]
            shifted_label_masks = [mask[..., 1:] for mask in label_masks]
            for masks in (label_masks, shifted_label_masks, pieces):
                weightings.append([float(mask.count_nonzero()) for mask in masks])
    return [weights for weights in weightings if sum(weights) > 0]
