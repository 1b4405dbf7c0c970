"""Private names of ``torch.nn``."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from pydevsync._torch_private.table import Feature, always, attribute_name, uses

_FEATURES_THAT_WALK_MODULES = (Feature.DATA_PARALLEL, Feature.PLANNING)

MODULE_PARAMETERS = attribute_name(
    "torch.nn.Module()._parameters",
    "Find a module's parameters.",
    disables=_FEATURES_THAT_WALK_MODULES,
)
MODULE_BUFFERS = attribute_name(
    "torch.nn.Module()._buffers", "Find a module's buffers.", disables=_FEATURES_THAT_WALK_MODULES
)
MODULE_CHILDREN = attribute_name(
    "torch.nn.Module()._modules", "Find a module's children.", disables=_FEATURES_THAT_WALK_MODULES
)
attribute_name(
    "torch.nn.Module._apply",
    "Override it in DataParallel, to free the replicas when the wrapper is moved.",
    effect="They are freed when the memory of the model's parameters is.",
)
attribute_name(
    "torch.nn.Module()._forward_hooks",
    "Tell a module's dicts of hooks, whose names all end as this one does, from other attributes.",
    effect="Replicas treat them as any other dict.",
)


@uses(
    "torch.nn.Module()._backward_hooks",
    "torch.nn.Module()._backward_pre_hooks",
    fallback=always(True),
    effect="Hooks are assumed, so a model's head is not fused with its loss.",
)
def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Return whether a module has hooks for its backward pass."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


@uses(
    "torch.nn.Module()._forward_hooks",
    fallback=always(True),
    effect="Hooks are assumed, so a compiled model's head is not fused with its loss.",
)
def has_output_hooks(module: torch.nn.Module) -> bool:
    """Return whether a module has hooks that see its output."""
    return bool(module._forward_hooks)


@uses(
    "torch.nn.Module()._forward_hooks",
    "torch.nn.Module()._forward_pre_hooks",
    fallback=always(0),
    effect="A pipeline does not try its model anew when a hook is added.",
)
def forward_hook_count(module: torch.nn.Module) -> int:
    """Return how many hooks a module has for its forward pass."""
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


@uses(
    "torch.nn.Module()._forward_pre_hooks",
    fallback=always(False),
    effect="A pipeline notices a composable checkpoint only when a micro-batch is inside it.",
)
def has_composable_checkpoint(module: torch.nn.Module) -> bool:
    """Return whether torch.distributed's composable ``checkpoint`` has hooked a module."""
    hooks = module._forward_pre_hooks.values()
    defining_modules = [getattr(hook, "__module__", None) for hook in hooks]
    return "torch.distributed._composable.checkpoint_activation" in defining_modules


@uses("torch.nn.Module()._is_replica", fallback=always(None), effect="Nothing reads the mark.")
def mark_replica(module: torch.nn.Module) -> None:
    """Mark a module as torch's own ``replicate`` does."""
    vars(module)["_is_replica"] = True


@uses(
    "torch.nn.Module()._is_replica",
    fallback=always(False),
    effect="Torch's DataParallel builds the logits of a fused head.",
)
def is_replica(module: torch.nn.Module) -> bool:
    """Return whether a module is a replica of DataParallel."""
    return vars(module).get("_is_replica", False)


@uses(
    "torch.nn.Parameter()._is_param",
    fallback=always(None),
    effect="A replica's weights are not instances of `nn.Parameter`, as in torch.",
)
def mark_parameters(tensors: Iterable[torch.Tensor]) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true."""
    for tensor in tensors:
        tensor._is_param = True


@uses(
    "torch.jit.ScriptModule._replicate_for_data_parallel",
    "torch.nn.Module()._modules",
    "torch.nn.Module()._parameters",
    "torch.nn.Module()._buffers",
    disables=Feature.SCRIPT_REPLICAS,
)
def replicate_script_module(module: Any, copy: Callable[[Any], Any]) -> torch.nn.Module:
    """Return a replica of a TorchScript module, with a copy of each child, parameter and buffer."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = copy(child)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        setattr(replica, name, copy(tensor))
    return replica


def _reduction_of_flags(size_average: bool | None, reduce: bool | None) -> str:
    if reduce is not None and not reduce:
        return "none"
    if size_average is not None and not size_average:
        return "sum"
    return "mean"


@uses(
    "torch.nn._reduction.legacy_get_string",
    fallback=_reduction_of_flags,
    effect="The flags work without torch's warning.",
)
def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """Return the reduction that a loss's two deprecated flags stand for, with torch's warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


@uses(
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    fallback=always(()),
    effect="What a hook for all modules collects in DataParallel's check is not taken back.",
)
def global_module_hooks() -> tuple[object, ...]:
    """Return the dicts of the forward hooks that are registered for all modules."""
    module = torch.nn.modules.module
    return module._global_forward_hooks, module._global_forward_pre_hooks
