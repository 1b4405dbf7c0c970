"""The output of a head as a lazy tensor that knows its formula.

The *symbolic form* of such a tensor is a ``Formula``, or the ``LogSoftmax`` of one. The tensor
keeps it beside its deferred value. A loss uses the symbolic form, and any other reader the value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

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

SymbolicForm = Formula | LogSoftmax

# These concern the gradient of the logits themselves, which a fused loss never computes.
_CHANGE_THE_HISTORY = ("register_hook", "retain_grad", "requires_grad_", "detach_", "__set__")
_NEGATIONS = ("neg", "__neg__")
# A LogSoftmax has a method of each of these names.
_LOG_SOFTMAX_METHODS = ("gather", "sum")


def _linear(dtype: torch.dtype, features: Tensor, *parameters: Tensor) -> Tensor:
    """Return ``F.linear`` in ``dtype``, whether or not autocast is on when the logits are read."""
    with torch.autocast(features.device.type, enabled=False):
        return F.linear(features.to(dtype), *[parameter.to(dtype) for parameter in parameters])


class _LinearContext(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


class _LazyLinear(torch.autograd.Function):
    """``F.linear``, whose backward pass runs only if a use of the logits has built them."""

    @staticmethod
    def forward(
        ctx: _LinearContext,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        formula: Formula,
        on_build: Callable[[str], None] | None,
    ) -> Tensor:
        ctx.save_for_backward(features, weight)
        ctx.set_materialize_grads(False)
        inputs = [Input(features), Input(weight)]
        if bias is not None:
            inputs.append(Input(bias))
        compute = functools.partial(_linear, formula.product_dtype)
        value = Value(compute, inputs=inputs, on_build=on_build)
        return LazyLogits.from_value(value, formula.on_meta(), formula.device)

    @staticmethod
    def backward(ctx: _LinearContext, grad_output: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_features = None
        grad_weight = None
        grad_bias = None
        if grad_output is not None:
            features, weight = ctx.saved_tensors
            features_need_grad, weight_needs_grad, bias_needs_grad, *_ = ctx.needs_input_grad
            grad_rows = grad_output.reshape(-1, grad_output.shape[-1])
            if features_need_grad:
                grad_features = grad_output @ weight.to(grad_rows.dtype)
            if weight_needs_grad:
                feature_rows = features.reshape(len(grad_rows), weight.shape[1])
                grad_weight = grad_rows.t() @ feature_rows.to(grad_rows.dtype)
            if bias_needs_grad:
                grad_bias = grad_rows.sum(0)
        return grad_features, grad_weight, grad_bias, None, None


def lazy_linear(formula: Formula, on_build: Callable[[str], None] | None) -> "LazyLogits":
    """Return the logits of a formula that is only a linear layer so far.

    Args:
        on_build: Is told what has read them, unless they have been released by then.
    """
    logits = _LazyLinear.apply(formula.features, formula.weight, formula.bias, formula, on_build)
    logits.set_symbolic_form(formula)
    return logits


class LazyLogits(LazyTensor):
    """Lazy logits whose loss takes their head, as long as they have a formula and are not built."""

    _symbolic_form: SymbolicForm | None = None
    # Whether they were made without autograd. A custom function may give them a history later.
    _is_untracked = False
    # For such logits, the symbolic form on detached tensors.
    _detached_form: SymbolicForm | None = None

    def set_symbolic_form(self, form: SymbolicForm | None) -> None:
        """Record the symbolic form of the operation that has just made these logits."""
        self._symbolic_form = form
        self._is_untracked = not torch.is_grad_enabled()
        if form is not None and self._is_untracked:
            self._detached_form = form.map_tensors(Tensor.detach)

    def symbolic_form(self) -> SymbolicForm | None:
        """Return the symbolic form of unbuilt logits, if its gradient goes where theirs does."""
        if self.value.tensor is not None:
            return None
        if not self._is_untracked or _torch_private.is_ddp_pass_through(self.grad_fn):
            return self._symbolic_form
        return self._detached_form if self.grad_fn is None else None

    def formula(self) -> Formula | None:
        """Return the formula for a loss to take in place of these logits, if one can."""
        form = self.symbolic_form()
        return form if isinstance(form, Formula) and self.value.can_be_recomputed() else None

    def as_source(self, options: LossOptions) -> tuple[Source, LossOptions] | None:
        formula = self.formula()
        return None if formula is None else formula.as_source(options)

    @classmethod
    def join(cls, pieces: Sequence[Tensor], dim: int, device: torch.device) -> Tensor:
        joined = super().join(pieces, dim, device)
        forms = [_to_symbolic(piece) for piece in pieces]
        formulas = [form for form in forms if isinstance(form, Formula)]
        if isinstance(joined, cls) and len(formulas) == len(pieces):
            first, *others = formulas
            formula = first.concatenate(others, dim)
            if formula is not None:
                formula = formula.move_or_cast("to", joined.device)
            joined.set_symbolic_form(formula)
        return joined

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with _torch_private.without_subclass_functions():
            result = _try_without_building(func, args, kwargs or {})
        if result is not None:
            return result
        return super().__torch_function__(func, types, args, kwargs)


_torch_private.never_compile_alone(LazyLogits.__torch_function__)


def _to_symbolic(operand: object) -> object:
    """Return a lazy tensor's symbolic form, which may be None, or any other operand as it is."""
    if isinstance(operand, LazyLogits):
        return operand.symbolic_form()
    return None if isinstance(operand, LazyTensor) else operand


