"""``migrate``: a whole tree to one device."""

from typing import Any

import torch

from pydevsync._backends import memory
from pydevsync._collectives.exchange import copy_apart
from pydevsync._collectives.operands import Operands
from pydevsync._collectives.plan import Plan
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._transport.copies import pick


def migrate(
    tree: Any, device: DeviceLike, *, dtype: torch.dtype | None = None, non_blocking: bool = False
) -> Any:
    """``tree`` with every tensor on ``device``. Small tensors travel together.

    Containers are rebuilt with their own types, and other leaves are kept. Memory format and
    autograd are kept too. A tensor that needs no change is returned as it is, and one that is
    listed twice moves once.

    Args:
        dtype: A floating dtype for the floating tensors. Others keep theirs.
        non_blocking: Do not wait for the upload of a large tensor. If it is pinned, it must then
            stay unchanged until the upload ends. A result on the CPU is always complete.

    Raises:
        DeviceMismatch: A tensor is on the meta device.
        ValueError, TypeError: The device, the dtype or the nest is wrong. Nothing has moved.
    """
    return migrate_tensors(tree, device, dtype=dtype, non_blocking=non_blocking)


def migrate_tensors(
    tree: Any, device: DeviceLike, *, dtype: torch.dtype | None = None, non_blocking: bool = False
) -> Any:
    """Move the tensors of a tree as ``migrate`` does, and pass every other leaf on in silence.

    The package calls this one. DataParallel gives one unknown object to all its replicas, as
    torch's does, so it must not call a ``to`` that may work in place.
    """
    device = resolve_device(device, "migrate")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"migrate: dtype is {dtype!r}, but must be a floating dtype, or None.")
    operands = Operands("migrate", [tree], single=True)
    (tensors,), (sources,) = operands.rows, operands.devices
    present = wanted = memory.dtypes(tensors)
    if dtype is not None:
        wanted = [dtype if old.is_floating_point else old for old in present]
    dtypes = None if dtype is None else wanted
    plan = Plan([sources], operands.to([device], wanted), dtypes=dtypes, non_blocking=non_blocking)

    if dtype is None and device not in sources and len(set(map(id, tensors))) == len(tensors):
        return operands.tree(copy_apart(tensors, plan)[0])
    places = {id(tensor): index for index, tensor in enumerate(tensors)}
    moving = [i for i in sorted(places.values()) if sources[i] != device or wanted[i] != present[i]]
    (moved,) = copy_apart(pick(tensors, moving), plan.only(moving))
    results = dict(zip(map(id, pick(tensors, moving)), moved, strict=True))
    return operands.tree(list(map(results.get, map(id, tensors), tensors)))
