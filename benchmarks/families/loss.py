"""The time and memory of `cross_entropy`, forward plus backward.

A case is named for the shape and dtype of its logits, whose second dimension is the classes.

- Eager torch is `F.cross_entropy`. JAX runs a jitted `value_and_grad` of optax's
  `softmax_cross_entropy_with_integer_labels`. TensorFlow runs its fused
  `sparse_softmax_cross_entropy_with_logits` under a gradient tape in a `tf.function`. Both read
  torch's own buffer, so no conversion is timed.
- "One copy" is a `copy_` between two used buffers of the logits' size. It reads and writes each
  element once, as `inplace="forward"` does. The default reads twice, so at a copy's bandwidth it
  would take 1.5 copies. Logits that a loss overwrites are refilled outside the timing.
- On the CPU, float32 is limited by memory and bf16 by the exponentials. So bf16 loses more with
  the narrower vectors of AVX2, and with a soft cap, which adds a tanh.
- Much of eager torch's time on the CPU is the operating system zeroing fresh pages. The cases
  with `THP_MEM_ALLOC_ENABLE=1` give torch huge pages on Linux, which leaves most of that out.
- A tiny float32 input goes to torch, so it costs torch's time plus our checks. A tiny 16-bit one
  does not, since torch's CPU loss drops digits there; its extra time is that of a Python autograd
  function.
- "Without kernels" is our version in plain torch, which `PYDEVSYNC_KERNELS=reference` chooses. On
  smaller logits than these, whose temporaries torch reuses without fresh pages, it can be slower
  than torch. Its operators are counted by torch's profiler, without those that another operator
  calls, and a virtual device gives the count for an accelerator.
"""

import functools
from collections.abc import Callable, Iterator

import torch
from case import HEADLINE, VARIANTS, Case, Config, LazyCase

from families import GPT2_VOCABULARY, LLAMA3_VOCABULARY
from families.loss_cases import Problem, compare_with_a_copy, compare_with_torch, without_kernels

HAS_GROUPS = True
FP32 = torch.float32
BF16 = torch.bfloat16
NO_KERNELS = "without kernels"
SOFTCAP = 30.0

# On a GPU we aim for 90% of a copy's bandwidth. A copy makes two passes over the logits, as
# inplace="forward" does, and the default makes three.
_GPU_TARGETS = {"max_copies": 3 / 2 / 0.9, "max_forward_copies": 1 / 0.9}
_CPU_TARGETS = {
    FP32: {"min_speed_up": 10, "max_copies": 1.5, "max_forward_copies": 1.05},
    BF16: {"min_speed_up": 6, "max_copies": 1.9, "max_forward_copies": 1.3},
}

_OTHER_PROBLEMS = [
    Problem((20_480, GPT2_VOCABULARY), BF16),
    Problem((40_960, 1000)),
    *[Problem((rows, 1000)) for rows in (32, 64, 128, 512)],
    Problem((1, GPT2_VOCABULARY)),
    Problem((8, LLAMA3_VOCABULARY)),
    Problem((1_000_000, 10)),
    Problem((100_000, 100)),
    Problem((8, 21, 256, 256)),
    Problem(
        (4, 128, GPT2_VOCABULARY),
        note="transposed from batch x tokens x classes",
        view=lambda logits: logits.transpose(1, 2),
    ),
    Problem(
        (512, 50_304),
        note="a slice of wider logits",
        view=lambda logits: logits[:, :GPT2_VOCABULARY],
    ),
    Problem((512, 40_000), note="every other column", view=lambda logits: logits[:, ::2]),
    Problem((512, GPT2_VOCABULARY), note="label smoothing", label_smoothing=0.1),
]


def _defer(
    build: Callable[..., Case], config: Config, problem: Problem, **options: float | None
) -> LazyCase:
    """Return a case that calls ``build`` with these arguments if the run selects it."""
    return LazyCase(problem.name, functools.partial(build, config, problem, **options))


def _large_shape(config: Config) -> tuple[int, int]:
    if config.quick:
        return 64, GPT2_VOCABULARY
    if config.device.type == "cpu":
        return 2048, GPT2_VOCABULARY
    return 8192, LLAMA3_VOCABULARY


def _headline_cases(config: Config) -> Iterator[LazyCase]:
    shape = _large_shape(config)
    on_cpu = config.device.type == "cpu"
    if config.quick:
        for dtype in (FP32, BF16):
            yield _defer(compare_with_a_copy, config, Problem(shape, dtype))
    elif on_cpu:
        for dtype, targets in _CPU_TARGETS.items():
            yield _defer(compare_with_a_copy, config, Problem(shape, dtype), **targets)
    else:
        yield _defer(compare_with_a_copy, config, Problem(shape, BF16), **_GPU_TARGETS)

    for dtype, cpu_target in {FP32: 1.15, BF16: 1.5}.items():
        target = cpu_target if on_cpu else None
        yield _defer(compare_with_torch, config, Problem((64, 10), dtype), max_times_eager=target)

    if on_cpu:
        rows = 64 if config.quick else 1024
        target = None if config.quick else 1.1
        for dtype in (FP32, BF16):
            problem = Problem((rows, GPT2_VOCABULARY), dtype, note=NO_KERNELS)
            yield _defer(without_kernels, config, problem, max_times_eager=target)


def _variant_cases(config: Config) -> Iterator[LazyCase]:
    shape = _large_shape(config)
    capped = Problem(shape, BF16, softcap=SOFTCAP)
    yield _defer(compare_with_a_copy, config, capped, all_peers=False)
    yield _defer(without_kernels, config, Problem(shape, BF16, note=NO_KERNELS, softcap=SOFTCAP))
    if config.device.type == "cuda" and not config.quick:
        odd_shape = (8192, GPT2_VOCABULARY)
        yield _defer(without_kernels, config, Problem(shape, BF16, note=NO_KERNELS))
        yield _defer(compare_with_a_copy, config, Problem(odd_shape, BF16))
        yield _defer(compare_with_a_copy, config, Problem(odd_shape, FP32), all_peers=False)
        # Around this size the host's time for a call passes the GPU's.
        yield _defer(compare_with_torch, config, Problem((512, GPT2_VOCABULARY), BF16))


def cases(config: Config) -> Iterator[LazyCase]:
    for case in _headline_cases(config):
        yield case._replace(group=HEADLINE)
    for case in _variant_cases(config):
        yield case._replace(group=VARIANTS)
    target = 2.5 if config.device.type == "cpu" else None
    yield _defer(compare_with_torch, config, Problem((4096, 1000)), min_speed_up=target)
    if not config.quick:
        for problem in _OTHER_PROBLEMS:
            yield _defer(compare_with_torch, config, problem)


def huge_page_cases(config: Config) -> Iterator[LazyCase]:
    for dtype, target in {FP32: 3, BF16: 2}.items():
        problem = Problem((2048, GPT2_VOCABULARY), dtype, note="THP_MEM_ALLOC_ENABLE=1")
        yield _defer(compare_with_torch, config, problem, min_speed_up=target)


def virtual_cases(config: Config) -> Iterator[LazyCase]:
    """Count the operators of an accelerator that has no kernels."""
    rows = 16 if config.quick else 1024
    for softcap, max_operators in {None: 40, SOFTCAP: 200}.items():
        problem = Problem((rows, GPT2_VOCABULARY), note=NO_KERNELS, softcap=softcap)
        target = None if config.quick else max_operators
        case = _defer(without_kernels, config, problem, max_operators=target)
        yield case._replace(group=HEADLINE)
