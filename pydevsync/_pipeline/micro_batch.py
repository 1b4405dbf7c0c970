"""The function mode of a micro-batch's forward pass, which passes the turn at copies and reads."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU
from pydevsync._pipeline import copies, means, weights
from pydevsync._pipeline.backward_order import Arrivals
from pydevsync._pipeline.fetcher import Fetcher
from pydevsync._pipeline.mode import MOVES, Args, CopyMode, Kwargs, lowest
from pydevsync._pipeline.random_states import RandomStates
from pydevsync._pipeline.schedule import Cancelled, Position, Schedule
from pydevsync._pipeline.stages import UNSEEN_CHECKPOINT

_current: "contextvars.ContextVar[MicroBatch | None]" = contextvars.ContextVar(
    "micro_batch", default=None
)

# The host waits for these, if their first argument is on an accelerator.
_READS = frozenset(
    (
        Tensor.item,
        Tensor.tolist,
        Tensor.__bool__,
        Tensor.__int__,
        Tensor.__index__,
        Tensor.__float__,
        Tensor.nonzero,
        Tensor.masked_select,
        Tensor.unique,
        Tensor.equal,
        Tensor.bincount,
        torch.nonzero,
        torch.masked_select,
        torch.unique,
        torch.equal,
        torch.bincount,
    )
)
_BACKWARDS = frozenset((Tensor.backward, torch.autograd.backward, torch.autograd.grad))
_GET_DATA = inspect.getattr_static(Tensor, "data").__get__
_OTHERS = {
    _GET_DATA,
    Tensor.cpu,
    Tensor.register_hook,
    Tensor.__getitem__,
    torch.tensor,
    torch.where,
}
_NEED_A_LOOK = MOVES | means.FUNCTIONS | weights.PRODUCTS | _READS | _BACKWARDS | _OTHERS


class Uncuttable(BaseException):
    """The model does what a trial cannot judge. A model's ``except Exception`` lets this pass."""


@dataclasses.dataclass
class Shared:
    """What the micro-batches of one call have in common.

    Attributes:
        streams: The caller's current one on each of the model's devices.
        may_refuse: Whether ``Uncuttable`` may be raised.
        has_own_streams: Whether the model has been seen to work on others.
    """

    streams: Mapping[torch.device, torch.Stream]
    may_refuse: bool
    arrivals: Arrivals = dataclasses.field(default_factory=Arrivals)
    derived: weights.SharedWeights = dataclasses.field(default_factory=weights.SharedWeights)
    has_own_streams: bool = False


def _has_mask(index: object) -> bool:
    parts = index if type(index) is tuple else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)


