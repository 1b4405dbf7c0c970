"""What transformers' ``generate`` needs in order to give its one-device result."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync._batches.hints import Replicated, Split
from pydevsync._parallel.calls import Kwargs


def with_options_replicated(kwargs: Kwargs, model: nn.Module) -> Kwargs:
    """Return the keywords with the options of generation marked as ``Replicated``.

    An option such as a list of tokens is no batch, whatever its length.
    """
    config = getattr(model, "generation_config", None)
    options = {*getattr(config, "__dict__", ()), "logits_processor", "stopping_criteria"}
    return {name: Replicated(value) if name in options else value for name, value in kwargs.items()}


def _padding_token(model: nn.Module, kwargs: Kwargs) -> float | None:
    """Return the token with which ``generate`` fills the rows that have ended, if there is one."""
    configs = [kwargs.get("generation_config"), getattr(model, "generation_config", None)]
    for name in ("pad_token_id", "eos_token_id"):
        candidates = [kwargs.get(name), *(getattr(config, name, None) for config in configs)]
        for token_or_tokens in candidates:
            if token_or_tokens is not None:
                return torch.as_tensor(token_or_tokens).flatten()[0].item()
    return None


def pad_sequences(outputs: list[object], model: nn.Module, kwargs: Kwargs) -> list[object]:
    """Pad the replicas' tokens to the longest, and return any other outputs as they are.

    Each replica stops generating when its own rows have ended.
    """
    sequences = [output for output in outputs if isinstance(output, Tensor) and output.dim() == 2]
    if len(sequences) < len(outputs):
        return outputs
    token = _padding_token(model, kwargs)
    if token is None:
        return outputs
    longest = max(tokens.shape[1] for tokens in sequences)
    padded = [F.pad(tokens, (0, longest - tokens.shape[1]), value=token) for tokens in sequences]
    return [Split(tokens, dim=0) for tokens in padded]
