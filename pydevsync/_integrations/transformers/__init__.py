"""``patch_transformers``. It imports nothing from transformers.

A patched model gets a subclass of its own class. Unlike a ``forward`` on the instance, that also
serves the replicas of torch's DataParallel, and unlike hooks it serves PEFT, which calls
``forward`` directly.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import compiler, is_grad_enabled, nn

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._errors import DeviceWarning
from pydevsync._integrations.transformers.deferred import DeferredLogits, refusal
from pydevsync._integrations.transformers.interception import active, intercepting
from pydevsync._integrations.transformers.label_count import start_count
from pydevsync._loss.linear import check_skip_ignored
from pydevsync._pipeline.enabling import PipelinedForward

Model = TypeVar("Model", bound=nn.Module)

_LOSS_NAMES = {"loss_function", "CrossEntropyLoss", "cross_entropy"}
# These use their float32 copy of the logits for nothing but the cross-entropy.
_STOCK_LOSSES = {"ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification"}


def _models_in(module: nn.Module) -> list[Any]:
    """The outermost transformers models, inside any wrappers."""
    if any(cls.__name__ == "PreTrainedModel" for cls in type(module).__mro__):
        return [module]
    return [model for child in module.children() for model in _models_in(child)]


def _find(model: nn.Module, who: str) -> list[Any]:
    if isinstance(model, nn.Module) and (found := _models_in(model)):
        return found
    raise TypeError(f"{who}: a {type(model).__name__} is not a transformers model, and holds none.")


def _forwards(cls: type) -> list[Any]:
    """Its own first, which may only call a base class's."""
    return [
        inspect.unwrap(vars(base)["forward"]) for base in cls.__mro__ if "forward" in vars(base)
    ]


def _labels_at(cls: type) -> int | None:
    """The position of ``labels`` among the arguments of ``forward``."""
    for forward in _forwards(cls):
        if "labels" in (names := list(inspect.signature(forward).parameters)):
            return names.index("labels") - 1
    return None


def _takes_a_loss(model: nn.Module) -> bool:
    forwards = [f for cls in set(map(type, model.modules())) for f in _forwards(cls)]
    names = {name for f in forwards if hasattr(f, "__code__") for name in f.__code__.co_names}
    return _labels_at(type(model)) is not None and not _LOSS_NAMES.isdisjoint(names)


def _head_of(model: Any) -> list[nn.Linear]:
    """Several, where PEFT keeps a trainable copy."""
    head = model.get_output_embeddings()
    layers = [m for m in (head.modules() if head else ()) if isinstance(m, nn.Linear)]
    layers = [layer for layer in layers if layer.weight.shape == head.weight.shape]
    if not layers:
        raise refusal(f"get_output_embeddings() of {type(model).__name__} is no linear layer")
    for layer in layers:
        is_whole = memory.is_plain(layer.weight) or _torch_private.stands_for_plain(layer.weight)
        if not (is_whole and layer.weight.is_floating_point()):
            raise refusal("its weight is quantized or distributed")
    if any(map(_torch_private.has_backward_hooks, head.modules())):
        raise refusal("it has a backward hook, which would never be called")
    return layers


def _without_logits(output: Any) -> Any:
    if isinstance(output, Mapping):
        return type(output)(
            **{k: v for k, v in output.items() if not isinstance(v, DeferredLogits)}
        )
    if isinstance(output, tuple):
        return tuple(None if isinstance(value, DeferredLogits) else value for value in output)
    return output


def _warn(model: Any, problem: str) -> None:
    message = f"patch_transformers: {type(model).__name__} {problem}, so the patch has no effect."
    warnings.warn(message, DeviceWarning, stacklevel=2)


