"""``enable_pipeline`` and ``disable_pipeline``, and the wrapper that stands before ``forward``."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from pydevsync import _torch_private
from pydevsync._errors import describe
from pydevsync._pipeline import accelerate_hooks, stages
from pydevsync._pipeline.copy_mode import in_pipelined_call
from pydevsync._pipeline.options import Options
from pydevsync._pipeline.pipeline import Pipeline

Model = TypeVar("Model", bound=nn.Module)

# The attribute by which a module's pipeline is found, however much has wrapped it since.
_PIPELINE_ATTRIBUTE = "_pydevsync_pipeline"


class PipelinedForward:
    """Stands in front of one module's ``forward``, on the instance.

    The pickle of a whole model holds this class by its path, with the three attributes of
    ``__getstate__``.

    Attributes:
        inner: The ``forward`` that the instance had, or None for that of its class.
        options: None once the pipeline is disabled.
    """

    # functools.wraps would copy a __dict__ into each wrapper of this.
    __slots__ = ("_pipeline", "inner", "module", "options")

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.module = module
        self.inner: Callable[..., object] | None = vars(module).get("forward")
        self.options: Options | None = options
        self._pipeline = Pipeline()

    def __getstate__(self) -> dict[str, object]:
        return {"module": self.module, "inner": self.inner, "options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module = state["module"]
        self.inner = state["inner"]
        self.options = state["options"]
        self._pipeline = Pipeline()

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The ``forward`` behind this one. ``inspect`` finds its signature here, for Trainer."""
        if self.inner is not None:
            return self.inner
        return type(self.module).forward.__get__(self.module)

    @property
    def __name__(self) -> str:
        return "forward"

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling():
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            # torch 2.10 cannot compile the binding of a method.
            return type(self.module).forward(self.module, *args, **kwargs)
        inner = self.__wrapped__
        if self.options is None or in_pipelined_call.get():
            return inner(*args, **kwargs)
        token = in_pipelined_call.set(True)
        try:
            return self._pipeline.call(self.module, inner, self.options, args, kwargs)
        finally:
            in_pipelined_call.reset(token)


def pipeline_of(module: nn.Module) -> PipelinedForward | None:
    """Return the wrapper that ``enable_pipeline`` has given to this very module, if any."""
    return vars(module).get(_PIPELINE_ATTRIBUTE)


def _only_wraps_dispatched_model(module: nn.Module) -> bool:
    """Return whether all its weights are those of a model inside that accelerate has dispatched.

    PEFT's wrappers are such. The inner model gets the pipeline then, so that its outputs are merged
    before accelerate's hook returns them to the first device.
    """
    parameter_count = len(list(module.parameters()))
    for inner in module.modules():
        is_dispatched = inner is not module and accelerate_hooks.output_hook_of(inner) is not None
        if is_dispatched and len(list(inner.parameters())) == parameter_count:
            return True
    return False


def _multi_device_submodules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the inner modules that span several accelerators, since callers may skip the outer."""
    for child in module.children():
        if len(stages.accelerators_of(child)) > 1:
            has_forward = type(child).forward is not nn.Module.forward
            if has_forward and not _only_wraps_dispatched_model(child):
                yield child
            yield from _multi_device_submodules(child)


def _attach(module: nn.Module, options: Options) -> None:
    """Put a wrapper before a module's ``forward``, unless it has one or is scripted."""
    if pipeline_of(module) is None and not isinstance(module, torch.jit.ScriptModule):
        forward = PipelinedForward(module, options)
        vars(module)["forward"] = forward
        vars(module)[_PIPELINE_ATTRIBUTE] = forward


def _check_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is {describe(model)}, but must be an nn.Module.")


def enable_pipeline(
    model: Model,
    *,
    micro_batches: int | None = None,
    dim: int = 0,
    scalars: str | Callable[..., Any] | None = None,
    in_dims: Any = None,
    out_dims: Any = None,
    check: bool = True,
) -> Model:
    """Cut each call of a split model into micro-batches that keep all its devices busy.

    The model is changed in place and returned. Its parts may be placed by a device map or by hand.
    Outputs and gradients stay the same, apart from dropout's masks and rounding. A call whose
    result would differ runs uncut, with a warning. A second call of this replaces the first.

    Args:
        micro_batches: The count of micro-batches. By default it is four for each device, or fewer
            if that would leave less than 256 tokens in each.
        dim: The dimension of the batch.
        scalars: How a value such as a loss is merged: ``"mean"``, ``"sum"``, ``"stack"``, or a
            function of a micro-batch's arguments that returns its weight. By default it is found.
        in_dims: The batch dimension of each argument, as for :class:`DataParallel`.
        out_dims: The batch dimension of each output, likewise.
        check: Try the first call of each layout against the uncut model. With False every call is
            cut by its shapes, even if its result then differs.

    Raises:
        TypeError, ValueError: An argument is wrong. The model has not changed.
    """
    _check_module("enable_pipeline", model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("enable_pipeline: the copies of a TorchScript module cannot be seen.")
    options = Options(
        micro_batches=micro_batches,
        dim=dim,
        scalars=scalars,
        in_dims=in_dims,
        out_dims=out_dims,
        check=bool(check),
    )
    if not _torch_private.supports(_torch_private.Feature.PIPELINE):
        return model
    disable_pipeline(model)
    inner_options = options.for_inner_modules()
    # Options that name the model's arguments or outputs can only be followed by the model itself.
    if options != inner_options or not _only_wraps_dispatched_model(model):
        _attach(model, options)
    for module in _multi_device_submodules(model):
        _attach(module, inner_options)
    return model


def disable_pipeline(model: Model) -> Model:
    """Undo :func:`enable_pipeline`, if it was applied, and return the model."""
    _check_module("disable_pipeline", model)
    for module in model.modules():
        forward = pipeline_of(module)
        if forward is None:
            continue
        forward.options = None
        del vars(module)[_PIPELINE_ATTRIBUTE]
        is_outermost = vars(module).get("forward") is forward
        if not is_outermost:
            continue  # something has wrapped it since, so it stays and passes every call on
        if forward.inner is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = forward.inner
    return model
