"""The time and memory of `token_statistics`, `divergence` and their `linear_` forms.

Each case is forward plus backward. One with two sizes starts from logits of tokens x classes. One
with three starts from heads of tokens x features x classes, of one width for student and teacher,
and its peaks include the gradients. With 16 features, where those are small, a case shows what the
loss itself needs. "Log-probability and entropy" is the mean of each label's log-probability plus a
hundredth of the entropy. KL and JSD are the Kullback-Leibler and Jensen-Shannon divergences.

- Eager torch and `torch.compile` run the same formulas, with `log_softmax` in float32. TRL runs
  the chunked functions that its trainers call.
- On a CPU without bf16 instructions, torch's bf16 products can take hundreds of times as long as
  its float32 ones. There eager torch widens the heads first, as we do, and TRL is left out.
- "Our cross-entropy" is another loss on the same logits, for scale.
- "The four matrix products alone" are those of our loss, in chunks of up to 4,096 tokens. They are
  a bound, and no peer. The CPU has no bf16 product with a float32 result, so each of our smaller
  chunks widens the weights again, which the bound does less often.
- On the CPU our buffers go back to the system when calls are over 10 s apart. So where slow peers
  make a round that long, each of our calls pays for fresh pages.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from case import HEADLINE, OURS, VARIANTS, Case, Comparison, Config, Contenders, LazyCase, Work
from meters import measure_peak_bytes
from torch import Tensor

import pydevsync
from families import (
    COMPILED,
    EAGER,
    GPT2_VOCABULARY,
    LIGER,
    LLAMA3_VOCABULARY,
    describe_size,
    if_installed,
    if_liger_runs,
    with_compiler,
    with_gradients,
)
from families import post_training_peers as peers
from families.post_training_peers import Head
from pydevsync._backends import products

HAS_GROUPS = True
TRL = "TRL"
CROSS_ENTROPY = "our cross-entropy"
PRODUCTS = "the four matrix products alone"

_FIELDS = ("log_prob", "entropy")
# The products that stand alone take this many tokens at a time.
_PRODUCT_TOKENS = 4096


class Objective(NamedTuple):
    """A loss of this family.

    Attributes:
        beta: The argument of ``divergence``, or None for the token statistics.
        passes: How many times our loss reads or writes a tensor of the logits' size.
        min_speed_up: What we aim for over eager torch, from logits on the CPU.
    """

    name: str
    beta: float | None
    passes: int
    min_speed_up: float


STATISTICS = Objective("log-probability and entropy", beta=None, passes=3, min_speed_up=10)
FORWARD_KL = Objective("forward KL", beta=0.0, passes=5, min_speed_up=10)
REVERSE_KL = Objective("reverse KL", beta=1.0, passes=5, min_speed_up=10)
JSD = Objective("JSD", beta=0.5, passes=7, min_speed_up=8)


class Problem(NamedTuple):
    """The loss and sizes of one case. Without ``features``, it starts from logits."""

    objective: Objective
    tokens: int
    classes: int
    dtype: torch.dtype
    features: int | None = None

    @property
    def name(self) -> str:
        sizes = [size for size in (self.tokens, self.features, self.classes) if size is not None]
        return f"{self.objective.name}, {describe_size(sizes, self.dtype)}"

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.dtype == torch.float32 else 0.05

    def make_labels(self, device: torch.device) -> Tensor:
        return torch.randint(self.classes, (self.tokens,), device=device)

    def make_logits(self, device: torch.device) -> Tensor:
        return torch.randn(self.tokens, self.classes, device=device, dtype=self.dtype).mul_(3)

    def make_head(self, device: torch.device) -> Head:
        assert self.features is not None
        features = torch.randn(self.tokens, self.features, device=device, dtype=self.dtype)
        weight = torch.randn(self.classes, self.features, device=device, dtype=self.dtype)
        return Head(features, weight * self.features**-0.5)


def _our_policy_loss(logits: Tensor, labels: Tensor) -> Tensor:
    statistics = pydevsync.token_statistics(logits, labels, fields=_FIELDS)
    return peers.policy_loss(statistics.log_prob, statistics.entropy)


def _our_head_policy_loss(head: Head, labels: Tensor) -> Tensor:
    statistics = pydevsync.linear_token_statistics(*head, labels, fields=_FIELDS)
    return peers.policy_loss(statistics.log_prob, statistics.entropy)


def _compare_from_logits(config: Config, problem: Problem) -> Case:
    objective = problem.objective
    logits = problem.make_logits(config.device).requires_grad_()
    if objective.beta is None:
        target = problem.make_labels(config.device)
        our_loss = _our_policy_loss
        eager_loss = peers.eager_policy_loss
    else:
        target = problem.make_logits(config.device)  # the teacher's
        our_loss = functools.partial(pydevsync.divergence, beta=objective.beta)
        eager_loss = functools.partial(peers.eager_divergence, beta=objective.beta)

    def make_step(loss: Callable[[Tensor, Tensor], Tensor]) -> Work:
        return with_gradients(lambda: loss(logits, target), logits)

    case = Case(
        problem.name,
        {OURS: make_step(our_loss), EAGER: make_step(eager_loss)},
        memory_traffic_of={OURS: objective.passes * logits.nbytes},
        tolerance=problem.tolerance,
        unchecked=(CROSS_ENTROPY,),
        optional=(COMPILED,),
    )
    if config.compile:
        case.contenders[COMPILED] = make_step(with_compiler(eager_loss))
    has_targets = config.device.type == "cpu" and not config.quick
    if objective is STATISTICS:
        case.contenders[CROSS_ENTROPY] = make_step(pydevsync.cross_entropy)
        at_most = 1.25 if has_targets else None
        case.comparisons.append(Comparison(OURS, CROSS_ENTROPY, at_most=at_most))
    if has_targets:
        case.targets = {EAGER: objective.min_speed_up, COMPILED: 1}
    return case


def _make_products(student: Head, second_head: Head) -> Work:
    """Return work that does only our four matrix products, into buffers that are made once.

    Args:
        second_head: The teacher, or the student again, whose logits are recomputed in backward.
    """
    dtype = products.product_dtype(student.features.dtype, student.features.device)
    features, weight = (tensor.detach().to(dtype) for tensor in student)
    second_features, second_weight = (tensor.detach().to(dtype) for tensor in second_head)
    rows = min(len(features), _PRODUCT_TOKENS)
    classes = len(weight)
    logits = products.new_logits(weight, rows, torch.float32)[:, :classes]
    grad_logits = products.new_logits(weight, rows, dtype)[:, :classes].normal_()
    grad_weight = torch.zeros_like(weight, dtype=torch.float32)

    def multiply() -> None:
        chunks = zip(features.split(rows), second_features.split(rows), strict=True)
        for chunk, second_chunk in chunks:
            products.write_logits(logits, chunk, weight, None)
            products.write_logits(logits, second_chunk, second_weight, None)
            products.features_gradient(grad_logits, weight)
            products.add_weight_gradient(grad_weight, grad_logits, chunk, is_first=False)

    return multiply


def _eager_logits(head: Head) -> Tensor:
    """Return a head's logits, in float32 where the CPU only emulates 16-bit products."""
    dtype = products.product_dtype(head.features.dtype, head.features.device)
    return F.linear(head.features.to(dtype), head.weight.to(dtype))


