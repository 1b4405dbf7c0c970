"""Keeps a transfer a copy, and nothing else, when the CPU stands in for the GPU.

``data[:8].cuda().div_(255)`` must not change ``data``, and weights that were put aside with
``.cpu()`` must not go on training. But ``all_reduce(loss.cuda())`` must change a ``loss`` that is
there already. So a storage that would be on the GPU carries a mark, and operations pass it on.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.calls import tensors_in

_MARK = "_pydevsync_meant_for_gpu"
# The ``.device`` of a marked tensor. Only its identity tells it from the host.
GPU = torch.device("cpu")
_UNINITIALIZED = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
any_marked = False


def _storages_of(values: Iterable[object]) -> list[torch.UntypedStorage]:
    """Return the storages of the CPU tensors among ``values``, and in their lists."""
    with _torch_private.without_function_modes():
        return [
            tensor.untyped_storage()
            for value in values
            for tensor in tensors_in(value)
            if tensor.is_cpu and _torch_private.has_storage(tensor)
        ]


def mark_storage(storage: object) -> None:
    global any_marked
    any_marked = True
    vars(storage)[_MARK] = True


def mark(value: object) -> None:
    if not torch.compiler.is_compiling():
        for storage in _storages_of([value]):
            mark_storage(storage)


def is_marked(value: object) -> bool:
    """Whether a tensor would be on the GPU, or a device is that of such a tensor."""
    if torch.compiler.is_compiling() or not any_marked:
        return False
    if not isinstance(value, Tensor):
        return value is GPU
    return any(hasattr(storage, _MARK) for storage in _storages_of([value]))


def pass_on(operands: Iterable[object], result: Any) -> Any:
    """Return a call's ``result``, with its new storages marked if an operand is marked."""
    if torch.compiler.is_compiling() or not any_marked:
        return result
    is_device = isinstance(result, torch.device)
    if not (is_device or tensors_in(result)):
        return result
    sources = _storages_of(operands)
    if not any(hasattr(source, _MARK) for source in sources):
        return result
    if is_device:
        return GPU if result == GPU else result
    source_identities = set(map(id, sources))
    for storage in _storages_of([result]):
        if id(storage) not in source_identities:
            mark_storage(storage)
    return result


def _copied(tensor: Tensor) -> Tensor:
    """Return a copy, unless the tensor belongs to a lazy module and has no values yet."""
    return tensor if isinstance(tensor, _UNINITIALIZED) else tensor.clone()


def as_if_on_gpu(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the GPU, copied if it was on the host."""
    if result is source and not is_marked(source):
        result = _copied(result)
    mark(result)
    return result


def as_if_on_host(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the CPU, copied if it was on the GPU."""
    if result is source and is_marked(source):
        return _copied(result)
    return result
