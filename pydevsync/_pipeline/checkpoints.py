"""Replays a micro-batch's checkpoints with its own random numbers and its one-way copies."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from pydevsync import _torch_private
from pydevsync._patches import Patch, SharedPatches, replaced
from pydevsync._pipeline import copies
from pydevsync._pipeline.micro_batch import MicroBatch, current_micro_batch
from pydevsync._pipeline.mode import CopyMode, is_inside, lowest
from pydevsync._pipeline.random_states import RandomStates

_CheckpointGenerator = Generator[None, None, None]
_TAKES_OPTIONS_BY_NAME = torch.__version__ >= "2.14.0.dev0"


class _Region:
    """One checkpoint of one micro-batch."""

    def __init__(self, micro_batch: MicroBatch, preserves_rng_state: bool) -> None:
        self.fetcher = micro_batch.fetcher
        self.devices = micro_batch.devices
        self._preserves_rng_state = preserves_rng_state
        with _torch_private.without_function_modes():
            self._states = RandomStates(self.devices)

    @contextlib.contextmanager
    def first_run(self, micro_batch: MicroBatch) -> Iterator[None]:
        micro_batch.checkpoints.append(self._states)
        try:
            yield
        finally:
            micro_batch.checkpoints.pop()
        with _torch_private.without_function_modes():
            self._states.keep_those_drawn_from()

    @contextlib.contextmanager
    def replay(self, mode: CopyMode) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(is_inside.reset, is_inside.set(True))
            if self._preserves_rng_state:
                stack.enter_context(self._states.replayed())
            stack.enter_context(lowest(mode))
            yield


def _without_reentrant(
    start: Callable[[Callable[..., Any], bool], _CheckpointGenerator],
    function: Callable[..., Any],
    preserve_rng_state: bool,
) -> _CheckpointGenerator:
    """Run torch's generator, which ``start`` makes from a function and ``preserve_rng_state``."""
    micro_batch = current_micro_batch()
    if micro_batch is None or not torch.is_grad_enabled():
        yield from start(function, preserve_rng_state)
        return
    region = _Region(micro_batch, preserve_rng_state)

    def replay(*args: Any, **kwargs: Any) -> Any:
        with region.replay(CopyMode(region.fetcher, region.devices)):
            return function(*args, **kwargs)

    with region.first_run(micro_batch):
        yield from start(replay, False)


def _with_options_in_order(
    generator: Callable[..., _CheckpointGenerator],
    function: Callable[..., Any],
    preserve_rng_state: bool = True,
    /,
    *args: Any,
    **kwargs: Any,
) -> _CheckpointGenerator:
    """Stand in for the generator that ``checkpoint`` calls up to torch 2.13."""

    def start(function: Callable[..., Any], preserve_rng_state: bool) -> _CheckpointGenerator:
        return generator(function, preserve_rng_state, *args, **kwargs)

    return _without_reentrant(start, function, preserve_rng_state)


def _with_options_by_name(
    generator: Callable[..., _CheckpointGenerator],
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    **options: Any,
) -> _CheckpointGenerator:
    """Stand in for the generator that ``checkpoint`` calls from torch 2.14."""

    def start(function: Callable[..., Any], preserve_rng_state: bool) -> _CheckpointGenerator:
        return generator(function, *args, preserve_rng_state=preserve_rng_state, **options)

    return _without_reentrant(start, function, preserve_rng_state)


class _InputsLeftOut(CopyMode):
    """Ends the graph of a reentrant replay at the copies of its inputs.

    Its backward pass then stays on one device. Otherwise it would wait for the thread of another,
    and make that one's stream wait in the middle of another micro-batch.
    """

    def __init__(self, region: _Region, inputs: tuple[Any, ...]) -> None:
        super().__init__(region.fetcher, region.devices)
        self._inputs = inputs
        self.leaves: list[tuple[int, Tensor]] = []  # each with the position of its input

    def _linked(self, source: Tensor, values: Tensor) -> Tensor:
        if source.requires_grad and torch.is_grad_enabled():
            for position, value in enumerate(self._inputs):
                if value is source:
                    self.leaves.append((position, values.requires_grad_()))
                    return values.clone()  # the model may write to it
        return super()._linked(source, values)


