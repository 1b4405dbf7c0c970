"""cross_entropy, forward plus backward: the sizes, and the targets for them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from case import HEADLINE, VARIANTS, Case, Config, LazyCase

from families.loss_cases import Problem, against_torch, in_copies, without_kernels

HAS_GROUPS = True
FP32, BF16 = torch.float32, torch.bfloat16
NO_KERNELS = "without kernels"
SOFTCAP = 30.0

# On a GPU we aim for 90% of a copy's bandwidth. A copy makes two passes over the logits, as
# inplace="forward" does, and the default makes three.
_GPU_TARGETS = {"copies": 3 / 2 / 0.9, "forward_copies": 1 / 0.9}


def _lazy(
    build: Callable[..., Case],
    config: Config,
    problem: Problem,
    group: str | None = None,
    **options: Any,
) -> LazyCase:
    return LazyCase(problem.name, functools.partial(build, config, problem, **options), group)


def _large_shape(config: Config) -> tuple[int, int]:
    if config.quick:
        return 64, 50_257
    return (2048, 50_257) if config.device.type == "cpu" else (8192, 128_256)


def _headline_cases(config: Config) -> Iterator[LazyCase]:
    case = functools.partial(_lazy, config=config, group=HEADLINE)
    shape = _large_shape(config)
    on_cpu = config.device.type == "cpu"
    if config.quick:
        yield case(in_copies, problem=Problem(shape, FP32))
        yield case(in_copies, problem=Problem(shape, BF16))
    elif on_cpu:
        fp32_targets = {"speed_up": 10, "copies": 1.5, "forward_copies": 1.05}
        bf16_targets = {"speed_up": 6, "copies": 1.9, "forward_copies": 1.3}
        yield case(in_copies, problem=Problem(shape, FP32), **fp32_targets)
        yield case(in_copies, problem=Problem(shape, BF16), **bf16_targets)
    else:
        yield case(in_copies, problem=Problem(shape, BF16), **_GPU_TARGETS)

    for dtype, at_most in ((FP32, 1.15), (BF16, 1.5)):
        tiny = Problem((64, 10), dtype)
        yield case(against_torch, problem=tiny, at_most=at_most if on_cpu else None)
    if on_cpu:
        for dtype in (FP32, BF16):
            problem = Problem(shape if config.quick else (1024, 50_257), dtype, note=NO_KERNELS)
            yield case(without_kernels, problem=problem, at_most=None if config.quick else 1.1)


def _variant_cases(config: Config) -> Iterator[LazyCase]:
    case = functools.partial(_lazy, config=config, group=VARIANTS)
    shape = _large_shape(config)
    yield case(in_copies, problem=Problem(shape, BF16, softcap=SOFTCAP), all_peers=False)
    yield case(without_kernels, problem=Problem(shape, BF16, note=NO_KERNELS, softcap=SOFTCAP))
    if config.device.type == "cuda" and not config.quick:
        yield case(without_kernels, problem=Problem(shape, BF16, note=NO_KERNELS))
        yield case(in_copies, problem=Problem((8192, 50_257), BF16))
        yield case(in_copies, problem=Problem((8192, 50_257), FP32), all_peers=False)
        # Around this size the host's time for a call passes the GPU's.
        yield case(against_torch, problem=Problem((512, 50_257), BF16))


_OTHER_PROBLEMS = [
    Problem((20_480, 50_257), BF16),
    Problem((40_960, 1000)),
    *[Problem((rows, 1000)) for rows in (32, 64, 128, 512)],
    Problem((1, 50_257)),
    Problem((8, 128_256)),
    Problem((1_000_000, 10)),
    Problem((100_000, 100)),
    Problem((8, 21, 256, 256)),
    Problem((4, 128, 50_257), note="(B, T, V) transposed", view=lambda x: x.transpose(1, 2)),
    Problem((512, 50_304), note="a slice", view=lambda x: x[:, :50_257]),
    Problem((512, 40_000), note="every other column", view=lambda x: x[:, ::2]),
    Problem((512, 50_257), note="smoothing", label_smoothing=0.1),
]


def cases(config: Config) -> Iterator[LazyCase]:
    yield from _headline_cases(config)
    yield from _variant_cases(config)
    speed_up = 2.5 if config.device.type == "cpu" else None
    yield _lazy(against_torch, config, Problem((4096, 1000)), speed_up=speed_up)
    if not config.quick:
        for problem in _OTHER_PROBLEMS:
            yield _lazy(against_torch, config, problem)


def huge_page_cases(config: Config) -> Iterator[LazyCase]:
    for dtype, speed_up in ((FP32, 3), (BF16, 2)):
        problem = Problem((2048, 50_257), dtype, note="THP_MEM_ALLOC_ENABLE=1")
        yield _lazy(against_torch, config, problem, speed_up=speed_up)


def virtual_cases(config: Config) -> Iterator[LazyCase]:
    """Count the operators of an accelerator that has no kernels."""
    rows = 16 if config.quick else 1024
    for softcap, operators in ((None, 40), (SOFTCAP, 200)):
        problem = Problem((rows, 50_257), note=NO_KERNELS, softcap=softcap)
        at_most = None if config.quick else operators
        yield _lazy(without_kernels, config, problem, group=HEADLINE, operators=at_most)
