"""One module for each family of benchmarks, and what they share."""

import importlib.util

import torch


def missing(package: str) -> str | None:
    """The reason to skip a peer that is not installed."""
    return None if importlib.util.find_spec(package) else f"{package} is not installed"


def needs_gpu(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "needs a GPU"


def short_name(dtype: torch.dtype) -> str:
    return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
