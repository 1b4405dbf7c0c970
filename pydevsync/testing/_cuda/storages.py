"""Storages on virtual GPUs: making, resizing, and sharing them with other processes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_native: Any = torch._C.StorageBase


class _SharedStorage(NamedTuple):
    """What ``_share_cuda_`` returns, and torch.multiprocessing sends to another process.

    CUDA's handle is here the shared storage on the CPU, which torch knows how to send.
    """

    device_index: int
    handle: UntypedStorage | None
    size_bytes: int
    offset_bytes: int = 0
    ref_counter_handle: None = None
    ref_counter_offset: int = 0
    event_handle: None = None
    event_sync_required: bool = False


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new(
    cls: type, *args: object, device: torch.device | str | int | None = None, **kwargs: object
) -> UntypedStorage:
    """Construct a storage. On a virtual GPU it takes a size, a sequence of bytes, or nothing."""
    if device is None:
        return _native.__new__(cls, *args, **kwargs)
    if torch.device(device).type != "cuda":
        return _native.__new__(cls, *args, device=device, **kwargs)
    arguments = [*args, *kwargs.values()]
    if not arguments:
        arguments = [0]
    (content,) = arguments
    if isinstance(content, int):
        return torch.empty(content, dtype=torch.uint8, device=device).untyped_storage()
    return torch.tensor(content, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if not storage.is_cuda:
        return _native.resize_(storage, size)
    torch.ops.pydevsync_virtual.resize_bytes(_bytes_of(storage), size)
    return storage


def _move_into(storage: UntypedStorage, shared: UntypedStorage) -> None:
    """Make a device's storage use the memory of a shared one on the CPU, and keep that alive."""
    torch.ops.pydevsync_virtual.move_into(_bytes_of(storage), _bytes_of(shared))
    vars(storage)["_shared"] = shared


def _share(storage: UntypedStorage) -> _SharedStorage:
    """Move a storage to the host's shared memory, unless it is there already."""
    shared = vars(storage).get("_shared")
    if not storage.nbytes():
        shared = None
    elif shared is None or shared.data_ptr() != storage.data_ptr():
        shared = UntypedStorage._new_shared(storage.nbytes())
        shared.copy_(storage)
        _move_into(storage, shared)
    return _SharedStorage(storage.device.index, handle=shared, size_bytes=storage.nbytes())


def _open_shared(index: int, shared: UntypedStorage, *unused: object) -> UntypedStorage:
    """Return a storage on a device for one that another process has shared."""
    storage = UntypedStorage(device=torch.device("cuda", index))
    _move_into(storage, shared)
    return storage


def provide() -> None:
    replacements = {
        "__new__": staticmethod(_new),
        "resize_": _resize,
        "_share_cuda_": _share,
        "_new_shared_cuda": staticmethod(_open_shared),
        "_release_ipc_counter_cuda": staticmethod(lambda *args, **kwargs: None),
        "_release_ipc_counter": staticmethod(lambda *args, **kwargs: None),
    }
    for name, value in replacements.items():
        setattr(UntypedStorage, name, value)
