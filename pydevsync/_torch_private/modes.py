"""Private names of torch's function modes and dispatch modes."""

import contextlib
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from pydevsync import _torch_private
from pydevsync._torch_private.table import Feature, uses

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_ContextFactory = Callable[[], contextlib.AbstractContextManager[object]]

_FEATURES_WITH_MODES = (Feature.ALIGNMENT, Feature.DATA_PARALLEL, Feature.PIPELINE)


@uses(
    "torch._C.DisableTorchFunction",
    fallback=contextlib.nullcontext,
    effect="Function modes also see our inner operations, which is slower.",
)
def without_function_modes() -> contextlib.AbstractContextManager[None]:
    """Turn off function modes, and the ``__torch_function__`` of tensor subclasses too."""
    return torch._C.DisableTorchFunction()


@uses("torch._C.DisableTorchFunctionSubclass", disables=Feature.TRANSFORMERS)
def without_subclass_functions() -> contextlib.AbstractContextManager[None]:
    """Turn off the ``__torch_function__`` of tensor subclasses, and leave function modes on."""
    return torch._C.DisableTorchFunctionSubclass()


@uses("torch.overrides._get_current_function_mode_stack", disables=_FEATURES_WITH_MODES)
def function_modes() -> list[TorchFunctionMode]:
    """Return this thread's function modes, lowest first."""
    return torch.overrides._get_current_function_mode_stack()


@uses(
    "torch._C._len_torch_function_stack",
    "torch._C._pop_torch_function_stack",
    "torch._C._push_on_torch_function_stack",
    disables=_FEATURES_WITH_MODES,
)
def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    """Replace this thread's function modes."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@uses("torch._GLOBAL_DEVICE_CONTEXT", disables=(Feature.ALIGNMENT, Feature.PIPELINE))
def modes_with_lowest(mode: TorchFunctionMode) -> list[TorchFunctionMode]:
    """Return this thread's modes, with one more below all but that of ``set_default_device``."""
    modes = _torch_private.function_modes()
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    if modes and modes[0] is default:
        return [modes[0], mode, *modes[1:]]
    return [mode, *modes]


def _decorate_call(
    make_context: _ContextFactory, function: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def decorated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with make_context():
            return function(*args, **kwargs)

    return decorated


@uses(
    "torch.utils._contextlib.context_decorator",
    fallback=_decorate_call,
    effect="`@auto_align()` does not reach into a generator.",
)
def decorate(
    make_context: _ContextFactory, function: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    """Decorate as ``torch.no_grad()`` does, so a generator is inside the context at each step."""
    return torch.utils._contextlib.context_decorator(make_context, function)


@uses("torch.utils._python_dispatch.TorchDispatchMode", disables=(Feature.TRIAL, Feature.PLANNING))
def dispatching_to(handler: Callable[..., object]) -> contextlib.AbstractContextManager[object]:
    """Return a context in which every operator goes to ``handler(operator, args, kwargs)``."""

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self,
            func: object,
            types: object,
            args: tuple[object, ...] = (),
            kwargs: dict[str, object] | None = None,
        ) -> object:
            return handler(func, args, kwargs or {})

    return Mode()
