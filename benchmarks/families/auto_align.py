"""The time that `auto_align` and `install()` add to a program, with and without a repair to make.

Both work through a `TorchFunctionMode`, which sees every torch call. So their cost is a fixed time
for each call, which additions of tiny tensors show at its worst. A mode that does nothing is the
least that any such mode costs.

A distilgpt2 step is forward plus backward of a model of that shape, with random weights and no
dropout. Its time can vary from call to call by more than the mode adds, so read a ratio near 1 as
level. The time of `install()` and `uninstall()` themselves counts against us.
"""

import contextlib
import timeit
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from case import OURS, Case, Config, Figures, Work
from torch.overrides import TorchFunctionMode

import pydevsync
from families import count_transfers, describe_gpt2_step, make_gpt2_step, missing, under_install
from pydevsync._devices import accelerators

PLAIN = "plain torch"
EMPTY_MODE = "an empty TorchFunctionMode"
ADDED_MICROSECONDS = "microseconds added to each call"
OVER_EMPTY_MODE = "times the overhead of an empty mode"

_ADDITIONS = 5000
_OVERHEAD_ROUNDS = 15


class EmptyMode(TorchFunctionMode):
    """A mode that only passes each call on."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        return func(*args, **kwargs)


def _under(context: contextlib.AbstractContextManager[object], work: Work) -> Work:
    def run() -> object:
        with context:
            return work()

    return run


def _make_additions_case(device: torch.device) -> Case:
    x, y = torch.rand(2, 4, device=device)

    def add_repeatedly() -> torch.Tensor:
        for _ in range(_ADDITIONS - 1):
            x + y
        return x + y

    contenders = {
        OURS: _under(pydevsync.auto_align(), add_repeatedly),
        PLAIN: _under(contextlib.nullcontext(), add_repeatedly),
        EMPTY_MODE: _under(EmptyMode(), add_repeatedly),
    }

    def measure_overhead() -> Figures:
        # A difference of two times is sensitive to noise, so each is the least of several.
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(_OVERHEAD_ROUNDS):
            for name, work in contenders.items():
                samples[name].append(timeit.timeit(work, number=1))
        our_overhead = min(samples[OURS]) - min(samples[PLAIN])
        empty_overhead = min(samples[EMPTY_MODE]) - min(samples[PLAIN])
        return {
            ADDED_MICROSECONDS: 1e6 * our_overhead / _ADDITIONS,
            OVER_EMPTY_MODE: our_overhead / empty_overhead,
        }

    return Case(
        f"{_ADDITIONS} additions of tiny tensors",
        dict(contenders),
        profile_memory=False,
        observe_ours=measure_overhead,
        observed_at_most={OVER_EMPTY_MODE: 2},
    )


def cases(config: Config) -> Iterator[Case]:
    yield _make_additions_case(config.device)
    if missing("transformers"):
        return
    step = make_gpt2_step(config)
    yield Case(
        f"{describe_gpt2_step(config)} under auto_align, with nothing to repair",
        {OURS: _under(pydevsync.auto_align(), step.run), PLAIN: step.run},
        targets={} if config.quick else {PLAIN: 0.97},
        reset=step.model.zero_grad,
    )
    yield Case(
        f"{describe_gpt2_step(config)} under install(), with nothing to repair",
        {OURS: under_install(step.run), PLAIN: step.run},
        targets={} if config.quick else {PLAIN: 0.98},
        reset=step.model.zero_grad,
    )


def virtual_cases(config: Config) -> Iterator[Case]:
    labels_device, logits_device, *_ = accelerators()
    logits = torch.randn(64, 1000).to(logits_device)
    labels = torch.randint(1000, (64,)).to(labels_device)
    yield Case(
        "a loss whose labels are on another device",
        {
            OURS: _under(pydevsync.auto_align(), lambda: F.cross_entropy(logits, labels)),
            "a .to() by hand": lambda: F.cross_entropy(logits, labels.to(logits_device)),
        },
        observe=count_transfers,
    )
