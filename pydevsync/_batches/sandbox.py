"""Runs a model so that it leaves no trace, and gives the same numbers each time.

The trial runs the model itself, since a copy would double its memory. A ``TrialDispatcher`` undoes
the writes to tensors, and a ``Snapshot`` the changes of Python's objects.
"""

import contextlib
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._batches.comparison import Record, record
from pydevsync._batches.split_rules import Arguments
from pydevsync._batches.trial_mode import BatchNormStatistics, Precision, TrialDispatcher
from pydevsync._batches.undo import Location, Snapshot

# The largest relative error that rounding explains, by the coarsest arithmetic of a run.
_TOLERANCES: dict[Precision, float] = {"full": 1e-3, "tf32": 2e-2, "16-bit": 2e-1}
# A trial changes settings of the whole process, which two at once would restore wrongly.
_lock = threading.RLock()

# Calls the model on the arguments of a whole call or of a chunk, and returns its output.
ModelCall = Callable[[Arguments], object]


class RecordedRun(NamedTuple):
    """The output of a run, and the values that it stored in the model before they were undone."""

    output: Record
    writes: dict[Location, Record]


@contextlib.contextmanager
def host_generators_kept() -> Iterator[None]:
    """Restore the global generators of Python and numpy when the block ends."""
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Keep torch's random state and caches as they are, and hide the model's warnings."""
    device_indices = [] if device.index is None else [device.index]
    with _lock, contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(device_indices, device_type=device.type))
        stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # The real step would find the trial's casts in the cache, and they have no gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # In inference mode, a dispatch mode sees dropout and batch norm in other forms.
        stack.enter_context(torch.inference_mode(False))
        yield


class Sandbox:
    """Runs a model any number of times, and undoes each run. Make and use it inside ``isolated``.

    Args:
        place: Moves arguments to the model's device.
        roots: The objects from which all state that must be restored can be reached.
        has_gradients: Whether the real call has grad mode on.

    Attributes:
        is_simplified: Whether runs go without gradients, and with float32 in place of 16 bits.
        tolerance: The largest error that the rounding of the runs so far explains.
    """

    def __init__(
        self,
        call: ModelCall,
        *,
        place: Callable[[Arguments], Arguments],
        roots: Iterable[object],
        has_gradients: bool,
    ) -> None:
        self.is_simplified = True
        self.tolerance = _TOLERANCES["full"]
        self._call = call
        self._to_device = place
        self._grad_enabled = has_gradients
        self._snapshot = Snapshot([*roots, *_torch_private.global_module_hooks()])
        self._statistics: BatchNormStatistics = {}
        self._dispatcher = self._new_dispatcher()
        # The numbers that Python and numpy drew right after each run. All runs start in one state,
        # so there are several pairs only if the model has drawn more in some runs than in others.
        self._draws_after_runs: set[tuple[float, float]] = set()

    @property
    def has_seen_batch_norm(self) -> bool:
        """Whether any run has come to a batch norm in training mode."""
        return bool(self._statistics)

    def dispatch_mode(self) -> contextlib.AbstractContextManager[object]:
        """Return the present run's dispatch mode, which each thread of the run must enter."""
        return _torch_private.dispatching_to(self._dispatcher.dispatch)

    def run(self, arguments: Arguments, *, expose_randomness: bool = False) -> Record:
        """Return a record of the model's output for these arguments.

        Python's and numpy's generators start each run in one state. That fixes a number which is
        drawn once for each call, but not those which are drawn for each row.

        Args:
            expose_randomness: Start them in another state if runs have drawn unequal amounts, so
                that the outputs which depend on such numbers change.
        """
        with self._undoing():
            if expose_randomness and len(self._draws_after_runs) > 1:
                random.seed(random.getrandbits(32))
                numpy.random.seed(random.getrandbits(32))
            return self._call_and_record(self._call, arguments)

    def run_and_record_writes(
        self, arguments: Arguments, call: ModelCall | None = None
    ) -> RecordedRun:
        """Run the model, or ``call`` in its place, and also record what it has stored."""
        with self._undoing():
            output = self._call_and_record(call or self._call, arguments)
            writes: dict[Location, object] = {
                Location(region, "a buffer that it writes"): tensor
                for region, tensor in self._dispatcher.written_tensors().items()
            }
            writes |= self._snapshot.restore()
            recorded_writes = {location: record(value) for location, value in writes.items()}
            return RecordedRun(output, recorded_writes)

    def _new_dispatcher(self) -> TrialDispatcher:
        return TrialDispatcher(upcast=self.is_simplified, statistics=self._statistics)

    @contextlib.contextmanager
    def _undoing(self) -> Iterator[None]:
        """Begin a run, and undo its effects when the block ends."""
        self._dispatcher = self._new_dispatcher()
        grad_enabled = self._grad_enabled and not self.is_simplified
        with contextlib.ExitStack() as stack:
            stack.enter_context(host_generators_kept())
            stack.callback(self._snapshot.restore)
            stack.callback(self._dispatcher.undo_writes)
            stack.enter_context(torch.set_grad_enabled(grad_enabled))
            yield

    def _call_and_record(self, call: ModelCall, arguments: Arguments) -> Record:
        on_device = self._to_device(arguments)
        with self.dispatch_mode():
            output = call(_copy_arguments(on_device))
        self._draws_after_runs.add((random.random(), numpy.random.rand()))
        self.tolerance = max(self.tolerance, _TOLERANCES[self._dispatcher.precision])
        return record(output)


def _copy_arguments(arguments: Arguments) -> Arguments:
    """Return arguments that the model may write to. An array that is passed twice stays one."""
    leaves, tree_spec = _tree.flatten(arguments, "the trial", "arguments")
    copies = {id(leaf): _copy_leaf(leaf) for leaf in leaves}
    return _tree.unflatten(tree_spec, [copies[id(leaf)] for leaf in leaves])


def _copy_leaf(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone().requires_grad_(leaf.requires_grad)
    if isinstance(leaf, numpy.ndarray):
        return leaf.copy()
    return leaf
