"""Runs a model so that it leaves no trace, and gives the same numbers each time."""

import contextlib
import random
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from pydevsync import _torch_private, _tree
from pydevsync._batches import evidence, trial_mode
from pydevsync._batches.cut_rules import Arguments
from pydevsync._batches.undo import Place, Snapshot

# The largest relative error that rounding explains, by the coarsest arithmetic of a run.
_TOLERANCES = {"full": 1e-3, "tf32": 2e-2, "16-bit": 2e-1}
# A trial changes settings of the whole process, which two at once would restore wrongly.
_lock = threading.RLock()

# What a run has left in the model, as ``evidence.record`` gives it.
Traces = dict[Place, Any]


def _copied(arguments: Arguments) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return leaf.copy() if isinstance(leaf, numpy.ndarray) else leaf

    leaves, shape = _tree.flatten(arguments, "the trial", "arguments")
    copies = {id(leaf): copy(leaf) for leaf in leaves}
    return _tree.unflatten(shape, [copies[id(leaf)] for leaf in leaves])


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
    """Keep torch's random state and caches as they are, and the model's warnings unseen."""
    indices = [] if device.index is None else [device.index]
    with _lock, contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(indices, device_type=device.type))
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
    """It must be made and used inside ``isolated``.

    Attributes:
        is_simplified: Whether runs go without gradients, and with float32 in place of 16 bits.
        tolerance: The largest error that the rounding of the runs so far explains.
    """

    def __init__(
        self,
        call: Callable[[Arguments], Any],
        *,
        place: Callable[[Arguments], Arguments],
        roots: Iterable[object],
        has_gradients: bool,
    ) -> None:
        self._call = call
        self._place = place
        self._has_gradients = has_gradients
        self._snapshot = Snapshot([*roots, *_torch_private.global_module_hooks()])
        self._statistics: trial_mode.Statistics = {}
        self._next_draws: set[tuple[float, float]] = set()
        self.is_simplified = True
        self.tolerance = _TOLERANCES["full"]

    @property
    def has_seen_batch_norm(self) -> bool:
        return bool(self._statistics)

    def dispatching(self) -> contextlib.AbstractContextManager[object]:
        """Return the present run's dispatch mode, for another thread that takes part in it."""
        return _torch_private.dispatching_to(self._run.dispatch)

    def run(self, arguments: Arguments, *, shows_chance: bool = False) -> Any:
        """Return a record of the model's output for these arguments.

        Python's and numpy's generators start each run in one state, which fixes a number that is
        drawn once for each call. With ``shows_chance`` they do not, if runs have drawn unequally.
        """
        with self._undone():
            if shows_chance and len(self._next_draws) > 1:
                random.seed(random.getrandbits(32))
                numpy.random.seed(random.getrandbits(32))
            return self._record(self._call, arguments)

    def run_and_trace(
        self, arguments: Arguments, call: Callable[[Arguments], Any] | None = None
    ) -> tuple[Any, Traces]:
        """Return a record of the output, and of what the model, or ``call``, has stored."""
        with self._undone():
            output = self._record(call or self._call, arguments)
            written = self._run.written().items()
            stored = {Place(region, "a buffer that it writes"): value for region, value in written}
            changes = stored | self._snapshot.restore()
            return output, {place: evidence.record(value) for place, value in changes.items()}

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        self._run = trial_mode.Run(widens=self.is_simplified, statistics=self._statistics)
        with contextlib.ExitStack() as stack:
            stack.enter_context(host_generators_kept())
            stack.callback(self._snapshot.restore)
            stack.callback(self._run.undo_writes)
            stack.enter_context(
                torch.set_grad_enabled(self._has_gradients and not self.is_simplified)
            )
            yield

    def _record(self, call: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        placed = self._place(arguments)
        with self.dispatching():
            output = call(_copied(placed))
        self._next_draws.add((random.random(), numpy.random.rand()))
        self.tolerance = max(self.tolerance, _TOLERANCES[self._run.precision])
        return evidence.record(output)
