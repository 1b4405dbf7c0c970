"""linear_cross_entropy, forward plus backward, and a training step with patch_transformers."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from case import HEADLINE, OURS, VARIANTS, Case, Comparison, Config, LazyCase, Work
from meters import peak_bytes
from torch import Tensor

import pydevsync
from families import free_bytes, gpt2_step, missing, needs_gpu, short_name, with_gradients

HAS_GROUPS = True
PRODUCTS, CHUNKED, STOCK = "its three products", "torch's chunked loss", "the stock step"
EAGER, EAGER_IN_CHUNKS, LIGER = "eager torch", "eager torch, in chunks", "Liger"

# The peers that work in chunks take this many tokens at a time.
_CHUNK_TOKENS = 8192
# Eager torch's backward pass holds three copies of the logits; the fourth is a margin.
_EAGER_COPIES = 4


class Head(NamedTuple):
    tokens: int
    features: int
    classes: int
    dtype: torch.dtype = torch.float32

    @property
    def name(self) -> str:
        return f"{self.tokens} x {self.features} x {self.classes} {short_name(self.dtype)}"


class Operands(NamedTuple):
    input: Tensor
    weight: Tensor
    labels: Tensor

    def step(self, loss: Callable[..., Tensor], **options: Any) -> Work:
        return with_gradients(lambda: loss(*self, **options), self.input, self.weight)


def _operands(head: Head, device: torch.device) -> Operands:
    input = torch.randn(head.tokens, head.features, device=device, dtype=head.dtype)
    weight = torch.randn(head.classes, head.features, device=device, dtype=head.dtype) * 0.02
    labels = torch.randint(head.classes, (head.tokens,), device=device)
    return Operands(input.requires_grad_(), weight.requires_grad_(), labels)


def _eager_loss(input: Tensor, weight: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    return F.cross_entropy(F.linear(input, weight), labels, reduction=reduction)


def _liger_loss(input: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(input, weight, labels)


def _eager_in_chunks(input: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Return the loss and both gradients, holding the logits of one chunk at a time."""
    total = torch.zeros((), device=input.device)
    weight_gradient = torch.zeros_like(weight, dtype=torch.float32)
    input_gradients = []
    counted = (labels != -100).sum()
    chunks = zip(input.split(_CHUNK_TOKENS), labels.split(_CHUNK_TOKENS), strict=True)
    for features, chunk_labels in chunks:
        loss = _eager_loss(features, weight, chunk_labels, reduction="none").float().sum() / counted
        input_part, weight_part = torch.autograd.grad(loss, (features, weight))
        total += loss.detach()
        weight_gradient += weight_part
        input_gradients.append(input_part)
    return total, torch.cat(input_gradients), weight_gradient


def _products(input: Tensor, weight: Tensor) -> Work:
    """Return work that does only the three matrix products, into buffers that are made once."""
    input, weight = input.detach(), weight.detach()
    workspace = input.new_zeros(min(len(input), _CHUNK_TOKENS), len(weight))
    input_gradient, weight_gradient = torch.zeros_like(input), torch.zeros_like(weight)

    def products() -> None:
        for start in range(0, len(input), _CHUNK_TOKENS):
            chunk = slice(start, start + _CHUNK_TOKENS)
            features = input[chunk]
            logits = workspace[: len(features)]
            torch.mm(features, weight.t(), out=logits)
            torch.mm(logits, weight, out=input_gradient[chunk])
            weight_gradient.addmm_(logits.t(), features, beta=1 if start else 0)

    return products


def _against_eager(head: Head, operands: Operands) -> Case:
    """Compare with the three products, and with eager torch in the way that fits in memory."""
    products = _products(operands.input, operands.weight)
    contenders: dict[str, Work | str] = {OURS: operands.step(pydevsync.linear_cross_entropy)}
    needed = _EAGER_COPIES * head.tokens * head.classes * head.dtype.itemsize
    free = free_bytes(operands.input.device)
    if needed <= free:
        contenders[EAGER] = operands.step(_eager_loss)
    else:
        contenders[EAGER] = f"it needs {needed / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free"
        contenders[EAGER_IN_CHUNKS] = functools.partial(_eager_in_chunks, *operands)
    contenders[PRODUCTS] = products
    tolerance = 1e-4 if head.dtype == torch.float32 else 0.05
    return Case(head.name, contenders, tolerance=tolerance, unchecked=(PRODUCTS,))


