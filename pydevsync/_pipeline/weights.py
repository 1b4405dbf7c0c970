"""Lets all micro-batches share one cast of a weight, and one copy of it on another device.

Each would otherwise make its own, and save it for the backward pass. autocast keeps no cast of a
frozen weight, and its cache of the others may be emptied whenever one micro-batch ends.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync import _torch_private

PRODUCTS = frozenset(
    (
        F.linear,
        F.conv1d,
        F.conv2d,
        F.conv3d,
        F.conv_transpose1d,
        F.conv_transpose2d,
        F.conv_transpose3d,
        F.multi_head_attention_forward,
        torch.addmm,
        torch.bmm,
        torch.mm,
        torch.matmul,
        Tensor.matmul,
        Tensor.__matmul__,
    )
)


class _Derived(NamedTuple):
    weight: Tensor  # kept, so that no other tensor gets its id
    tensor: Tensor
    versions: tuple[int, int]


def weight_behind(value: object) -> Tensor | None:
    """Return the parameter that a matrix is, or is a view of."""
    if type(value) is Tensor:
        base = _torch_private.base_of(value)
        return base if type(base) is nn.Parameter and value.dim() > 1 else None
    return value if type(value) is nn.Parameter and value.dim() > 1 else None


class SharedWeights:
    """The casts and copies of one call."""

    def __init__(self) -> None:
        self._derived: dict[tuple[object, ...], _Derived] = {}

    def shared(
        self, matrix: Tensor, weight: Tensor, target: object, make: Callable[[], Tensor]
    ) -> Tensor:
        """Return what ``make`` gives for a weight's view and a target, which is made once."""
        view = matrix.storage_offset(), matrix.shape, matrix.stride(), matrix.requires_grad
        key = id(weight), view, target, torch.is_grad_enabled()
        version_of = _torch_private.version_of
        known = self._derived.get(key)
        if known is None or known.versions != (version_of(weight), version_of(known.tensor)):
            tensor = make()
            known = _Derived(weight, tensor, (version_of(weight), version_of(tensor)))
            self._derived[key] = known
        return known.tensor

    def cast(self, args: tuple[Any, ...], *, are_saved: bool) -> tuple[Any, ...]:
        """Return the arguments of one of ``PRODUCTS``, with the weights cast as autocast would.

        Args:
            are_saved: Whether the backward pass will keep them, as it does outside a checkpoint.
        """
        first = args[0] if args else None
        if not (isinstance(first, Tensor) and torch.is_autocast_enabled(first.device.type)):
            return args
        if not torch.is_autocast_cache_enabled():
            return args
        dtype = torch.get_autocast_dtype(first.device.type)
        return tuple(self._cast(value, dtype, are_saved) for value in args)

    def _cast(self, value: Any, dtype: torch.dtype, is_saved: bool) -> Any:
        weight = weight_behind(value)
        if weight is None or not (is_saved or (value is weight and weight.requires_grad)):
            return value
        if not value.is_floating_point() or value.dtype in (dtype, torch.float64):
            return value
        return self.shared(value, weight, dtype, lambda: value.to(dtype))
