"""Builds the cases of the loss family: their inputs, and the contenders that run on them."""

import dataclasses
import functools
from collections.abc import Callable

import meters
import torch
import torch.nn.functional as F
from case import OURS, Case, Comparison, Config, Contenders, Work
from torch import Tensor

import pydevsync
from families import (
    COMPILED,
    EAGER,
    LIGER,
    describe_size,
    if_liger_runs,
    loss_peers,
    with_compiler,
    with_gradients,
)
from pydevsync import _backends
from pydevsync._backends import loading
from pydevsync._backends.interface import Backend
from pydevsync._backends.reference import REFERENCE

COPY = "one copy"
INPLACE = f"{OURS}, inplace=True"
INPLACE_FORWARD = f'{OURS}, inplace="forward"'
OPERATORS = "torch operators"

# Takes logits and labels.
Loss = Callable[[Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Problem:
    """The logits and options of one case.

    Attributes:
        note: Ends the name of the case.
        view: Takes the logits from a contiguous tensor of ``shape``.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    note: str = ""
    view: Callable[[Tensor], Tensor] = lambda logits: logits
    softcap: float | None = None
    label_smoothing: float = 0.0

    @property
    def name(self) -> str:
        logits_shape = self.view(torch.empty(self.shape, device="meta")).shape
        parts = [describe_size(logits_shape, self.dtype)]
        if self.softcap is not None:
            parts.append("soft cap")
        if self.note:
            parts.append(self.note)
        return ", ".join(parts)

    def make_operands(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return random logits, which require a gradient, and labels."""
        logits = self.view(torch.randn(self.shape, device=device, dtype=self.dtype))
        rows, classes, *other_sizes = logits.shape
        labels = torch.randint(classes, (rows, *other_sizes), device=device)
        return logits.requires_grad_(), labels

    def make_our_loss(self, **options: object) -> Loss:
        return functools.partial(
            pydevsync.cross_entropy,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            **options,
        )

    def make_torch_loss(self) -> Loss:
        loss = functools.partial(F.cross_entropy, label_smoothing=self.label_smoothing)
        cap = self.softcap
        if cap is None:
            return loss
        return lambda logits, labels: loss(cap * torch.tanh(logits / cap), labels)


class _LayerOutput(torch.autograd.Function):
    """Presents ``buffer`` as the output of a layer that takes no time in either direction.

    A loss may write over a layer's output, but not over a leaf.
    """

    @staticmethod
    def forward(ctx: object, leaf: Tensor, buffer: Tensor) -> Tensor:
        return buffer.detach()

    @staticmethod
    def backward(ctx: object, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


def _make_step(loss: Loss, logits: Tensor, labels: Tensor) -> Work:
    return with_gradients(lambda: loss(logits, labels), logits)


def _on_backend(backend: Backend, device: torch.device, work: Work) -> Work:
    """Return ``work`` with ``backend`` in the place of the device's usual one."""

    def run() -> object:
        usual_backend = _backends.backend_for(device)
        _backends._chosen[device] = backend
        try:
            return work()
        finally:
            _backends._chosen[device] = usual_backend

    return run


def _compare_with_eager(problem: Problem, logits: Tensor, labels: Tensor) -> Case:
    contenders: Contenders = {
        OURS: _make_step(problem.make_our_loss(), logits, labels),
        EAGER: _make_step(problem.make_torch_loss(), logits, labels),
    }
    return Case(
        problem.name,
        contenders,
        memory_traffic=3 * logits.nbytes,  # two reads and a write
        tolerance=1e-4 if problem.dtype == torch.float32 else 0.04,
    )


def _add_compiled(case: Case, problem: Problem, logits: Tensor, labels: Tensor) -> None:
    compiled_loss = with_compiler(problem.make_torch_loss())
    case.contenders[COMPILED] = _make_step(compiled_loss, logits, labels)
    case.optional += (COMPILED,)
    case.targets[COMPILED] = 1.0


def _add_avx2_variants(case: Case, device: torch.device) -> None:
    """Let each of our contenders run again, with the kernels of a CPU that lacks AVX-512."""
    avx2 = loading.load_cpu("avx2")
    for name in (OURS, INPLACE, INPLACE_FORWARD):
        variant = f"{name}, AVX2"
        case.contenders[variant] = _on_backend(avx2, device, case.contenders[name])
        if name in case.memory_traffic_of:
            case.memory_traffic_of[variant] = case.memory_traffic_of[name]


def compare_with_torch(
    config: Config,
    problem: Problem,
    *,
    min_speed_up: float | None = None,
    max_times_eager: float | None = None,
) -> Case:
    """Return a case that compares the default loss with eager torch.

    Args:
        min_speed_up: The least speed-up that we aim for. With one, torch.compile competes too.
        max_times_eager: The most time that we aim for, in units of eager torch's.
    """
    logits, labels = problem.make_operands(config.device)
    case = _compare_with_eager(problem, logits, labels)
    if max_times_eager is not None:
        case.comparisons.append(Comparison(OURS, EAGER, at_most=max_times_eager))
    if min_speed_up is not None:
        case.targets[EAGER] = min_speed_up
        if config.compile:
            _add_compiled(case, problem, logits, labels)
    return case


def compare_with_a_copy(
    config: Config,
    problem: Problem,
    *,
    min_speed_up: float | None = None,
    max_copies: float | None = None,
    max_forward_copies: float | None = None,
    all_peers: bool = True,
) -> Case:
    """Return a case that times each ``inplace`` mode in units of one copy of the logits.

    Args:
        min_speed_up: The least speed-up over eager torch that we aim for.
        max_copies: The most time that we aim for with the default, in copies.
        max_forward_copies: The same with ``inplace="forward"``.
        all_peers: Let torch.compile and other libraries compete.
    """
    device = config.device
    logits, labels = problem.make_operands(device)
    values = logits.detach()
    buffer = values.clone()

    def refill_buffer() -> None:
        buffer.copy_(values)

    def make_overwriting_step(loss: Loss) -> Work:
        return with_gradients(lambda: loss(_LayerOutput.apply(logits, buffer), labels), logits)

    case = _compare_with_eager(problem, logits, labels)
    case.reset = refill_buffer
    case.contenders |= {
        COPY: refill_buffer,
        INPLACE: make_overwriting_step(problem.make_our_loss(inplace=True)),
        INPLACE_FORWARD: make_overwriting_step(problem.make_our_loss(inplace="forward")),
    }
    case.unchecked = (COPY,)
    case.memory_traffic_of = dict.fromkeys((COPY, INPLACE_FORWARD, LIGER), 2 * logits.nbytes)
    if _backends.backend_for(device).name == "avx512":
        _add_avx2_variants(case, device)
    if min_speed_up is not None:
        case.targets[EAGER] = min_speed_up

    if all_peers:
        if config.compile:
            _add_compiled(case, problem, logits, labels)
        case.contenders[LIGER] = if_liger_runs(make_overwriting_step(loss_peers.liger_loss), device)
        frameworks = loss_peers.make_framework_steps(values, labels)
        case.contenders |= frameworks
        case.optional += (LIGER, *frameworks)
        case.unprofiled = tuple(frameworks)

    limits = {OURS: max_copies, INPLACE_FORWARD: max_forward_copies}
    for name in case.contenders:
        if name != COPY:
            case.comparisons.append(Comparison(name, COPY, at_most=limits.get(name)))
    case.comparisons.append(Comparison(INPLACE_FORWARD, LIGER, at_most=1.0))
    return case


def without_kernels(
    config: Config,
    problem: Problem,
    *,
    max_times_eager: float | None = None,
    max_operators: int | None = None,
) -> Case:
    """Return a case that compares the reference back end with eager torch.

    Args:
        max_times_eager: The most time that we aim for, in units of eager torch's.
        max_operators: The most operators that we aim to call.
    """
    logits, labels = problem.make_operands(config.device)
    case = _compare_with_eager(problem, logits, labels)
    case.contenders[OURS] = _on_backend(REFERENCE, config.device, case.contenders[OURS])
    case.memory_traffic = 0  # a chain of torch's operators makes an unknown number of passes
    case.comparisons.append(Comparison(OURS, EAGER, at_most=max_times_eager))
    case.observe = lambda work: {OPERATORS: meters.count_operators(work)}
    if max_operators is not None:
        case.observed_at_most[OPERATORS] = max_operators
    return case
