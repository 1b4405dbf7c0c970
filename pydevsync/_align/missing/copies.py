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
    """Return the storages of the CPU tensors among ``values``, and in their lists.

    The caller turns function modes off. Every operation comes here, so the loop is written out.
    """
    storages = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cpu and _torch_private.has_storage(value):
                storages.append(value.untyped_storage())
        elif isinstance(value, (list, tuple)):
            storages += _storages_of(tensors_in(value))
    return storages


def mark_storage(storage: object) -> None:
    global any_marked
    any_marked = True
    setattr(storage, _MARK, True)


def mark(value: object) -> None:
    if torch.compiler.is_compiling():
        return
    with _torch_private.without_function_modes():
        for storage in _storages_of([value]):
            mark_storage(storage)


def is_marked(value: object) -> bool:
    """Whether a tensor would be on the GPU, or a device is that of such a tensor."""
    if torch.compiler.is_compiling() or not any_marked:
        return False
    if not isinstance(value, Tensor):
        return value is GPU
    with _torch_private.without_function_modes():
        return any(hasattr(storage, _MARK) for storage in _storages_of([value]))


def pass_on(operands: Iterable[object], result: Any) -> Any:
    """Return a call's ``result``, with its new storages marked if an operand is marked."""
    if torch.compiler.is_compiling() or not any_marked:
        return result
    if type(result) is torch.device:
        return GPU if result == GPU and any(map(is_marked, operands)) else result
    if type(result) is torch.Size or not isinstance(result, (Tensor, list, tuple)):
        return result
    with _torch_private.without_function_modes():
        unmarked = [storage for storage in _storages_of([result]) if not hasattr(storage, _MARK)]
        if not unmarked:
            return result
        sources = {id(storage): storage for storage in _storages_of(operands)}
    if any(hasattr(source, _MARK) for source in sources.values()):
        for storage in unmarked:
            if id(storage) not in sources:
                setattr(storage, _MARK, True)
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
