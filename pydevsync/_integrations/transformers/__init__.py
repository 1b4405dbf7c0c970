"""``patch_transformers``. It imports nothing from transformers.

A patched model gets a subclass of its own class. Unlike a ``forward`` on the instance, that also
serves the replicas of torch's DataParallel, and unlike hooks it serves PEFT, which calls
``forward`` directly.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch import compiler, nn

from pydevsync import _torch_private
from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.forward import Settings, run_forward
from pydevsync._integrations.transformers.interception import intercepting
from pydevsync._integrations.transformers.models import (
    forwards_of,
    give_origin,
    head_layers,
    labels_at,
    models_in,
    remove_origin,
    takes_a_loss,
)
from pydevsync._loss.linear import check_skip_ignored
from pydevsync._loss.validation import can_be_head_weight
from pydevsync._pipeline.enabling import PipelinedForward

Model = TypeVar("Model", bound=nn.Module)

# These use their float32 copy of the logits for nothing but the cross-entropy.
_STOCK_LOSSES = {"ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification"}


def _find(model: nn.Module, caller: str) -> list[Any]:
    if isinstance(model, nn.Module) and (found := models_in(model)):
        return found
    raise TypeError(
        f"{caller}: a {type(model).__name__} is not a transformers model, and holds none."
    )


def _check_head(model: Any) -> None:
    """Raise if a model has no head that could ever be fused."""
    layers = head_layers(model)
    # FSDP makes the weights whole for each call.
    whole = [layer for layer in layers if not _torch_private.is_sharded_by_fsdp(layer)]
    if not layers:
        reason = f"get_output_embeddings() of {type(model).__name__} is no linear layer"
    elif not all(can_be_head_weight(layer.weight) for layer in whole):
        reason = "its weight is quantized or distributed"
    else:
        return
    raise RuntimeError(
        f"patch_transformers: the head cannot be fused, because {reason}. Use "
        "patch_transformers(model) without fuse_head."
    )


def _forward(model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    settings = getattr(type(model), "_pydevsync_settings", None)
    if settings is None:
        return inner(*args, **kwargs)
    return run_forward(model, settings, inner, *args, **kwargs)


def _stock_loss(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with intercepting() as interception:
        interception.in_stock_loss = True
        try:
            return function(*args, **kwargs)
        finally:
            interception.in_stock_loss = False


def _unpickle(base: type, fuse_head: bool, skip_ignored: bool | None = None) -> Any:
    model: Any = object.__new__(_patched_class(base, fuse_head, skip_ignored))
    give_origin(model)
    return model


def _is_stock_forward(value: object, model: nn.Module) -> bool:
    is_bound = inspect.ismethod(value) and value.__self__ is model
    return is_bound and value.__func__ in forwards_of(type(model))  # type: ignore[attr-defined]


@functools.cache
def _patched_class(base: Any, fuse_head: bool, skip_ignored: bool | None) -> type:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, functools.partial(base.forward, self), *args, **kwargs)

    get_loss_function = base.loss_function.fget

    def loss_function(self: Any) -> Any:
        function = get_loss_function(self)
        stock = getattr(function, "__module__", "") == "transformers.loss.loss_utils"
        if not stock or function.__name__ not in _STOCK_LOSSES:
            return function
        ours = functools.partial(_stock_loss, function)
        return ours if compiler.is_compiling() else functools.update_wrapper(ours, function)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "forward" and trainers.is_trls_forward(value):
            trainers.announce_trl(self)
        elif name == "forward" and _is_stock_forward(value, self):
            # accelerate unwraps a model this far, which would be past the patch.
            value = types.MethodType(forward, self)
        base.__setattr__(self, name, value)

    position = labels_at(base)
    assert position is not None
    members = {
        # transformers knows a class by its name, and finds its source through its module.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": lambda self, _: (
            _unpickle,
            (base, fuse_head, skip_ignored),
            self.__getstate__(),
        ),
        "forward": forward,
        "loss_function": base.loss_function.getter(loss_function),
        "__setattr__": set_attribute,
        "_pydevsync_settings": Settings(position, fuse_head, skip_ignored),
    }
    return type(base.__name__, (base,), members)


def _unpatched_class(model: Any) -> Any:
    return type(model).__base__ if "_pydevsync_settings" in vars(type(model)) else type(model)


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _forward_slot(model: nn.Module) -> str:
    """Return the attribute of the instance that holds the innermost forward that we can reach.

    accelerate's hook keeps one, and goes on calling it when the hook is replaced or removed.
    """
    return "_old_forward" if "_old_forward" in vars(model) else "forward"


def _instance_forward(model: nn.Module) -> Any:
    """Return what runs for each micro-batch, if the model has a pipeline, or else for each call."""
    forward = vars(model).get(_forward_slot(model))
    return forward.inner if isinstance(forward, PipelinedForward) else forward


def _set_instance_forward(model: nn.Module, forward: Callable[..., Any]) -> None:
    slot = _forward_slot(model)
    if isinstance(present := vars(model).get(slot), PipelinedForward):
        present.inner = forward
    else:
        vars(model)[slot] = forward


def patch_transformers(
    model: Model, *, fuse_head: bool = False, skip_ignored: bool | None = None
) -> Model:
    """Make a transformers model take its loss with our kernels, and return it.

    The model may be split by a device map, and wrapped by PEFT or DataParallel. A second call
    replaces the first. Its weights, configuration and checkpoints do not change.

    Args:
        fuse_head: Take the loss with :func:`linear_cross_entropy`, which needs no logits. A
            training step with labels then returns none. An evaluation with labels, and a training
            step without them, return logits that are built only when they are read. If the model
            uses its logits in a way that cannot be fused, they are built, with one warning.
        skip_ignored: Leave ignored tokens out of a fused head's products. It is the default for
            labels on the CPU. With True, labels on an accelerator are counted before the model's
            body runs, so the host waits only for the work that was queued before the step.

    Raises:
        TypeError: The model takes no cross-entropy of its own.
        RuntimeError: The head is no linear layer, or is quantized, and so cannot be fused.
    """
    check_skip_ignored("patch_transformers", skip_ignored)
    candidates = _find(model, "patch_transformers")
    if not (models := list(filter(takes_a_loss, candidates))):
        raise TypeError(
            f"patch_transformers: {type(candidates[0]).__name__} takes no cross-entropy of "
            "`labels`, so there is nothing to patch. Call pydevsync.cross_entropy where you take "
            "the loss."
        )
    for found in models if fuse_head else ():
        _check_head(found)
    for found in models:
        found.__class__ = _patched_class(_unpatched_class(found), bool(fuse_head), skip_ignored)
        give_origin(found)
        if trainers.is_trls_forward(vars(found).get("forward")):
            trainers.announce_trl(found)
        # A device map, or mixed precision, has put a forward on the instance, past its class.
        if (inner := _instance_forward(found)) is not None and not _is_ours(inner):
            ours = functools.partial(_forward, found, inner)
            _set_instance_forward(found, functools.update_wrapper(ours, inner))
    return model


def unpatch_transformers(model: Model) -> Model:
    """Undo :func:`patch_transformers`, if it was applied, and return the model."""
    for found in _find(model, "unpatch_transformers"):
        found.__class__ = _unpatched_class(found)
        remove_origin(found)
        if _is_ours(forward := _instance_forward(found)):
            _set_instance_forward(found, forward.args[1])
    return model
