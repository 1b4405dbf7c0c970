"""Every use of a private name of torch. The tests cover each on the oldest and newest torch."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import backend_registration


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
