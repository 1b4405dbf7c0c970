"""Private names that turn tensors into the handles of torch's stable C interface, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._torch_private.table import always, uses


@uses(
    "torch._C._aoti.unsafe_alloc_void_ptr_from_tensor",
    "torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs",
    fallback=always(None),
    effect="The results of many small tensors are allocated one by one, which is slower.",
)
def handle_of(tensor: Tensor) -> object | None:
    """Return a capsule with a new handle, which must be given back to become a tensor again."""
    return torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor)


@uses(
    "torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs",
    fallback=always([]),
    effect="The results of many small tensors are allocated one by one, which is slower.",
)
def tensors_of(handles: Sequence[object]) -> list[Tensor]:
    """Return the tensors behind some capsules, and end their handles."""
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs(handles)  # type: ignore[arg-type]
