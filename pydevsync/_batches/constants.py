"""Stands constants in for random numbers, so that a row's result is the same in any chunk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# In standard deviations. It is not 0, so that what the noise multiplies still counts.
_NORMAL_DRAW = 0.5


def _constant(name: str, arguments: dict[str, Any], drawn: Tensor) -> Any:
    """Return what takes the place of the numbers that were ``drawn``, or None to keep them."""
    if name == "bernoulli":
        chance = arguments.get("p", arguments["self"])
        # A single chance is that of keeping a value, as in dropout.
        return chance >= 0.5 if isinstance(chance, Tensor) else chance > 0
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


def _likeliest(chances: Tensor, count: int, *, repeats: bool) -> Tensor:
    if repeats:
        return chances.argmax(-1, keepdim=True).expand(*chances.shape[:-1], count).clone()
    return chances.topk(count).indices


def run_without_chance(operator: Callable[..., Any], name: str, arguments: dict[str, Any]) -> Any:
    """Run an operator that draws random numbers. A rarer distribution still draws them."""
    if name == "native_dropout":
        return arguments["input"].clone(), torch.ones_like(arguments["input"], dtype=torch.bool)
    if name == "multinomial" and "out" not in arguments:
        repeats = arguments.get("replacement", False)
        return _likeliest(arguments["self"], arguments["num_samples"], repeats=repeats)
    # Fused attention and recurrent layers take their dropout as an argument.
    harmless = {"dropout_p": 0.0, "dropout": 0.0, "generator": None, "training": False}
    arguments = {key: harmless.get(key, value) for key, value in arguments.items()}
    drawn = operator(**arguments)
    if isinstance(drawn, Tensor):
        constant = _constant(name, arguments, drawn)
        if isinstance(constant, Tensor):
            drawn.copy_(constant)
        elif constant is not None:
            drawn.fill_(constant)
    return drawn