def _try_without_building(
    func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the result of a torch function if the symbolic form gives it, and else None."""
    name = name_of(func)
    if name in RULE_NAMES:
        result = _try_formula_rule(func, args, kwargs)
        if result is not None:
            return result
    if not args or not isinstance(args[0], LazyLogits):
        return None
    logits, *others = args
    if name in _CHANGE_THE_HISTORY:
        _prepare_for_change_of_history(logits, name, others)
        return None
    if name == "log_softmax":
        return _try_log_softmax(func, args, kwargs)
    if name in _NEGATIONS or name in _LOG_SOFTMAX_METHODS:
        return _try_use_of_log_softmax(func, args, kwargs)
    if func is F.cross_entropy:
        formula = logits.formula()
        return None if formula is None else fused_cross_entropy(formula, *others, **kwargs)
    return None


def _try_formula_rule(
    func: Callable[..., Tensor], args: Sequence[object], kwargs: dict[str, object]
) -> Tensor | None:
    """Defer a function whose result has a formula, and give that result the formula."""
    formula = formula_after(name_of(func), [_to_symbolic(operand) for operand in args], kwargs)
    if formula is None:
        return None
    with deferring():
        result = func(*args, **kwargs)
    # A function with nothing to do, such as contiguous(), returns its operand.
    if isinstance(result, LazyLogits) and not any(result is operand for operand in args):
        result.set_symbolic_form(formula.move_or_cast("to", result.dtype))
    return result


def _try_log_softmax(
    func: Callable[..., LazyLogits], args: Sequence[Any], kwargs: dict[str, object]
) -> Tensor | None:
    """Defer a ``log_softmax`` over the classes of logits that have a formula."""
    logits, *others = args
    form = logits.symbolic_form()
    if not isinstance(form, Formula) or not is_over_classes(form, *others, **kwargs):
        return None
    with deferring():
        result = func(*args, **kwargs)
    formula = form.move_or_cast("to", result.dtype)
    result.set_symbolic_form(None if formula is None else LogSoftmax(formula))
    return result


def _try_use_of_log_softmax(
    func: Callable[..., LazyLogits], args: Sequence[Any], kwargs: dict[str, object]
) -> Tensor | None:
    """Negate, gather from or sum a lazy tensor that stands for a ``LogSoftmax``."""
    name = name_of(func)
    log_probs, *others = args
    form = log_probs.symbolic_form()
    if not isinstance(form, LogSoftmax):
        return None
    if name in _NEGATIONS and not kwargs:
        with deferring():
            result = func(*args)
        result.set_symbolic_form(form.negate())
        return result
    if name in _LOG_SOFTMAX_METHODS and log_probs.value.can_be_recomputed():
        return getattr(form, name)(*others, **kwargs)
    return None


def _prepare_for_change_of_history(logits: LazyLogits, name: str, args: Sequence[Any]) -> None:
    """Build the logits, so that no loss goes around their autograd node, unless it is for FSDP."""
    form = logits.symbolic_form()
    if name == "register_hook" and form is not None and _torch_private.is_fsdp_hook(args[0]):
        # That hook needs only to run before the head's gradients arrive.
        hook = args[0]
        logits.set_symbolic_form(form.map_tensors(lambda tensor: _view_with_hook(tensor, hook)))
    else:
        logits.value.build(name)


def _view_with_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Tensor:
    if tensor.requires_grad:
        tensor = tensor.view_as(tensor)
        tensor.register_hook(hook)
    return tensor
