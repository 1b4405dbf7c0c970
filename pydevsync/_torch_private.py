"""Every use of a private name of torch. The tests cover each on the oldest and newest torch."""

import contextlib
import functools
import importlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils import backend_registration, checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])

pack_padded_sequence = torch._VF._pack_padded_sequence


def is_transforming() -> bool:
    """Whether ``torch.func`` or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_traced() -> bool:
    """Whether something follows torch's operations, and would miss a raw kernel."""
    return (
        torch.compiler.is_compiling()
        or is_transforming()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


def is_recording_graph() -> bool:
    """Whether operations go into a graph that may be differentiated later, without our code."""
    if torch.compiler.is_compiling():
        return torch.compiler._is_exporting_flag and torch.is_grad_enabled()
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch._C._is_tracing() or (proxy_mode is not None and torch.is_grad_enabled())


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    """Tensor subclasses lose their ``__torch_function__`` too."""
    return torch._C.DisableTorchFunction()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For work of our own that is no part of the program."""
    with (
        without_function_modes(),
        torch._C._DisableFuncTorch(),
        torch.utils._python_dispatch._disable_current_modes(),
    ):
        yield


def has_saved_tensor_hooks() -> bool:
    """Whether tensors are saved through hooks, as in a checkpoint; then no version is checked."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether a tensor only stands for another during tracing."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def stands_for_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a tracer's stand-in for one of no subclass."""
    subclasses = torch._subclasses
    return isinstance(
        tensor, (subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor)
    )


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a view was taken from, or the tensor itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def tensor_use_count(tensor: torch.Tensor) -> int:
    """Count a tensor's Python object, its views, and the autograd nodes that saved it."""
    return tensor._use_count()  # type: ignore[attr-defined]


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """Count a storage's Python object, and the tensors that use it."""
    return torch._C._storage_Use_Count(storage._cdata)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks)


@functools.cache
def _saved_tensor_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_through_hooks(node: torch.autograd.graph.Node) -> bool:
    """Whether an autograd node holds a tensor whose version it will not check."""
    for name in _saved_tensor_names(type(node)):
        saved = getattr(node, name)
        for each in saved if isinstance(saved, tuple) else (saved,):
            if each.unpack_hook is not None:
                return True
    return False


def next_sequence_number() -> int:
    """Return the number that this thread will give to its next autograd node."""
    return torch._C._autograd._get_sequence_nr()


def sequence_number(node: torch.autograd.graph.Node) -> int:
    """Return a node's number. Of the nodes that are ready, autograd runs the highest first."""
    return node._sequence_nr()


def set_sequence_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def backward_pass_id() -> int:
    """Return a number that is the same throughout one backward pass, and differs in the next."""
    return torch._C._current_graph_task_id()


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def current_cuda_stream(index: int) -> int:
    """The raw handle, without the cost of making a ``torch.cuda.Stream``."""
    return torch._C._cuda_getCurrentRawStream(index)


def cpu_multiplies_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def custom_device_type() -> str | None:
    """The name of the process's out-of-tree back end, if it has one."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def register_device_type(name: str, module: types.ModuleType) -> None:
    backend_registration.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)


def bare_backward(leaf: torch.Tensor) -> None:
    """A backward pass that leaves no Python state with the engine's threads."""
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((leaf,), (leaf.detach(),), False, False, (), True, True)


