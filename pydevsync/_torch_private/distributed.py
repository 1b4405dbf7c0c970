"""Private names of DistributedDataParallel and of process groups."""

import datetime
import functools
from typing import Any

import torch

from pydevsync._torch_private.table import Feature, always, uses

_DDP = "torch.nn.parallel.DistributedDataParallel"
_DDP_SINK_NODE = "_DDPSinkBackward"  # the node that DDP puts on its outputs
_DEFAULT_TIMEOUT = datetime.timedelta(minutes=30)


@uses(
    f"{_DDP}()._ddp_params_and_buffers_to_ignore",
    fallback=lambda module: list(module.parameters()),
    effect="No parameter is ignored.",
)
def parameters_for_ddp(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return a model's parameters, without those that it has told DDP to ignore."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return [parameter for name, parameter in module.named_parameters() if name not in ignored]


@uses("torch.nn.parallel.distributed._find_tensors", disables=Feature.DDP_LIFETIME)
def ddp_output_tensors(output: object) -> list[torch.Tensor]:
    """Return the tensors that DDP finds in a module's output."""
    return list(torch.nn.parallel.distributed._find_tensors(output))


@uses(
    f"{_DDP}()._module_parameters",
    fallback=lambda wrapper: list(wrapper.parameters()),
    effect="All of the model's parameters count.",
)
def ddp_parameters(wrapper: Any) -> list[torch.Tensor]:
    """Return the parameters that a DDP wrapper synchronizes."""
    return wrapper._module_parameters


@uses("torch.nn.parallel.distributed._DDPSink", disables=Feature.DDP_LIFETIME)
def needed_by_ddp_backward(wrapper: Any, node: torch.autograd.graph.Node) -> object:
    """Return what of a DDP wrapper must live for a backward pass through a node to synchronize.

    That is its reducer, unless the node is DDP's own, which reads the wrapper. The wrapper leads
    to the module, and a module that keeps its output would close a cycle through the graph, where
    Python's collector cannot see. No module has an output of DDP's own node.
    """
    if node.name() == _DDP_SINK_NODE:
        return wrapper
    return wrapper.reducer, wrapper.logger


@uses(
    "torch.nn.parallel.distributed._DDPSink",
    fallback=always(False),
    effect="A loss of the logits that DDP returns builds them.",
)
def is_ddp_pass_through(node: Any) -> bool:
    """Return whether a node is the one that DDP puts on its outputs, and has nothing to do."""
    if node is None or node.name() != _DDP_SINK_NODE:
        return False
    wrapper = node.ddp_weakref()
    return wrapper is not None and not wrapper.static_graph


@uses(
    "torch.distributed.fsdp.fully_shard()._is_fsdp_managed_module",
    fallback=always(False),
    effect="A head that FSDP has sharded cannot be fused.",
    only_if=torch.distributed.is_available,
)
def is_sharded_by_fsdp(module: torch.nn.Module) -> bool:
    """Return whether FSDP manages the weights of a module."""
    return vars(module).get("_is_fsdp_managed_module", False)


def _is_from_fsdp(value: object) -> bool:
    return getattr(value, "__module__", "").startswith("torch.distributed.fsdp")


def is_fsdp_unit(module: torch.nn.Module) -> bool:
    """Return whether FSDP gathers and frees weights around the calls of this very module."""
    return any(map(_is_from_fsdp, type(module).__mro__))


def is_fsdp_hook(hook: object) -> bool:
    """Return whether a hook on a tensor is the one by which FSDP learns that backward has begun."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return _is_from_fsdp(function)


@uses(
    "torch._C._distributed_c10d._create_work_from_future",
    disables=Feature.NCCL_RULES,
    only_if=torch.distributed.is_available,
)
def finished_work(results: list[torch.Tensor]) -> Any:
    """Return the ``Work`` of a collective that has ended with these results."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


@uses(
    "torch.distributed.ProcessGroup._allgather_base",
    "torch.distributed.ProcessGroup._reduce_scatter_base",
    fallback=lambda: ("all_gather_single", "reduce_scatter_single"),
    effect="Their public successors are used.",
    only_if=torch.distributed.is_available,
)
def flat_collective_names() -> tuple[str, str]:
    """Return the methods of a group behind all_gather_into_tensor and reduce_scatter_tensor."""
    if hasattr(torch.distributed.ProcessGroup, "all_gather_single"):
        return "all_gather_single", "reduce_scatter_single"
    return "_allgather_base", "_reduce_scatter_base"


@uses(
    "torch.distributed.ProcessGroup._get_backend",
    "torch._C._distributed_c10d.Backend.Options._timeout",
    fallback=always(_DEFAULT_TIMEOUT),
    effect="Ranks wait 30 minutes for each other.",
    only_if=torch.distributed.is_available,
)
def group_timeout(group: Any, device: torch.device) -> datetime.timedelta:
    """Return how long a process group waits for a rank in a collective on this device."""
    try:
        return group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):  # a back end need not have options
        return _DEFAULT_TIMEOUT
