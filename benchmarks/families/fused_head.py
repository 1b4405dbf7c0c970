"""The time and memory of `linear_cross_entropy`, forward plus backward, alone and in a model.

A case is named for its tokens x features x classes. Peaks include the gradients, so the case with
16 features, where those are small, shows what the loss itself needs.

- Eager torch is `F.linear` and `F.cross_entropy`. Where its logits would not fit in the free
  memory, it runs in chunks of 8,192 tokens. "Torch's chunked loss" is `F.linear_cross_entropy`.
- "The three matrix products alone" make the logits and both gradients, in chunks of up to 8,192
  tokens, and compute no loss. They are a bound, and no peer.
- On the CPU our buffers go back to the system when calls are over 10 s apart. So where a slow peer
  makes a round that long, each of our calls pays for fresh pages.
- A distilgpt2 step is forward plus backward of a model of that shape, with random weights and no
  dropout, under `patch_transformers(model, fuse_head=True)`. The fused head leaves ignored tokens
  out of its products if the labels are on the CPU.
"""

import functools
import types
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
    IGNORE_INDEX,
    LIGER,
    LLAMA3_VOCABULARY,
    describe_gpt2_step,
    describe_size,
    free_bytes,
    if_liger_runs,
    make_gpt2_step,
    missing,
    with_compiler,
    with_gradients,
)

HAS_GROUPS = True
PRODUCTS = "the three matrix products alone"
EAGER_IN_CHUNKS = f"{EAGER}, in chunks"
TORCH_CHUNKED = "torch's chunked loss"
UNPATCHED = "the unpatched model"

# The peers that work in chunks take this many tokens at a time.
_CHUNK_TOKENS = 8192
# Eager torch's backward pass holds three copies of the logits; the fourth is a margin.
_EAGER_COPIES = 4


class Head(NamedTuple):
    """The sizes of a language model's last linear layer, and of the batch that it takes."""

    tokens: int
    features: int
    classes: int
    dtype: torch.dtype = torch.float32

    @property
    def name(self) -> str:
        return describe_size((self.tokens, self.features, self.classes), self.dtype)


class Operands(NamedTuple):
    """The arguments that every loss of this family takes."""

    input: Tensor
    weight: Tensor
    labels: Tensor

    def make_step(self, loss: Callable[..., Tensor], **options: object) -> Work:
        """Return forward plus backward of ``loss`` on these operands."""
        return with_gradients(
            lambda: loss(self.input, self.weight, self.labels, **options), self.input, self.weight
        )


def _make_operands(head: Head, device: torch.device) -> Operands:
    input = torch.randn(head.tokens, head.features, device=device, dtype=head.dtype)
    weight = torch.randn(head.classes, head.features, device=device, dtype=head.dtype) * 0.02
    labels = torch.randint(head.classes, (head.tokens,), device=device)
    return Operands(input.requires_grad_(), weight.requires_grad_(), labels)


