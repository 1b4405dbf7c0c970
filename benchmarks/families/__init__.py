"""One module for each family of benchmarks, and what they share.

A family whose cases belong to groups sets ``HAS_GROUPS``, so that ``--group`` skips the others.
"""

import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from case import Config, Work

import pydevsync
from pydevsync.testing import traffic


def missing(package: str) -> str | None:
    """The reason to skip a peer that is not installed."""
    return None if importlib.util.find_spec(package) else f"{package} is not installed"


def needs_gpu(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "needs a GPU"


def has_virtual_gpus() -> bool:
    """Whether this is a CPU build of torch, which they need."""
    return torch.version.cuda is None and torch.version.hip is None


def free_bytes(device: torch.device) -> int:
    """Return how much more memory could be allocated on a GPU, or on the host."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    (kilobytes,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    return int(kilobytes) << 10


def short_name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]


def transfers(work: Work) -> dict[str, float]:
    """What one call sends between virtual devices."""
    with traffic() as counts:
        work()
    return {"copies": counts.copies, "bytes": counts.bytes, "host waits": counts.host_waits}


def with_gradients(loss_of: Callable[[], torch.Tensor], *inputs: torch.Tensor) -> Work:
    def work() -> tuple[torch.Tensor, ...]:
        loss = loss_of()
        return loss, *torch.autograd.grad(loss, inputs)

    return work


def installed(work: Work) -> Work:
    """Return ``work`` under ``install``. The time of installing counts against us."""

    def run() -> object:
        pydevsync.install()
        try:
            return work()
        finally:
            pydevsync.uninstall()

    return run


def gpt2_step(config: Config, tokens: int) -> tuple[Any, Work]:
    """A model of distilgpt2's shape with random weights, and its forward and backward pass.

    Half of the labels are ignored. In a quick run the model is far smaller.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 24} if config.quick else {"n_layer": 6}
    shape = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
    model = GPT2LMHeadModel(shape).to(config.device).train()
    model.loss_type = "ForCausalLM"
    ids = torch.randint(shape.vocab_size, (4, tokens)).to(config.device)
    labels = ids.clone()
    labels[:, : tokens // 2] = -100

    def step() -> tuple[torch.Tensor, ...]:
        model.zero_grad()
        loss = model(ids, labels=labels).loss
        loss.backward()
        return loss, model.transformer.wpe.weight.grad

    return model, step
