"""What an operator costs beyond its results: its arithmetic, and memory that it frees again."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import backend_for
from pydevsync._backends.interface import compute_dtype_for
from pydevsync._backends.reference import REFERENCE
from pydevsync._planning import head
from pydevsync._planning.values import Arguments


def _grouped_operations(left: Tensor, right: Tensor, *others: Any, **keywords: Any) -> int:
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _by_name(operator: Any, arguments: Arguments) -> dict[str, Any]:
    args, kwargs = arguments
    names = [argument.name for argument in _torch_private.schema_of(operator).arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def _head_operations(given: dict[str, Any]) -> int:
    for_features, for_weight, *_ = given["needs_grad"]
    products = 1
    if for_features:
        products += 1
    if for_weight and not given["keep_chunk"]:
        products += 1
    weights = products * given["linear_weight"].numel()
    if given["teacher_weight"] is not None:
        weights += given["teacher_weight"].numel()
    return 2 * len(given["features"]) * weights


@functools.cache
def _torchs_formula(operator: Any) -> Callable[..., int] | None:
    # Importing it looks for Triton, which a program that plans nothing should not wait for.
    from torch.utils.flop_counter import flop_registry

    return flop_registry.get(operator.overloadpacket)


def operations(operator: Any, arguments: Arguments, results: Any) -> int:
    """Count the floating-point operations of a matrix product, a convolution or an attention."""
    args, kwargs = arguments
    name = operator.name()
    if name == _torch_private.GROUPED_MM:
        return _grouped_operations(*args, **kwargs)
    if name == "pydevsync::head_chunks":
        return _head_operations(_by_name(operator, arguments))
    if name == "pydevsync::kept_chunk_product":
        given = _by_name(operator, arguments)
        return 2 * len(given["features"]) * given["linear_weight"].numel()
    if formula := _torchs_formula(operator):
        return formula(*args, **kwargs, out_val=results)
    return 0


def _safe_softmax(given: dict[str, Any]) -> int:
    """It marks the scores that are masked, and the rows in which all are."""
    scores = given["self"]
    return scores.numel() + scores.numel() // max(scores.shape[given["dim"]], 1)


def _loss_gradient(given: dict[str, Any]) -> int:
    """Without our kernels the loss is torch's, which holds two more tensors like the logits."""
    logits = given["logits"]
    if backend_for(logits.device) is not REFERENCE:
        return 0
    return 3 * logits.numel() * compute_dtype_for(logits.dtype).itemsize - 2 * logits.nbytes


_WORKSPACES: dict[str, Callable[[dict[str, Any]], int]] = {
    _torch_private.SAFE_SOFTMAX: _safe_softmax,
    "aten::logsumexp": lambda given: given["self"].nbytes,
    "pydevsync::logits_gradient": _loss_gradient,
    "pydevsync::head_chunks": head.chunks_bytes,
    "pydevsync::kept_chunk_product": head.kept_chunk_bytes,
}


def workspace_bytes(operator: Any, arguments: Arguments) -> int:
    """Return the memory that an operator holds beside its results, where that is large."""
    formula = _WORKSPACES.get(operator.name())
    return 0 if formula is None else formula(_by_name(operator, arguments))
