"""Patches activation checkpoints, so that a replay has its micro-batch's copies and random numbers.

The *first run* of a checkpointed function is in the forward pass, and its *replay* is the
recomputation in the backward pass. The replay runs on one of autograd's threads, outside the
micro-batch's function mode.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from pydevsync import _torch_private
from pydevsync._patches import Patch, SharedPatches, replaced
from pydevsync._pipeline import copies
from pydevsync._pipeline.copy_mode import CopyMode, below_other_modes, in_pipelined_call
from pydevsync._pipeline.micro_batch import MicroBatch, current_micro_batch
from pydevsync._pipeline.random_states import RandomStates

_TAKES_OPTIONS_BY_NAME = torch.__version__ >= "2.14.0.dev0"

_Checkpointed = Callable[..., object]
# torch runs a non-reentrant checkpoint's first run between the two steps of such a generator.
_CheckpointGenerator = Generator[None, None, None]


class _CheckpointState:
    """What the replay of one checkpoint needs from its micro-batch."""

    def __init__(self, micro_batch: MicroBatch, *, preserve_rng_state: bool) -> None:
        self.copier = micro_batch.copier
        self.devices = micro_batch.devices
        self._preserve_rng_state = preserve_rng_state
        with _torch_private.without_function_modes():
            self._random_states = RandomStates(self.devices)

    @contextlib.contextmanager
    def first_run(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Tell the micro-batch that the block is inside this checkpoint."""
        micro_batch.open_checkpoints.append(self._random_states)
        try:
            yield
        finally:
            micro_batch.open_checkpoints.pop()
        with _torch_private.without_function_modes():
            self._random_states.drop_unchanged()

    @contextlib.contextmanager
    def replay(self, mode: CopyMode) -> Iterator[None]:
        """Run the block with the first run's random numbers, and with ``mode`` for its copies."""
        with contextlib.ExitStack() as stack:
            token = in_pipelined_call.set(True)
            stack.callback(in_pipelined_call.reset, token)
            if self._preserve_rng_state:
                stack.enter_context(self._random_states.replayed())
            stack.enter_context(below_other_modes(mode))
            yield


class _MakeGenerator(Protocol):
    """Calls torch's own generator function, with the rest of the program's arguments."""

    def __call__(
        self, function: _Checkpointed, *, preserve_rng_state: bool
    ) -> _CheckpointGenerator: ...


def _non_reentrant_checkpoint(
    make_generator: _MakeGenerator, function: _Checkpointed, *, preserve_rng_state: bool
) -> _CheckpointGenerator:
    """Run torch's generator, and inside a micro-batch give it our replay of ``function``."""
    micro_batch = current_micro_batch()
    if micro_batch is None or not torch.is_grad_enabled():
        yield from make_generator(function, preserve_rng_state=preserve_rng_state)
        return
    state = _CheckpointState(micro_batch, preserve_rng_state=preserve_rng_state)

    def replay(*args: object, **kwargs: object) -> object:
        with state.replay(CopyMode(state.copier, state.devices)):
            return function(*args, **kwargs)

    with state.first_run(micro_batch):
        yield from make_generator(replay, preserve_rng_state=False)


def _generator_with_positional_options(
    original: Callable[..., _CheckpointGenerator],
    function: _Checkpointed,
    preserve_rng_state: bool = True,
    /,
    *args: object,
    **kwargs: object,
) -> _CheckpointGenerator:
    """Stand in for the generator that ``checkpoint`` calls up to torch 2.13."""

    def make_generator(
        function: _Checkpointed, *, preserve_rng_state: bool
    ) -> _CheckpointGenerator:
        return original(function, preserve_rng_state, *args, **kwargs)

    return _non_reentrant_checkpoint(
        make_generator, function, preserve_rng_state=preserve_rng_state
    )


def _generator_with_keyword_options(
    original: Callable[..., _CheckpointGenerator],
    function: _Checkpointed,
    *args: object,
    preserve_rng_state: bool = True,
    **options: object,
) -> _CheckpointGenerator:
    """Stand in for the generator that ``checkpoint`` calls from torch 2.14."""

    def make_generator(
        function: _Checkpointed, *, preserve_rng_state: bool
    ) -> _CheckpointGenerator:
        return original(function, *args, preserve_rng_state=preserve_rng_state, **options)

    return _non_reentrant_checkpoint(
        make_generator, function, preserve_rng_state=preserve_rng_state
    )


class _CopiedInput(NamedTuple):
    """An input of a reentrant checkpoint that the replay has copied to another device.

    Attributes:
        position: Its index among the checkpoint's inputs.
        device: Where the input itself is.
        leaf: The copy, at which the replay's graph ends.
    """

    position: int
    device: torch.device
    leaf: Tensor


class _ReentrantReplayMode(CopyMode):
    """Ends the graph of a reentrant replay at the copies of its inputs.

    Its backward pass then stays on one device. Otherwise it would wait for the thread of another,
    and make that one's stream wait in the middle of another micro-batch.
    """

    def __init__(self, state: _CheckpointState, inputs: Sequence[object]) -> None:
        super().__init__(state.copier, state.devices)
        self.copied_inputs: list[_CopiedInput] = []
        self._inputs = inputs

    def _attach_gradient(self, source: Tensor, copy: Tensor) -> Tensor:
        if source.requires_grad and torch.is_grad_enabled():
            for position, value in enumerate(self._inputs):
                if value is source:
                    leaf = copy.requires_grad_()
                    self.copied_inputs.append(_CopiedInput(position, source.device, leaf))
                    return leaf.clone()  # the model may write to it
        return super()._attach_gradient(source, copy)


