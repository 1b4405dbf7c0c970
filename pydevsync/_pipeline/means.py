"""Recognises the divisions by which a model turns a micro-batch's values into one number.

If a loss is a mean, the whole call's is the mean of the micro-batches' losses, each weighted by its
own divisor. So the micro-batch's mode notes each such division, and ``scalars`` tries its divisor.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._backends import CPU
from pydevsync._batches.trial import IGNORE_INDEX
from pydevsync._migration import migrate_tensors
from pydevsync._pipeline.copy_mode import Args, Kwargs, TorchFunction

# A loss is a few operations away from its means.
_MAX_SEARCHED_NODES = 64

_CROSS_ENTROPIES = frozenset((F.cross_entropy, F.nll_loss))
_DIVISIONS = frozenset(
    (
        torch.div,
        Tensor.div,
        Tensor.div_,
        Tensor.__truediv__,
        Tensor.__itruediv__,
        Tensor.__rtruediv__,
    )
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
_NAN_MEANS = frozenset((torch.nanmean, Tensor.nanmean))
# The functions whose result may be a mean.
FUNCTIONS = _CROSS_ENTROPIES | _DIVISIONS | _MEANS_OF_ELEMENTS | _NAN_MEANS


class Mean(NamedTuple):
    """One number that the model has got by a division.

    Attributes:
        version: That of ``result`` right after the division.
        grad_fn: Its autograd node at that time.
        compute_divisor: Returns the divisor, which is computed only if a rule needs it.
        is_cross_entropy: Whether it is known to be a mean over labels, and no other division.
    """

    result: Tensor
    version: int
    grad_fn: Node | None
    compute_divisor: Callable[[], Tensor]
    is_cross_entropy: bool

    def is_unchanged_result(self, value: Tensor) -> bool:
        """Return whether a tensor is this very result, and has not been written since."""
        return value is self.result and _torch_private.version_of(value) == self.version


def recognise(result: Tensor, func: TorchFunction, args: Args, kwargs: Kwargs) -> Mean | None:
    """Describe a call of one of ``FUNCTIONS``, if it is a division that gives one real number."""
    if result.dim() > 0 or not result.is_floating_point():
        return None
    compute_divisor = _divisor_function(func, args, kwargs)
    if compute_divisor is None:
        return None
    return Mean(
        result=result,
        version=_torch_private.version_of(result),
        grad_fn=result.grad_fn,
        compute_divisor=compute_divisor,
        is_cross_entropy=func in _CROSS_ENTROPIES,
    )


def _divisor_function(
    func: TorchFunction, args: Args, kwargs: Kwargs
) -> Callable[[], Tensor] | None:
    """Return a function that computes a call's divisor, or None if no real divisor is known."""
    if kwargs.get("reduction") == "sum" or not args:
        return None
    if func in _CROSS_ENTROPIES:
        _logits, target, *_ = args
        if target.is_floating_point():
            return None
        ignore_index = kwargs.get("ignore_index", IGNORE_INDEX)
        return functools.partial(_total_label_weight, target, kwargs.get("weight"), ignore_index)
    first_operand = args[0]
    if func in _MEANS_OF_ELEMENTS:
        return functools.partial(_as_tensor, first_operand.numel())
    if func in _NAN_MEANS:
        return functools.partial(_as_tensor, first_operand.isnan().logical_not().sum())
    divisor = first_operand if func is Tensor.__rtruediv__ else args[-1]
    is_real = isinstance(divisor, (int, float)) or not divisor.is_complex()
    return functools.partial(_as_tensor, divisor) if is_real else None


def _total_label_weight(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Return what a cross-entropy divides by: the count of labels, or the sum of their weights."""
    is_counted = target != ignore_index
    if weight is None:
        return is_counted.sum()
    weight = migrate_tensors(weight.detach(), target.device)
    valid_labels = target.long().where(is_counted, 0)
    return weight[valid_labels].where(is_counted, 0).sum()


def _as_tensor(number: Tensor | float) -> Tensor:
    return number.detach() if isinstance(number, Tensor) else torch.tensor(number, device=CPU)


def indices_used_by(value: Tensor, means: Sequence[Mean]) -> list[int]:
    """Return the indices of the means that the last few operations before ``value`` have used."""
    seen: set[Node] = set()
    queue = collections.deque([value.grad_fn])
    while queue and len(seen) < _MAX_SEARCHED_NODES:
        node = queue.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            queue.extend(earlier for earlier, _ in node.next_functions)
    return [index for index, mean in enumerate(means) if mean.grad_fn in seen]
