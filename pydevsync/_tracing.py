"""Keeps torch's tracers out of code that they cannot follow."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch.fx import Proxy

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


def compile_disabled(function: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """Return a function that ``torch.compile`` runs without tracing it. Call the result at once.

    Decorating with ``torch.compiler.disable`` would import Dynamo, which is slow, even in a program
    that never compiles.
    """
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def is_symbolic(input: object, target: object) -> bool:
    """Return whether ``torch.fx.symbolic_trace`` has put a proxy in place of a loss's operand."""
    return isinstance(input, Proxy) or isinstance(target, Proxy)


def record_call(function: Callable[..., object], arguments: Mapping[str, object]) -> Any:
    """Add the whole call to the graph that is being traced, as torch.fx does with torch's loss."""
    proxy = next(value for value in arguments.values() if isinstance(value, Proxy))
    return proxy.tracer.create_proxy("call_function", function, (), dict(arguments))
