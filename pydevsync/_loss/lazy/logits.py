"""The output of a head as a lazy tensor that knows its formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends.interface import LossOptions
from pydevsync._loss.lazy.formula import RULE_NAMES, Formula, formula_after
from pydevsync._loss.lazy.losses import LogSoftmax, fused_cross_entropy, is_over_classes
from pydevsync._loss.lazy.tensor import LazyTensor, deferring, name_of
from pydevsync._loss.lazy.values import Input, Value
from pydevsync._loss.sources import Source

# These concern the gradient of the logits themselves, which a fused loss never makes.
_CHANGE_THE_HISTORY = ("register_hook", "retain_grad", "requires_grad_", "detach_", "__set__")


def _linear(dtype: torch.dtype, *operands: Tensor) -> Tensor:
    with torch.autocast(operands[0].device.type, enabled=False):
        return F.linear(*[operand.to(dtype) for operand in operands])


class _LazyLinear(torch.autograd.Function):
    """``F.linear``, whose backward pass runs only if a use of the logits has built them."""

    @staticmethod
    def forward(
        ctx: Any, formula: Formula, on_build: Callable[[str], None] | None, *operands: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*operands[:2])
        ctx.set_materialize_grads(False)
        compute = functools.partial(_linear, formula.product_dtype)
        value = Value(compute, inputs=[Input(each) for each in operands], on_build=on_build)
        return LazyLogits.of(value, formula.on_meta(), formula.device)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grad_output is None:
            return tuple(gradients)
        features, weight = ctx.saved_tensors
        for_features, for_weight, *for_bias = ctx.needs_input_grad[2:]
        rows = grad_output.reshape(-1, grad_output.shape[-1])
        if for_features:
            gradients[2] = grad_output @ weight.to(rows.dtype)
        if for_weight:
            gradients[3] = rows.t() @ features.reshape(len(rows), weight.shape[1]).to(rows.dtype)
        if any(for_bias):
            gradients[4] = rows.sum(0)
        return tuple(gradients)


def lazy_linear(formula: Formula, on_build: Callable[[str], None] | None) -> "LazyLogits":
    """Return the logits of a formula that is only a linear layer so far.

    Args:
        on_build: Is told what has read them, unless they have been released by then.
    """
    operands = [formula.features, formula.weight]
    if formula.bias is not None:
        operands.append(formula.bias)
    logits = _LazyLinear.apply(formula, on_build, *operands)
    logits.follow(formula)
    return logits


def _with_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(hook)
    return tensor


class LazyLogits(LazyTensor):
    """A loss of them takes their head, as long as they have a formula and are not built."""

    _known: Formula | LogSoftmax | None = None
    # Whether they were made without autograd. A custom function may give them a history later.
    _is_untracked = False
    _detached: Formula | LogSoftmax | None = None

    def follow(self, known: Formula | LogSoftmax | None) -> None:
        """Take what is known of the operation that has just made these logits."""
        self._known = known
        self._is_untracked = not torch.is_grad_enabled()
        if known is not None and self._is_untracked:
            self._detached = known.with_each_tensor(Tensor.detach)

    def known(self) -> Formula | LogSoftmax | None:
        """Return what is known of them, if its gradient would go where theirs goes."""
        if self.value.tensor is not None:
            return None
        if not self._is_untracked or _torch_private.is_ddp_pass_through(self.grad_fn):
            return self._known
        return self._detached if self.grad_fn is None else None

    def formula(self) -> Formula | None:
        """Return the formula for a loss to take in place of these logits, if one can."""
        known = self.known()
        return known if isinstance(known, Formula) and self.value.can_be_made_again() else None

    def as_source(self, options: LossOptions) -> tuple[Source, LossOptions] | None:
        formula = self.formula()
        return None if formula is None else formula.as_source(options)

    @classmethod
    def join(cls, pieces: Sequence[Any], dim: int, device: torch.device) -> Tensor:
        joined = super().join(pieces, dim, device)
        formulas = [_as_known(piece) for piece in pieces]
        if isinstance(joined, cls) and all(isinstance(each, Formula) for each in formulas):
            formula = formulas[0].joined(formulas[1:], dim)
            joined.follow(None if formula is None else formula.moved("to", joined.device))
        return joined

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with _torch_private.without_subclass_functions():
            result = _without_building(func, args, kwargs or {})
        if result is not None:
            return result
        return super().__torch_function__(func, types, args, kwargs)


_torch_private.never_compile_alone(LazyLogits.__torch_function__)


def _as_known(operand: Any) -> Any:
    """Return what is known of lazy logits, which may be None, or any other operand as it is."""
    if isinstance(operand, LazyLogits):
        return operand.known()
    return None if isinstance(operand, LazyTensor) else operand


def _deferred(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with deferring():
        return func(*args, **kwargs)


def _by_formula(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    formula = formula_after(name_of(func), [_as_known(operand) for operand in args], kwargs)
    if formula is None:
        return None
    result = _deferred(func, args, kwargs)
    if isinstance(result, LazyLogits) and not any(result is operand for operand in args):
        result.follow(formula.moved("to", result.dtype))
    return result


def _by_log_softmax(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    logits, *others = args
    known = logits.known()
    if isinstance(known, Formula) and name == "log_softmax":
        if not is_over_classes(known, *others, **kwargs):
            return None
        result = _deferred(func, args, kwargs)
        cast = known.moved("to", result.dtype)
        result.follow(None if cast is None else LogSoftmax(cast))
        return result
    if not isinstance(known, LogSoftmax):
        return None
    if name in ("neg", "__neg__") and not kwargs:
        result = _deferred(func, args, kwargs)
        result.follow(known.negated())
        return result
    if name in ("gather", "sum") and logits.value.can_be_made_again():
        return getattr(known, name)(*others, **kwargs)
    return None


def _prepare_for_change(logits: LazyLogits, name: str, args: Sequence[Any]) -> None:
    known = logits.known()
    if name == "register_hook" and known is not None and _torch_private.is_fsdp_hook(args[0]):
        # That hook needs only to run before the head's gradients arrive.
        logits.follow(known.with_each_tensor(lambda each: _with_hook(each, args[0])))
    else:
        logits.value.build(name)


def _without_building(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the result of a torch function if what is known gives it, and else None."""
    name = name_of(func)
    result = _by_formula(func, args, kwargs) if name in RULE_NAMES else None
    if result is not None or not (args and isinstance(args[0], LazyLogits)):
        return result
    logits = args[0]
    if name in _CHANGE_THE_HISTORY:
        _prepare_for_change(logits, name, args[1:])
    elif name in ("log_softmax", "neg", "__neg__", "gather", "sum"):
        return _by_log_softmax(func, args, kwargs)
    elif func is F.cross_entropy and (formula := logits.formula()) is not None:
        return fused_cross_entropy(formula, *args[1:], **kwargs)
    return None