def _if_trl_runs(work: Work, config: Config, problem: Problem) -> Work | str:
    """Return TRL's work, or the reason to leave it out."""
    if products.product_dtype(problem.dtype, config.device) != problem.dtype:
        return "this CPU only emulates its 16-bit products"
    return if_installed(work, "trl")


def _make_head_contenders(config: Config, problem: Problem) -> Contenders:
    student = problem.make_head(config.device)
    for tensor in student:
        tensor.requires_grad_()

    def make_step(compute_loss: Callable[[], Tensor]) -> Work:
        return with_gradients(compute_loss, student.features, student.weight)

    beta = problem.objective.beta
    if beta is None:
        labels = problem.make_labels(config.device)
        trl_step = make_step(lambda: peers.trl_policy_loss(student, labels))
        return {
            OURS: make_step(lambda: _our_head_policy_loss(student, labels)),
            EAGER: make_step(lambda: peers.eager_policy_loss(_eager_logits(student), labels)),
            TRL: _if_trl_runs(trl_step, config, problem),
            PRODUCTS: _make_products(student, student),
        }

    teacher = problem.make_head(config.device)
    trl_step = make_step(lambda: peers.trl_divergence(student, teacher, beta))
    liger_step = make_step(lambda: peers.liger_divergence(student, teacher, beta))
    return {
        OURS: make_step(lambda: pydevsync.linear_divergence(*student, *teacher, beta=beta)),
        EAGER: make_step(
            lambda: peers.eager_divergence(_eager_logits(student), _eager_logits(teacher), beta)
        ),
        TRL: _if_trl_runs(trl_step, config, problem),
        LIGER: if_liger_runs(liger_step, config.device),
        PRODUCTS: _make_products(student, teacher),
    }


