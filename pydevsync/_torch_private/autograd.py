"""Private names of autograd's engine, nodes and hooks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node

from pydevsync._torch_private.table import Feature, always, attribute_name, uses

_HOOKS_ARE_ASSUMED = "Hooks are assumed, so the loss takes no short cut and replicas run in turn."


@uses(
    "torch._C._autograd._top_saved_tensors_default_hooks",
    fallback=always(True),
    effect=_HOOKS_ARE_ASSUMED,
)
def has_saved_tensor_hooks() -> bool:
    """Return whether tensors are saved through hooks, as in a checkpoint, with no version check."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@uses(
    "torch._C._autograd._top_saved_tensors_default_hooks",
    fallback=always(None),
    effect=_HOOKS_ARE_ASSUMED,
)
def pack_hook() -> Callable[..., object] | None:
    """Return the function through which tensors are saved at present, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return None
    pack, _unpack = hooks
    return pack


def is_checkpoint_hook(hook: Callable[..., object] | None) -> bool:
    """Return whether a pack hook is that of a non-reentrant checkpoint."""
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


@uses(
    "torch._C._is_fwd_grad_enabled",
    fallback=lambda: not torch.is_grad_enabled(),
    effect="A `no_grad` block around SyncBatchNorm is taken for a reentrant checkpoint.",
)
def is_in_function_forward() -> bool:
    """Return whether the ``forward`` of a custom autograd function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# The same question, for a caller that cannot do with a guess.
@uses("torch._C._is_fwd_grad_enabled", disables=Feature.PIPELINE)
def is_inside_autograd_function() -> bool:
    """Return whether the ``forward`` of a custom function runs, as in a reentrant checkpoint."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@uses("torch.Tensor._backward_hooks", disables=(Feature.INPLACE_LOSS, Feature.OUTPUT_GRADIENTS))
def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Return whether ``register_hook`` was called on a tensor."""
    return bool(tensor._backward_hooks)


@functools.cache
def _saved_tensor_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


@uses(
    "torch._C._functions.MulBackward0._raw_saved_self",
    "torch._C._autograd.SavedTensor.unpack_hook",
    disables=Feature.INPLACE_LOSS,
)
def saved_through_hooks(node: Node) -> bool:
    """Return whether an autograd node holds a tensor whose version it will not check."""
    for name in _saved_tensor_names(type(node)):
        saved = getattr(node, name)
        saved_tensors = saved if isinstance(saved, tuple) else (saved,)
        if any(tensor.unpack_hook is not None for tensor in saved_tensors):
            return True
    return False


@uses("torch._C._autograd._get_sequence_nr", disables=(Feature.INPLACE_LOSS, Feature.PIPELINE))
def next_sequence_number() -> int:
    """Return the number that this thread will give to its next autograd node."""
    return torch._C._autograd._get_sequence_nr()


@uses("torch._C._FunctionBase._sequence_nr", disables=Feature.INPLACE_LOSS)
def sequence_number(node: Node) -> int:
    """Return a node's number. Of the nodes that are ready, autograd runs the highest first."""
    return node._sequence_nr()


@uses("torch._C._FunctionBase._set_sequence_nr", disables=(Feature.INPLACE_LOSS, Feature.PIPELINE))
def set_sequence_number(node: Any, number: int) -> None:
    """Change a node's number, and so its turn in the backward pass."""
    node._set_sequence_nr(number)


@uses(
    "torch._C._current_graph_task_id",
    disables=(Feature.INPLACE_LOSS, Feature.OUTPUT_GRADIENTS, Feature.PIPELINE),
)
def backward_pass_id() -> int:
    """Return a number that is the same throughout one backward pass, and differs in the next."""
    return torch._C._current_graph_task_id()


@uses("torch._C._will_engine_execute_node", disables=Feature.OUTPUT_GRADIENTS)
def will_execute_node(node: Node) -> bool:
    """Return whether the present backward pass will run a node, or take its gradient."""
    return torch._C._will_engine_execute_node(node)


@uses(
    "torch._C._autograd._get_current_graph_task_keep_graph",
    disables=(Feature.INPLACE_LOSS, Feature.DDP_LIFETIME),
)
def backward_retains_graph() -> bool:
    """Return whether the present backward pass keeps its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@uses(
    "torch.autograd.Variable._execution_engine.queue_callback",
    disables=(Feature.DDP_LIFETIME, Feature.OUTPUT_GRADIENTS),
)
def keep_until_backward_ends(value: object) -> None:
    """Keep a value alive until the present backward pass has run all of its last callbacks."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: value)


@uses("torch.autograd.Variable._execution_engine.run_backward", disables=Feature.VIRTUAL_DEVICES)
def bare_backward(leaf: torch.Tensor) -> None:
    """Run a backward pass that leaves no Python state with the engine's threads."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward(
        tensors=(leaf,),
        grad_tensors=(leaf.detach(),),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


@uses(
    "torch._C._FunctionBase.apply",
    fallback=lambda function: function.apply,
    effect="`Function.apply` is called, which is slower.",
)
def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without its Python preamble, which only serves ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@uses("torch.autograd.function.BackwardCFunction()._forward_cls", disables=Feature.ALIGNMENT)
def function_of_node(node: Any) -> type:
    """Return the custom autograd function that a node belongs to."""
    return node._forward_cls


@uses(
    "torch.optim.Adam()._step_supports_amp_scaling",
    fallback=always(True),
    effect="GradScaler's flags are merged for every optimizer.",
)
def skips_overflow(optimizer: object) -> bool:
    """Return whether GradScaler leaves it to an optimizer to skip a step that has overflowed."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@uses("torch._C._FunctionBase._input_metadata", disables=Feature.ALIGNMENT)
def wrap_backward(node: Any, wrapper: Callable[..., object]) -> None:
    """Make a custom function's node run ``wrapper(backward, the gradients' devices)``.

    ``backward`` takes no arguments. The device is None for an input that needs no gradient.
    """
    backward = type(node).apply
    # The node holds ``apply``, so a strong reference would keep its graph alive.
    node_reference = weakref.ref(node)

    def apply(*grad_outputs: object) -> object:
        node: Any = node_reference()
        # Each input that needs a gradient has one of these, in order.
        edge_devices = (
            producer._input_metadata[output_index].device
            for producer, output_index in node.next_functions
            if producer is not None
        )
        devices = [next(edge_devices) if needed else None for needed in node.needs_input_grad]
        return wrapper(functools.partial(backward, node, *grad_outputs), devices)

    node.apply = apply


for _target in (
    "autograd._engine_run_backward",
    "utils.checkpoint._CheckpointFrame",
    "optim.Optimizer._group_tensors_by_device_and_dtype",
    "amp.GradScaler._unscale_grads_",
    "utils._device.DeviceContext",
    "utils.data.dataloader._MultiProcessingDataLoaderIter._next_data",
    "nn.parallel.DistributedDataParallel._post_forward",
    "nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle",
):
    attribute_name(
        f"torch.{_target}",
        "Patch it, for the reason that the [table of patches](patches.md) gives.",
        effect="That patch's feature is disabled.",
    )
