"""What it costs to run a program that names CUDA on a machine that has none."""

from collections.abc import Iterator
from typing import Any

import torch
from case import OURS, Case, Comparison, Config, Work

from families import gpt2_step, installed, missing

PLAIN = "plain torch on the CPU"


def _additions(device: str) -> Work:
    def work() -> torch.Tensor:
        x = torch.ones(4, device=device)
        for _ in range(4999):
            x + x
        return x + x

    return work


def _step_on_cuda(model: torch.nn.Module, step: Work) -> Work:
    """Return ``step`` as a GPU program has it, which sends each batch to the model."""
    installed(model.cuda)()

    def send_batch(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args[0].cuda(),), {"labels": kwargs["labels"].to("cuda:0")}

    def work() -> object:
        with model.register_forward_pre_hook(send_batch, with_kwargs=True):
            return step()

    return work


def cpu_only_cases(config: Config) -> Iterator[Case]:
    yield Case(
        "5000 x + x on tiny tensors on cuda",
        {OURS: installed(_additions("cuda")), PLAIN: _additions("cpu")},
        profile_memory=False,
    )
    if missing("transformers"):
        return
    model, step = gpt2_step(config, 16 if config.quick else 128)
    yield Case(
        f"a {'tiny GPT-2' if config.quick else 'distilgpt2'} step on cuda",
        {OURS: installed(_step_on_cuda(model, step)), PLAIN: step},
        comparisons=[Comparison(OURS, PLAIN, at_most=None if config.quick else 1.03)],
        reset=model.zero_grad,
    )
