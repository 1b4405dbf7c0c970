"""Stands in for a head's output under torch.compile and dispatch modes.

Those follow ordinary Python and ordinary tensors, but not a tensor that defers its operators.
So this is no tensor, and it never leaves the model's forward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync._loss.lazy.formula import RULE_NAMES, Formula, formula_after
from pydevsync._loss.lazy.tensor import map_operands, operands_of_type

_SHAPE_ATTRIBUTES = ("shape", "ndim", "size", "dim", "numel", "is_floating_point")


def _tensor_method(name: str) -> Callable[..., object]:
    """Return a method of ``TracedLogits`` that does what this method of ``Tensor`` does."""

    def method(*args: object, **kwargs: object) -> object:
        return _defer_or_call(getattr(Tensor, name), name, args, kwargs)

    return method


class TracedLogits:
    """The result of a deferred call. A use of it that has no formula makes all the calls.

    Args:
        calls: All the deferred calls of this forward pass, in order. This one is appended.
        function: Computes the result, or is None for the head's own linear layer.
        operands: The positional and keyword arguments of ``function``.

    Attributes:
        tensor: None until the call has been made.
    """

    def __init__(
        self,
        formula: Formula,
        calls: list["TracedLogits"],
        function: Callable[..., Tensor] | None = None,
        operands: tuple[Sequence[object], dict[str, object]] = ((), {}),
    ) -> None:
        self.formula = formula
        self.tensor: Tensor | None = None
        self.calls = calls
        self.function = function
        self.operands = operands
        calls.append(self)

    def build(self, linear: Callable[[Formula], Tensor] | None = None) -> Tensor:
        """Make the calls, with ``linear`` for the head's own if it is given.

        They are all made together, since the result of one may be written to afterwards.
        """
        if linear is None:
            linear = _ordinary_linear
        for call in self.calls:
            if call.tensor is not None:
                continue
            if call.function is None:
                call.tensor = linear(call.formula)
            else:
                args, kwargs = map_operands(_tensor_of, call.operands)
                call.tensor = call.function(*args, **kwargs)
        assert self.tensor is not None
        return self.tensor

    def __getattr__(self, name: str) -> Any:
        # torch 2.10's compiler asks for a field before it is set.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if self.tensor is None:
            if name in ("dtype", "device"):
                return getattr(self.formula, name)
            if name in _SHAPE_ATTRIBUTES:
                return getattr(self.formula.on_meta(), name)
            if name in RULE_NAMES:
                return functools.partial(_tensor_method(name), self)
        return getattr(self.build(), name)

    __getitem__ = _tensor_method("__getitem__")
    __setitem__ = _tensor_method("__setitem__")
    __add__ = _tensor_method("__add__")
    __radd__ = _tensor_method("__radd__")
    __iadd__ = _tensor_method("__iadd__")
    __sub__ = _tensor_method("__sub__")
    __rsub__ = _tensor_method("__rsub__")
    __isub__ = _tensor_method("__isub__")
    __mul__ = _tensor_method("__mul__")
    __rmul__ = _tensor_method("__rmul__")
    __imul__ = _tensor_method("__imul__")
    __truediv__ = _tensor_method("__truediv__")
    __itruediv__ = _tensor_method("__itruediv__")
    __neg__ = _tensor_method("__neg__")
    __pow__ = _tensor_method("__pow__")
    __matmul__ = _tensor_method("__matmul__")
    __lt__ = _tensor_method("__lt__")
    __le__ = _tensor_method("__le__")
    __gt__ = _tensor_method("__gt__")
    __ge__ = _tensor_method("__ge__")

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        return _defer_or_call(func, func.__name__, args, kwargs or {})


def _ordinary_linear(formula: Formula) -> Tensor:
    """Compute the logits of a formula that is only a linear layer."""
    dtype = formula.product_dtype
    bias = None if formula.bias is None else formula.bias.to(dtype)
    # The function mode knows the head by its weight, so with a view it does not defer this again.
    weight = formula.weight.view_as(formula.weight)
    with torch.autocast(weight.device.type, enabled=False):
        return F.linear(formula.features.to(dtype), weight.to(dtype), bias)


def _tensor_of(operand: object) -> object:
    return operand.tensor if isinstance(operand, TracedLogits) else operand


def _defer_or_call(
    function: Callable[..., Any], name: str, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Defer a torch function if its result has a formula, or else build the logits and call it."""
    operands = (tuple(args), kwargs)
    traced_operands = operands_of_type(TracedLogits, operands)
    first = traced_operands[0]
    if all(operand.tensor is None for operand in traced_operands):
        symbolic_args = [arg.formula if isinstance(arg, TracedLogits) else arg for arg in args]
        formula = formula_after(name, symbolic_args, kwargs)
        if formula is not None:
            return TracedLogits(formula, first.calls, function, operands)
    first.build()  # this builds the others too
    args, kwargs = map_operands(_tensor_of, operands)
    return function(*args, **kwargs)
