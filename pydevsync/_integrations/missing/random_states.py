"""Repairs generators for missing devices, and random states that were sent to an accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydevsync._align.missing import devices, log
from pydevsync._integrations.missing.handlers import without_cuda
from pydevsync._patches import Handler, Patch, replaced, wrapped_in_place, wrapped_native_method

_TorchGenerator: Any = type(torch.default_generator)


class _PassesForGenerator(type(_TorchGenerator)):  # type: ignore[misc]
    """A metaclass under which ours equals torch's class, and has all its instances."""

    def __instancecheck__(cls, instance: object) -> bool:
        if cls is Generator:
            return isinstance(instance, _TorchGenerator)
        return super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if cls is Generator:
            return issubclass(subclass, _TorchGenerator)
        return super().__subclasscheck__(subclass)

    def __eq__(cls, other: object) -> bool:
        return other is cls or (cls is Generator and other is _TorchGenerator)

    def __hash__(cls) -> int:
        return hash(_TorchGenerator)


class Generator(_TorchGenerator, metaclass=_PassesForGenerator):  # type: ignore[misc]
    """The replacement for ``torch.Generator``, whose constructor no function mode sees.

    The generators that it makes are of torch's own class.
    """

    __module__ = "torch"

    def __new__(cls, device: object = "cpu") -> "Generator":
        # A program's own subclass still gets instances of its own.
        instance_class = _TorchGenerator if cls is Generator else cls
        return _TorchGenerator.__new__(instance_class, devices.replace_if_missing(device))


def _set_state(
    set_state: Callable[[object, object], object], generator: object, state: object
) -> object:
    """Set a generator's state, from a copy on the CPU if it is on an accelerator.

    ``torch.set_rng_state`` and ``torch.cuda.set_rng_state`` end here too.
    """
    if isinstance(state, Tensor) and not (state.is_cpu or state.is_meta):
        log.announce("a random state must be on the CPU; using a copy there")
        state = state.cpu()
    return set_state(generator, state)


def _get_cpu_state(device: object = None) -> Tensor:
    return torch.get_rng_state()


def _set_cuda_state(
    set_rng_state: Callable[..., None], new_state: Tensor, device: object = "cuda"
) -> None:
    """Restore what ``torch.cuda.get_rng_state`` gave, so that a recomputed dropout is the same.

    A real GPU's state is a few bytes that mean nothing to the CPU. torch keeps it until CUDA
    starts, and here that is never.
    """
    is_cpu_state = new_state.shape == torch.get_rng_state().shape
    if is_cpu_state and devices.cuda_is_missing():
        devices.announce_cpu()
        torch.set_rng_state(new_state)
    elif torch.cuda.is_initialized():
        set_rng_state(new_state, devices.replace_if_missing(device, index_type="cuda"))
    else:
        set_rng_state(new_state, device)


_CUDA_HANDLERS: dict[str, Handler] = {
    "get_rng_state": without_cuda(_get_cpu_state),
    "set_rng_state": _set_cuda_state,
    "initial_seed": without_cuda(torch.initial_seed),
}
PATCHES = (
    Patch(
        owner="torch",
        name="Generator",
        reason="A generator for a missing device is made on the one that replaces it.",
        feature="generators for missing devices",
        value=Generator,
        method=replaced,
    ),
    Patch(
        owner="torch._C:Generator",
        name="set_state",
        reason="A random state that is on an accelerator is copied to the CPU.",
        feature="random states on an accelerator",
        value=_set_state,
        method=wrapped_native_method,
    ),
    *(
        Patch(
            owner="torch.cuda",
            name=name,
            reason="The CPU's generator stands in for that of a missing GPU.",
            feature="the random state of a missing GPU",
            value=handler,
            method=wrapped_in_place,
        )
        for name, handler in _CUDA_HANDLERS.items()
    ),
)
