"""Finds the shapes of an operator's results, by running it on the meta device."""

from collections.abc import Hashable

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning.calls import OperatorCall
from pydevsync._planning.stand_ins import StandIn
from pydevsync._planning.values import Layout

META = torch.device("meta")
# These ask whether a vendor's kernel applies, which only the device knows. For a no, torch has a
# kernel of its own.
_VENDOR_KERNEL_QUERIES = (_torch_private.USE_CUDNN_CTC_LOSS, _torch_private.USE_MIOPEN_CTC_LOSS)
_CONSTANT_TYPES = (type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def _on_meta(value: object) -> object:
    if isinstance(value, StandIn):
        return value.meta_tensor
    if isinstance(value, torch.device):
        return META
    # A single number on the CPU may meet a tensor on any device.
    if isinstance(value, Tensor) and value.dim() > 0:
        return value.to(META)
    return value


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, *unused: object, **keywords: object
) -> Tensor:
    """Return the result of ``grouped_mm`` for any dtype. Its meta kernel takes only bfloat16."""
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        groups = len(left) if offs is None else len(offs)
        shape.insert(0, groups)
    return left.new_empty(shape)


def run_on_meta(call: OperatorCall) -> object:
    call = call.map_arguments(_on_meta)
    name = call.operator.name()
    if name == _torch_private.GROUPED_MM:
        return _grouped_product(*call.args, **call.kwargs)
    if name.startswith(_VENDOR_KERNEL_QUERIES):
        return False
    return call.run()


def _cache_key(value: object) -> Hashable:
    """Return all that a result's shape may depend on. An unknown object equals no other."""
    if type(value) is StandIn:
        tensor = value.meta_tensor
        return tensor.dtype, tensor.shape, tensor.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    if isinstance(value, int | float):
        # 1, 1.0 and True are equal, but give results of different dtypes.
        return type(value).__name__, value
    return value if isinstance(value, _CONSTANT_TYPES) else object()


def _fills_new_storage(result: Tensor, operands: list[StandIn]) -> bool:
    """Return whether an empty tensor of the same layout would be as good as this result."""
    if result.layout is not torch.strided:
        return False
    storage = result.untyped_storage()
    is_new = all(storage is not operand.meta_tensor.untyped_storage() for operand in operands)
    return is_new and storage.nbytes() == result.nbytes


class ShapeCache:
    """Remembers results, since a model's layers repeat and most meta kernels are slow Python."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Layout] = {}

    def run(self, call: OperatorCall, operands: list[StandIn]) -> object:
        """Return the results on the meta device. For an in-place call that is its operand's."""
        if call.operator.is_view:
            return run_on_meta(call)
        key = (call.operator, _cache_key(call.args), _cache_key(tuple(call.kwargs.items())))
        layout = self._layouts.get(key)
        if layout is not None:
            return torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=META
            )
        result = run_on_meta(call)
        if isinstance(result, Tensor) and _fills_new_storage(result, operands):
            self._layouts[key] = Layout.of(result)
        return result
