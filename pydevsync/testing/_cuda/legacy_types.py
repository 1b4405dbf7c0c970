"""``torch.cuda.FloatTensor`` and its kind, which a CPU build of torch refuses outright."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pydevsync._integrations import tensor_types
from pydevsync._patches import Patch

_default_type_is_cuda = False


def _construct(cuda_type: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Return what ``cuda_type(*args, **kwargs)`` does in a CUDA build."""
    template = torch.empty(0, dtype=cuda_type.dtype, layout=cuda_type.layout, device="cuda")
    return template.new(*args, **kwargs)


def _set_default_tensor_type(set_default: Callable[[object], None], t: object) -> None:
    """Set a CUDA type as its CPU type and a default device. ``t`` is torch's name for it."""
    global _default_type_is_cuda
    is_cuda = tensor_types.as_cuda_type(t) is not None
    set_default(tensor_types.cpu_type(t) if is_cuda else t)
    if is_cuda != _default_type_is_cuda:
        torch.set_default_device("cuda" if is_cuda else None)
    _default_type_is_cuda = is_cuda


def patches() -> Iterator[Patch]:
    yield from tensor_types.patches(_construct)
    yield Patch(
        owner="torch",
        name="set_default_tensor_type",
        reason="A CUDA type makes a virtual GPU the default device.",
        feature=tensor_types.FEATURE,
        value=_set_default_tensor_type,
        optional=True,
    )
