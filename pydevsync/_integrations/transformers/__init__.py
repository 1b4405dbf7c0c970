"""Makes a transformers model take its loss with our kernels. It does not import transformers.

A model's *head* is the linear layer that makes its logits. To *fuse* it is to compute the loss from
the head's input and weight, so that the logits are built only if something reads them.

This module has ``patch_transformers``, for one model, and ``every_model`` does the same for
``install``. Both send each call to ``forward.run_forward``, which is the place to start reading.

A patched model gets a subclass of its own class. Unlike a ``forward`` on the instance, that also
serves the replicas of torch's DataParallel, and unlike hooks it serves PEFT, which calls
``forward`` directly.

Pickles of patched models name ``_forward``, ``_stock_loss`` and ``_unpickle``. They must stay in
this module, and keep their arguments.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

from torch import compiler, nn

from pydevsync import _torch_private
from pydevsync._integrations.transformers import trainers
from pydevsync._integrations.transformers.forward import SETTINGS_ATTRIBUTE, Settings, run_forward
from pydevsync._integrations.transformers.instance_forward import (
    get_instance_forward,
    set_instance_forward,
)
from pydevsync._integrations.transformers.interception import intercepting
from pydevsync._integrations.transformers.models import (
    add_origin,
    find_models,
    forwards_of,
    head_layers,
    labels_position,
    remove_origin,
    takes_cross_entropy,
)
from pydevsync._loss.linear import check_skip_ignored
from pydevsync._loss.validation import can_be_head_weight

Model = TypeVar("Model", bound=nn.Module)

# These losses of transformers use their float32 copy of the logits only for the cross-entropy.
_STOCK_LOSS_NAMES = {"ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification"}
_STOCK_LOSS_MODULE = "transformers.loss.loss_utils"


def _require_models(module: nn.Module, caller: str) -> list[nn.Module]:
    """Return the transformers models in a module, or raise if there are none."""
    models = find_models(module) if isinstance(module, nn.Module) else []
    if not models:
        raise TypeError(
            f"{caller}: a {type(module).__name__} is not a transformers model, and holds none."
        )
    return models


def _check_head(model: nn.Module) -> None:
    """Raise if a model has no head that could ever be fused."""
    layers = head_layers(model)
    # FSDP makes its weights whole for each call, so they cannot be judged now.
    unsharded_layers = [layer for layer in layers if not _torch_private.is_sharded_by_fsdp(layer)]
    if not layers:
        reason = f"get_output_embeddings() of {type(model).__name__} is no linear layer"
    elif not all(can_be_head_weight(layer.weight) for layer in unsharded_layers):
        reason = "its weight is quantized or distributed"
    else:
        return
    raise RuntimeError(
        f"patch_transformers: the head cannot be fused, because {reason}. Use "
        "patch_transformers(model) without fuse_head."
    )


def _forward(
    model: nn.Module, inner: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Run ``inner``, which is the model's forward pass, as its class's patch says, if any."""
    settings = getattr(type(model), SETTINGS_ATTRIBUTE, None)
    if settings is None:
        return inner(*args, **kwargs)
    return run_forward(model, settings, inner, *args, **kwargs)


