"""What virtual GPUs add to a program's start, and to a training step."""

import dataclasses
import os
import statistics
import subprocess
import sys
import sysconfig
import timeit
from collections.abc import Iterator

import torch
from case import OURS, Case, Comparison, Config, Work

from families import gpt2_step, has_virtual_gpus, missing

PLAIN, CPU = "plain python", "the CPU"
ADDED = "seconds added to the start"
PROGRAM = """
import torch
print(torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu").sum().item())
"""


def _start(*starter: str) -> Work:
    def work() -> torch.Tensor:
        command = [*starter, "-c", PROGRAM]
        done = subprocess.run(command, capture_output=True, check=True)
        return torch.tensor(float(done.stdout))

    return work


def cases(config: Config) -> Iterator[Case]:
    if config.quick or not has_virtual_gpus():
        return
    plain = _start(sys.executable)
    command = os.path.join(sysconfig.get_path("scripts"), "pydevsync")
    ours = _start(command, "run", "--virtual-gpus", "2")

    def added_seconds(work: Work) -> dict[str, float]:
        if work is plain:
            return {}
        extra = [timeit.timeit(ours, number=1) - timeit.timeit(plain, number=1) for _ in range(5)]
        return {ADDED: statistics.median(extra)}

    yield Case(
        "a second start of a program that imports torch",
        {OURS: ours, PLAIN: plain},
        profile_memory=False,
        observe=added_seconds,
        observed_at_most={ADDED: 1},
    )


def virtual_gpu_cases(config: Config) -> Iterator[Case]:
    if missing("transformers"):
        return
    tokens = 16 if config.quick else 128
    _, on_cpu = gpt2_step(config, tokens)
    _, on_gpu = gpt2_step(dataclasses.replace(config, device=torch.device("cuda:0")), tokens)
    yield Case(
        f"a {'tiny GPT-2' if config.quick else 'distilgpt2'} step on one virtual GPU",
        {OURS: on_gpu, CPU: on_cpu},
        comparisons=[Comparison(OURS, CPU, at_most=None if config.quick else 1.5)],
        profile_memory=False,
    )
