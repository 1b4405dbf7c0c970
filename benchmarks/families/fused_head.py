"""linear_cross_entropy, forward plus backward, and a training step with patch_transformers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from harness import OURS, Case, Config, Work, peak_bytes

import pydevsync
from families import gpt2_step, missing, needs_gpu, short_name, with_gradients

PRODUCTS, CHUNKED, STOCK = "its three products", "torch's chunked loss", "the stock step"
EAGER = "eager torch"


def _liger(*operands: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(*operands)


def _case(config: Config, tokens: int, features: int, classes: int, dtype: torch.dtype) -> Case:
    device = config.device
    x = torch.randn(tokens, features, device=device, dtype=dtype, requires_grad=True)
    w = (torch.randn(classes, features, device=device, dtype=dtype) * 0.02).requires_grad_()
    labels = torch.randint(classes, (tokens,), device=device)
    case = Case(
        f"{tokens} x {features} x {classes} {short_name(dtype)}",
        {OURS: with_gradients(lambda: pydevsync.linear_cross_entropy(x, w, labels), x, w)},
        tolerance=1e-4 if dtype == torch.float32 else 0.05,
        unchecked=(PRODUCTS,),
    )
    chunked: Work | str = "this torch has none"
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        chunked = with_gradients(
            lambda: F.linear_cross_entropy(x, w, labels, options=options), x, w
        )
    case.contenders[CHUNKED] = chunked
    if tokens > 8192 and callable(chunked):  # the whole logits would not fit
        return case
    logits, d_x, d_w = x.new_zeros(tokens, classes), torch.zeros_like(x), torch.zeros_like(w)

    @torch.no_grad()
    def products() -> None:
        torch.mm(x, w.t(), out=logits)
        torch.mm(logits, w, out=d_x)
        torch.mm(logits.t(), x, out=d_w)

    liger = with_gradients(lambda: _liger(x, w, labels), x, w)
    case.contenders |= {
        EAGER: with_gradients(lambda: F.cross_entropy(F.linear(x, w), labels), x, w),
        PRODUCTS: products,
        "Liger": needs_gpu(device) or missing("liger_kernel") or liger,
    }
    case.targets = {} if config.quick else {PRODUCTS: 1 / 1.05, CHUNKED: 1.0, "Liger": 1.0}
    return case


def _workspace(config: Config) -> Case:
    """Few features, since only the memory matters here."""
    few, many = (_case(config, tokens, 16, 50_257, torch.float32) for tokens in (8192, 81_920))
    ours, longer = few.contenders[OURS], many.contenders[OURS]
    assert callable(longer)
    peak = {"peak MB at 81,920 tokens": peak_bytes(longer, config.device) / 1e6}
    contenders = {OURS: ours, EAGER: few.contenders[EAGER]}
    return Case(few.name, contenders, observe=lambda work: peak if work is ours else {})


def _step(config: Config) -> Case:
    name, tokens = ("tiny GPT-2", 16) if config.quick else ("distilgpt2", 128)
    (fused, fused_step), (patched, patched_step), (stock, stock_step) = (
        gpt2_step(config, tokens) for _ in range(3)
    )
    pydevsync.patch_transformers(fused, fuse_head=True)
    pydevsync.patch_transformers(patched)
    return Case(
        f"a {name} step, 4 x {tokens} tokens, half ignored",
        {OURS: fused_step, f"{OURS}, loss only": patched_step, STOCK: stock_step},
        targets={} if config.quick or config.device.type != "cpu" else {STOCK: 1.3},
        reset=lambda: [model.zero_grad() for model in (fused, patched, stock)],
    )


def cases(config: Config) -> Iterator[Case]:
    if config.quick:
        yield _case(config, 256, 32, 10_001, torch.float32)
    elif config.device.type == "cpu":
        yield _case(config, 819, 768, 50_257, torch.float32)
        yield _case(config, 8192, 768, 50_257, torch.float32)
        yield _workspace(config)
    else:
        yield _case(config, 8192, 4096, 128_256, torch.bfloat16)
        yield _case(config, 81_920, 4096, 128_256, torch.bfloat16)
    if not missing("transformers"):
        yield _step(config)