def _against_peers(config: Config, head: Head) -> Case:
    operands = _operands(head, config.device)
    case = _against_eager(head, operands)
    case.contenders[CHUNKED] = "this torch has none"
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        case.contenders[CHUNKED] = operands.step(F.linear_cross_entropy, options=options)
    liger = operands.step(_liger_loss)
    case.contenders[LIGER] = needs_gpu(config.device) or missing("liger_kernel") or liger
    case.optional = (LIGER,)
    case.comparisons.append(Comparison(OURS, PRODUCTS, at_most=None if config.quick else 1.05))
    if not config.quick:
        case.targets = {CHUNKED: 1.0, LIGER: 1.0}
    return case


def _chunk_sizes(config: Config, head: Head) -> Case:
    """Try an eighth, a half and all of the tokens in each chunk."""
    operands = _operands(head, config.device)
    case = _against_eager(head, operands)
    case.comparisons.append(Comparison(OURS, PRODUCTS))
    for rows in (head.tokens // 8, head.tokens // 2, head.tokens):
        name = f"{OURS}, chunks of {rows}"
        options = types.SimpleNamespace(batch_chunk_size=rows)
        case.contenders[name] = operands.step(pydevsync.linear_cross_entropy, options=options)
        case.comparisons.append(Comparison(name, PRODUCTS))
    return case


def _half_ignored(config: Config, head: Head) -> Case:
    operands = _operands(head, config.device)
    operands.labels[: head.tokens // 2] = -100
    case = _against_eager(head, operands)
    case.comparisons.append(Comparison(OURS, PRODUCTS))
    for skip in (False, True):
        name = f"{OURS}, skip_ignored={skip}"
        case.contenders[name] = operands.step(pydevsync.linear_cross_entropy, skip_ignored=skip)
        case.comparisons.append(Comparison(name, PRODUCTS))
    return case


def _workspace(config: Config, head: Head) -> Case:
    """Show how the peak memory grows with ten times the tokens."""
    many = head._replace(tokens=10 * head.tokens)
    longer = _operands(many, config.device).step(pydevsync.linear_cross_entropy)
    peak = {f"peak MB at {many.tokens:,} tokens": peak_bytes(longer, config.device) / 1e6}
    case = _against_eager(head, _operands(head, config.device))
    del case.contenders[PRODUCTS]
    ours = case.contenders[OURS]
    case.observe = lambda work: peak if work is ours else {}
    return case


def _training_step(config: Config) -> LazyCase:
    model_name, tokens = ("tiny GPT-2", 16) if config.quick else ("distilgpt2", 128)
    name = f"a {model_name} step, 4 x {tokens} tokens, half ignored"

    def build() -> Case:
        fused, fused_step = gpt2_step(config, tokens)
        patched, patched_step = gpt2_step(config, tokens)
        stock, stock_step = gpt2_step(config, tokens)
        pydevsync.patch_transformers(fused, fuse_head=True)
        pydevsync.patch_transformers(patched)
        return Case(
            name,
            {OURS: fused_step, f"{OURS}, loss only": patched_step, STOCK: stock_step},
            targets={} if config.quick or config.device.type != "cpu" else {STOCK: 1.3},
            reset=lambda: [model.zero_grad() for model in (fused, patched, stock)],
        )

    return LazyCase(name, build)


def cases(config: Config) -> Iterator[LazyCase]:
    def case(
        build: Callable[[Config, Head], Case], head: Head, group: str | None = None, note: str = ""
    ) -> LazyCase:
        return LazyCase(head.name + note, functools.partial(build, config, head), group)

    if config.quick:
        head = Head(256, 32, 10_001)
    elif config.device.type == "cpu":
        head = Head(819, 768, 50_257)
    else:
        head = Head(8192, 4096, 128_256, torch.bfloat16)
    yield case(_against_peers, head, HEADLINE)
    yield case(_chunk_sizes, head, VARIANTS, note=", by chunk size")
    yield case(_half_ignored, head, VARIANTS, note=", half ignored")
    if not config.quick and config.device.type == "cpu":
        yield case(_against_peers, head._replace(tokens=8192))
        yield case(_workspace, Head(8192, 16, 50_257))  # few features, since only memory matters
    elif not config.quick:
        # An odd vocabulary misaligns the products, and the next multiple of 64 shows by how much.
        yield case(_against_peers, head._replace(classes=50_257), VARIANTS)
        yield case(_against_peers, head._replace(classes=50_304), VARIANTS)
        yield case(_against_peers, head._replace(tokens=81_920))
    if not missing("transformers"):
        yield _training_step(config)
