"""Finds out how a call may be cut, by trying its readings against the model on one device."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pydevsync import _tree
from pydevsync._batches import advice, alternatives, cut_rules, evidence
from pydevsync._batches.cut_rules import Arguments, Dims, Reading
from pydevsync._batches.evidence import Evidence
from pydevsync._batches.merging import Known
from pydevsync._batches.sandbox import Sandbox
from pydevsync._batches.splitting import split

# The samples of two chunks that are tried before the whole batch. Batch norm needs two in each.
# With 2 and 2, an untrained in-batch loss would pass for a sum, since log 4 is log 2 + log 2.
FEW = [2, 3]
_IGNORE_INDEX = -100


class Outcome(NamedTuple):
    """The result of a trial.

    Attributes:
        is_final: Whether another call of this layout could show no more.
        agrees: Whether the reading has agreed, alone or not.
        problem: Why the result may be wrong, as a clause and the sentences that follow it.
        is_on_few: Whether a few rows made a valid call.
    """

    reading: Reading
    known: Known
    is_final: bool
    agrees: bool = False
    problem: str | None = None
    is_on_few: bool = False

    @property
    def warning(self) -> str | None:
        """What DataParallel says, which cuts the call all the same."""
        return None if self.problem is None else advice.warning_for(self.problem)

    @property
    def is_proved(self) -> bool:
        """Whether the reading has agreed with one device, and no other has."""
        return self.agrees and self.is_final


class _Verdict(NamedTuple):
    reading: Reading
    found: Evidence | Exception
    chunks: Sequence[Arguments]

    @property
    def known(self) -> Known:
        return {} if isinstance(self.found, Exception) else self.found.decisions


class _WholeCallFails(Exception):
    """The model does not run on the call in one piece. The cause is its own error."""


def _without_frames(error: Exception) -> Exception:
    """A kept traceback would hold every caller's tensors, in a cycle, until a collection."""
    error.__cause__ = None
    error.__context__ = None
    return error.with_traceback(None)


def _label_weightings(chunks: Sequence[Arguments]) -> list[list[float]]:
    """Return the chunks' counts of labels or of unmasked values, for each tensor of integers."""
    weightings = []
    by_chunk = [_tree.flatten(chunk, "the trial", "arguments")[0] for chunk in chunks]
    for pieces in zip(*by_chunk, strict=False):
        if not all(isinstance(each, Tensor) and each.dim() for each in pieces):
            continue
        if pieces[0].dtype in (torch.int64, torch.int32, torch.bool):
            labels = [piece.long() != _IGNORE_INDEX for piece in pieces]
            shifted_labels = [counted[..., 1:] for counted in labels]
            for masks in (labels, shifted_labels, pieces):
                weightings.append([float(mask.count_nonzero()) for mask in masks])
    return [weights for weights in weightings if sum(weights)]


