"""Defers the linear layers of a model's head, during one forward pass.

A deferred layer returns logits that have not been built: a ``LazyLogits`` tensor, or under a tracer
a ``TracedLogits`` object. ``_loss/lazy`` defines both.
"""

import functools
import weakref

from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._integrations.transformers.models import head_layers, head_module, origin_of
from pydevsync._integrations.transformers.notices import warn_of_logits
from pydevsync._loss.lazy.formula import Formula
from pydevsync._loss.lazy.logits import lazy_linear
from pydevsync._loss.lazy.traced import TracedLogits
from pydevsync._loss.lazy.values import Value
from pydevsync._loss.validation import autocast_dtype, can_be_head_weight


def _has_only_known_code(head: nn.Module) -> bool:
    """Return whether nothing in a head could ask if its output is a tensor."""
    return all(
        type(module).__module__.startswith(("torch.", "peft.", "transformers."))
        and not _torch_private.has_output_hooks(module)
        for module in head.modules()
    )


def _warn_of_use(model: nn.Module, reader: str) -> None:
    warn_of_logits(model, f"a use of them cannot be fused with the loss: {reader}")


class Head:
    """The head of a model in one forward pass, whose layers return unbuilt logits.

    Args:
        returns_logits: Whether the caller gets the logits, and so may read them later.

    Attributes:
        layers: The linear layers.
        was_used: Whether one of them has been called.
    """

    def __init__(self, model: nn.Module, *, returns_logits: bool) -> None:
        self._model = model
        self._returns_logits = returns_logits
        self.layers = head_layers(model)
        self.was_used = False
        self._traced_calls: list[TracedLogits] = []
        self._lazy_values: list[weakref.ref[Value]] = []

    def find_layer(self, weight: Tensor) -> nn.Linear | None:
        """Return the head's layer that has this weight, if there is one."""
        # Weights are looked up only now, since an offloaded or sharded one has just been loaded.
        for layer in self.layers:
            if weight is layer.weight:
                return layer
        return None

    def defer_layer(
        self, layer: nn.Linear, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor | TracedLogits | None:
        """Return the layer's logits unbuilt, or None if they must be computed now."""
        self.was_used = True
        reason = self._why_not_deferrable(input, weight)
        if reason is not None:
            warn_of_logits(self._model, reason)
            return None
        dtype = autocast_dtype(weight.dtype, weight.device)
        dtypes_match = autocast_dtype(input.dtype, weight.device) == dtype
        if not dtypes_match or input.shape[-1:] != weight.shape[1:]:
            return None  # torch then says what is wrong.
        if self._may_lose_weights(layer):
            weight = weight.clone()
            if bias is not None:
                bias = bias.clone()

        formula = Formula(input, weight, bias, dtype, dtype, weight.device, origin_of(self._model))
        if not _torch_private.is_traced():
            return self.make_lazy_logits(formula)
        if _has_only_known_code(head_module(self._model)):
            return TracedLogits(formula, self._traced_calls)
        return None

    def make_lazy_logits(self, formula: Formula) -> Tensor:
        """Return the logits of a layer's formula as a tensor, which warns if it is built early."""
        logits = lazy_linear(formula, on_build=functools.partial(_warn_of_use, self._model))
        self._lazy_values.append(weakref.ref(logits.value))
        return logits

    def release(self, *, is_built_before_step: bool) -> None:
        """End the forward pass. Logits that are returned, or that a hook keeps, live on.

        Args:
            is_built_before_step: Whether those that are still held are built before an optimizer
                changes the weights.
        """
        self._traced_calls.clear()
        for reference in self._lazy_values:
            value = reference()
            if value is not None:
                value.release(is_built_before_step=is_built_before_step)

    def _why_not_deferrable(self, input: object, weight: Tensor) -> str | None:
        """Return why a layer's logits must be built now, for a warning, or None."""
        if not can_be_head_weight(weight):
            return "its head's weight is quantized or distributed"
        if not isinstance(input, Tensor) or not can_be_head_weight(input):
            return f"its head's input is a {type(input).__name__}"
        modules = head_module(self._model).modules()
        if any(_torch_private.has_backward_hooks(module) for module in modules):
            return "its head has a backward hook"
        return None

    def _may_lose_weights(self, layer: nn.Linear) -> bool:
        """Return whether FSDP may free a layer's weights while its logits are still needed."""
        if not _torch_private.is_sharded_by_fsdp(layer):
            return False
        if self._returns_logits:
            return True
        # The model's own shard is freed only after its loss.
        submodules = [module for module in self._model.modules() if module is not self._model]
        inner_units = [module for module in submodules if _torch_private.is_fsdp_unit(module)]
        return any(layer in unit.modules() for unit in inner_units)
