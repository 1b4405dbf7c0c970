"""One module for each family of benchmarks, and what they share."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from harness import Config, Work

from pydevsync.testing._controls import traffic


def missing(package: str) -> str | None:
    """The reason to skip a peer that is not installed."""
    return None if importlib.util.find_spec(package) else f"{package} is not installed"


def needs_gpu(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "needs a GPU"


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
    ids = torch.randint(shape.vocab_size, (4, tokens), device=config.device)
    labels = ids.clone()
    labels[:, : tokens // 2] = -100

    def step() -> tuple[torch.Tensor, ...]:
        model.zero_grad()
        loss = model(ids, labels=labels).loss
        loss.backward()
        return loss, model.transformer.wpe.weight.grad

    return model, step
