"""Stands in for a head's output under torch.compile and dispatch modes.

Those follow ordinary Python and ordinary tensors, but not a tensor that puts its operators off.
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

_SHAPE_QUESTIONS = ("shape", "ndim", "size", "dim", "numel", "is_floating_point")


def _method(name: str) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return _apply(getattr(Tensor, name), name, args, kwargs)

    return method


class TracedLogits:
    """The result of a call that has not been made. A use that has no formula makes the calls.

    Args:
        calls: All those of this forward pass, in order. This one joins them.
        function: Makes the result from the arguments, or is None for the head's own linear layer.

    Attributes:
        tensor: None until the call has been made.
    """

    def __init__(
        self,
        formula: Formula,
        calls: list["TracedLogits"],
        function: Any = None,
        operands: tuple[Sequence[Any], dict[str, Any]] = ((), {}),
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
        for call in self.calls:
            if call.tensor is None and call.function is None:
                call.tensor = (linear or _plain_linear)(call.formula)
            elif call.tensor is None:
                args, kwargs = map_operands(_tensor_of, call.operands)
                call.tensor = call.function(*args, **kwargs)
        assert self.tensor is not None
        return self.tensor

    def __getattr__(self, name: str) -> Any:
        # torch 2.10's compiler asks for a field before it is set.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if self.tensor is None and name in ("dtype", "device"):
            return getattr(self.formula, name)
        if self.tensor is None and name in _SHAPE_QUESTIONS:
            return getattr(self.formula.on_meta(), name)
        if self.tensor is None and name in RULE_NAMES:
            return functools.partial(_method(name), self)
        return getattr(self.build(), name)

    __getitem__ = _method("__getitem__")
    __setitem__ = _method("__setitem__")
    __add__ = _method("__add__")
    __radd__ = _method("__radd__")
    __iadd__ = _method("__iadd__")
    __sub__ = _method("__sub__")
    __rsub__ = _method("__rsub__")
    __isub__ = _method("__isub__")
    __mul__ = _method("__mul__")
    __rmul__ = _method("__rmul__")
    __imul__ = _method("__imul__")
    __truediv__ = _method("__truediv__")
    __itruediv__ = _method("__itruediv__")
    __neg__ = _method("__neg__")
    __pow__ = _method("__pow__")
    __matmul__ = _method("__matmul__")
    __lt__ = _method("__lt__")
    __le__ = _method("__le__")
    __gt__ = _method("__gt__")
    __ge__ = _method("__ge__")

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _apply(func, func.__name__, args, kwargs or {})


def _plain_linear(formula: Formula) -> Tensor:
    dtype = formula.product_dtype
    bias = None if formula.bias is None else formula.bias.to(dtype)
    # A view of the weight is not taken for the head's again.
    weight = formula.weight.view_as(formula.weight)
    with torch.autocast(weight.device.type, enabled=False):
        return F.linear(formula.features.to(dtype), weight.to(dtype), bias)


def _tensor_of(operand: Any) -> Any:
    return operand.tensor if isinstance(operand, TracedLogits) else operand


def _apply(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    operands = tuple(args), kwargs
    traced = operands_of_type(TracedLogits, operands)
    if all(each.tensor is None for each in traced):
        known = [each.formula if isinstance(each, TracedLogits) else each for each in args]
        formula = formula_after(name, known, kwargs)
        if formula is not None:
            return TracedLogits(formula, traced[0].calls, function, operands)
    traced[0].build()
    args, kwargs = map_operands(_tensor_of, operands)
    return function(*args, **kwargs)