class MicroBatch(CopyMode):
    """The forward pass of one micro-batch. It must be made and used on that one's thread.

    Attributes:
        checkpoints: For each checkpoint that is open, the random states at its start.
        means: The numbers that the model has got by a division.
    """

    def __init__(
        self, fetcher: Fetcher, shared: Shared, schedule: Schedule, position: Position
    ) -> None:
        super().__init__(fetcher, list(shared.streams))
        self.shared = shared
        self.checkpoints: list[RandomStates] = []
        self.checkpoint_numbers = itertools.count()
        self.means: list[means.Mean] = []
        self._schedule = schedule
        self._position = position
        self._is_first = position.index == 0
        self._is_unwinding = False

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        # Every operation comes here.
        if self._schedule.is_cancelled:
            self._stop()
        if func in _NEED_A_LOOK:
            result = self._look_at(func, args, kwargs or {})
        elif kwargs:
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        if isinstance(result, Tensor):
            self._note(result)
        elif result is None:  # it may have written to its arguments
            self._note_all(args)
        elif type(result) is not torch.Size and isinstance(result, (tuple, list)):
            self._note_all(result)
        return result

    @property
    def device(self) -> torch.device:
        return self._position.device

    def _note(self, tensor: Tensor) -> None:
        device = tensor.device
        self.fetcher.made.append(weakref.ref(tensor))
        self.fetcher.used_devices.add(device)
        # The others take the same path through the model, and come later.
        if self._is_first and (stream := self.shared.streams.get(device)) is not None:
            self.shared.has_own_streams |= copies.current_stream(device) != stream

    def _note_all(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._note(value)
            elif type(value) in (tuple, list):
                self._note_all(item for item in value if isinstance(item, Tensor))  # type: ignore[attr-defined]

    def _stop(self) -> None:
        """Raise once. The model's ``finally`` blocks may call torch too."""
        if not self._is_unwinding:
            self._is_unwinding = True
            raise Cancelled

    def _refuse(self, reason: str) -> None:
        if self.shared.may_refuse:
            raise Uncuttable(reason)

    def _refuse_an_unseen_checkpoint(self) -> None:
        """Refuse to go on inside a non-reentrant checkpoint that has gone past our patch.

        Its replay would lack this micro-batch's random numbers, which the trial cannot show.
        """
        if not self.checkpoints and _torch_private.is_checkpoint_hook(_torch_private.pack_hook()):
            self._refuse(UNSEEN_CHECKPOINT)

    def _look_at(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in MOVES:
            args = self._moved(func, args, kwargs)
        elif func in weights.PRODUCTS:
            are_saved = torch.is_grad_enabled() and not self.checkpoints
            args = self.shared.derived.cast(args, are_saved=are_saved)
        elif func is Tensor.__getitem__:
            if _has_mask(args[1]) and not args[0].is_cpu:
                self._let_others_run()
        elif func in means.FUNCTIONS:
            result = func(*args, **kwargs)
            self.note_mean(result, func, args, kwargs)
            return result
        elif func is torch.tensor:
            return self._new_tensor(args, kwargs)
        elif func is Tensor.cpu:
            args = self._leaving(args[0], CPU), *args[1:]
        elif func == _GET_DATA:
            self.fetcher.distrust(args[0])
        elif func is Tensor.register_hook:
            self._refuse("a tensor's hook would get the gradient of one micro-batch at a time.")
        elif func in _BACKWARDS:
            self._refuse("the model runs a backward pass inside its forward.")
        elif args and not args[0].is_cpu and (func in _READS or len(args) + len(kwargs) == 1):
            self._let_others_run()
        return func(*args, **kwargs)

    def note_mean(self, result: object, func: Any, args: Sequence[Any], kwargs: Kwargs) -> None:
        if isinstance(result, Tensor) and (mean := means.mean_of(result, func, args, kwargs)):
            self.means.append(mean)

    def _new_tensor(self, args: Args, kwargs: Kwargs) -> Tensor:
        """Torch would wait for the device's earlier work, to upload a few numbers."""
        device = self._device_named(kwargs.get("device"))
        is_plain_data = bool(args) and isinstance(args[0], (int, float, list, tuple))
        if device in (None, CPU) or not is_plain_data or kwargs.get("requires_grad"):
            return torch.tensor(*args, **kwargs)
        assert device is not None
        return copies.upload(torch.tensor(*args, **{**kwargs, "device": CPU}), device)

    def _leaving(self, source: Tensor, device: torch.device) -> Tensor:
        if source.device == device:
            return source
        if device == CPU:
            self._let_others_run()
        (chained,) = self.shared.arrivals.chained([source])
        return chained

    def _fetched(self, source: Tensor, device: torch.device) -> Tensor:
        self._refuse_an_unseen_checkpoint()
        self._arrive_at(device)
        if self.shared.has_own_streams:
            self.fetcher.forget_events()
        fetch = functools.partial(super()._fetched, source, device)
        weight = weights.weight_behind(source)
        if weight is None or self.checkpoints or _torch_private.is_traced():
            return fetch()
        return self.shared.derived.shared(source, weight, device, fetch)

    def _can_pause(self) -> bool:
        """A checkpoint replays its draws from one state, so no others may come between them."""
        return not self._is_unwinding and all(states.are_current() for states in self.checkpoints)

    def _arrive_at(self, device: torch.device) -> None:
        position = self._position
        if device == position.device:
            return
        if not self._can_pause():
            position.left.add(position.device)
            position.left.discard(device)
            position.device = device
            return
        self._schedule.move(position, device)
        if not self._schedule.may_run(position):
            self._pass_turn()

    def _let_others_run(self) -> None:
        if self._schedule.next_after(self._position) is not self._position and self._can_pause():
            self._refuse_an_unseen_checkpoint()
            self._pass_turn()

    def _pass_turn(self) -> None:
        self.fetcher.end_turn()
        self._schedule.pass_turn(self._position)
        if self._schedule.is_cancelled:
            self._stop()
        for states in self.checkpoints:
            states.retake()


def current_micro_batch() -> MicroBatch | None:
    return _current.get()


def note_loss(loss: Tensor, target: Tensor, options: Kwargs) -> None:
    """Tell the present micro-batch, if there is one, of a cross-entropy with torch's options."""
    if not torch.compiler.is_compiling() and (micro_batch := _current.get()) is not None:
        micro_batch.note_mean(loss, F.cross_entropy, (None, target), options)


@contextlib.contextmanager
def running(micro_batch: MicroBatch) -> Iterator[None]:
    token = _current.set(micro_batch)
    try:
        with lowest(micro_batch):
            yield
    finally:
        _current.reset(token)
