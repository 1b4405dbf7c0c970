"""Replaces random numbers by constants, so that a row's result is the same in any chunk."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# In standard deviations. It is not 0, so that what the noise multiplies still counts.
_NORMAL_DRAW = 0.5
# Fused attention and recurrent layers take their dropout as an argument.
_ARGUMENTS_WITHOUT_RANDOMNESS = {
    "dropout_p": 0.0,
    "dropout": 0.0,
    "generator": None,
    "training": False,
}


def run_without_randomness(
    operator: Callable[..., object], name: str, arguments: Mapping[str, Any]
) -> object:
    """Run an operator that draws random numbers, with constants in their place.

    The numbers of a rarer distribution stay random.

    Args:
        name: The operator's name, without underscores at its ends.
        arguments: Its arguments, by their names in its schema.
    """
    if name == "native_dropout":
        output = arguments["input"].clone()
        mask = torch.ones_like(arguments["input"], dtype=torch.bool)
        return output, mask
    if name == "multinomial" and "out" not in arguments:
        replacement = arguments.get("replacement", False)
        return _likeliest(arguments["self"], arguments["num_samples"], replacement=replacement)

    arguments = {
        key: _ARGUMENTS_WITHOUT_RANDOMNESS.get(key, value) for key, value in arguments.items()
    }
    drawn = operator(**arguments)
    if isinstance(drawn, Tensor):
        constant = _constant_for(name, arguments, drawn)
        if isinstance(constant, Tensor):
            drawn.copy_(constant)
        elif constant is not None:
            drawn.fill_(constant)
    return drawn


def _constant_for(name: str, arguments: Mapping[str, Any], drawn: Tensor) -> Tensor | float | None:
    """Return what takes the place of the numbers that were ``drawn``, or None to keep them."""
    if name == "bernoulli":
        probability = arguments.get("p", arguments["self"])
        if isinstance(probability, Tensor):
            return probability >= 0.5
        # A single probability is that of keeping a value, as in dropout.
        return probability > 0
    if name in ("rand", "rand_like", "uniform"):
        return (arguments.get("from", 0.0) + arguments.get("to", 1.0)) / 2
    if name in ("randn", "randn_like", "normal"):
        return arguments.get("mean", 0.0) + arguments.get("std", 1.0) * _NORMAL_DRAW
    if name in ("randint", "randint_like", "random"):
        return arguments.get("low", arguments.get("from", 0))
    if name == "exponential":
        return 1 / arguments.get("lambd", 1.0)
    if name == "randperm":
        return torch.arange(len(drawn), device=drawn.device)
    return None


def _likeliest(probabilities: Tensor, count: int, *, replacement: bool) -> Tensor:
    """Return the likeliest result of ``torch.multinomial``."""
    if replacement:
        best = probabilities.argmax(-1, keepdim=True)
        return best.expand(*probabilities.shape[:-1], count).clone()
    return probabilities.topk(count).indices
