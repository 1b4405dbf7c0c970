"""Finds out whether a call can be cut, by DataParallel's trial and then a rehearsal.

The trial runs the chunks one after another, and restores the model between them. The rehearsal
runs them as the pipeline will, so it also shows what they do to each other through the model.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _torch_private, _tree
from pydevsync._batches import advice, cut_rules, evidence, sandbox
from pydevsync._batches.cut_rules import Arguments, Dims, Reading
from pydevsync._batches.hints import without_hints
from pydevsync._batches.memory import MAX_TRIES
from pydevsync._batches.merge_rules import Chunking, chunking_of
from pydevsync._batches.merging import Known, Merger, Unmergeable
from pydevsync._batches.splitting import split
from pydevsync._batches.trial import FEW, Trial
from pydevsync._parallel.workers import Pool
from pydevsync._pipeline import scalars, stages
from pydevsync._pipeline.backward_order import Arrivals
from pydevsync._pipeline.micro_batch import Uncuttable
from pydevsync._pipeline.running import CALLER, run_micro_batches, tensors_in

# A term of a loss may start at zero, and a refusal may be due to one batch.
_CALLS_THAT_ARE_TRIED_AGAIN = (100, 1000, 10_000)


@dataclasses.dataclass
class Verdict:
    """What is known of the calls with one layout.

    Attributes:
        refusal: Why they run uncut, if they do.
        rules: By its path, the ways that may merge an output whose shape does not follow the rows.
        is_final: Whether another call could show no more about how to cut.
    """

    refusal: str | None = None
    dims: Dims | None = None
    known: Known = dataclasses.field(default_factory=dict)
    rules: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    is_final: bool = True
    trials: int = 0
    calls: int = 0

    def needs_a_trial(self) -> bool:
        if self.calls in _CALLS_THAT_ARE_TRIED_AGAIN:
            return True
        if self.refusal is not None:
            return self.calls == 2
        return not self.is_final and self.trials < MAX_TRIES


class _Refusal(Exception):
    """Its text says why a call must run uncut."""


def _identities(arguments: Arguments) -> list[tuple[int, int]]:
    leaves, _ = _tree.flatten(arguments, CALLER, "arguments")
    return [
        (id(leaf), _torch_private.version_of(leaf) if isinstance(leaf, Tensor) else 0)
        for leaf in leaves
    ]


def _plain_values(output: Any) -> list[object]:
    """Return an output's integers and texts. Floats would differ by rounding."""
    leaves, _ = _tree.flatten(without_hints(output), CALLER, "output")
    return [leaf for leaf in leaves if isinstance(leaf, (int, str))]


def _first_that_differs(
    left: sandbox.Traces, other: sandbox.Traces, tolerance: float
) -> str | None:
    """Return the name of a place in which two runs have left different tensors."""
    for key in left | other:
        ours = tensors_in(left.get(key), "state")
        theirs = tensors_in(other.get(key), "state")
        errors = map(evidence.distance, ours, theirs)
        if len(ours) != len(theirs) or any(error > tolerance for error in errors):
            return key.name
    return None