class _ReentrantReplay:
    """The function that torch calls for a reentrant replay. It keeps the inputs that were copied.

    It must not hold the autograd node, which would then hold itself.
    """

    def __init__(self, function: _Checkpointed, state: _CheckpointState) -> None:
        self.copied_inputs: list[_CopiedInput] = []
        self._function = function
        self._state = state

    def __call__(self, *inputs: object) -> object:
        mode = _ReentrantReplayMode(self._state, inputs)
        with self._state.replay(mode):
            outputs = self._function(*inputs)
        self.copied_inputs = mode.copied_inputs
        return outputs


class _ReentrantContext(Protocol):
    function: _Checkpointed
    state: _CheckpointState
    zeros_makers: list[Callable[[], Tensor | None]]
    needs_input_grad: tuple[bool, ...]

    def set_materialize_grads(self, value: bool) -> None: ...


class _ReentrantCheckpoint(torch.autograd.Function):
    """Runs torch's reentrant checkpoint, and sends back the gradients of the copied inputs."""

    @staticmethod
    def forward(
        ctx: _ReentrantContext, function: _Checkpointed, state: _CheckpointState, *args: object
    ) -> object:
        ctx.function = function
        ctx.state = state
        ctx.set_materialize_grads(False)
        preserve_rng_state = False  # the state's replay does that
        outputs = CheckpointFunction.forward(ctx, function, preserve_rng_state, *args)
        output_tuple = outputs if isinstance(outputs, tuple) else (outputs,)
        ctx.zeros_makers = [_zeros_maker(output) for output in output_tuple]
        return outputs

    @staticmethod
    def backward(ctx: _ReentrantContext, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        # The chain of ``backward_order`` leads here even if the program has not used these outputs.
        if all(gradient is None for gradient in grad_outputs):
            return (None,) * len(ctx.needs_input_grad)
        materialized = [
            make_zeros() if gradient is None else gradient
            for gradient, make_zeros in zip(grad_outputs, ctx.zeros_makers, strict=True)
        ]
        replay = _ReentrantReplay(ctx.function, ctx.state)
        with replaced(ctx, "run_function", replay):
            # As ours does, torch's function has two arguments before the inputs.
            _, _, *gradients = CheckpointFunction.backward(ctx, *materialized)
        for copied in replay.copied_inputs:
            gradients[copied.position] = _add_gradient_of_copy(gradients[copied.position], copied)
        return None, None, *gradients


def _zeros_maker(output: object) -> Callable[[], Tensor | None]:
    """Return a function that makes the gradient of an unused output, and does not keep it alive."""
    if not isinstance(output, Tensor):
        return lambda: None
    return functools.partial(torch.zeros, output.shape, dtype=output.dtype, device=output.device)


def _add_gradient_of_copy(gradient: Tensor | None, copied: _CopiedInput) -> Tensor | None:
    """Return an input's gradient so far, plus that of its copy on another device."""
    if copied.leaf.grad is None:
        return gradient
    consumer = copies.current_stream(copied.device)
    received = copies.send_back(copied.leaf.grad, consumer)
    if gradient is None:
        return received
    # The sum needs the copy now. It must also be complete on this node's stream, as autograd
    # expects of every gradient that a node returns.
    producer = copies.current_stream(copied.leaf.device)
    consumer.wait_stream(producer)
    total = gradient + received
    producer.wait_stream(consumer)
    return total


def _apply_reentrant(cls: type[CheckpointFunction], *arguments: Any) -> object:
    """Stand in for ``CheckpointFunction.apply``, which its subclasses inherit."""
    micro_batch = current_micro_batch()
    if cls is not CheckpointFunction or micro_batch is None or not torch.is_grad_enabled():
        return super(CheckpointFunction, cls).apply(*arguments)
    function, preserve_rng_state, *inputs = arguments
    state = _CheckpointState(micro_batch, preserve_rng_state=preserve_rng_state)
    backward_order = micro_batch.call_state.backward_order
    checkpoint_index = next(micro_batch.checkpoint_indices)
    # The copies inside get no nodes until the replay, so the inputs join the chain out here.
    if checkpoint_index not in backward_order.single_device_checkpoints:
        inputs = backward_order.append(inputs)
    device_before = micro_batch.device
    with state.first_run(micro_batch):
        outputs = _ReentrantCheckpoint.apply(function, state, *inputs)
    if micro_batch.device == device_before:
        backward_order.single_device_checkpoints.add(checkpoint_index)
    return outputs


_FEATURE = "the pipeline's checkpoints"
_REASON = "A recomputation needs its micro-batch's copies, and every device's random state."
PATCHES = (
    Patch(
        owner="torch.utils.checkpoint",
        name="_checkpoint_without_reentrant_generator",
        reason=_REASON,
        feature=_FEATURE,
        value=_generator_with_positional_options,
        only_if=lambda: not _TAKES_OPTIONS_BY_NAME,
    ),
    Patch(
        owner="torch.utils.checkpoint",
        name="_checkpoint_without_reentrant_generator_impl",
        reason=_REASON,
        feature=_FEATURE,
        value=_generator_with_keyword_options,
        only_if=lambda: _TAKES_OPTIONS_BY_NAME,
    ),
    Patch(
        owner="torch.utils.checkpoint:CheckpointFunction",
        name="apply",
        reason=_REASON,
        feature=_FEATURE,
        value=classmethod(_apply_reentrant),
        method=replaced,
    ),
)
patched = SharedPatches(PATCHES).applied