def _zeros_like(output: object) -> Callable[[], Tensor | None]:
    """Return what makes the gradient of an unused output, without keeping that output."""
    if not isinstance(output, Tensor):
        return lambda: None
    return functools.partial(torch.zeros, output.shape, dtype=output.dtype, device=output.device)


class _ReentrantCheckpoint(torch.autograd.Function):
    """torch's own, to which it adds the gradients that the replay has left out."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], region: _Region, *args: Any) -> Any:
        ctx.function = function
        ctx.region = region
        ctx.set_materialize_grads(False)
        outputs = CheckpointFunction.forward(ctx, function, False, *args)
        listed = outputs if isinstance(outputs, tuple) else (outputs,)
        ctx.zeros = [_zeros_like(output) for output in listed]
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        # The chain leads here even if the program has not used these outputs.
        if all(gradient is None for gradient in grad_outputs):
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(grad_outputs, ctx.zeros, strict=True)
        grad_outputs = tuple(zeros() if given is None else given for given, zeros in pairs)
        # The closure must not hold the node, which would then hold itself.
        function, region = ctx.function, ctx.region
        left_out: list[tuple[int, torch.device, Tensor]] = []

        def replay(*inputs: Any) -> Any:
            mode = _InputsLeftOut(region, inputs)
            with region.replay(mode):
                outputs = function(*inputs)
            left_out.extend((place, inputs[place].device, leaf) for place, leaf in mode.leaves)
            return outputs

        with replaced(ctx, "run_function", replay):
            gradients = list(CheckpointFunction.backward(ctx, *grad_outputs)[2:])
        for position, device, leaf in left_out:
            if leaf.grad is None:
                continue
            consumer = copies.current_stream(device)
            sent = copies.send_back(leaf.grad, consumer)
            if gradients[position] is not None:
                producer = copies.current_stream(leaf.device)
                consumer.wait_stream(producer)
                sent = gradients[position] + sent
                producer.wait_stream(consumer)
            gradients[position] = sent
        return None, None, *gradients


def _apply_reentrant(cls: Any, *arguments: Any) -> Any:
    """Stand in for ``CheckpointFunction.apply``, which its subclasses inherit."""
    micro_batch = current_micro_batch()
    if cls is not CheckpointFunction or micro_batch is None or not torch.is_grad_enabled():
        return super(CheckpointFunction, cls).apply(*arguments)
    function, preserve_rng_state, *args = arguments
    region = _Region(micro_batch, preserve_rng_state)
    arrivals = micro_batch.shared.arrivals
    number = next(micro_batch.checkpoint_numbers)
    # The copies inside get no nodes until the replay, so the inputs join the chain out here.
    if number not in arrivals.checkpoints_that_stay:
        args = arrivals.chained(args)
    device = micro_batch.device
    with region.first_run(micro_batch):
        outputs = _ReentrantCheckpoint.apply(function, region, *args)
    if micro_batch.device == device:
        arrivals.checkpoints_that_stay.add(number)
    return outputs


_FEATURE = "the pipeline's checkpoints"
_REASON = "A replay must use its micro-batch's copies, and the generators of all its devices."
PATCHES = (
    Patch(
        owner="torch.utils.checkpoint",
        name="_checkpoint_without_reentrant_generator",
        reason=_REASON,
        feature=_FEATURE,
        value=_with_options_in_order,
        only_if=lambda: not _TAKES_OPTIONS_BY_NAME,
    ),
    Patch(
        owner="torch.utils.checkpoint",
        name="_checkpoint_without_reentrant_generator_impl",
        reason=_REASON,
        feature=_FEATURE,
        value=_with_options_by_name,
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
