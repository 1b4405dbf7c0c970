"""Keeps torch's tracers out of code that they cannot follow."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable``, without its slow import in a program that never compiles."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def is_symbolic(input: object, target: object) -> bool:
    """Whether ``torch.fx.symbolic_trace`` has put stand-ins in place of a loss's operands."""
    return isinstance(input, Proxy) or isinstance(target, Proxy)


def record_call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Add the whole call to the graph that is being traced, as torch.fx does with torch's loss."""
    proxy = next(value for value in arguments.values() if isinstance(value, Proxy))
    return proxy.tracer.create_proxy("call_function", function, (), dict(arguments))
