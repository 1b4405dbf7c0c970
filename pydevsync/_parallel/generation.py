"""What transformers' ``generate`` needs in order to give its one-device result."""

from typing import Any

import torch
from torch import Tensor, nn

from pydevsync._batches.hints import Replicated, Split


def with_options_replicated(kwargs: dict[str, Any], model: Any) -> dict[str, Any]:
    """A list of tokens is no batch, whatever its length."""
    config = getattr(model, "generation_config", None)
    options = {*getattr(config, "__dict__", ()), "logits_processor", "stopping_criteria"}
    return {key: Replicated(value) if key in options else value for key, value in kwargs.items()}


def padded_sequences(outputs: list[Any], model: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Each replica stops generating when its own rows have ended."""
    if not all(isinstance(output, Tensor) and output.dim() == 2 for output in outputs):
        return outputs
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    for name in ("pad_token_id", "eos_token_id"):
        for token in (kwargs.get(name), *(getattr(config, name, None) for config in configs)):
            if token is not None:
                longest = max(output.shape[1] for output in outputs)
                value = torch.as_tensor(token).flatten()[0].item()
                return [
                    Split(nn.functional.pad(o, (0, longest - o.shape[1]), value=value), 0)
                    for o in outputs
                ]
    return outputs
