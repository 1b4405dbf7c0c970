"""Recognises the divisions by which a model turns a micro-batch's values into one number."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import CPU
from pydevsync._migration import migrate_tensors

# A loss is a few operations away from its means.
_MAX_NODES = 64

_CROSS_ENTROPIES = frozenset((F.cross_entropy, F.nll_loss))
_DIVISIONS = frozenset(
    (torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__)
)
_MEANS_OF_ELEMENTS = frozenset(
    (
        torch.mean,
        Tensor.mean,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        F.huber_loss,
        F.kl_div,
        F.l1_loss,
        F.mse_loss,
        F.smooth_l1_loss,
    )
)
_MEANS_OF_NUMBERS = frozenset((torch.nanmean, Tensor.nanmean))
FUNCTIONS = (
    _CROSS_ENTROPIES | _DIVISIONS | _MEANS_OF_ELEMENTS | _MEANS_OF_NUMBERS | {Tensor.__rtruediv__}
)


class Mean(NamedTuple):
    """One number that the model has got by a division.

    Attributes:
        is_cross_entropy: Whether it is known to be a mean over labels, and no other division.
    """

    result: Tensor
    version: int
    node: object
    divisor: Callable[[], Tensor]
    is_cross_entropy: bool

    def is_still(self, value: Tensor) -> bool:
        return value is self.result and _torch_private.version_of(value) == self.version


def _weight_of_labels(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    counted = target != ignore_index
    if weight is None:
        return counted.sum()
    weight = migrate_tensors(weight.detach(), target.device)
    return weight[target.long().where(counted, 0)].where(counted, 0).sum()


def _as_tensor(number: Tensor | float) -> Tensor:
    return number.detach() if isinstance(number, Tensor) else torch.tensor(number, device=CPU)


def _divisor_of(
    func: Any, args: Sequence[Any], options: dict[str, Any]
) -> Callable[[], Tensor] | None:
    if options.get("reduction") == "sum" or not args:
        return None
    if func in _CROSS_ENTROPIES:
        if args[1].is_floating_point():
            return None
        ignore_index = options.get("ignore_index", -100)
        return functools.partial(_weight_of_labels, args[1], options.get("weight"), ignore_index)
    if func in _MEANS_OF_ELEMENTS:
        return functools.partial(_as_tensor, args[0].numel())
    if func in _MEANS_OF_NUMBERS:
        return functools.partial(_as_tensor, args[0].isnan().logical_not().sum())
    divisor = args[0] if func is Tensor.__rtruediv__ else args[-1]
    is_real = isinstance(divisor, (int, float)) or not divisor.is_complex()
    return functools.partial(_as_tensor, divisor) if is_real else None


def mean_of(result: Tensor, func: Any, args: Sequence[Any], options: dict[str, Any]) -> Mean | None:
    """Describe a call of one of ``FUNCTIONS``, if it is a division that gives one real number."""
    if result.dim() or not result.is_floating_point():
        return None
    divisor = _divisor_of(func, args, options)
    if divisor is None:
        return None
    return Mean(
        result=result,
        version=_torch_private.version_of(result),
        node=result.grad_fn,
        divisor=divisor,
        is_cross_entropy=func in _CROSS_ENTROPIES,
    )


def behind(value: Tensor, means: Sequence[Mean]) -> list[int]:
    """Return the numbers of the means that the last few operations before ``value`` have used."""
    seen: set[object] = set()
    waiting: collections.deque[Any] = collections.deque([value.grad_fn])
    while waiting and len(seen) < _MAX_NODES:
        node = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return [number for number, mean in enumerate(means) if mean.node in seen]
