"""Lets all micro-batches share one cast of a weight, and one copy of it on another device.

Each would otherwise make its own, and save it for the backward pass. autocast keeps no cast of a
frozen weight, and its cache of the others may be emptied whenever one micro-batch ends.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pydevsync import _torch_private
from pydevsync._pipeline.copy_mode import Args

# The functions whose weights autocast would cast.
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


class _Converted(NamedTuple):
    """A cast or a copy of a weight, and the versions at which the two are equal.

    Attributes:
        parameter: It is kept, so that no other tensor gets its id.
    """

    parameter: Tensor
    parameter_version: int
    result: Tensor
    result_version: int

    def is_current(self) -> bool:
        return (
            _torch_private.version_of(self.parameter) == self.parameter_version
            and _torch_private.version_of(self.result) == self.result_version
        )


def parameter_behind(tensor: Tensor) -> Tensor | None:
    """Return the parameter that a tensor of several dimensions is, or is a view of."""
    base = _torch_private.base_of(tensor) if type(tensor) is Tensor else tensor
    return base if type(base) is nn.Parameter and tensor.dim() > 1 else None


class SharedWeights:
    """The casts and copies of weights in one call."""

    def __init__(self) -> None:
        self._converted: dict[tuple[object, ...], _Converted] = {}

    def get_or_make(
        self,
        weight: Tensor,
        parameter: Tensor,
        target: torch.dtype | torch.device,
        make: Callable[[], Tensor],
    ) -> Tensor:
        """Return a weight in another dtype or on another device. Only the first call makes it.

        Args:
            weight: A parameter, or a view of one.
            parameter: The result of ``parameter_behind`` for it.
        """
        view = weight.storage_offset(), weight.shape, weight.stride(), weight.requires_grad
        key = id(parameter), view, target, torch.is_grad_enabled()
        converted = self._converted.get(key)
        if converted is None or not converted.is_current():
            result = make()
            converted = _Converted(
                parameter=parameter,
                parameter_version=_torch_private.version_of(parameter),
                result=result,
                result_version=_torch_private.version_of(result),
            )
            self._converted[key] = converted
        return converted.result

    def autocast_weights(self, args: Args, *, are_saved: bool) -> Args:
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
        return tuple(self._cast_if_weight(value, dtype, is_saved=are_saved) for value in args)

    def _cast_if_weight(self, value: object, dtype: torch.dtype, *, is_saved: bool) -> object:
        if not isinstance(value, Tensor):
            return value
        parameter = parameter_behind(value)
        if parameter is None:
            return value
        # A cast is shared only if it would stay alive anyway, saved or in autocast's own cache.
        autocast_would_cache = value is parameter and parameter.requires_grad
        if not (is_saved or autocast_would_cache):
            return value
        if not value.is_floating_point() or value.dtype in (dtype, torch.float64):
            return value
        return self.get_or_make(value, parameter, dtype, lambda: value.to(dtype))
