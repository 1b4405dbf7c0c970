"""Private names of autograd's engine, nodes and hooks."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils import checkpoint

from pydevsync._torch_private.table import Feature, always, uses


@uses(
    "torch._C._autograd._top_saved_tensors_default_hooks",
    fallback=always(True),
    effect="Hooks are assumed, so the loss takes no short cut and replicas run in turn.",
)
def has_saved_tensor_hooks() -> bool:
    """Return whether tensors are saved through hooks, as in a checkpoint, with no version check."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@uses("torch.Tensor._backward_hooks", disables=Feature.INPLACE_LOSS)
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
        if any(each.unpack_hook is not None for each in saved_tensors):
            return True
    return False


@uses("torch._C._autograd._get_sequence_nr", disables=Feature.INPLACE_LOSS)
def next_sequence_number() -> int:
    """Return the number that this thread will give to its next autograd node."""
    return torch._C._autograd._get_sequence_nr()


@uses("torch._C._FunctionBase._sequence_nr", disables=Feature.INPLACE_LOSS)
def sequence_number(node: Node) -> int:
    """Return a node's number. Of the nodes that are ready, autograd runs the highest first."""
    return node._sequence_nr()


@uses("torch._C._FunctionBase._set_sequence_nr", disables=Feature.INPLACE_LOSS)
def set_sequence_number(node: Any, number: int) -> None:
    """Change a node's number, and so its turn in the backward pass."""
    node._set_sequence_nr(number)


@uses("torch._C._current_graph_task_id", disables=Feature.INPLACE_LOSS)
def backward_pass_id() -> int:
    """Return a number that is the same throughout one backward pass, and differs in the next."""
    return torch._C._current_graph_task_id()


@uses(
    "torch._C._autograd._get_current_graph_task_keep_graph",
    disables=(Feature.INPLACE_LOSS, Feature.DDP_LIFETIME),
)
def backward_retains_graph() -> bool:
    """Return whether the present backward pass keeps its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@uses("torch.autograd.Variable._execution_engine.queue_callback", disables=Feature.DDP_LIFETIME)
def keep_until_backward_ends(value: object) -> None:
    """Keep a value alive until the present backward pass has run all of its last callbacks."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: value)


@uses("torch.autograd.Variable._execution_engine.run_backward", disables=Feature.VIRTUAL_DEVICES)
def bare_backward(leaf: torch.Tensor) -> None:
    """Run a backward pass that leaves no Python state with the engine's threads."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((leaf,), (leaf.detach(),), False, False, (), True, True)


@uses(
    "torch._C._FunctionBase.apply",
    fallback=lambda function: function.apply,
    effect="`Function.apply` is called, which is slower.",
)
def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without its Python preamble, which only serves ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@uses(
    "torch.autograd._engine_run_backward",
    "torch.utils.checkpoint._CheckpointFrame",
    "torch.autograd.function.BackwardCFunction()._forward_cls",
    "torch.optim.Optimizer._group_tensors_by_device_and_dtype",
    disables=Feature.ALIGNMENT,
)
def autograd_hooks(
    carry: Callable[[Callable[..., Any]], Callable[..., Any]],
    on_node: Callable[[Any, type], None],
    group: Callable[..., Any],
) -> list[tuple[Any, str, Any]]:
    """Return the patches that reach backward passes, checkpoints and optimizers.

    Each is an owner, a name and a value.

    Args:
        carry: Wraps a backward pass, or the function that a checkpoint will run again.
        on_node: Gets the new node and the class at each call of a custom autograd function.
            Replacing ``apply`` would miss a name that was bound to it earlier.
        group: Gets an optimizer's function for grouping tensors, and its arguments.
    """
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    make_frame = checkpoint._CheckpointFrame.__init__
    grouping = functools.partial(group, torch.optim.Optimizer._group_tensors_by_device_and_dtype)

    def backward(*args: Any, **kwargs: Any) -> Any:
        return carry(run_backward)(*args, **kwargs)

    def start_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(self, carry(recompute), *args, **kwargs)

    def start_node(self: Any) -> None:
        on_node(self, self._forward_cls)

    return [
        (torch.autograd, "_engine_run_backward", backward),
        (checkpoint._CheckpointFrame, "__init__", start_frame),
        (torch.autograd.function.BackwardCFunction, "__init__", start_node),
        (torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(grouping)),
    ]


@uses("torch._C._FunctionBase._input_metadata", disables=Feature.ALIGNMENT)
def wrap_backward(node: Any, wrapper: Callable[..., Any]) -> None:
    """Make a custom function's node run ``wrapper(backward, the gradients' devices)``."""
    backward = type(node).apply
    node_reference = weakref.ref(node)

    def apply(*grad_outputs: Any) -> Any:
        node: Any = node_reference()
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        wanted = (producer._input_metadata[output].device for producer, output in edges)
        devices = [next(wanted) if needed else None for needed in node.needs_input_grad]
        return wrapper(functools.partial(backward, node, *grad_outputs), devices)

    node.apply = apply
