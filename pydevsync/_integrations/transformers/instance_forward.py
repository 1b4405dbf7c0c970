"""Reads and replaces a ``forward`` that is on a model's instance, and so hides that of its class.

A device map, mixed precision and a pipeline each put one there.
"""

from collections.abc import Callable

from torch import nn

from pydevsync._pipeline.enabling import PipelinedForward


def _attribute_name(model: nn.Module) -> str:
    """Return the attribute of the instance that holds the innermost forward that we can reach.

    accelerate's hook keeps one, and goes on calling it when the hook is replaced or removed.
    """
    return "_old_forward" if "_old_forward" in vars(model) else "forward"


def get_instance_forward(model: nn.Module) -> Callable[..., object] | None:
    """Return what runs for each micro-batch, if the model has a pipeline, or else for each call."""
    forward = vars(model).get(_attribute_name(model))
    return forward.inner if isinstance(forward, PipelinedForward) else forward


def set_instance_forward(model: nn.Module, forward: Callable[..., object]) -> None:
    """Replace the function that :func:`get_instance_forward` returns."""
    name = _attribute_name(model)
    current = vars(model).get(name)
    if isinstance(current, PipelinedForward):
        current.inner = forward
    else:
        vars(model)[name] = forward
