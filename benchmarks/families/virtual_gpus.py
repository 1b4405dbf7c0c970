"""The time that `pydevsync run --virtual-gpus` adds to a program's start and to a training step.

Virtual GPUs compute on the CPU, so the peer is the same program on the CPU. The first start on a
machine also compiles them, and is not timed. A distilgpt2 step is forward plus backward of a model
of that shape, with random weights and no dropout. Nothing here shows a real GPU's speed.
"""

import dataclasses
import os
import statistics
import subprocess
import sys
import sysconfig
import timeit
from collections.abc import Iterator

import torch
from case import OURS, Case, Comparison, Config, Figures, Work

from families import describe_gpt2_step, has_virtual_gpus, make_gpt2_step, missing

PLAIN = "plain python"
CPU = "plain torch on the CPU"
ADDED_SECONDS = "seconds added to the start"

_STARTS = 5
_PROGRAM = """
import torch
print(torch.ones(3, device="cuda" if torch.cuda.is_available() else "cpu").sum().item())
"""


def _make_start(interpreter: list[str]) -> Work:
    """Return work that runs the program with this command in the place of ``python``."""

    def work() -> torch.Tensor:
        process = subprocess.run([*interpreter, "-c", _PROGRAM], capture_output=True, check=True)
        return torch.tensor(float(process.stdout))

    return work


def cases(config: Config) -> Iterator[Case]:
    if config.quick or not has_virtual_gpus():
        return
    entry_point = os.path.join(sysconfig.get_path("scripts"), "pydevsync")
    our_start = _make_start([entry_point, "run", "--virtual-gpus", "2"])
    plain_start = _make_start([sys.executable])

    def measure_added_seconds() -> Figures:
        differences = [
            timeit.timeit(our_start, number=1) - timeit.timeit(plain_start, number=1)
            for _ in range(_STARTS)
        ]
        return {ADDED_SECONDS: statistics.median(differences)}

    yield Case(
        "the start of a program that imports torch, with 2 virtual GPUs",
        {OURS: our_start, PLAIN: plain_start},
        profile_memory=False,
        observe_ours=measure_added_seconds,
        observed_at_most={ADDED_SECONDS: 1},
    )


def virtual_gpu_cases(config: Config) -> Iterator[Case]:
    if missing("transformers"):
        return
    cpu_step = make_gpt2_step(config)
    gpu_step = make_gpt2_step(dataclasses.replace(config, device=torch.device("cuda:0")))
    yield Case(
        f"{describe_gpt2_step(config)} on one virtual GPU",
        {OURS: gpu_step.run, CPU: cpu_step.run},
        comparisons=[Comparison(OURS, CPU, at_most=None if config.quick else 1.5)],
        profile_memory=False,
    )
