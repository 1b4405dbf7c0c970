"""Keeps a transfer a copy, and nothing else, when the CPU stands in for the GPU.

``data[:8].cuda().div_(255)`` must not change ``data``, and weights that were put aside with
``.cpu()`` must not go on training. But ``all_reduce(loss.cuda())`` must change a ``loss`` that is
there already. So a storage that would be on the GPU carries a *mark*, and operations pass it on.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.calls import tensors_in

_MARK_ATTRIBUTE = "_pydevsync_meant_for_gpu"
_UNINITIALIZED_TYPES = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)

# The ``.device`` of a marked tensor. Only its identity tells it from any other CPU device.
MARKED_DEVICE = torch.device("cpu")
# Until the first mark is made, the function mode need not look for any.
any_marked = False


def _cpu_storages_in(values: Iterable[object]) -> list[torch.UntypedStorage]:
    """Return the storages of the CPU tensors among ``values``, and in their lists.

    The caller turns function modes off. Every operation comes here, so the loop is written out.
    """
    storages = []
    for value in values:
        if isinstance(value, Tensor):
            if value.is_cpu and _torch_private.has_storage(value):
                storages.append(value.untyped_storage())
        elif isinstance(value, (list, tuple)):
            storages += _cpu_storages_in(tensors_in(value))
    return storages


def mark_storage(storage: object) -> None:
    """Note that a storage would be on the GPU."""
    global any_marked
    any_marked = True
    setattr(storage, _MARK_ATTRIBUTE, True)


def mark(tensor: Tensor) -> None:
    """Note that a tensor, and so each of its views, would be on the GPU."""
    if torch.compiler.is_compiling():
        return
    with _torch_private.without_function_modes():
        for storage in _cpu_storages_in([tensor]):
            mark_storage(storage)


def is_marked(value: object) -> bool:
    """Return whether a value is a tensor that would be on the GPU, or the device of one."""
    if torch.compiler.is_compiling() or not any_marked:
        return False
    if not isinstance(value, Tensor):
        return value is MARKED_DEVICE
    with _torch_private.without_function_modes():
        return any(hasattr(storage, _MARK_ATTRIBUTE) for storage in _cpu_storages_in([value]))


def propagate(operands: Iterable[object], result: object) -> object:
    """Return a call's ``result``, with its new storages marked if an operand is marked."""
    if torch.compiler.is_compiling() or not any_marked:
        return result
    if type(result) is torch.device:
        is_device_of_marked = result == MARKED_DEVICE and any(map(is_marked, operands))
        return MARKED_DEVICE if is_device_of_marked else result
    if type(result) is torch.Size or not isinstance(result, (Tensor, list, tuple)):
        return result
    with _torch_private.without_function_modes():
        unmarked = [
            storage
            for storage in _cpu_storages_in([result])
            if not hasattr(storage, _MARK_ATTRIBUTE)
        ]
        if not unmarked:
            return result
        operand_storages = {id(storage): storage for storage in _cpu_storages_in(operands)}
    if any(hasattr(storage, _MARK_ATTRIBUTE) for storage in operand_storages.values()):
        for storage in unmarked:
            # An operand that is only written to, as by copy_, stays on the host.
            if id(storage) not in operand_storages:
                setattr(storage, _MARK_ATTRIBUTE, True)
    return result


def _clone(tensor: Tensor) -> Tensor:
    """Return a copy, unless the tensor belongs to a lazy module and has no values yet."""
    return tensor if isinstance(tensor, _UNINITIALIZED_TYPES) else tensor.clone()


def as_if_on_gpu(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the GPU, copied if it was on the host."""
    if result is source and not is_marked(source):
        result = _clone(result)
    mark(result)
    return result


def as_if_on_host(source: object, result: Tensor) -> Tensor:
    """Return the ``result`` of sending ``source`` to the CPU, copied if it was on the GPU."""
    if result is source and is_marked(source):
        return _clone(result)
    return result
