"""The time that `install()` adds when it runs a program that names CUDA on a machine with no GPU.

The peer is the same program, written for the CPU. The cost is a fixed time for each torch call, so
it weighs most on tiny tensors and tiny models. A distilgpt2 step is forward plus backward of a
model of that shape, with random weights and no dropout, whose model and batch are sent to `cuda`.
Its time can vary from call to call by more than the repair adds, so read a ratio near 1 as level.
"""

from collections.abc import Iterator

import torch
from case import OURS, Case, Comparison, Config, Work
from torch import Tensor, nn

from families import Gpt2Step, describe_gpt2_step, make_gpt2_step, missing, under_install

PLAIN = "plain torch on the CPU"

_ADDITIONS = 5000


def _make_additions(device: str) -> Work:
    def work() -> Tensor:
        x = torch.ones(4, device=device)
        for _ in range(_ADDITIONS - 1):
            x + x
        return x + x

    return work


def _send_batch_to_cuda(
    model: nn.Module, args: tuple[Tensor], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor], dict[str, Tensor]]:
    (ids,) = args
    return (ids.cuda(),), {"labels": kwargs["labels"].to("cuda:0")}


def _on_cuda(step: Gpt2Step) -> Work:
    """Return the step as a GPU program has it, with its model and each batch sent to CUDA."""
    move_model = under_install(step.model.cuda)
    move_model()

    def work() -> object:
        with step.model.register_forward_pre_hook(_send_batch_to_cuda, with_kwargs=True):
            return step.run()

    return work


def cpu_only_cases(config: Config) -> Iterator[Case]:
    yield Case(
        f"{_ADDITIONS} additions of tiny tensors on a missing GPU",
        {OURS: under_install(_make_additions("cuda")), PLAIN: _make_additions("cpu")},
        profile_memory=False,
    )
    if missing("transformers"):
        return
    step = make_gpt2_step(config)
    yield Case(
        f"{describe_gpt2_step(config)} on a missing GPU",
        {OURS: under_install(_on_cuda(step)), PLAIN: step.run},
        comparisons=[Comparison(OURS, PLAIN, at_most=None if config.quick else 1.03)],
        reset=step.model.zero_grad,
    )
