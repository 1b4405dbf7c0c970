"""What auto_align costs where there is nothing to repair, and where there is."""

import contextlib
import timeit
from collections.abc import Iterator
from typing import Any

import torch
from case import OURS, Case, Config, Work
from torch.overrides import TorchFunctionMode

import pydevsync
from families import gpt2_step, installed, missing, transfers
from pydevsync._devices import accelerators

PLAIN, EMPTY = "plain torch", "an empty TorchFunctionMode"


class EmptyMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _under(context: Any, work: Work) -> Work:
    def run() -> Any:
        with context:
            return work()

    return run


def cases(config: Config) -> Iterator[Case]:
    x, y = torch.rand(2, 4, device=config.device)

    def additions() -> torch.Tensor:
        for _ in range(4999):
            x + y
        return x + y

    contexts = {OURS: pydevsync.auto_align(), PLAIN: contextlib.nullcontext(), EMPTY: EmptyMode()}
    works = {name: _under(context, additions) for name, context in contexts.items()}

    def overhead(work: Work) -> dict[str, float]:
        if work is not works[OURS]:
            return {}
        rounds = [[timeit.timeit(each, number=1) for each in works.values()] for _ in range(15)]
        ours, plain, empty = map(min, zip(*rounds, strict=True))
        return {
            "times the empty mode's overhead (target: at most 2)": (ours - plain) / (empty - plain)
        }

    yield Case("5000 x + y on tiny tensors", dict(works), observe=overhead, profile_memory=False)
    if not missing("transformers"):
        model, step = gpt2_step(config, 16 if config.quick else 128)
        yield Case(
            f"a {'tiny GPT-2' if config.quick else 'distilgpt2'} step with nothing to repair",
            {OURS: _under(pydevsync.auto_align(), step), PLAIN: step},
            targets={} if config.quick else {PLAIN: 0.97},
            reset=model.zero_grad,
        )
        yield Case(
            f"a {'tiny GPT-2' if config.quick else 'distilgpt2'} step under install()",
            {OURS: installed(step), PLAIN: step},
            targets={} if config.quick else {PLAIN: 0.98},
            reset=model.zero_grad,
        )


def virtual_cases(config: Config) -> Iterator[Case]:
    first, second, *_ = accelerators()
    logits, labels = torch.randn(64, 1000).to(second), torch.randint(1000, (64,)).to(first)
    loss = torch.nn.functional.cross_entropy
    yield Case(
        "a loss whose labels are on another device",
        {
            OURS: _under(pydevsync.auto_align(), lambda: loss(logits, labels)),
            "a .to() by hand": lambda: loss(logits, labels.to(second)),
        },
        observe=transfers,
    )
