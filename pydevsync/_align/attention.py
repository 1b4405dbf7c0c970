"""Keeps the fast paths of torch's attention modules, which any function mode would turn off.

Only those paths take nested tensors, and their outputs differ at padding. Each ``forward`` asks
``torch.overrides.has_torch_function`` first. So it runs with a proxy of ``torch`` whose answer
leaves our mode out, and the mode stays on for hooks, subclasses and all else that it calls.
"""

import types
from collections.abc import Callable, Sequence

import torch
from torch import nn

from pydevsync._align.calls import is_mixed
from pydevsync._align.mode import suspended
from pydevsync._patches import Patch


class _OverridesProxy:
    """``torch.overrides``, except that ``has_torch_function`` does not see our mode."""

    def __getattr__(self, name: str) -> object:
        return getattr(torch.overrides, name)

    def has_torch_function(self, operands: Sequence[object]) -> bool:
        with suspended():
            return torch.overrides.has_torch_function(operands)


class _TorchProxy:
    """``torch``, except for its ``overrides``."""

    overrides = _OverridesProxy()

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)


def _is_torchs_own(forward: Callable[..., object]) -> bool:
    """Return whether this is torch's own ``forward``, and not another library's patch of it."""
    is_function = isinstance(forward, types.FunctionType)
    return is_function and "has_torch_function" in forward.__code__.co_names


def _copy_with_torch_proxy(function: Callable[..., object]) -> Callable[..., object]:
    """Return a copy of a function in which the global name ``torch`` means the proxy."""
    copy = types.FunctionType(
        function.__code__,
        {**function.__globals__, "torch": _TorchProxy()},
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _forward_with_fast_path(
    forward: Callable[..., object], module: nn.Module, /, *args: object, **kwargs: object
) -> object:
    """Run an attention module with our mode hidden, unless its operands must be aligned."""
    if module.training or torch.compiler.is_compiling() or not _is_torchs_own(forward):
        return forward(module, *args, **kwargs)
    with suspended():
        needs_alignment = is_mixed([*args, *kwargs.values(), *module.parameters()])
    if needs_alignment:
        return forward(module, *args, **kwargs)
    return _copy_with_torch_proxy(forward)(module, *args, **kwargs)


PATCHES = tuple(
    Patch(
        owner=f"torch.nn:{class_name}",
        name="forward",
        reason="Any function mode turns off the fast path, which alone takes nested tensors.",
        feature="the fast paths of attention under alignment",
        value=_forward_with_fast_path,
    )
    for class_name in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder")
)
