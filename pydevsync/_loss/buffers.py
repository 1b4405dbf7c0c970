"""Recycles the large CPU buffers of the losses, so that a training loop pays for fresh pages once.

The pool holds ordinary torch storages, so a tensor on one can be kept, resized, saved or shared
like any other. A storage is lent again only when nothing but the pool refers to it. On an
accelerator, torch's caching allocator does this already.
"""

import atexit
import dataclasses
import os
import sys
import threading
import time

import torch
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import backend_for

# The C library keeps smaller blocks itself.
_SMALLEST_BYTES = 1 << 20
# In a loop that is slower than this, fresh pages are a small part of a step.
_IDLE_SECONDS = 10.0


@dataclasses.dataclass(eq=False)
class _Buffer:
    """A storage of the pool.

    Attributes:
        address: Where its memory was when the pool adopted it.
        capacity: How many bytes it had then.
        used_bytes: How many of them its last tensor had.
        lent_at: When that tensor got it, by ``time.monotonic``.
    """

    storage: torch.UntypedStorage
    address: int
    capacity: int
    used_bytes: int
    lent_at: float

    def is_idle(self) -> bool:
        """Return whether no tensor uses the storage, and no variable but ours names it."""
        is_unnamed = sys.getrefcount(self.storage) == 2  # our field, and the call's argument
        return is_unnamed and _torch_private.storage_use_count(self.storage) == 1

    def is_unchanged(self) -> bool:
        """Return whether its last user has neither resized it, shared it nor given it to NumPy."""
        storage = self.storage
        is_in_place = storage.data_ptr() == self.address and storage.nbytes() == self.capacity
        return is_in_place and storage.resizable()  # NumPy's use turns that off


class _Pool:
    """Holds buffers, both lent and idle, in the order in which they were last lent."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must, since it has neither our thread nor an unheld lock."""
        self._lock = threading.Lock()
        self._buffers: list[_Buffer] = []
        self._has_watcher = False

    def clear(self) -> None:
        with self._lock:
            self._buffers.clear()

    def reuse(self, tensor: Tensor, limit: int) -> bool:
        """Move a new tensor to the smallest idle buffer that fits, or else adopt its own storage.

        Batches vary in length, so a buffer also takes a tensor of down to half its size.

        Args:
            limit: The most bytes that the pool may hold.

        Returns:
            Whether the tensor got a buffer that had been used before.
        """
        size = tensor.nbytes
        with self._lock:
            self._forget_beyond(limit)
            if size > limit:
                return False
            idle = self._collect_idle()
            fitting = [buffer for buffer in idle if size <= buffer.capacity <= 2 * size]
            if fitting:
                self._lend(min(fitting, key=lambda buffer: buffer.capacity), tensor)
                return True
            # The new storage fits whatever the slightly smaller buffers did, so it replaces them.
            for buffer in idle:
                if buffer.capacity < size <= 2 * buffer.capacity:
                    self._buffers.remove(buffer)
            self._adopt(tensor.untyped_storage())
            self._forget_beyond(limit)
            return False

    def _collect_idle(self) -> list[_Buffer]:
        """Return the buffers that can be lent, and drop the idle ones that were changed."""
        idle = []
        for buffer in list(self._buffers):
            if not buffer.is_idle():
                continue
            if buffer.is_unchanged():
                idle.append(buffer)
            else:
                self._buffers.remove(buffer)
        return idle

    def _lend(self, buffer: _Buffer, tensor: Tensor) -> None:
        size = tensor.nbytes
        tensor.set_(buffer.storage, 0, tensor.shape, tensor.stride())
        if size < buffer.used_bytes:
            # torch.save writes a whole storage, and must not find an earlier gradient there.
            all_bytes = tensor.new_empty(0, dtype=torch.uint8).set_(buffer.storage)
            all_bytes[size : buffer.used_bytes].zero_()
        buffer.used_bytes = size
        buffer.lent_at = time.monotonic()
        self._buffers.remove(buffer)
        self._buffers.append(buffer)

    def _adopt(self, storage: torch.UntypedStorage) -> None:
        """Add a storage to the pool, unless no thread can be started to drop it later."""
        if not self._has_watcher:
            watcher = threading.Thread(
                target=self._drop_unused_buffers, name="pydevsync-buffers", daemon=True
            )
            try:
                watcher.start()
            except RuntimeError:  # Python is ending, or the process may have no more threads
                return
            self._has_watcher = True
        size = storage.nbytes()
        buffer = _Buffer(
            storage, storage.data_ptr(), capacity=size, used_bytes=size, lent_at=time.monotonic()
        )
        self._buffers.append(buffer)

    def _forget_beyond(self, limit: int) -> None:
        """Drop the oldest buffers. One that is still lent is freed by its last tensor, as usual."""
        total = sum(buffer.capacity for buffer in self._buffers)
        while total > limit:
            oldest = self._buffers.pop(0)
            total -= oldest.capacity

    def _drop_unused_buffers(self) -> None:
        """Drop each buffer when it has not been asked for in a while, and end with the last."""
        while True:
            time.sleep(_IDLE_SECONDS / 10)
            with self._lock:
                cutoff = time.monotonic() - _IDLE_SECONDS
                self._buffers = [buffer for buffer in self._buffers if buffer.lent_at > cutoff]
                if not self._buffers:
                    self._has_watcher = False
                    return


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
# Else the watcher might be freeing a storage, inside torch, just as Python ends its thread.
atexit.register(_pool.clear)


def prepare_buffer(tensor: Tensor) -> Tensor:
    """Give a tensor that was just allocated the memory that is quickest to write, and return it."""
    if tensor.nbytes < _SMALLEST_BYTES:
        return tensor
    if tensor.is_cpu and _pool.reuse(tensor, limit=_settings.recycle_bytes()):
        return tensor
    return backend_for(tensor.device).advise_huge_pages(tensor)
