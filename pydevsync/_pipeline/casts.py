"""Lets all micro-batches share autocast's copy of a weight.

autocast keeps no cast of a frozen weight, so each micro-batch would make one and save it for the
backward pass. Its cache of the other weights may be emptied whenever one micro-batch ends.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FUNCTIONS = frozenset(
    (
        F.linear,
        F.conv1d,
        F.conv2d,
        F.conv3d,
        F.conv_transpose1d,
        F.conv_transpose2d,
        F.conv_transpose3d,
        torch.addmm,
        torch.bmm,
        torch.mm,
        torch.matmul,
        Tensor.matmul,
        Tensor.__matmul__,
    )
)


class SharedCasts:
    """The casts of one call."""

    def __init__(self) -> None:
        self._casts: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def applied_to(self, args: tuple[Any, ...], *, are_saved: bool) -> tuple[Any, ...]:
        """Return the arguments of one of ``FUNCTIONS``, with the weights cast as autocast would.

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
        if type(value) is not nn.Parameter or not (value.requires_grad or is_saved):
            return value
        if not value.is_floating_point() or value.dtype in (dtype, torch.float64):
            return value
        key = id(value), dtype, torch.is_grad_enabled()
        if key not in self._casts:
            self._casts[key] = value, value.to(dtype)
        return self._casts[key][1]
