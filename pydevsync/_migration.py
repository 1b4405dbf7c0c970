"""``migrate``, which moves all the tensors of a tree to one device."""

import operator
from typing import Any

import torch

from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import copy_with_separate_nodes
from pydevsync._collectives.operands import Operands
from pydevsync._collectives.plan import Plan
from pydevsync._devices import DeviceLike, resolve_device
from pydevsync._transport.copies import pick
from pydevsync._tree import opaque
from pydevsync._tree.parts import LEAF_TYPES, tensors_held_by


def migrate(
    tree: Any,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> Any:
    """Return ``tree`` with every tensor on ``device``. Small tensors travel together.

    Containers are rebuilt with their own types. Memory format and autograd are kept. A tensor that
    needs no change is returned as it is, and one that is listed twice moves once.

    Any other object that has a method ``to``, except a module, is moved by ``to(device)``, which
    may work in place. The remaining leaves are kept, with a warning if one holds a tensor that
    should have changed.

    Args:
        dtype: A floating dtype for the floating tensors. Others keep theirs.
        non_blocking: Do not wait for the upload of a large tensor. If it is pinned, it must then
            stay unchanged until the upload ends. A result on the CPU is always complete.

    Raises:
        DeviceMismatch: A tensor is on the meta device.
        ValueError, TypeError: The device, the dtype or the nest is wrong. Nothing has moved.
    """
    device = resolve_device(device, "migrate")
    operands = Operands("migrate", [tree], single=True)
    tensors = _move_tensors(operands, device, dtype, non_blocking)
    return operands.tree(tensors, _move_objects(operands, device, dtype))


def migrate_tensors(
    tree: object,
    device: DeviceLike,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> Any:
    """Move the tensors of a tree as ``migrate`` does, and pass every other leaf on in silence.

    The rest of the package calls this, and not ``migrate``. DataParallel gives one unknown object
    to all its replicas, as torch's does, so it must not call a ``to`` that may work in place.
    """
    device = resolve_device(device, "migrate")
    operands = Operands("migrate", [tree], single=True)
    return operands.tree(_move_tensors(operands, device, dtype, non_blocking))


def _move_tensors(
    operands: Operands, device: torch.device, dtype: torch.dtype | None, non_blocking: bool
) -> Tensors:
    """Return the tree's tensors on ``device``. Those that need no change are not copied."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"migrate: dtype is {dtype!r}, but must be a floating dtype, or None.")
    (tensors,) = operands.rows
    (old_devices,) = operands.devices
    old_dtypes = memory.dtypes(tensors)
    new_dtypes = old_dtypes
    if dtype is not None:
        casts = {old: dtype if old.is_floating_point else old for old in set(old_dtypes)}
        new_dtypes = list(map(casts.__getitem__, old_dtypes))
    plan = Plan(
        [old_devices],
        operands.to([device], new_dtypes),
        dtypes=None if dtype is None else new_dtypes,
        non_blocking=non_blocking,
    )

    # In the usual case every tensor changes and none is listed twice. It needs no Python loop.
    all_change = device not in old_devices or all(map(operator.is_not, old_dtypes, new_dtypes))
    if all_change and len(set(map(id, tensors))) == len(tensors):
        (copies,) = copy_with_separate_nodes(tensors, plan)
        return copies

    index_by_id = {id(tensor): index for index, tensor in enumerate(tensors)}
    changing = [
        index
        for index in sorted(index_by_id.values())
        if old_devices[index] != device or new_dtypes[index] != old_dtypes[index]
    ]
    originals = pick(tensors, changing)
    (copies,) = copy_with_separate_nodes(originals, plan.only(changing))
    copy_by_id = dict(zip(map(id, originals), copies, strict=True))
    return [copy_by_id.get(id(tensor), tensor) for tensor in tensors]


def _move_objects(
    operands: Operands, device: torch.device, dtype: torch.dtype | None
) -> list[tuple[int, object]]:
    """Return the leaves that are no tensors, moved where they can be, with their positions."""
    moved_by_id: dict[int, object] = {}
    results = []
    for position, leaf in operands.others():
        if type(leaf) in LEAF_TYPES:
            continue
        if id(leaf) not in moved_by_id:
            moved_by_id[id(leaf)] = _call_to_method(leaf, device) if _has_to_method(leaf) else leaf
            if not torch.compiler.is_compiling():
                _warn_if_unchanged(operands, position, moved_by_id[id(leaf)], device, dtype)
        results.append((position, moved_by_id[id(leaf)]))
    return results


def _has_to_method(leaf: object) -> bool:
    """Return whether a leaf moves itself. A module is left out, since the program shares it."""
    return not isinstance(leaf, torch.nn.Module) and callable(getattr(type(leaf), "to", None))


def _call_to_method(leaf: Any, device: torch.device) -> object:
    """Return what ``leaf.to(device)`` does, or the leaf itself if that works in place."""
    try:
        result = leaf.to(device)
    except (TypeError, ValueError, AttributeError, LookupError):
        # Without a tensor, its method means something else, such as a change of units.
        if next(tensors_held_by(leaf), None) is None:
            return leaf
        raise
    return leaf if result is None else result


def _warn_if_unchanged(
    operands: Operands, position: int, leaf: object, device: torch.device, dtype: torch.dtype | None
) -> None:
    """Warn of a tensor that has not changed. An object's own ``to`` may leave some on purpose."""
    moves_itself = _has_to_method(leaf)
    if (moves_itself and dtype is None) or opaque.has_warned("migrate", leaf):
        return
    for tensor in tensors_held_by(leaf):
        if not moves_itself and tensor.device != device:
            outcome = f"was not moved to {device}"
        elif dtype is not None and tensor.is_floating_point() and tensor.dtype != dtype:
            outcome = "was not cast"
        else:
            continue
        opaque.warn("migrate", operands.path(0, position), leaf, tensor, outcome)
        return