def _compare_with_heads(config: Config, problem: Problem) -> Case:
    return Case(
        problem.name,
        _make_head_contenders(config, problem),
        targets={} if config.quick else {TRL: 1, LIGER: 1},
        comparisons=[Comparison(OURS, PRODUCTS, at_most=None if config.quick else 1.1)],
        tolerance=problem.tolerance,
        unchecked=(PRODUCTS,),
        optional=(TRL, LIGER),
    )


def _measure_workspace_bytes(config: Config, problem: Problem) -> int:
    """Return the most memory that our loss holds beyond its operands and their gradients."""
    our_step = _make_head_contenders(config, problem)[OURS]
    assert callable(our_step) and problem.features is not None
    gradient_bytes = (problem.tokens + problem.classes) * problem.features * problem.dtype.itemsize
    return measure_peak_bytes(our_step, config.device) - gradient_bytes


def _show_memory_growth(config: Config, problem: Problem) -> Case:
    """Return a case that also gives our workspace, with these tokens and ten times as many."""
    figures = {}
    for tokens in (problem.tokens, 10 * problem.tokens):
        workspace = _measure_workspace_bytes(config, problem._replace(tokens=tokens))
        figures[f"MB beyond operands and gradients with {tokens:,} tokens"] = workspace / 1e6
    contenders = _make_head_contenders(config, problem)
    return Case(
        problem.name,
        {OURS: contenders[OURS], EAGER: contenders[EAGER]},
        tolerance=problem.tolerance,
        observe_ours=lambda: figures,
    )


def cases(config: Config) -> Iterator[LazyCase]:
    def defer(build: Callable[[Config, Problem], Case], problem: Problem, group: str) -> LazyCase:
        return LazyCase(problem.name, lambda: build(config, problem), group)

    if config.quick:
        tokens, features, classes = 32, 16, 10_001
        dtypes = [torch.float32]
    elif config.device.type == "cpu":
        tokens, features, classes = 2048, 768, GPT2_VOCABULARY
        dtypes = [torch.float32, torch.bfloat16]
    else:
        tokens, features, classes = 8192, 4096, LLAMA3_VOCABULARY
        dtypes = [torch.bfloat16]

    for dtype in dtypes:
        for objective in (STATISTICS, FORWARD_KL, REVERSE_KL, JSD):
            group = VARIANTS if objective is REVERSE_KL else HEADLINE
            yield defer(_compare_from_logits, Problem(objective, tokens, classes, dtype), group)
        for objective in (STATISTICS, FORWARD_KL, JSD):
            problem = Problem(objective, tokens, classes, dtype, features=features)
            yield defer(_compare_with_heads, problem, HEADLINE)
    if config.device.type == "cpu" and not config.quick:
        for objective in (STATISTICS, JSD):
            # It has few features, since only memory matters.
            problem = Problem(objective, tokens, classes, torch.float32, features=16)
            yield defer(_show_memory_growth, problem, VARIANTS)
