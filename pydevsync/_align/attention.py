"""Keeps the fast paths of torch's attention modules, which any function mode would turn off.

Only those paths take nested tensors, and their outputs differ at padding. Each ``forward`` asks
``torch.overrides.has_torch_function`` first. So it runs with a ``torch`` whose answer leaves our
mode out, and the mode stays on for hooks, subclasses and all else that it calls.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pydevsync._align.calls import is_mixed
from pydevsync._align.mode import suspended
from pydevsync._patches import Patch


class _Overrides:
    def __getattr__(self, name: str) -> Any:
        return getattr(torch.overrides, name)

    def has_torch_function(self, operands: Sequence[object]) -> bool:
        with suspended():
            return torch.overrides.has_torch_function(operands)


class _Torch:
    overrides = _Overrides()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _asks_about_modes(forward: Callable[..., Any]) -> bool:
    """Return whether this is torch's own ``forward``, and not another library's patch of it."""
    is_function = isinstance(forward, types.FunctionType)
    return is_function and "has_torch_function" in forward.__code__.co_names


def _forward(forward: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if module.training or torch.compiler.is_compiling() or not _asks_about_modes(forward):
        return forward(module, *args, **kwargs)
    with suspended():
        needs_alignment = is_mixed([*args, *kwargs.values(), *module.parameters()])
    if needs_alignment:
        return forward(module, *args, **kwargs)
    names = {**forward.__globals__, "torch": _Torch()}
    copy = types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy(module, *args, **kwargs)


PATCHES = tuple(
    Patch(
        owner=f"torch.nn:{name}",
        name="forward",
        reason="Any function mode turns off the fast path, which alone takes nested tensors.",
        feature="the fast paths of attention under alignment",
        value=_forward,
    )
    for name in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder")
)
