"""Builds the cases of the loss family: its inputs, and who competes on them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import meters
import torch
import torch.nn.functional as F
from case import OURS, Case, Comparison, Config, Work
from torch import Tensor

import pydevsync
from families import loss_peers, missing, needs_gpu, short_name, with_gradients
from pydevsync import _backends
from pydevsync._backends import loading
from pydevsync._backends.interface import Backend
from pydevsync._backends.reference import REFERENCE

EAGER, COMPILED, LIGER, COPY = "eager torch", "torch.compile", "Liger", "one copy"
INPLACE, FORWARD = f"{OURS}, inplace=True", f'{OURS}, inplace="forward"'
OPERATORS = "operators"


@dataclasses.dataclass(frozen=True)
class Problem:
    """The logits and options of one case.

    Attributes:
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
        shape = self.view(torch.empty(self.shape, device="meta")).shape
        size = f"{' x '.join(map(str, shape))} {short_name(self.dtype)}"
        parts = [size, "soft cap" if self.softcap else "", self.note]
        return ", ".join(part for part in parts if part)

    def operands(self, device: torch.device) -> tuple[Tensor, Tensor]:
        logits = self.view(torch.randn(self.shape, device=device, dtype=self.dtype))
        labels = torch.randint(logits.shape[1], logits.shape[:1] + logits.shape[2:], device=device)
        return logits.requires_grad_(), labels

    def our_loss(self, **options: Any) -> Callable[[Tensor, Tensor], Tensor]:
        return functools.partial(
            pydevsync.cross_entropy,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            **options,
        )

    def torch_loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        loss = functools.partial(F.cross_entropy, label_smoothing=self.label_smoothing)
        if (cap := self.softcap) is None:
            return loss
        return lambda logits, labels: loss(cap * torch.tanh(logits / cap), labels)


class _LayerOutput(torch.autograd.Function):
    """Presents ``buffer`` as the output of a layer that takes no time in either direction.

    A loss may write over a layer's output, but not over a leaf.
    """

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, buffer: Tensor) -> Tensor:
        return buffer.detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


def _step(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Work:
    return with_gradients(lambda: loss(logits, labels), logits)


def _on_backend(backend: Backend, device: torch.device, work: Work) -> Work:
    def run() -> Any:
        usual = _backends.backend_for(device)
        _backends._chosen[device] = backend
        try:
            return work()
        finally:
            _backends._chosen[device] = usual

    return run


def _against_eager(problem: Problem, logits: Tensor, labels: Tensor) -> Case:
    contenders: dict[str, Work | str] = {
        OURS: _step(problem.our_loss(), logits, labels),
        EAGER: _step(problem.torch_loss(), logits, labels),
    }
    tolerance = 1e-4 if problem.dtype == torch.float32 else 0.04
    return Case(problem.name, contenders, traffic=3 * logits.nbytes, tolerance=tolerance)


def _add_compiled(case: Case, problem: Problem, logits: Tensor, labels: Tensor) -> None:
    torch.compiler.reset()
    compiled = torch.compile(problem.torch_loss(), dynamic=False)
    case.contenders[COMPILED] = _step(compiled, logits, labels)
    case.optional += (COMPILED,)
    case.targets[COMPILED] = 1.0


def against_torch(
    config: Config, problem: Problem, speed_up: float | None = None, at_most: float | None = None
) -> Case:
    """Compare with eager torch.

    Args:
        speed_up: The least speed-up that we aim for. With one, torch.compile competes too.
        at_most: The most that we aim for, in units of eager torch's time.
    """
    logits, labels = problem.operands(config.device)
    case = _against_eager(problem, logits, labels)
    if at_most is not None:
        case.comparisons.append(Comparison(OURS, EAGER, at_most))
    if speed_up is not None:
        case.targets[EAGER] = speed_up
        if config.compile:
            _add_compiled(case, problem, logits, labels)
    return case


def in_copies(
    config: Config,
    problem: Problem,
    *,
    speed_up: float | None = None,
    copies: float | None = None,
    forward_copies: float | None = None,
    all_peers: bool = True,
) -> Case:
    """Time each ``inplace`` mode in units of one copy of the logits between two used buffers.

    Args:
        speed_up: The least speed-up over eager torch that we aim for.
        copies: The most that we aim for by default.
        forward_copies: The same with ``inplace="forward"``.
        all_peers: Let torch.compile and other libraries compete.
    """
    device = config.device
    logits, labels = problem.operands(device)
    values = logits.detach()
    spare = values.clone()
    case = _against_eager(problem, logits, labels)

    def overwriting(loss: Callable[[Tensor, Tensor], Tensor]) -> Work:
        return with_gradients(lambda: loss(_LayerOutput.apply(logits, spare), labels), logits)

    def copy() -> None:
        spare.copy_(values)

    case.reset = copy
    case.contenders[COPY] = copy
    case.unchecked = (COPY,)
    case.traffic_of = dict.fromkeys((COPY, FORWARD, LIGER), 2 * logits.nbytes)
    case.contenders[INPLACE] = overwriting(problem.our_loss(inplace=True))
    case.contenders[FORWARD] = overwriting(problem.our_loss(inplace="forward"))
    if _backends.backend_for(device).name == "avx512":
        for name in (OURS, INPLACE, FORWARD):
            narrower = _on_backend(loading.load_cpu("avx2"), device, case.contenders[name])
            case.contenders[f"{name}, AVX2"] = narrower
        case.traffic_of[f"{FORWARD}, AVX2"] = case.traffic_of[FORWARD]
    if speed_up is not None:
        case.targets[EAGER] = speed_up

    if all_peers:
        if config.compile:
            _add_compiled(case, problem, logits, labels)
        liger = overwriting(loss_peers.liger_loss)
        frameworks = loss_peers.other_frameworks(values, labels)
        case.contenders[LIGER] = needs_gpu(device) or missing("liger_kernel") or liger
        case.contenders |= frameworks
        case.optional += (LIGER, *frameworks)
        case.unprofiled = tuple(frameworks)

    limits = {OURS: copies, FORWARD: forward_copies}
    for name in case.contenders:
        if name != COPY:
            case.comparisons.append(Comparison(name, COPY, limits.get(name)))
    case.comparisons.append(Comparison(FORWARD, LIGER, at_most=1.0))
    return case


def without_kernels(
    config: Config, problem: Problem, at_most: float | None = None, operators: int | None = None
) -> Case:
    """Compare the reference back end with eager torch.

    Args:
        at_most: The most that we aim for, in units of eager torch's time.
        operators: The most operators that we aim to call.
    """
    case = _against_eager(problem, *problem.operands(config.device))
    case.contenders[OURS] = _on_backend(REFERENCE, config.device, case.contenders[OURS])
    case.traffic = 0
    case.comparisons.append(Comparison(OURS, EAGER, at_most))
    case.observe = lambda work: {OPERATORS: meters.operator_count(work)}
    if operators is not None:
        case.observed_at_most[OPERATORS] = operators
    return case
