"""Runs the real schedule once inside the trial's sandbox, for the check."""

from collections.abc import Sequence

from torch import Tensor

from pydevsync import _tree
from pydevsync._batches.hints import without_hints
from pydevsync._batches.merge_rules import Chunking
from pydevsync._batches.merging import MergeDecisions, MergeError, Merger
from pydevsync._batches.sandbox import RecordedRun, Sandbox
from pydevsync._batches.split_rules import Arguments
from pydevsync._parallel.workers import Pool
from pydevsync._pipeline import scalars
from pydevsync._pipeline.backward_order import BackwardOrder
from pydevsync._pipeline.micro_batch import MustRunUncut
from pydevsync._pipeline.options import CALLER
from pydevsync._pipeline.running import run_micro_batches
from pydevsync._pipeline.step import Step


class DryRun:
    """One pipelined run in the sandbox, and what it shows that a record of its output would not.

    Attributes:
        weights: Those of the micro-batches under each reduction rule, unless ``scalars`` is given.
        python_values: Those in the merged output.
    """

    def __init__(
        self,
        step: Step,
        pool: Pool,
        sandbox: Sandbox,
        chunking: Chunking,
        merge_decisions: MergeDecisions,
    ) -> None:
        self.weights: scalars.WeightsByRule = {}
        self.python_values: list[int | str] = []
        self._step = step
        self._pool = pool
        self._sandbox = sandbox
        self._chunking = chunking
        self._merge_decisions = merge_decisions
        self._own_divisors: dict[str, list[float]] = {}

    def run(self, chunks: Sequence[Arguments]) -> RecordedRun:
        """Run the micro-batches and fill in the attributes. The recorded output lists theirs.

        Raises:
            MustRunUncut: The model does what no trial can judge, or its outputs cannot be merged.
        """
        # The sandbox copies one tree of arguments, so the chunks go in as one.
        return self._sandbox.run_and_record_writes({"chunks": chunks}, call=self._run_in_sandbox)

    def weights_for(self, path: str) -> scalars.WeightsByRule:
        """Return the weights of all the rules that may apply to one output."""
        if path in self._own_divisors:
            return {scalars.OWN_DIVISOR: self._own_divisors[path], **self.weights}
        return self.weights

    def _run_in_sandbox(self, arguments: Arguments) -> list[object]:
        chunks = arguments["chunks"]
        results = run_micro_batches(
            self._step.forward,
            chunks,
            self._step.devices,
            pool=self._pool,
            backward_order=BackwardOrder(),
            may_refuse=True,
            context=self._sandbox.dispatch_mode,
        )
        outputs = [result.output for result in results]
        if self._step.options.scalars is None:
            sources = scalars.weight_sources(self._chunking.rows, chunks, results)
            self.weights = scalars.read_weights(sources)
            self._own_divisors = _own_divisors_by_path(outputs, sources)
        # Only the Python values of this merge are used, so any reduction will do.
        merger = Merger(
            caller=CALLER,
            chunking=self._chunking,
            device=None,
            scalars="sum",
            weights=self._chunking.rows,
            trial_decisions=self._merge_decisions,
            falls_back_on_torch=False,
        )
        try:
            self.python_values = python_values_in(merger.merge(outputs))
        except MergeError as error:
            raise MustRunUncut(error.problem) from None
        return outputs


def python_values_in(output: object) -> list[int | str]:
    """Return an output's integers and strings. Floats would differ by rounding."""
    leaves, _ = _tree.flatten(without_hints(output), CALLER, "output")
    return [leaf for leaf in leaves if isinstance(leaf, (int, str))]


def _own_divisors_by_path(
    outputs: Sequence[object], sources: Sequence[scalars.WeightSource]
) -> dict[str, list[float]]:
    """Return the divisors of each output that is itself a cross-entropy in every micro-batch."""
    if any(not source.means for source in sources):
        return {}
    numbers_by_output = [_numbers_by_path(output) for output in outputs]
    divisors_by_path = {}
    for path in numbers_by_output[0]:
        if not all(path in numbers for numbers in numbers_by_output):
            continue
        divisors = scalars.own_divisors([numbers[path] for numbers in numbers_by_output], sources)
        if divisors is not None:
            divisors_by_path[path] = [divisor.item() for divisor in divisors]
    return divisors_by_path


def _numbers_by_path(output: object) -> dict[str, Tensor]:
    """Return the tensors without dimensions in an output."""
    leaves, tree_spec = _tree.flatten(without_hints(output), CALLER, "output")
    return {
        "output" + _tree.path_of(tree_spec, index): leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.dim() == 0
    }
