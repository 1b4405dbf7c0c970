"""Tensors that claim to be on an accelerator, and only note the memory that they would take.

Meta tensors would not do, since autocast, dropout and attention all choose by the device. Nor would
torch's fake tensors, for which transformers takes the paths that it keeps for tracers.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._planning.record import Allocation, Record, Use
from pydevsync._planning.values import Contents, Layout, Operand, contents_of_tensor
from pydevsync._torch_private.stand_ins import Unallocated


class Storage:
    """What a tensor and its views share. Its allocation ends with the last of them."""

    def __init__(
        self, record: Record, allocation: Allocation, contents: Contents | None = None
    ) -> None:
        self.record = record
        self.allocation = allocation
        self.contents = contents

    def __del__(self) -> None:
        self.record.free(self.allocation)


class StandIn(Unallocated):
    """A tensor without memory. Operators run on its twin on the meta device."""

    twin: Tensor
    shared: Storage

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise RuntimeError(
            f"plan_device_map: {func} was given a tensor that only stands for another while a map "
            "is planned. The model has passed it to a thread, or kept it in a global cache."
        )

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(
            "the model takes a tensor's address, as a kernel that is no torch operator does, and "
            "no tensor has one while a map is planned"
        )

    def tolist(self) -> Any:
        return self.detach().cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def as_operand(self) -> Operand:
        return Operand(self.shared.contents, Layout.of(self.twin), self.shared.record.is_lopsided)


def new_stand_in(twin: Tensor, shared: Storage, device: torch.device) -> StandIn:
    if twin.layout is not torch.strided or twin.is_nested:
        raise RuntimeError("the memory of a sparse or nested tensor cannot be known in advance")
    stand_in = _torch_private.new_unallocated(StandIn, twin, device)
    stand_in.twin = twin
    stand_in.shared = shared
    return stand_in


def stand_in_for(
    tensor: Tensor,
    record: Record,
    device: torch.device,
    *,
    place: int | None,
    use: Use = Use.ACTIVATIONS,
    has_values: bool = True,
) -> StandIn:
    """Return what a real or meta tensor would be after a move to the device, without a history."""
    with _torch_private.unobserved():
        twin = torch.empty_like(tensor, device="meta", requires_grad=False)
        layout = Layout.of(twin)
        shared = Storage(record, record.allocate(layout.storage_bytes, place, use))
        if has_values and not tensor.is_meta:
            shared.contents = contents_of_tensor(tensor, layout)
        return new_stand_in(twin, shared, device)


def possible_copy(tensor: StandIn, place: int) -> StandIn:
    """Return ``tensor.to(device)`` for the device of a place, which may be the tensor's own."""
    record = tensor.shared.record
    with _torch_private.unobserved():
        allocation = record.allocate(tensor.numel() * tensor.element_size(), place)
        allocation.source = tensor.shared.allocation
        layout = Layout.of(tensor.twin)
        twin = layout.view(torch.UntypedStorage(layout.storage_bytes, device="meta"))
        shared = Storage(record, allocation, tensor.shared.contents)
        return new_stand_in(twin, shared, tensor.device)