def _forward(model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    position = getattr(type(model), "_pydevsync_labels_at", None)
    if position is None or active():
        return inner(*args, **kwargs)
    training = model.training and is_grad_enabled()
    labels = args[position] if position < len(args) else kwargs.get("labels")
    if labels is None:
        if training and not compiler.is_compiling():
            _warn(model, "got no labels in a training step (Trainer withholds them for smoothing)")
        return inner(*args, **kwargs)
    fuse = type(model)._pydevsync_fuses and training
    skip_ignored = type(model)._pydevsync_skips
    label_count = start_count(labels, skip_ignored) if fuse else None
    with intercepting() as interception:
        interception.head = _head_of(model) if fuse else []
        interception.skip_ignored = skip_ignored
        interception.label_count = label_count
        output = inner(*args, **kwargs)
    if fuse and not interception.took_head:
        raise refusal("the output of its linear layer never reached a cross-entropy")
    if not interception.took_loss:
        _warn(model, "took no cross-entropy for these labels")
    return _without_logits(output) if fuse else output


def _stock_loss(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with intercepting() as interception:
        interception.in_stock_loss = True
        try:
            return function(*args, **kwargs)
        finally:
            interception.in_stock_loss = False


def _unpickle(base: type, fuse_head: bool, skip_ignored: bool | None = None) -> Any:
    return object.__new__(_patched_class(base, fuse_head, skip_ignored))


@functools.cache
def _patched_class(base: Any, fuse_head: bool, skip_ignored: bool | None) -> type:
    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, functools.partial(base.forward, self), *args, **kwargs)

    def loss_function(self: Any) -> Any:
        function = base.loss_function.fget(self)
        stock = getattr(function, "__module__", "") == "transformers.loss.loss_utils"
        if stock and function.__name__ in _STOCK_LOSSES:
            return functools.update_wrapper(functools.partial(_stock_loss, function), function)
        return function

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
        "_pydevsync_fuses": fuse_head,
        "_pydevsync_skips": skip_ignored,
        "_pydevsync_labels_at": _labels_at(base),
    }
    return type(base.__name__, (base,), members)


def _unpatched_class(model: Any) -> Any:
    return type(model).__base__ if "_pydevsync_fuses" in vars(type(model)) else type(model)


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _forward


def _instance_forward(model: nn.Module) -> Any:
    """Return what runs for each micro-batch, if the model has a pipeline, or else for each call."""
    forward = vars(model).get("forward")
    return forward.inner if isinstance(forward, PipelinedForward) else forward


def _set_instance_forward(model: nn.Module, forward: Callable[..., Any]) -> None:
    if isinstance(present := vars(model).get("forward"), PipelinedForward):
        present.inner = forward
    else:
        vars(model)["forward"] = forward


def patch_transformers(
    model: Model, *, fuse_head: bool = False, skip_ignored: bool | None = None
) -> Model:
    """Make a transformers model take its loss with our kernels, and return it.

    The model may be split by a device map, and wrapped by PEFT or DataParallel. A second call
    replaces the first. Its weights, configuration and checkpoints do not change.

    Args:
        fuse_head: In a training step that has labels, use :func:`linear_cross_entropy` and return
            no logits. Evaluation and generation still get them.
        skip_ignored: Leave ignored tokens out of a fused head's products. It is the default for
            labels on the CPU. With True, labels on an accelerator are counted before the model's
            body runs, so the host waits only for the work that was queued before the step.

    Raises:
        TypeError: The model takes no cross-entropy of its own.
        RuntimeError: The head cannot be fused. What a model does between its head and its loss
            shows only when it runs, so the first training step may raise this too.
    """
    check_skip_ignored("patch_transformers", skip_ignored)
    candidates = _find(model, "patch_transformers")
    if not (models := list(filter(_takes_a_loss, candidates))):
        raise TypeError(
            f"patch_transformers: {type(candidates[0]).__name__} takes no cross-entropy of "
            "`labels`, so there is nothing to patch. Call pydevsync.cross_entropy where you take "
            "the loss."
        )
    for found in models if fuse_head else ():
        _head_of(found)
    for found in models:
        found.__class__ = _patched_class(_unpatched_class(found), bool(fuse_head), skip_ignored)
        # A device map, or mixed precision, has put a forward on the instance, past its class.
        if (inner := _instance_forward(found)) is not None and not _is_ours(inner):
            ours = functools.partial(_forward, found, inner)
            _set_instance_forward(found, functools.update_wrapper(ours, inner))
    return model


def unpatch_transformers(model: Model) -> Model:
    """Undo :func:`patch_transformers`, if it was applied, and return the model."""
    for found in _find(model, "unpatch_transformers"):
        found.__class__ = _unpatched_class(found)
        if _is_ours(forward := _instance_forward(found)):
            _set_instance_forward(found, forward.args[1])
    return model
