"""Finds the shapes of an operator's results, by running it on the meta device."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning.stand_ins import StandIn
from pydevsync._planning.values import Arguments, Layout, map_arguments

META = torch.device("meta")
# Only the device can answer these, and torch has a kernel of its own for a no.
_ASK_FOR_A_VENDORS_KERNEL = (_torch_private.USE_CUDNN_CTC_LOSS, _torch_private.USE_MIOPEN_CTC_LOSS)
_CONSTANTS = (type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def _on_meta(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value.twin
    if isinstance(value, torch.device):
        return META
    if isinstance(value, Tensor) and value.dim():
        return value.to(META)
    return value


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, *others: Any, **keywords: Any
) -> Tensor:
    """Return the result of ``grouped_mm`` for any dtype. Its meta kernel takes only bfloat16."""
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, len(left if offs is None else offs))
    return left.new_empty(shape)


def run_on_meta(operator: Any, arguments: Arguments) -> Any:
    args, kwargs = map_arguments(_on_meta, arguments)
    if operator.name() == _torch_private.GROUPED_MM:
        return _grouped_product(*args, **kwargs)
    if operator.name().startswith(_ASK_FOR_A_VENDORS_KERNEL):
        return False
    return operator(*args, **kwargs)


def _key(value: Any) -> Hashable:
    """Return all that a result's shape may depend on. An unknown object equals no other."""
    if type(value) is StandIn:
        return value.twin.dtype, value.twin.shape, value.twin.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, int | float):
        return type(value).__name__, value
    return value if isinstance(value, _CONSTANTS) else object()


class Shapes:
    """Remembers results, since a model's layers repeat and most meta kernels are slow Python."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Layout] = {}

    def results(self, operator: Any, arguments: Arguments, operands: list[StandIn]) -> Any:
        """Return the results on the meta device. An operand that is written to is its twin."""
        if operator.is_view:
            return run_on_meta(operator, arguments)
        args, kwargs = arguments
        key = operator, _key(args), _key(tuple(kwargs.items()))
        if (layout := self._layouts.get(key)) is not None:
            return torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=META
            )
        result = run_on_meta(operator, arguments)
        if isinstance(result, Tensor) and result.layout is torch.strided:
            storage = result.untyped_storage()
            is_new = all(storage is not operand.twin.untyped_storage() for operand in operands)
            if is_new and storage.nbytes() == result.nbytes:
                self._layouts[key] = Layout.of(result)
        return result