def _stock_loss(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Run one of transformers' own losses, without its float32 copy of the logits."""
    with intercepting() as interception:
        interception.in_stock_loss = True
        try:
            return function(*args, **kwargs)
        finally:
            interception.in_stock_loss = False


def _unpickle(base: type, fuse_head: bool, skip_ignored: bool | None = None) -> nn.Module:
    """Return an empty patched model, for pickle to fill."""
    model = object.__new__(_patched_class(base, fuse_head, skip_ignored))
    add_origin(model)
    return model


def _is_unwrapped_forward(value: object, model: nn.Module) -> bool:
    """Return whether a value is the model's own ``forward`` method, with every wrapper removed."""
    if not inspect.ismethod(value) or value.__self__ is not model:
        return False
    return value.__func__ in forwards_of(type(model))


@functools.cache
def _patched_class(base: Any, fuse_head: bool, skip_ignored: bool | None) -> type[nn.Module]:
    """Return the subclass that a model of the class ``base`` gets when it is patched."""

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        return _forward(self, functools.partial(base.forward, self), *args, **kwargs)

    get_base_loss_function = base.loss_function.fget

    def get_loss_function(self: nn.Module) -> Callable[..., object]:
        function = get_base_loss_function(self)
        is_from_transformers = getattr(function, "__module__", "") == _STOCK_LOSS_MODULE
        if not is_from_transformers or function.__name__ not in _STOCK_LOSS_NAMES:
            return function
        wrapper = functools.partial(_stock_loss, function)
        if compiler.is_compiling():
            return wrapper
        return functools.update_wrapper(wrapper, function)

    def set_attribute(self: nn.Module, name: str, value: object) -> None:
        if name == "forward":
            if trainers.is_trl_forward(value):
                trainers.warn_of_trl(self)
            elif _is_unwrapped_forward(value, self):
                # accelerate unwraps a model this far, which would be past the patch.
                value = types.MethodType(forward, self)
        base.__setattr__(self, name, value)

    def reduce_for_pickle(self: nn.Module, protocol: int) -> tuple[object, ...]:
        # pickle would look the class up by its name, and find the base class.
        return _unpickle, (base, fuse_head, skip_ignored), self.__getstate__()

    position = labels_position(base)
    assert position is not None
    members = {
        # transformers knows a class by its name, and finds its source through its module.
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__reduce_ex__": reduce_for_pickle,
        "__setattr__": set_attribute,
        "forward": forward,
        "loss_function": base.loss_function.getter(get_loss_function),
        SETTINGS_ATTRIBUTE: Settings(position, fuse_head=fuse_head, skip_ignored=skip_ignored),
    }
    return type(base.__name__, (base,), members)


def _unpatched_class(model: nn.Module) -> type:
    model_class = type(model)
    if SETTINGS_ATTRIBUTE in vars(model_class):
        (base,) = model_class.__bases__
        return base
    return model_class


def _is_our_wrapper(forward: object) -> TypeGuard["functools.partial[object]"]:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _patch_model(model: nn.Module, fuse_head: bool, skip_ignored: bool | None) -> None:
    model.__class__ = _patched_class(_unpatched_class(model), fuse_head, skip_ignored)
    add_origin(model)
    if trainers.is_trl_forward(vars(model).get("forward")):
        trainers.warn_of_trl(model)
    # A device map, or mixed precision, may have put a forward on the instance, past its class.
    inner = get_instance_forward(model)
    if inner is not None and not _is_our_wrapper(inner):
        wrapper = functools.partial(_forward, model, inner)
        set_instance_forward(model, functools.update_wrapper(wrapper, inner))


def _unpatch_model(model: nn.Module) -> None:
    model.__class__ = _unpatched_class(model)
    remove_origin(model)
    forward = get_instance_forward(model)
    if _is_our_wrapper(forward):
        _, inner = forward.args
        set_instance_forward(model, inner)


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
    candidates = _require_models(model, "patch_transformers")
    models_to_patch = [candidate for candidate in candidates if takes_cross_entropy(candidate)]
    if not models_to_patch:
        raise TypeError(
            f"patch_transformers: {type(candidates[0]).__name__} takes no cross-entropy of "
            "`labels`, so there is nothing to patch. Call pydevsync.cross_entropy where you take "
            "the loss."
        )
    # All are checked first, so that a refusal leaves none of them patched.
    if fuse_head:
        for inner_model in models_to_patch:
            _check_head(inner_model)
    for inner_model in models_to_patch:
        _patch_model(inner_model, fuse_head=bool(fuse_head), skip_ignored=skip_ignored)
    return model


def unpatch_transformers(model: Model) -> Model:
    """Undo :func:`patch_transformers`, if it was applied, and return the model."""
    for inner_model in _require_models(model, "unpatch_transformers"):
        _unpatch_model(inner_model)
    return model
