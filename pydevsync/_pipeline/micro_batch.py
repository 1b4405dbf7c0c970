"""The function mode of a micro-batch's forward pass, which passes the turn at copies and reads."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU
from pydevsync._pipeline import copies, means
from pydevsync._pipeline.backward_order import BackwardOrder
from pydevsync._pipeline.copier import Copier
from pydevsync._pipeline.copy_mode import (
    MOVES,
    Args,
    CopyMode,
    Kwargs,
    TorchFunction,
    below_other_modes,
)
from pydevsync._pipeline.random_states import RandomStates
from pydevsync._pipeline.schedule import Cancelled, Progress, Schedule
from pydevsync._pipeline.shared_weights import PRODUCTS, SharedWeights, parameter_behind
from pydevsync._pipeline.stages import UNPATCHED_CHECKPOINT_REASON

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
# What a mode gets for ``tensor.data``. It is made anew each time, so compare it with ``==``.
_GET_DATA = inspect.getattr_static(Tensor, "data").__get__
_SINGLE_CASES = {
    _GET_DATA,
    Tensor.cpu,
    Tensor.register_hook,
    Tensor.__getitem__,
    torch.tensor,
    torch.where,
}
# One look-up in this set lets all other functions pass.
_INTERCEPTED = MOVES | means.FUNCTIONS | PRODUCTS | _READS | _BACKWARDS | _SINGLE_CASES


class MustRunUncut(BaseException):
    """The call would be wrong in micro-batches, for the reason in this error's text.

    It is no ``Exception``, so that it passes a model's ``except Exception``.
    """


@dataclasses.dataclass
class CallState:
    """What the micro-batches of one call have in common.

    Attributes:
        streams: The caller's current stream on each of the model's devices.
        may_refuse: Whether to raise ``MustRunUncut`` if the model does what no trial can judge.
        model_uses_own_streams: Whether the model has been seen to work on other streams.
    """

    streams: Mapping[torch.device, torch.Stream]
    may_refuse: bool
    backward_order: BackwardOrder
    shared_weights: SharedWeights = dataclasses.field(default_factory=SharedWeights)
    model_uses_own_streams: bool = False


class MicroBatch(CopyMode):
    """The forward pass of one micro-batch. It must be made and used on that one's thread.

    Attributes:
        open_checkpoints: For each checkpoint that it is inside, the random states at its start.
        checkpoint_indices: Counts its reentrant checkpoints, which all micro-batches meet in order.
        means: The numbers that the model has got by a division.
    """

    def __init__(
        self, copier: Copier, call_state: CallState, schedule: Schedule[Any], progress: Progress
    ) -> None:
        super().__init__(copier, list(call_state.streams))
        self.call_state = call_state
        self.open_checkpoints: list[RandomStates] = []
        self.checkpoint_indices = itertools.count()
        self.means: list[means.Mean] = []
        self._schedule = schedule
        self._progress = progress
        self._is_first = progress.index == 0
        self._is_unwinding = False

    @property
    def device(self) -> torch.device:
        """The accelerator to which the micro-batch has last copied a tensor from another."""
        return self._progress.device

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # Every operation comes here, so the usual case makes as few calls as it can.
        if self._schedule.is_cancelled:
            self._raise_cancelled_once()
        if func in _INTERCEPTED:
            result = self._run_intercepted(func, args, kwargs or {})
        elif kwargs:
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        if isinstance(result, Tensor):
            self._note_write(result)
        elif result is None:  # it may have written to its arguments
            self._note_writes(args)
        elif type(result) is not torch.Size and isinstance(result, (tuple, list)):
            self._note_writes(result)
        return result

    def _run_intercepted(self, func: TorchFunction, args: Args, kwargs: Kwargs) -> object:
        """Call one of ``_INTERCEPTED``, with what the pipeline must do before or after it."""
        if func in MOVES:
            args = self._move_source(func, args, kwargs)
        elif func in PRODUCTS:
            are_saved = torch.is_grad_enabled() and not self.open_checkpoints
            args = self.call_state.shared_weights.autocast_weights(args, are_saved=are_saved)
        elif func is Tensor.__getitem__:
            tensor, index = args
            # The host must read a mask to know the result's shape.
            if _has_mask(index) and not tensor.is_cpu:
                self._before_host_waits()
        elif func in means.FUNCTIONS:
            result = func(*args, **kwargs)
            self.note_mean(result, func, args, kwargs)
            return result
        elif func is torch.tensor:
            return self._new_tensor(args, kwargs)
        elif func is Tensor.cpu:
            tensor, *options = args
            args = self._copy_to_host(tensor), *options
        elif func == _GET_DATA:
            self.copier.note_unversioned_access(args[0])
        elif func is Tensor.register_hook:
            self._refuse("a tensor's hook would get the gradient of one micro-batch at a time.")
        elif func in _BACKWARDS:
            self._refuse("the model runs a backward pass inside its forward.")
        else:
            # ``torch.where`` with only a condition is ``nonzero``.
            is_read = func in _READS or (func is torch.where and len(args) + len(kwargs) == 1)
            if is_read and args and not args[0].is_cpu:
                self._before_host_waits()
        return func(*args, **kwargs)

    def _note_write(self, tensor: Tensor) -> None:
        """Tell the copier that a tensor was made or written in this turn."""
        device = tensor.device
        self.copier.tensors_of_turn.append(weakref.ref(tensor))
        self.copier.devices_of_turn.add(device)
        # The others take the same path through the model, and come later.
        if self._is_first:
            callers_stream = self.call_state.streams.get(device)
            if callers_stream is not None and copies.current_stream(device) != callers_stream:
                self.call_state.model_uses_own_streams = True

    def _note_writes(self, values: Iterable[Any]) -> None:
        """Call ``_note_write`` for the tensors among some values, and in their lists and tuples."""
        for value in values:
            if isinstance(value, Tensor):
                self._note_write(value)
            elif type(value) in (tuple, list):
                for item in value:
                    if isinstance(item, Tensor):
                        self._note_write(item)

    def note_mean(self, result: object, func: TorchFunction, args: Args, kwargs: Kwargs) -> None:
        """Keep the result of one of ``means.FUNCTIONS``, if it is a mean."""
        if isinstance(result, Tensor):
            mean = means.recognise(result, func, args, kwargs)
            if mean is not None:
                self.means.append(mean)

    def _new_tensor(self, args: Args, kwargs: Kwargs) -> Tensor:
        """Call ``torch.tensor``, without its wait for the device's earlier work if possible."""
        device = self._resolve_device(kwargs.get("device"))
        is_python_data = len(args) > 0 and isinstance(args[0], (int, float, list, tuple))
        if device is None or device == CPU or not is_python_data or kwargs.get("requires_grad"):
            return torch.tensor(*args, **kwargs)
        on_host = torch.tensor(*args, **{**kwargs, "device": CPU})
        return copies.upload(on_host, device)

    def _before_copy(self, source: Tensor, device: torch.device) -> Tensor:
        """Give a tensor that leaves its device a place in the order of the backward pass."""
        if source.device == device:
            return source
        if device == CPU:
            self._before_host_waits()
        (ordered,) = self.call_state.backward_order.append([source])
        return ordered

    def _copy_between_accelerators(self, source: Tensor, device: torch.device) -> Tensor:
        """Wait for this micro-batch's turn on ``device``, and copy. A weight's copy is shared."""
        self._refuse_unpatched_checkpoint()
        self._enter_device(device)
        if self.call_state.model_uses_own_streams:
            self.copier.forget_events()
        make_copy = functools.partial(super()._copy_between_accelerators, source, device)
        parameter = parameter_behind(source)
        if parameter is None or self.open_checkpoints or _torch_private.is_traced():
            return make_copy()
        return self.call_state.shared_weights.get_or_make(source, parameter, device, make_copy)

    def _enter_device(self, device: torch.device) -> None:
        """Go on at a device, and first let the micro-batches run that must be there earlier."""
        progress = self._progress
        if device == progress.device:
            return
        if not self._can_pass_turn():
            progress.move_within_phase(device)
            return
        progress.move(device)
        if not self._schedule.may_run(progress):
            self._pass_turn()

    def _before_host_waits(self) -> None:
        """Let the others queue their work, so that the devices are busy while the host waits."""
        can_another_run = self._schedule.next_after(self._progress) is not self._progress
        if can_another_run and self._can_pass_turn():
            self._refuse_unpatched_checkpoint()
            self._pass_turn()

    def _can_pass_turn(self) -> bool:
        """Return whether another micro-batch may run now.

        A checkpoint replays its random numbers from one state, so once it has drawn any, no others
        may be drawn until it ends.
        """
        if self._is_unwinding:
            return False
        return all(states.are_current() for states in self.open_checkpoints)

    def _pass_turn(self) -> None:
        self.copier.end_turn()
        self._schedule.pass_turn(self._progress)
        if self._schedule.is_cancelled:
            self._raise_cancelled_once()
        # The open checkpoints have drawn nothing yet, but the other micro-batches may have.
        for states in self.open_checkpoints:
            states.refresh()

    def _raise_cancelled_once(self) -> None:
        """Raise ``Cancelled``, but not again if the model's ``finally`` blocks call torch too."""
        if not self._is_unwinding:
            self._is_unwinding = True
            raise Cancelled

    def _refuse(self, reason: str) -> None:
        """Raise ``MustRunUncut``, unless the check is off."""
        if self.call_state.may_refuse:
            raise MustRunUncut(reason)

    def _refuse_unpatched_checkpoint(self) -> None:
        """Refuse to go on inside a non-reentrant checkpoint that has gone past our patch.

        Its replay would lack this micro-batch's random numbers, which the trial cannot show.
        """
        if self.open_checkpoints:
            return
        if _torch_private.is_checkpoint_hook(_torch_private.pack_hook()):
            self._refuse(UNPATCHED_CHECKPOINT_REASON)


def _has_mask(index: object) -> bool:
    """Return whether the index of ``tensor[index]`` holds a boolean tensor."""
    items = index if type(index) is tuple else (index,)
    return any(isinstance(item, Tensor) and item.dtype == torch.bool for item in items)


@contextlib.contextmanager
def activated(micro_batch: MicroBatch) -> Iterator[None]:
    """Run the block under a micro-batch's mode, and make that the current micro-batch."""
    token = _current.set(micro_batch)
    try:
        with below_other_modes(micro_batch):
            yield
    finally:
        _current.reset(token)


def current_micro_batch() -> MicroBatch | None:
    """Return the micro-batch whose forward pass this thread is running, if any."""
    return _current.get()


def note_loss(loss: Tensor, target: Tensor, options: Kwargs) -> None:
    """Tell the current micro-batch, if there is one, of a cross-entropy that its mode cannot see.

    Args:
        options: The keywords of ``F.cross_entropy``.
    """
    if torch.compiler.is_compiling():
        return
    micro_batch = _current.get()
    if micro_batch is not None:
        logits = None  # the divisor does not depend on them
        micro_batch.note_mean(loss, F.cross_entropy, (logits, target), options)
