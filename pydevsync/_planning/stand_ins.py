"""Stand-ins: tensors that claim to be on an accelerator, and only note the memory they would take.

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


class SharedStorage:
    """What a stand-in and its views share. Its allocation ends with the last of them.

    So a reference that our own code keeps to a stand-in makes the planned peak larger.
    """

    def __init__(
        self, record: Record, allocation: Allocation, contents: Contents | None = None
    ) -> None:
        self.record = record
        self.allocation = allocation
        self.contents = contents

    def __del__(self) -> None:
        self.record.free(self.allocation)


class StandIn(Unallocated):
    """A tensor without memory.

    Attributes:
        meta_tensor: A tensor of the same layout on the meta device, on which operators run.
    """

    meta_tensor: Tensor
    shared_storage: SharedStorage

    @property
    def allocation(self) -> Allocation:
        return self.shared_storage.allocation

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        """Refuse a call that has not come through the planner's dispatch mode."""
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
        """Return its present values, in a form that does not keep its allocation alive."""
        return Operand(
            self.shared_storage.contents,
            Layout.of(self.meta_tensor),
            guess_equal_rows=self.shared_storage.record.guess_equal_rows,
        )


def new_stand_in(meta_tensor: Tensor, storage: SharedStorage, device: torch.device) -> StandIn:
    if meta_tensor.layout is not torch.strided or meta_tensor.is_nested:
        raise RuntimeError("the memory of a sparse or nested tensor cannot be known in advance")
    stand_in = _torch_private.new_unallocated(StandIn, meta_tensor, device)
    stand_in.meta_tensor = meta_tensor
    stand_in.shared_storage = storage
    return stand_in


def stand_in_for(
    tensor: Tensor,
    record: Record,
    device: torch.device,
    *,
    owner: int | None,
    use: Use = Use.ACTIVATIONS,
    has_values: bool = True,
) -> StandIn:
    """Return what a real or meta tensor would be after a move to the device, without a history."""
    with _torch_private.unobserved():
        meta_tensor = torch.empty_like(tensor, device="meta", requires_grad=False)
        layout = Layout.of(meta_tensor)
        storage = SharedStorage(record, record.allocate(layout.storage_bytes, owner, use))
        if has_values and not tensor.is_meta:
            storage.contents = contents_of_tensor(tensor, layout)
        return new_stand_in(meta_tensor, storage, device)


def possible_copy(tensor: StandIn, owner: int) -> StandIn:
    """Return ``tensor.to(device)`` for the device of an owner, which may be the tensor's own."""
    record = tensor.shared_storage.record
    with _torch_private.unobserved():
        allocation = record.allocate(tensor.numel() * tensor.element_size(), owner)
        allocation.source = tensor.allocation
        layout = Layout.of(tensor.meta_tensor)
        meta_tensor = layout.view(torch.UntypedStorage(layout.storage_bytes, device="meta"))
        storage = SharedStorage(record, allocation, tensor.shared_storage.contents)
        return new_stand_in(meta_tensor, storage, tensor.device)