@dataclasses.dataclass
class Trial:
    """The trial of one call.

    Attributes:
        samples_for: Returns the chunks' counts of samples in a real call of that many.
        scalars: ``"stack"``, ``"mean"``, ``"sum"``, or a function that weighs a chunk.
        earlier: The readings that were right for other calls of the model.
    """

    arguments: Arguments
    sandbox: Sandbox
    dim: int
    samples_for: Callable[[int], list[int]]
    scalars: str | Callable[[Arguments], Any]
    earlier: Sequence[Dims]

    def __post_init__(self) -> None:
        self._default = cut_rules.default_reading(self.arguments, self.dim)
        self._torchs = alternatives.torch_reading(self.arguments, self.dim)
        self._forget_runs()

    def _forget_runs(self) -> None:
        self._wholes: dict[object, Any] = {}
        self._verdicts: dict[object, _Verdict] = {}
        self._random_paths: set[str] | None = None

    def run(self) -> Outcome:
        try:
            return self._search()
        except _WholeCallFails as failure:
            error = failure.__cause__ or failure
        if not isinstance(error, (torch.OutOfMemoryError, MemoryError)):
            # The model may need its gradients or its own dtypes.
            self.sandbox.is_simplified = False
            self._forget_runs()
            try:
                return self._search()
            except _WholeCallFails as failure:
                error = failure.__cause__ or failure
        return self._without_a_whole(error)

    def _attempt(self, arguments: Arguments) -> Any:
        """Return the recorded output, or the model's error, which then holds no tensors."""
        try:
            return self.sandbox.run(arguments)
        except Exception as error:
            return _without_frames(error)

    def _run_chunks(self, chunks: Sequence[Arguments]) -> list[Any] | Exception:
        outputs = []
        for chunk in chunks:
            outputs.append(self._attempt(chunk))
            if isinstance(outputs[-1], Exception):
                return outputs[-1]
        return outputs

    def _judge(self, reading: Reading, *, on_few: bool) -> _Verdict:
        """Compare the chunks of a reading with the same rows in one piece."""
        count = cut_rules.sample_count(reading)
        on_few = on_few and count > sum(FEW)
        cuts = tuple(cut_rules.dims_of(reading).items())
        if (cuts, on_few) in self._verdicts:
            return self._verdicts[cuts, on_few]
        samples = FEW if on_few else self.samples_for(count)
        try:
            (whole_call,) = split(self.arguments, reading, [sum(samples)])
            chunks = split(self.arguments, reading, samples)
        except Exception as error:  # a container may refuse it, as a TensorDict cut in part does
            return _Verdict(reading, _without_frames(error), [])
        rows = cuts if on_few else None
        if rows not in self._wholes:
            self._wholes[rows] = self._attempt(whole_call)
        whole = self._wholes[rows]
        if isinstance(whole, Exception):
            if not on_few:
                raise _WholeCallFails from whole
            return _Verdict(reading, whole, [])

        found: Any = self._run_chunks(chunks)
        if not isinstance(found, Exception):
            weightings: list[Sequence[float]] = [samples, *_label_weightings(chunks)]
            if callable(self.scalars):
                weightings.append(self._weights(reading, chunks) or samples)
            tolerance = self.sandbox.tolerance
            found = evidence.compare(whole, found, weightings=weightings, tolerance=tolerance)
            self._excuse_randomness(found, whole_call, whole)
        verdict = self._verdicts[cuts, on_few] = _Verdict(reading, found, chunks)
        return verdict

    def _excuse_randomness(self, found: Evidence, call: Arguments, whole: Any) -> None:
        """Leave out the outputs that differ between two runs of one call."""
        if not found.differences:
            return
        if self._random_paths is None:
            again = self.sandbox.run(call, shows_chance=True)
            noise = evidence.compare(
                whole, [again], weightings=[], tolerance=self.sandbox.tolerance
            )
            self._random_paths = set(noise.differences)
        for path in self._random_paths & found.differences.keys():
            del found.differences[path]
            found.is_weak = True

    def _agrees(self, verdict: _Verdict) -> bool:
        found = verdict.found
        if isinstance(found, Exception) or found.differences:
            return False
        dims = cut_rules.dims_of(verdict.reading)
        default_dims = cut_rules.dims_of(self._default)
        if dims == default_dims or len(verdict.chunks) == 1:
            return True
        # One that cuts only what the model ignores gives each device the whole work.
        if not found.follows_rows:
            return False
        # A loss with wrong labels is often near enough to pass for a mean with unknown weights.
        replicates_more = any(
            dim is None and default_dims.get(path) is not None for path, dim in dims.items()
        )
        is_torchs = dims == cut_rules.dims_of(self._torchs)
        return not found.is_weak or is_torchs or not replicates_more

    def _first_that_agrees(self, readings: Iterable[Reading], *, on_few: bool) -> _Verdict | None:
        """Return the first verdict that agrees exactly, or else the first that may be right."""
        weak = None
        for reading in readings:
            is_new = cut_rules.dims_of(reading) not in self.earlier
            if weak is not None and is_new and cut_rules.sample_count(reading) == 1:
                continue
            verdict = self._judge(reading, on_few=on_few)
            if isinstance(verdict.found, Evidence) and self._agrees(verdict):
                if not verdict.found.is_weak:
                    return verdict
                weak = weak or verdict
        return weak

    def _readings(self) -> Iterator[Reading]:
        yield self._default
        readings = alternatives.readings(self.arguments, self.dim, self.earlier)
        # One chunk is always right, and leaves the other devices idle.
        yield from sorted(readings, key=lambda reading: cut_rules.sample_count(reading) == 1)

    def _search(self) -> Outcome:
        verdict = self._first_that_agrees(self._readings(), on_few=True)
        if verdict is not None:
            return self._settle(verdict, on_few=True)
        # A few rows may not make a valid call, as where one must be the longest.
        untried = [each for each in self._readings() if not self._judge(each, on_few=True).chunks]
        verdict = self._first_that_agrees([self._default, self._torchs, *untried], on_few=False)
        if verdict is not None:
            return self._settle(verdict, on_few=False)
        return self._without_a_reading()

    def _settle(self, first: _Verdict, *, on_few: bool) -> Outcome:
        """Choose among a reading that agrees and its neighbours."""
        verdicts = [first]
        for reading in alternatives.neighbours(self.arguments, first.reading, self.dim):
            if cut_rules.sample_count(reading) > 1:
                verdicts.append(self._judge(reading, on_few=on_few))
        agreeing = [
            (verdict, verdict.found)
            for verdict in verdicts
            if isinstance(verdict.found, Evidence) and self._agrees(verdict)
        ]
        best = [pair for pair in agreeing if not pair[1].is_weak] or agreeing
        noise = 10 * min(found.error for _, found in best) + self.sandbox.tolerance / 100
        (verdict, found), *rivals = [pair for pair in best if pair[1].error <= noise]
        problem = self._check_scalars(verdict, found)
        return Outcome(
            verdict.reading,
            verdict.known,
            is_final=not rivals,
            problem=problem,
            agrees=True,
            is_on_few=on_few,
        )

    def _weights(self, reading: Reading, chunks: Sequence[Arguments]) -> list[float] | None:
        """Return the weights that ``scalars`` gives to the chunks, or None for a sum."""
        if callable(self.scalars):
            weights = [float(self.scalars(chunk)) for chunk in chunks]
            return weights if sum(weights) else None
        if self.scalars == "sum":
            return None
        dims = cut_rules.dims_of(reading)
        pieces = [cut_rules.read(chunk, dim=self.dim, batch=0, chosen=dims) for chunk in chunks]
        return [cut_rules.cut_lengths(piece)[0] for piece in pieces]

    def _check_scalars(self, verdict: _Verdict, found: Evidence) -> str | None:
        if self.scalars == "stack":
            return None
        for path, (whole, stacked) in found.reduced.items():
            merged = evidence.combined(stacked, self._weights(verdict.reading, verdict.chunks))
            if evidence.distance(merged, whole) > self.sandbox.tolerance:
                return advice.for_scalars(path)
        return None

    def _better_dim(self) -> int | None:
        """Return the other of the first two dimensions, if a cut along it agrees."""
        other = 0 if self.dim else 1
        reading = cut_rules.default_reading(self.arguments, other)
        if cut_rules.sample_count(reading) < 2:
            return None
        found = self._judge(reading, on_few=True).found
        if isinstance(found, Evidence) and found.follows_rows and not found.differences:
            return None if found.is_weak else other
        return None

    def _without_a_reading(self) -> Outcome:
        verdict = self._judge(self._default, on_few=False)
        if isinstance(verdict.found, (torch.OutOfMemoryError, MemoryError)):
            problem = advice.for_no_trial(advice.describe_error(verdict.found))
            return Outcome(self._default, {}, is_final=True, problem=problem)
        as_torch = self._judge(self._torchs, on_few=False)
        if isinstance(verdict.found, Exception) and isinstance(as_torch.found, Evidence):
            verdict = as_torch
        problem = advice.for_no_reading(verdict.found, better_dim=self._better_dim())
        return Outcome(verdict.reading, verdict.known, is_final=True, problem=problem)

    def _without_a_whole(self, error: BaseException) -> Outcome:
        """Take the default reading, or torch's if only that one runs."""
        problem = advice.for_no_trial(advice.describe_error(error))
        self._forget_runs()
        for reading in (self._default, self._torchs):
            samples = self.samples_for(cut_rules.sample_count(reading))
            first_chunk, *_ = split(self.arguments, reading, samples)
            if not isinstance(self._attempt(first_chunk), Exception):
                return Outcome(reading, {}, is_final=True, problem=problem)
        # The real call may well raise the same error, which a warning would only bury.
        return Outcome(self._default, {}, is_final=False)