def outside_transforms(function: Callable[..., None], tensor: torch.Tensor, *args: Any) -> None:
    """Call ``function`` on the values behind a tensor, unseen by ``torch.func`` and by tracers.

    Under vmap the values have their batch dimensions in front.
    """
    if not torch._C._are_functorch_transforms_active() and not torch._C._len_torch_dispatch_stack():
        return function(tensor, *args)
    functorch = torch._C._functorch
    with torch._C._DisableFuncTorch(), torch.utils._python_dispatch._disable_current_modes():
        order = list(range(tensor.dim()))
        while functorch.is_functorch_wrapped_tensor(tensor):
            if (batch_dim := functorch.maybe_get_bdim(tensor)) >= 0:
                order = [batch_dim, *(dim + (dim >= batch_dim) for dim in order)]
            tensor = functorch.get_unwrapped(tensor)
        if not is_fake(tensor):
            function(tensor.permute(order), *args)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The reduction that the two deprecated flags stand for, with torch's warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def version_of(tensor: torch.Tensor) -> int:
    """It changes with each write that autograd knows of. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor._indices(), tensor._values()


def written_arguments(func: Any) -> list[int | str]:
    """The positions and names that the schema of a ``torch.ops`` operator marks as written."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        func = getattr(func, func.overloads()[0])
    arguments = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    written = [
        (i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write
    ]
    return [key for keys in written for key in keys]


def function_modes() -> list[Any]:
    """Those of this thread, lowest first."""
    return torch.overrides._get_current_function_mode_stack()


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def with_lowest(mode: Any) -> list[Any]:
    """This thread's modes, with ``mode`` below all but that of ``set_default_device``."""
    modes = function_modes()
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    at = int(modes[:1] == [default])
    return [*modes[:at], mode, *modes[at:]]


def autograd_hooks(
    carry: Callable[[Callable[..., Any]], Callable[..., Any]],
    on_node: Callable[[Any, type], None],
    group: Callable[..., Any],
) -> list[tuple[Any, str, Any]]:
    """Replacements, each an owner, a name and a value, that call these three functions.

    Args:
        carry: Wraps a backward pass, or the function that a checkpoint will run again.
        on_node: Gets the new node and the class at each call of a custom autograd function.
            Replacing ``apply`` would miss a name that was bound to it earlier.
        group: Gets an optimizer's function for grouping tensors, and its arguments.
    """
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    frame, make_frame = checkpoint._CheckpointFrame, checkpoint._CheckpointFrame.__init__
    node, optimizer = torch.autograd.function.BackwardCFunction, torch.optim.Optimizer
    grouping = functools.partial(group, optimizer._group_tensors_by_device_and_dtype)

    def backward(*args: Any, **kwargs: Any) -> Any:
        return carry(run_backward)(*args, **kwargs)

    def start_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        make_frame(self, carry(recompute), *args, **kwargs)

    def start_node(self: Any) -> None:
        on_node(self, self._forward_cls)

    return [
        (torch.autograd, "_engine_run_backward", backward),
        (frame, "__init__", start_frame),
        (node, "__init__", start_node),
        (optimizer, "_group_tensors_by_device_and_dtype", staticmethod(grouping)),
    ]


def _gradient_devices(node: Any) -> list[torch.device | None]:
    """For each input of a custom function, where autograd wants its gradient, if it wants one."""
    wanted = (to._input_metadata[i].device for to, i in node.next_functions if to is not None)
    return [next(wanted) if needed else None for needed in node.needs_input_grad]


def wrap_backward(node: Any, wrapper: Callable[..., Any]) -> None:
    """A custom function's node will run ``wrapper(backward, the gradients' devices)``."""
    backward, alive = type(node).apply, weakref.ref(node)
    node.apply = lambda *upstream: wrapper(
        functools.partial(backward, alive(), *upstream), _gradient_devices(alive())
    )


def mark_replica(module: torch.nn.Module) -> None:
    vars(module)["_is_replica"] = True


def replicate_script_module(module: Any, copy: Callable[[Any], Any]) -> torch.nn.Module:
    """With ``copy`` of each child, parameter and buffer."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = copy(child)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        setattr(replica, name, copy(tensor))
    return replica


is_zero_tensor = torch.Tensor._is_zerotensor  # a gradient of zeros that has no memory


def is_batched_gradient(tensor: torch.Tensor) -> bool:
    """Whether it stands for several gradients, as in a vectorized Jacobian."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


is_wrapped_by_transform = torch._C._functorch.is_functorch_wrapped_tensor


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return ``function.apply`` without its Python preamble, which only serves ``torch.func``."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def mark_parameter(tensor: torch.Tensor) -> None:
    """Make ``isinstance(tensor, nn.Parameter)`` true."""
    vars(tensor)["_is_param"] = True


def never_compile_alone(function: Callable[..., Any]) -> None:
    """torch.compile may still trace through ``function``, but not start a graph with it.

    After a graph break, torch 2.10 would compile a mode's handler for one operator and then use
    that graph for others.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def decorate(context: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """As ``torch.no_grad()`` decorates, so a generator is inside the context at each step."""
    return torch.utils._contextlib.context_decorator(context, function)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def constant_when_compiled(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without its slow import.

    torch.compile calls the function once, while it traces, and puts the result in the graph.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_faking_devices() -> bool:
    """Whether tensors are made without memory, as for export, so that any device may be named."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch.compiler.is_exporting()


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and not is_wrapped_by_transform(tensor)


parse_to = torch._C._nn._parse_to  # it reads the arguments of Module.to


def default_device_mode() -> type:
    """Return the class of the mode behind ``set_default_device`` and ``with torch.device(...)``."""
    return importlib.import_module("torch.utils._device").DeviceContext


def legacy_tensor_types() -> set[Any]:
    """Return ``torch.FloatTensor``, ``torch.cuda.sparse.LongTensor`` and all their kind."""
    return torch._tensor_classes


def data_loader_hooks() -> tuple[tuple[type, str], tuple[type, str]]:
    """Return where a worker fetches a map-style batch, and where the loader's process gets it."""
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    return (fetcher, "fetch"), (iterator, "_next_data")


def fetch_batch(iterator: Any, indices: object) -> object:
    """Load one batch of a DataLoader's iterator in this process, as its workers would."""
    fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher(
        iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
    )
    return fetcher.fetch(indices)


def parameters_for_ddp(module: torch.nn.Module) -> list[torch.Tensor]:
    """Return a model's parameters, without those that it has told DDP to ignore."""
    ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    return [parameter for name, parameter in module.named_parameters() if name not in ignored]


# The method of DistributedDataParallel that refuses SyncBatchNorm on the CPU, and does no more.
SYNC_BATCH_NORM_CHECK = "_passing_sync_batchnorm_handle"
# The method of DistributedDataParallel that gets the module's output and prepares for backward.
DDP_AFTER_FORWARD = "_post_forward"


def ddp_output_tensors(output: object) -> list[torch.Tensor]:
    """Return the tensors that DDP finds in a module's output."""
    return list(torch.nn.parallel.distributed._find_tensors(output))


def ddp_parameters(wrapper: Any) -> list[torch.Tensor]:
    return wrapper._module_parameters


def needed_by_ddp_backward(wrapper: Any, node: torch.autograd.graph.Node) -> object:
    """Return what of a DDP wrapper must live for a backward pass through ``node`` to synchronize.

    That is its reducer, unless the node is DDP's own, which reads the wrapper. The wrapper leads
    to the module, and a module that keeps its output would close a cycle through the graph, where
    Python's collector cannot see. No module has an output of DDP's own node.
    """
    if node.name() == "_DDPSinkBackward":
        return wrapper
    return wrapper.reducer, wrapper.logger


def keep_until_backward_ends(value: object) -> None:
    """Keep ``value`` alive until the present backward pass has run all of its last callbacks."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: value)


def finished_work(results: list[torch.Tensor]) -> Any:
    """Return the ``Work`` of a collective that has ended with these results."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]


def flat_collective_names() -> tuple[str, str]:
    """Return the methods of a group behind all_gather_into_tensor and reduce_scatter_tensor."""
    if hasattr(torch.distributed.ProcessGroup, "all_gather_single"):
        return "all_gather_single", "reduce_scatter_single"
    return "_allgather_base", "_reduce_scatter_base"
