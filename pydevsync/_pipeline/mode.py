"""The function modes that see a micro-batch's copies between devices, and its reads of values."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._align import transfers
from pydevsync._backends import memory
from pydevsync._pipeline import casts, copies
from pydevsync._pipeline.backward_order import Arrivals
from pydevsync._pipeline.fetcher import Fetcher
from pydevsync._pipeline.random_states import RandomStates
from pydevsync._pipeline.scalars import MeanLoss
from pydevsync._pipeline.schedule import Cancelled, Position, Schedule
from pydevsync._transport import links

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Whether a pipelined module is running, so that those inside it run as they are.
is_inside: contextvars.ContextVar[bool] = contextvars.ContextVar("is_inside", default=False)
_current: "contextvars.ContextVar[MicroBatch | None]" = contextvars.ContextVar(
    "micro_batch", default=None
)

_MOVES = frozenset((Tensor.to, Tensor.cuda, Tensor.type_as))
_MEAN_LOSSES = frozenset((F.cross_entropy, F.nll_loss))
# The host waits for these, if their first argument is on an accelerator.
_READS = frozenset(
    (
        Tensor.item,
        Tensor.tolist,
        Tensor.cpu,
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
_GET_DATA = inspect.getattr_static(Tensor, "data").__get__
_NEED_A_LOOK = (
    {_GET_DATA}
    | _MOVES
    | _MEAN_LOSSES
    | _READS
    | casts.FUNCTIONS
    | {torch.where, Tensor.__setitem__}
)


@contextlib.contextmanager
def lowest(mode: TorchFunctionMode) -> Iterator[None]:
    """Put a mode below the others, so that it also sees the copies that alignment makes."""
    _torch_private.set_function_modes(_torch_private.with_lowest(mode))
    try:
        yield
    finally:
        others = [other for other in _torch_private.function_modes() if other is not mode]
        _torch_private.set_function_modes(others)


@functools.cache
def _by_each_name(devices: tuple[torch.device, ...]) -> dict[object, torch.device]:
    return {name: device for device in devices for name in (device, str(device), device.index)}


class StagingMode(TorchFunctionMode):
    """Sends the model's own copies through the host, on a pair that would corrupt them."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in transfers.FUNCTIONS:
            args, kwargs = transfers.staged_arguments(func, args, kwargs)
        return func(*args, **kwargs)


class CopyMode(TorchFunctionMode):
    """Turns ``.to()`` between the model's devices into a one-way copy."""

    def __init__(self, fetcher: Fetcher, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self.fetcher = fetcher
        self.devices = devices
        self._by_name = _by_each_name(tuple(devices))

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if func in _MOVES:
            args = self._moved(args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _moved(self, args: Args, kwargs: Kwargs) -> Args:
        """Return the arguments of one of ``_MOVES``, with the tensor on its target already."""
        source = args[0]
        target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
        device = self._by_name.get(target.device if isinstance(target, Tensor) else target)
        if device is None or source.device == device:
            return args
        if not (source.is_cpu or source.device in self.devices):
            return args
        if not source.is_cpu:
            self._arrive_at(device)
        if _torch_private.is_traced() or not memory.are_ordinary([source]):
            return links.move(source, device), *args[1:]
        if source.is_cpu:
            return copies.upload(source, device), *args[1:]
        memory.addresses([source])  # a copy would read a freed tensor
        return self._linked(source, self.fetcher.values_of(source, device)), *args[1:]

    def _arrive_at(self, device: torch.device) -> None:
        """Prepare for a copy to a device."""

    def _linked(self, source: Tensor, values: Tensor) -> Tensor:
        return copies.as_copy_of(source, values)


class MicroBatch(CopyMode):
    """The forward pass of one micro-batch. It must be made and used on that one's thread.

    Attributes:
        checkpoints: For each checkpoint that is open, the random states at its start.
        mean_losses: The means over labels that the model has taken.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        devices: Sequence[torch.device],
        *,
        schedule: Schedule,
        position: Position,
        shared_casts: casts.SharedCasts,
        arrivals: Arrivals,
    ) -> None:
        super().__init__(fetcher, devices)
        self.arrivals = arrivals
        self.checkpoints: list[RandomStates] = []
        self.checkpoint_numbers = itertools.count()
        self.mean_losses: list[MeanLoss] = []
        self._schedule = schedule
        self._position = position
        self._casts = shared_casts
        self._is_unwinding = False
        self._note_tensor = fetcher.made.append
        self._note_device = fetcher.used_devices.add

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
            self._note_tensor(weakref.ref(result))
            self._note_device(result.device)
        elif type(result) is not torch.Size and isinstance(result, (tuple, list)):
            self._note_all(result)
        return result

    @property
    def device(self) -> torch.device:
        return self._position.device

    def _note_all(self, results: Sequence[object]) -> None:
        for result in results:
            if isinstance(result, Tensor):
                self._note_tensor(weakref.ref(result))
                self._note_device(result.device)

    def _stop(self) -> None:
        """Raise once. The model's ``finally`` blocks may call torch too."""
        if not self._is_unwinding:
            self._is_unwinding = True
            raise Cancelled

    def _look_at(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in _MOVES:
            args = self._moved(args, kwargs)
        elif func in casts.FUNCTIONS:
            are_saved = torch.is_grad_enabled() and not self.checkpoints
            args = self._casts.applied_to(args, are_saved=are_saved)
        elif func == _GET_DATA:
            self.fetcher.distrust(args[0])
        elif func is Tensor.__setitem__:
            self._note_all(args[:1])
        elif func in _MEAN_LOSSES:
            loss = func(*args, **kwargs)
            note_loss(loss, args[1], kwargs)
            return loss
        elif args and not args[0].is_cpu and (func in _READS or len(args) + len(kwargs) == 1):
            self._let_others_run()
        return func(*args, **kwargs)

    def _linked(self, source: Tensor, values: Tensor) -> Tensor:
        (source,) = self.arrivals.chained([source])
        return copies.as_copy_of(source, values)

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
    if torch.compiler.is_compiling() or (micro_batch := _current.get()) is None:
        return
    if options.get("reduction", "mean") == "mean" and not target.is_floating_point():
        mean_loss = MeanLoss(
            loss=loss,
            version=_torch_private.version_of(loss),
            target=target,
            weight=options.get("weight"),
            ignore_index=options.get("ignore_index", -100),
        )
        micro_batch.mean_losses.append(mean_loss)


@contextlib.contextmanager
def running(micro_batch: MicroBatch) -> Iterator[None]:
    token = _current.set(micro_batch)
    try:
        with lowest(micro_batch):
            yield
    finally:
        _current.reset(token)
