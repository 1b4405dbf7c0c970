"""Counts the arithmetic of an operator, which is what the search shares out evenly."""

import functools
from collections.abc import Callable

from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning.calls import Operator, OperatorCall


def _grouped_product_flops(left: Tensor, right: Tensor, *unused: object, **keywords: object) -> int:
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _head_chunks_flops(call: OperatorCall) -> int:
    """Count the fused head's products: for the logits, and for each gradient that it takes."""
    arguments = call.arguments_by_name()
    features_need_grad, weight_needs_grad, *_ = arguments["needs_grad"]
    products = 1
    if features_need_grad:
        products += 1
    if weight_needs_grad and not arguments["keep_chunk"]:
        products += 1
    multiply_adds_per_token = products * arguments["linear_weight"].numel()
    if arguments["teacher_weight"] is not None:
        multiply_adds_per_token += arguments["teacher_weight"].numel()
    return 2 * len(arguments["features"]) * multiply_adds_per_token


def _kept_chunk_flops(call: OperatorCall) -> int:
    arguments = call.arguments_by_name()
    return 2 * len(arguments["features"]) * arguments["linear_weight"].numel()


@functools.cache
def _torch_flop_formula(operator: Operator) -> Callable[..., int] | None:
    # Importing it looks for Triton, which a program that plans nothing should not wait for.
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator.overloadpacket)


def count_flops(call: OperatorCall, results: object) -> int:
    """Count the floating-point operations of a matrix product, a convolution or an attention."""
    name = call.operator.name()
    if name == _torch_private.GROUPED_MM:
        return _grouped_product_flops(*call.args, **call.kwargs)
    if name == "pydevsync::head_chunks":
        return _head_chunks_flops(call)
    if name == "pydevsync::kept_chunk_product":
        return _kept_chunk_flops(call)
    formula = _torch_flop_formula(call.operator)
    if formula is None:
        return 0
    return formula(*call.args, **call.kwargs, out_val=results)