@dataclasses.dataclass
class Examination:
    """The trial and the rehearsal of one call.

    Attributes:
        forward: Calls the model, uncut.
        samples_for: Returns the micro-batches' counts of samples in a real call of that many.
        stated_scalars: As ``Trial`` takes them, or None if the merge is to be found.
    """

    model: nn.Module
    forward: Callable[[Arguments], Any]
    arguments: Arguments
    devices: Sequence[torch.device]
    dim: int
    samples_for: Callable[[int], list[int]]
    stated_scalars: str | Callable[[Arguments], Any] | None
    pool: Pool

    def __post_init__(self) -> None:
        self._writes_to_arguments = False
        self._plain_values: list[object] = []  # of the last uncut run

    def _call_model(self, arguments: Arguments) -> Any:
        before = _identities(arguments)
        output = self.forward(arguments)
        self._writes_to_arguments |= _identities(arguments) != before
        self._plain_values = _plain_values(output)
        return output

    def verdict(self, earlier: Verdict | None, *, on_all_rows: bool) -> Verdict | None:
        """Return what this call shows, or None if the model fails on it, cut or not."""
        has_gradients = torch.is_grad_enabled()
        try:
            with sandbox.isolated(self.devices[0]):
                model = sandbox.Sandbox(
                    self._call_model,
                    place=lambda arguments: arguments,
                    roots=[self.model, without_hints(self.arguments)],
                    has_gradients=has_gradients,
                )
                return self._examine(model, earlier, on_all_rows)
        except (_Refusal, Uncuttable) as refusal:
            return Verdict(refusal=str(refusal))
        except Exception as error:
            # The trial is an extra, so none of its own failures may end a program that would run.
            return Verdict(refusal=f"it could not be tried ({advice.describe_error(error)}).")

    def _examine(
        self, model: sandbox.Sandbox, earlier: Verdict | None, on_all_rows: bool
    ) -> Verdict | None:
        trial = Trial(
            self.arguments,
            model,
            dim=self.dim,
            samples_for=self.samples_for,
            scalars=self.stated_scalars or "stack",
            earlier=[],
        )
        outcome = trial.run()
        if outcome.problem is not None:
            raise _Refusal(outcome.problem)
        if not outcome.agrees:
            return None
        if model.has_seen_batch_norm:
            raise _Refusal(stages.BATCH_NORM)
        if self._writes_to_arguments:
            raise _Refusal("the model writes to its arguments.")
        count = cut_rules.sample_count(outcome.reading)
        if count < 2:
            raise _Refusal("only the call in one piece gives its result.")

        verdict = Verdict(
            dims=cut_rules.dims_of(outcome.reading),
            known=outcome.known,
            rules={} if earlier is None else dict(earlier.rules),
            is_final=outcome.is_final,
        )
        is_short = outcome.is_on_few and count > sum(FEW) and not on_all_rows
        if is_short:
            self._rehearse(model, outcome.reading, FEW, verdict)
        if not is_short or any(len(rules) > 1 for rules in verdict.rules.values()):
            self._rehearse(model, outcome.reading, self.samples_for(count), verdict)
        return verdict

    def _rehearse(
        self, model: sandbox.Sandbox, reading: Reading, samples: list[int], verdict: Verdict
    ) -> None:
        """Raise _Refusal if the pipeline differs from the whole call, or else add to the rules."""
        (whole_call,) = split(self.arguments, reading, [sum(samples)])
        whole, left_by_whole = model.run_and_trace(whole_call)
        rehearsal = _Rehearsal(self, model, chunking_of(reading, samples, self.dim), verdict.known)
        chunks = {"chunks": split(self.arguments, reading, samples)}
        outputs, left_by_chunks = model.run_and_trace(chunks, call=rehearsal.run)

        name = _first_that_differs(left_by_whole, left_by_chunks, model.tolerance)
        if name is not None:
            raise _Refusal(
                f"the model, or a hook, keeps a tensor in {name} that would hold only some of the "
                "micro-batches. Return it from forward instead."
            )
        if rehearsal.plain_values != self._plain_values:
            raise _Refusal("a Python value in its output depends on the whole batch.")
        weightings = list(rehearsal.weights.values())
        found = evidence.compare(whole, outputs, weightings=weightings, tolerance=model.tolerance)
        for path, difference in found.differences.items():
            raise _Refusal(f"in a pipeline its {path} {difference}.")
        if self.stated_scalars is not None:
            return
        for path, (value, values) in found.same_shape.items():
            if verdict.known.get((path, value.dim()), evidence.REDUCED).action == "scalars":
                verdict.rules[path] = scalars.fitting_rules(
                    value,
                    values,
                    rehearsal.weights_for(path),
                    among=verdict.rules.get(path),
                    limit=model.tolerance / evidence.SCALAR_STRICTNESS,
                )
                if not verdict.rules[path]:
                    raise _Refusal(advice.for_no_merge(path))


class _Rehearsal:
    """One pipelined run in the sandbox, and what it shows that a record of its output would not."""

    def __init__(
        self, examination: Examination, model: sandbox.Sandbox, chunking: Chunking, known: Known
    ) -> None:
        self._examination = examination
        self._model = model
        self._chunking = chunking
        self._known = known
        self._divisors: dict[str, list[float]] = {}
        self.weights: scalars.Weights = {}
        self.plain_values: list[object] = []

    def weights_for(self, path: str) -> scalars.Weights:
        if path in self._divisors:
            return {scalars.OWN_DIVISOR: self._divisors[path], **self.weights}
        return self.weights

    def run(self, arguments: Arguments) -> list[Any]:
        examination = self._examination
        chunks = arguments["chunks"]
        results = run_micro_batches(
            examination.forward,
            chunks,
            examination.devices,
            pool=examination.pool,
            arrivals=Arrivals(),
            may_refuse=True,
            context=self._model.dispatching,
        )
        outputs = [result.output for result in results]
        rows = self._chunking.rows
        if examination.stated_scalars is None:
            pieces = list(map(scalars.Piece, rows, chunks, (each.means for each in results)))
            self.weights = scalars.read_weights(pieces)
            self._divisors = _own_divisors(outputs, pieces)
        merger = Merger(
            caller=CALLER,
            chunking=self._chunking,
            device=None,
            scalars="sum",
            weights=rows,
            known=self._known,
            falls_back_on_torch=False,
        )
        try:
            self.plain_values = _plain_values(merger.merge(outputs))
        except Unmergeable as error:
            raise _Refusal(error.problem) from None
        return outputs


def _own_divisors(
    outputs: Sequence[Any], pieces: Sequence[scalars.Piece]
) -> dict[str, list[float]]:
    """Return, by its path, the divisors of each output that is itself a mean loss."""
    if any(not piece.means for piece in pieces):
        return {}
    by_path = []
    for output in outputs:
        leaves, shape = _tree.flatten(without_hints(output), CALLER, "output")
        by_path.append(
            {
                "output" + _tree.path_of(shape, index): leaf
                for index, leaf in enumerate(leaves)
                if isinstance(leaf, Tensor) and not leaf.dim()
            }
        )
    found = {}
    for path in set(by_path[0]).intersection(*by_path):
        if divisors := scalars.own_divisors([each[path] for each in by_path], pieces):
            found[path] = [divisor.item() for divisor in divisors]
    return found
