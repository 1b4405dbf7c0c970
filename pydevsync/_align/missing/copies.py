"""Keeps a transfer a copy when the CPU stands in for the GPU.

``data[:8].cuda().div_(255)`` must not change ``data``, and weights that were put aside with
``.cpu()`` must not go on training. But ``.cuda()`` of what is there already must be no copy. So a
storage that was meant for the GPU carries a mark.
"""

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedTensorMixin

from pydevsync import _torch_private

_MARK = "_pydevsync_meant_for_gpu"
_any_marked = False


def _storage_of(value: object) -> torch.UntypedStorage | None:
    if torch.compiler.is_compiling() or not isinstance(value, Tensor):
        return None
    with _torch_private.without_function_modes():
        if value.is_cpu and _torch_private.has_storage(value):
            return value.untyped_storage()
    return None


def mark_storage(storage: object) -> None:
    global _any_marked
    _any_marked = True
    vars(storage)[_MARK] = True


def mark(value: object) -> None:
    storage = _storage_of(value)
    if storage is not None:
        mark_storage(storage)


def is_marked(value: object) -> bool:
    if torch.compiler.is_compiling() or not _any_marked:
        return False
    return hasattr(_storage_of(value), _MARK)


def as_if_on_gpu(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the GPU, copied if it is still the source.

    A tensor that autograd follows is never copied, so that it stays a leaf and gets its gradient.
    """
    if result is source:
        if is_marked(source) or (result.requires_grad and torch.is_grad_enabled()):
            return result
        if not isinstance(result, UninitializedTensorMixin):
            result = result.clone()
    mark(result)
    return result


def as_if_on_host(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the CPU, copied if it was on the GPU."""
    if result is source and is_marked(source) and not isinstance(result, UninitializedTensorMixin):
        return result.clone()
    return result
