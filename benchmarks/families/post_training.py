"""The token statistics and the divergences, forward plus backward, from logits and with heads."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from case import HEADLINE, OURS, VARIANTS, Case, Comparison, Config, LazyCase, Work
from meters import peak_bytes
from torch import Tensor

import pydevsync
from families import missing, needs_gpu, short_name, with_gradients
from families import post_training_peers as peers
from pydevsync._backends import products

HAS_GROUPS = True
EAGER, COMPILED, TRL, LIGER = "eager torch", "torch.compile", "TRL", "Liger"
CROSS_ENTROPY, PRODUCTS = "our cross-entropy", "its four products"
FIELDS = ("log_prob", "entropy")
NAMES = {None: "log-prob and entropy", 0.0: "forward KL", 1.0: "reverse KL", 0.5: "JSD"}
# The bare products take this many tokens at a time.
_PRODUCT_TOKENS = 4096


class Problem(NamedTuple):
    """The token statistics if ``beta`` is None, and else a divergence."""

    beta: float | None
    tokens: int
    classes: int
    dtype: torch.dtype
    features: int | None = None

    @property
    def name(self) -> str:
        sizes = [size for size in (self.tokens, self.features, self.classes) if size]
        return f"{NAMES[self.beta]}, {' x '.join(map(str, sizes))} {short_name(self.dtype)}"

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.dtype == torch.float32 else 0.05


def _our_policy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return peers.policy_loss(*pydevsync.token_statistics(logits, labels, fields=FIELDS)[:2])


def _our_head_policy_loss(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    found = pydevsync.linear_token_statistics(features, weight, labels, fields=FIELDS)
    return peers.policy_loss(*found[:2])


def _from_logits(config: Config, problem: Problem) -> Case:
    def new_logits() -> Tensor:
        shape = problem.tokens, problem.classes
        return torch.randn(shape, device=config.device, dtype=problem.dtype).mul_(3)

    logits = new_logits().requires_grad_()
    if problem.beta is None:
        other = torch.randint(problem.classes, (problem.tokens,), device=config.device)
        ours, eager = _our_policy_loss, peers.eager_policy_loss
        passes = 3
    else:
        other = new_logits()
        ours = functools.partial(pydevsync.divergence, beta=problem.beta)
        eager = functools.partial(peers.eager_divergence, beta=problem.beta)
        passes = 5 if problem.beta in (0, 1) else 7

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> Work:
        return with_gradients(lambda: loss(logits, other), logits)

    case = Case(
        problem.name,
        {OURS: step(ours), EAGER: step(eager)},
        traffic_of={OURS: passes * logits.nbytes},
        tolerance=problem.tolerance,
        unchecked=(CROSS_ENTROPY,),
        optional=(COMPILED,),
    )
    if config.compile:
        torch.compiler.reset()
        case.contenders[COMPILED] = step(torch.compile(eager, dynamic=False))
    has_targets = not config.quick and config.device.type == "cpu"
    if problem.beta is None:
        case.contenders[CROSS_ENTROPY] = step(pydevsync.cross_entropy)
        case.comparisons.append(Comparison(OURS, CROSS_ENTROPY, 1.25 if has_targets else None))
    if has_targets:
        case.targets = {EAGER: 8 if problem.beta == 0.5 else 10, COMPILED: 1}
    return case


def _head(config: Config, problem: Problem) -> tuple[Tensor, Tensor]:
    assert problem.features is not None
    place = {"device": config.device, "dtype": problem.dtype}
    features = torch.randn(problem.tokens, problem.features, **place)
    weight = torch.randn(problem.classes, problem.features, **place) * problem.features**-0.5
    return features, weight


def _products(student: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Work:
    """Return work that does only our four matrix products, into buffers that are made once.

    The second projection is the teacher's, or the student's own again in backward.
    """
    dtype = products.product_dtype(student[0].dtype, student[0].device)
    features, weight, *other = (tensor.detach().to(dtype) for tensor in (*student, *second))
    rows = min(len(features), _PRODUCT_TOKENS)
    logits = products.new_logits(weight, rows, torch.float32)[:, : len(weight)]
    gradient = products.new_logits(weight, rows, dtype)[:, : len(weight)].normal_()
    total = torch.zeros_like(weight, dtype=torch.float32)

    def work() -> None:
        for chunk, other_chunk in zip(features.split(rows), other[0].split(rows), strict=True):
            products.write_logits(logits, chunk, weight, None)
            products.write_logits(logits, other_chunk, other[1], None)
            products.features_gradient(gradient, weight)
            products.add_weight_gradient(total, gradient, chunk, is_first=False)

    return work


def _head_contenders(config: Config, problem: Problem) -> dict[str, Work | str]:
    student = tuple(tensor.requires_grad_() for tensor in _head(config, problem))
    beta = problem.beta

    def step(loss: Callable[..., Tensor], *others: object, **options: object) -> Work:
        return with_gradients(lambda: loss(*student, *others, **options), *student)

    if beta is None:
        labels = torch.randint(problem.classes, (problem.tokens,), device=config.device)
        return {
            OURS: step(_our_head_policy_loss, labels),
            EAGER: step(lambda *head: peers.eager_policy_loss(F.linear(*head), labels)),
            TRL: missing("trl") or step(peers.trl_policy_loss, labels),
            PRODUCTS: _products(student, student),
        }
    teacher = _head(config, problem)
    liger = step(peers.liger_divergence, *teacher, beta)
    return {
        OURS: step(pydevsync.linear_divergence, *teacher, beta=beta),
        EAGER: step(
            lambda *head: peers.eager_divergence(F.linear(*head), F.linear(*teacher), beta)
        ),
        TRL: missing("trl") or step(peers.trl_divergence, *teacher, beta),
        LIGER: needs_gpu(config.device) or missing("liger_kernel") or liger,
        PRODUCTS: _products(student, teacher),
    }


def _with_head(config: Config, problem: Problem) -> Case:
    return Case(
        problem.name,
        _head_contenders(config, problem),
        targets={} if config.quick else {TRL: 1, LIGER: 1},
        comparisons=[Comparison(OURS, PRODUCTS, None if config.quick else 1.1)],
        tolerance=problem.tolerance,
        unchecked=(PRODUCTS,),
        optional=(TRL, LIGER),
    )


def _workspace(config: Config, problem: Problem) -> Case:
    """Show the memory beyond operands and gradients, also at ten times the tokens."""
    assert problem.features is not None
    observed = {}
    for tokens in (problem.tokens, 10 * problem.tokens):
        ours = _head_contenders(config, problem._replace(tokens=tokens))[OURS]
        assert callable(ours)
        gradients = (tokens + problem.classes) * problem.features * problem.dtype.itemsize
        workspace = peak_bytes(ours, config.device) - gradients
        observed[f"workspace MB at {tokens:,} tokens"] = workspace / 1e6
    found = _head_contenders(config, problem)
    return Case(
        problem.name,
        {OURS: found[OURS], EAGER: found[EAGER]},
        tolerance=problem.tolerance,
        observe=lambda work: observed if work is found[OURS] else {},
    )


def cases(config: Config) -> Iterator[LazyCase]:
    def case(build: Callable[[Config, Problem], Case], problem: Problem, group: str) -> LazyCase:
        return LazyCase(problem.name, functools.partial(build, config, problem), group)

    if config.quick:
        tokens, features, classes = 32, 16, 10_001
        dtypes = [torch.float32]
    elif config.device.type == "cpu":
        tokens, features, classes = 2048, 768, 50_257
        dtypes = [torch.float32, torch.bfloat16]
    else:
        tokens, features, classes = 8192, 4096, 128_256
        dtypes = [torch.bfloat16]
    for dtype in dtypes:
        for beta in NAMES:
            group = VARIANTS if beta == 1 else HEADLINE
            yield case(_from_logits, Problem(beta, tokens, classes, dtype), group)
        for beta in (None, 0.0, 0.5):
            yield case(_with_head, Problem(beta, tokens, classes, dtype, features), HEADLINE)
    if config.device.type == "cpu" and not config.quick:
        for beta in (None, 0.5):
            # Few features, since only memory matters.
            yield case(_workspace, Problem(beta, tokens, classes, torch.float32, 16), VARIANTS)
