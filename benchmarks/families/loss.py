"""cross_entropy, forward plus backward."""

import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from harness import OURS, Case, Config, Work

import pydevsync
from families import missing, needs_gpu, short_name, with_gradients
from pydevsync import _backends
from pydevsync._backends import loading

EAGER, COMPILED, BARE = "eager torch", "torch.compile", "bare reads and writes"


def _liger(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels)


def _case(
    config: Config,
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    target: float | None = None,
    *,
    note: str = "",
    headline: bool = False,
    compiled: bool = False,
    view: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits,
    **options: Any,
) -> Case:
    device = config.device
    logits = view(torch.randn(shape, device=device, dtype=dtype)).requires_grad_()
    labels = torch.randint(logits.shape[1], logits.shape[:1] + logits.shape[2:], device=device)

    def step(loss_of: Callable[..., torch.Tensor], x: torch.Tensor = logits) -> Work:
        return with_gradients(lambda: loss_of(x, labels, **options), x)

    case = Case(
        f"{' x '.join(map(str, logits.shape))} {short_name(dtype)}{note}",
        {OURS: step(pydevsync.cross_entropy), EAGER: step(F.cross_entropy)},
        targets={EAGER: target, COMPILED: 1.0} if target else {},
        traffic=3 * logits.nbytes,
        tolerance=1e-4 if dtype == torch.float32 else 0.04,
    )
    if (compiled or target) and not config.quick:
        torch.compiler.reset()
        case.contenders[COMPILED] = step(torch.compile(F.cross_entropy, dynamic=False))
    if not headline:
        return case

    spare = logits.detach().clone().requires_grad_()
    case.reset = lambda: spare.detach().copy_(logits.detach())
    overwriting = functools.partial(pydevsync.cross_entropy, inplace=True)
    case.contenders[f"{OURS}, inplace=True"] = step(overwriting, spare)
    case.contenders["Liger"] = needs_gpu(device) or missing("liger_kernel") or step(_liger, spare)
    backend, values = _backends.backend_for(device), logits.detach()
    if backend.name == "avx512":
        narrower = mock.patch.dict(_backends._chosen, {device: loading.load_cpu("avx2")})
        case.contenders[f"{OURS}, AVX2"] = narrower(step(pydevsync.cross_entropy))
    # One read, then one read and one write into a fresh buffer, with next to no arithmetic.
    words = values.view(-1).view(torch.float32)
    case.contenders[BARE] = lambda: (
        words.sum(),
        torch.neg(words, out=backend.fresh(torch.empty_like(words))),
    )
    case.unchecked = (BARE,)
    return case


def cases(config: Config) -> Iterator[Case]:
    case = functools.partial(_case, config)
    if config.quick:
        yield case((256, 50_257), headline=True)
        yield case((256, 50_257), torch.bfloat16)
    elif config.device.type == "cpu":
        yield case((2048, 50_257), torch.float32, 10, headline=True)
        yield case((2048, 50_257), torch.bfloat16, 6, headline=True)
    else:
        yield case((8192, 128_256), torch.bfloat16, headline=True, compiled=True)
        yield case((8192, 50_257), torch.bfloat16, headline=True, compiled=True)
    on_cpu = config.device.type == "cpu"
    yield case((4096, 1000), target=2.5 if on_cpu else None)
    yield case((64, 10), target=0.85 if on_cpu else None)
    if config.quick:
        return
    yield case((20_480, 50_257), torch.bfloat16)
    yield case((40_960, 1000))
    for rows in (32, 64, 128, 512):
        yield case((rows, 1000))
    yield case((64, 10), torch.bfloat16)
    yield case((1, 50_257))
    yield case((8, 128_256))
    yield case((1_000_000, 10))
    yield case((100_000, 100))
    yield case((8, 21, 256, 256))
    yield case((4, 128, 50_257), note=", (B, T, V) transposed", view=lambda x: x.transpose(1, 2))
    yield case((512, 50_304), note=", a slice", view=lambda x: x[:, :50_257])
    yield case((512, 40_000), note=", every other column", view=lambda x: x[:, ::2])
    yield case((512, 50_257), note=", smoothing", label_smoothing=0.1)


def huge_page_cases(config: Config) -> Iterator[Case]:
    for dtype, target in ((torch.float32, 3), (torch.bfloat16, 2)):
        yield _case(config, (2048, 50_257), dtype, target, note=", THP_MEM_ALLOC_ENABLE=1")
