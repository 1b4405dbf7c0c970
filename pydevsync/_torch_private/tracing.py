"""Private names that show torch's tracers and transforms, and steer torch.compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from pydevsync import _torch_private
from pydevsync._torch_private.stand_ins import Unallocated
from pydevsync._torch_private.table import always, uses

_Function = TypeVar("_Function", bound=Callable[..., object])

_NO_KERNELS = "Torch's operations take the place of our kernels."


@uses(
    "torch._C._are_functorch_transforms_active",
    "torch.autograd.forward_ad._current_level",
    fallback=always(True),
    effect=_NO_KERNELS,
)
def is_transforming() -> bool:
    """Return whether ``torch.func`` or forward-mode differentiation is at work."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


@uses(
    "torch._C._are_functorch_transforms_active",
    "torch.autograd.forward_ad._current_level",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._is_tracing",
    fallback=always(True),
    effect=_NO_KERNELS,
)
def is_traced() -> bool:
    """Return whether something follows torch's operations, and would miss a raw kernel."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


@uses(
    "torch._C._is_tracing",
    fallback=lambda: torch.jit.is_tracing(),  # type: ignore[attr-defined]
    effect="`torch.jit.is_tracing` answers.",
)
def is_jit_tracing() -> bool:
    """Return whether ``torch.jit.trace`` is at work."""
    return not torch.compiler.is_compiling() and torch._C._is_tracing()


@uses(
    "torch.compiler._is_exporting_flag",
    fallback=lambda: torch.compiler.is_exporting(),
    effect="`torch.compiler.is_exporting` answers, which torch 2.10 also says while it compiles.",
    only_if=lambda: torch.__version__ < "2.13",
)
def is_exporting() -> bool:
    """Return whether ``torch.export`` is at work."""
    return torch.compiler._is_exporting_flag


@uses(
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.PROXY",
    "torch._C._is_tracing",
    fallback=always(True),
    effect="The losses are computed by torch's operations.",
)
def is_recording_graph() -> bool:
    """Return whether operations go into a graph that may be differentiated without our code."""
    if torch.compiler.is_compiling():
        return _torch_private.is_exporting() and torch.is_grad_enabled()
    proxy_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return torch._C._is_tracing() or (proxy_mode is not None and torch.is_grad_enabled())


@uses(
    "torch._C._get_dispatch_mode",
    "torch._C._TorchDispatchModeKey.FAKE",
    fallback=lambda: torch.compiler.is_exporting(),
    effect="Only `torch.export` may name a device that is missing.",
)
def is_faking_devices() -> bool:
    """Return whether tensors are made without memory, so that any device may be named."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch.compiler.is_exporting()


def _is_named_like_stand_in(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


@uses(
    "torch._subclasses.fake_tensor.is_fake",
    fallback=_is_named_like_stand_in,
    effect="The name of the tensor's class decides.",
)
def is_fake(tensor: torch.Tensor) -> bool:
    """Return whether a tensor only stands for another during tracing."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


@uses(
    "torch._subclasses.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    fallback=_is_named_like_stand_in,
    effect="The name of the tensor's class decides.",
)
def stands_for_plain(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a tracer's stand-in for one of no subclass."""
    subclasses = torch._subclasses
    return isinstance(
        tensor, (subclasses.FakeTensor, subclasses.functional_tensor.FunctionalTensor, Unallocated)
    )


@uses(
    "torch._C._DisableFuncTorch",
    "torch.utils._python_dispatch._disable_current_modes",
    fallback=contextlib.nullcontext,
    effect="The program's modes also see our probes and messages.",
)
@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide work of our own, which is no part of the program, from modes and transforms."""
    with (
        _torch_private.without_function_modes(),
        torch._C._DisableFuncTorch(),
        torch.utils._python_dispatch._disable_current_modes(),
    ):
        yield


@uses(
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._DisableFuncTorch",
    "torch.utils._python_dispatch._disable_current_modes",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._functorch.maybe_get_bdim",
    "torch._C._functorch.get_unwrapped",
    fallback=lambda function, *args: function(*args),
    effect="Labels are checked in the open, which `vmap` refuses.",
)
def outside_transforms(function: Callable[..., None], tensor: torch.Tensor, *args: object) -> None:
    """Call a function on the values behind a tensor, unseen by ``torch.func`` and by tracers.

    Under vmap the values have their batch dimensions in front.
    """
    if not torch._C._are_functorch_transforms_active() and not torch._C._len_torch_dispatch_stack():
        function(tensor, *args)
        return
    functorch = torch._C._functorch
    with torch._C._DisableFuncTorch(), torch.utils._python_dispatch._disable_current_modes():
        dim_order = list(range(tensor.dim()))
        while functorch.is_functorch_wrapped_tensor(tensor):
            batch_dim = functorch.maybe_get_bdim(tensor)
            if batch_dim >= 0:
                # Unwrapping inserts the batch dimension, which moves the later ones up.
                shifted = [dim + 1 if dim >= batch_dim else dim for dim in dim_order]
                dim_order = [batch_dim, *shifted]
            tensor = functorch.get_unwrapped(tensor)
        if not _torch_private.is_fake(tensor):
            function(tensor.permute(dim_order), *args)


@uses(
    "torch._C._dynamo.eval_frame._FrameAction.SKIP",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    fallback=always(None),
    effect="After a graph break, `torch.compile` may compile our handlers too.",
)
def never_compile_alone(function: Callable[..., object]) -> None:
    """Let ``torch.compile`` trace through a function, but never start a graph with it.

    After a graph break, torch 2.10 would compile a mode's handler for one operator and then use
    that graph for others.
    """
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    # The first action is for the function's own frame, and the second for those that it calls.
    strategy = eval_frame._FrameExecStrategy(skip, skip)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


@uses(
    "torch._dynamo.assume_constant_result()._dynamo_marked_constant",
    fallback=lambda function: function,
    effect="`torch.compile` breaks its graph where a missing device is repaired.",
)
def constant_when_compiled(function: _Function) -> _Function:
    """Do as ``torch.compiler.assume_constant_result`` does, without its slow import.

    torch.compile calls the function once, while it traces, and puts the result in the graph.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
