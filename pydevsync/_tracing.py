"""Keeps torch.compile out of code that it cannot follow."""

from collections.abc import Callable
from typing import Any

import torch


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.disable``, without its slow import in a program that never compiles."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