def _eager_loss(input: Tensor, weight: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(F.linear(input, weight), labels, reduction=reduction)


def _liger_loss(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(input, weight, labels)


def _run_eager_in_chunks(operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss and both gradients, holding the logits of one chunk at a time."""
    input, weight, labels = operands
    loss = torch.zeros((), device=input.device)
    grad_weight = torch.zeros_like(weight, dtype=torch.float32)
    grad_inputs = []
    counted_tokens = (labels != IGNORE_INDEX).sum()
    chunks = zip(input.split(_CHUNK_TOKENS), labels.split(_CHUNK_TOKENS), strict=True)
    for chunk, chunk_labels in chunks:
        token_losses = _eager_loss(chunk, weight, chunk_labels, reduction="none")
        chunk_loss = token_losses.float().sum() / counted_tokens
        chunk_grad_input, chunk_grad_weight = torch.autograd.grad(chunk_loss, (chunk, weight))
        loss += chunk_loss.detach()
        grad_weight += chunk_grad_weight
        grad_inputs.append(chunk_grad_input)
    return loss, torch.cat(grad_inputs), grad_weight


def _make_products(operands: Operands) -> Work:
    """Return work that does only the three matrix products, into buffers that are made once."""
    input = operands.input.detach()
    weight = operands.weight.detach()
    workspace = input.new_zeros(min(len(input), _CHUNK_TOKENS), len(weight))
    grad_input = torch.zeros_like(input)
    grad_weight = torch.zeros_like(weight)

    def multiply() -> None:
        for start in range(0, len(input), _CHUNK_TOKENS):
            rows = slice(start, start + _CHUNK_TOKENS)
            chunk = input[rows]
            logits = workspace[: len(chunk)]
            torch.mm(chunk, weight.t(), out=logits)
            torch.mm(logits, weight, out=grad_input[rows])
            grad_weight.addmm_(logits.t(), chunk, beta=0 if start == 0 else 1)

    return multiply


def _compare_with_eager(head: Head, operands: Operands) -> Case:
    """Return a case with the three products, and eager torch in the way that fits in memory."""
    products = _make_products(operands)  # first, since its buffers take some of the free memory
    contenders: Contenders = {OURS: operands.make_step(pydevsync.linear_cross_entropy)}
    needed = _EAGER_COPIES * head.tokens * head.classes * head.dtype.itemsize
    free = free_bytes(operands.input.device)
    if needed <= free:
        contenders[EAGER] = operands.make_step(_eager_loss)
    else:
        contenders[EAGER] = f"it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
        contenders[EAGER_IN_CHUNKS] = lambda: _run_eager_in_chunks(operands)
    contenders[PRODUCTS] = products
    tolerance = 1e-4 if head.dtype == torch.float32 else 0.05
    return Case(head.name, contenders, tolerance=tolerance, unchecked=(PRODUCTS,))


def _compare_with_peers(config: Config, head: Head, *, with_compiled: bool = False) -> Case:
    operands = _make_operands(head, config.device)
    case = _compare_with_eager(head, operands)
    eager_fits = callable(case.contenders[EAGER])
    if with_compiled and eager_fits:
        case.contenders[COMPILED] = operands.make_step(with_compiler(_eager_loss))
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        case.contenders[TORCH_CHUNKED] = operands.make_step(F.linear_cross_entropy, options=options)
    else:
        case.contenders[TORCH_CHUNKED] = "this torch has none"
    case.contenders[LIGER] = if_liger_runs(operands.make_step(_liger_loss), config.device)
    case.optional = (COMPILED, LIGER)
    case.comparisons.append(Comparison(OURS, PRODUCTS, at_most=None if config.quick else 1.05))
    if not config.quick:
        case.targets = {TORCH_CHUNKED: 1.0, LIGER: 1.0}
    return case


def _compare_chunk_sizes(config: Config, head: Head) -> Case:
    """Return a case that tries an eighth, a half and all of the tokens in each chunk."""
    operands = _make_operands(head, config.device)
    case = _compare_with_eager(head, operands)
    case.comparisons.append(Comparison(OURS, PRODUCTS))
    for tokens in (head.tokens // 8, head.tokens // 2, head.tokens):
        name = f"{OURS}, chunks of {tokens} tokens"
        options = types.SimpleNamespace(batch_chunk_size=tokens)
        case.contenders[name] = operands.make_step(pydevsync.linear_cross_entropy, options=options)
        case.comparisons.append(Comparison(name, PRODUCTS))
    return case


def _compare_skip_ignored(config: Config, head: Head) -> Case:
    """Return a case that tries each value of ``skip_ignored``, with half of the labels ignored."""
    operands = _make_operands(head, config.device)
    operands.labels[: head.tokens // 2] = IGNORE_INDEX
    case = _compare_with_eager(head, operands)
    case.comparisons.append(Comparison(OURS, PRODUCTS))
    for skip_ignored in (False, True):
        name = f"{OURS}, skip_ignored={skip_ignored}"
        case.contenders[name] = operands.make_step(
            pydevsync.linear_cross_entropy, skip_ignored=skip_ignored
        )
        case.comparisons.append(Comparison(name, PRODUCTS))
    return case


def _show_memory_growth(config: Config, head: Head) -> Case:
    """Return a case that also gives our peak memory with ten times the tokens."""
    long_head = head._replace(tokens=10 * head.tokens)
    long_step = _make_operands(long_head, config.device).make_step(pydevsync.linear_cross_entropy)
    long_peak = measure_peak_bytes(long_step, config.device)

    case = _compare_with_eager(head, _make_operands(head, config.device))
    del case.contenders[PRODUCTS]
    case.observe_ours = lambda: {
        f"MB at the peak with {long_head.tokens:,} tokens": long_peak / 1e6
    }
    return case


def _compare_training_steps(config: Config, name: str) -> Case:
    fused = make_gpt2_step(config)
    loss_only = make_gpt2_step(config)
    unpatched = make_gpt2_step(config)
    pydevsync.patch_transformers(fused.model, fuse_head=True)
    pydevsync.patch_transformers(loss_only.model)

    def zero_gradients() -> None:
        for step in (fused, loss_only, unpatched):
            step.model.zero_grad()

    has_target = config.device.type == "cpu" and not config.quick
    return Case(
        name,
        {OURS: fused.run, f"{OURS}, fuse_head=False": loss_only.run, UNPATCHED: unpatched.run},
        targets={UNPATCHED: 1.3} if has_target else {},
        reset=zero_gradients,
    )


def _main_head(config: Config) -> Head:
    if config.quick:
        return Head(256, 32, 10_001)
    if config.device.type == "cpu":
        return Head(819, 768, GPT2_VOCABULARY)
    return Head(8192, 4096, LLAMA3_VOCABULARY, torch.bfloat16)


def cases(config: Config) -> Iterator[LazyCase]:
    def defer(
        build: Callable[[Config, Head], Case], head: Head, group: str | None = None, note: str = ""
    ) -> LazyCase:
        return LazyCase(head.name + note, lambda: build(config, head), group)

    head = _main_head(config)
    # Compiling takes long, so only the main case has that peer.
    yield defer(
        functools.partial(_compare_with_peers, with_compiled=config.compile), head, HEADLINE
    )
    yield defer(_compare_chunk_sizes, head, VARIANTS, note=", by chunk size")
    yield defer(_compare_skip_ignored, head, VARIANTS, note=", half of the labels ignored")
    if not config.quick and config.device.type == "cpu":
        yield defer(_compare_with_peers, head._replace(tokens=8192))
        # It has few features, since only memory matters.
        yield defer(_show_memory_growth, Head(8192, 16, GPT2_VOCABULARY))
    elif not config.quick:
        # An odd vocabulary misaligns the products, and the next multiple of 64 shows by how much.
        yield defer(_compare_with_peers, head._replace(classes=GPT2_VOCABULARY), VARIANTS)
        yield defer(_compare_with_peers, head._replace(classes=50_304), VARIANTS)
        yield defer(_compare_with_peers, head._replace(tokens=81_920))
    if not missing("transformers"):
        name = f"{describe_gpt2_step(config)}, half of the labels ignored"
        yield LazyCase(name, lambda: _compare_training_steps(config, name))
