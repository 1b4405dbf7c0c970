"""Private names that make a tensor which claims a device, and has no memory there."""

from typing import TypeVar

import torch
from torch import Tensor

from pydevsync._torch_private.table import Feature, uses


class Unallocated(Tensor):
    """The base of our tensors that stand in for a ``Tensor`` while a dispatch mode is active."""


_Subclass = TypeVar("_Subclass", bound=Tensor)


@uses("torch.Tensor._make_wrapper_subclass", disables=(Feature.PLANNING, Feature.TRANSFORMERS))
def new_unallocated(cls: type[_Subclass], like: Tensor, device: torch.device) -> _Subclass:
    """Return a tensor on a device, with the dtype, shape and strides of another and no memory."""
    return Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=like.dtype,
        device=device,
    )


@uses("torch._C._DisableTorchDispatch", disables=(Feature.PLANNING, Feature.TRANSFORMERS))
def take_layout(tensor: Tensor, other: Tensor) -> None:
    """Give a tensor without memory the dtype, shape and strides of another, in place."""
    with torch._C._DisableTorchDispatch():
        tensor.data = other
