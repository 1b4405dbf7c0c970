"""Puts off the linear layers of a model's head, during one forward pass."""

import functools
import weakref
from typing import Any

from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._integrations.transformers.models import head_layers, origin_of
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


class Head:
    """The head of a model, whose layers return logits that have not been built.

    Args:
        are_returned: Whether the caller gets the logits, and so may read them later.

    Attributes:
        layers: The linear layers.
        was_used: Whether one of them has been called.
    """

    def __init__(self, model: Any, *, are_returned: bool) -> None:
        self._model = model
        self._are_returned = are_returned
        self.layers = head_layers(model)
        self.was_used = False
        self._traced_calls: list[TracedLogits] = []
        self._values: list[weakref.ref[Value]] = []

    def layer_with(self, weight: Tensor) -> nn.Linear | None:
        # Weights are looked up only now, since an offloaded or sharded one has just been loaded.
        for layer in self.layers:
            if weight is layer.weight:
                return layer
        return None

    def _obstacle(self, input: Any, weight: Tensor) -> str | None:
        if not can_be_head_weight(weight):
            return "its head's weight is quantized or distributed"
        if not isinstance(input, Tensor) or not can_be_head_weight(input):
            return f"its head's input is a {type(input).__name__}"
        head = self._model.get_output_embeddings()
        if any(_torch_private.has_backward_hooks(module) for module in head.modules()):
            return "its head has a backward hook"
        return None

    def _loses_weights(self, layer: nn.Linear) -> bool:
        """Return whether FSDP may free a layer's weights while its logits are still needed."""
        if not _torch_private.is_sharded_by_fsdp(layer):
            return False
        if self._are_returned:
            return True
        # The model's own shard is freed only after its loss.
        inner = [module for module in self._model.modules() if module is not self._model]
        units = [module for module in inner if _torch_private.is_fsdp_unit(module)]
        return any(layer in unit.modules() for unit in units)

    def logits(self, layer: nn.Linear, input: Any, weight: Tensor, bias: Tensor | None) -> Any:
        """Return the layer's logits unbuilt, or None if they must be computed now."""
        self.was_used = True
        obstacle = self._obstacle(input, weight)
        if obstacle is not None:
            warn_of_logits(self._model, obstacle)
            return None
        dtype = autocast_dtype(weight.dtype, weight.device)
        is_valid = autocast_dtype(input.dtype, weight.device) == dtype
        if not is_valid or input.shape[-1:] != weight.shape[1:]:
            return None  # torch then says what is wrong
        if self._loses_weights(layer):
            weight = weight.clone()
            bias = None if bias is None else bias.clone()
        formula = Formula(input, weight, bias, dtype, dtype, weight.device, origin_of(self._model))
        if not _torch_private.is_traced():
            return self.lazy_logits(formula)
        if _has_only_known_code(self._model.get_output_embeddings()):
            return TracedLogits(formula, self._traced_calls)
        return None

    def lazy_logits(self, formula: Formula) -> Tensor:
        """Return the logits of a layer's formula as a tensor."""
        logits = lazy_linear(formula, on_build=functools.partial(_warn_of_use, self._model))
        self._values.append(weakref.ref(logits.value))
        return logits

    def release(self, *, is_built_before_step: bool) -> None:
        """End the forward pass. Logits that are returned, or that a hook keeps, live on."""
        self._traced_calls.clear()
        for reference in self._values:
            value = reference()
            if value is not None:
                value.release(is_built_before_step=is_built_before_step)


def _warn_of_use(model: nn.Module, reader: str) -> None:
    warn_of_logits(model, f"a use of them cannot be fused with the loss: {reader}")
