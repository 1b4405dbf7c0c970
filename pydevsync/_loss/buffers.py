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
    storage: torch.UntypedStorage
    address: int
    capacity: int
    used_bytes: int
    lent_at: float

    def is_idle(self) -> bool:
        """Whether no tensor uses the storage, and no variable but ours names it."""
        is_unnamed = sys.getrefcount(self.storage) == 2  # our field, and the call's argument
        return is_unnamed and _torch_private.storage_use_count(self.storage) == 1

    def is_unchanged(self) -> bool:
        """Whether its last user has left it as it was: not resized, shared or given to NumPy."""
        storage = self.storage
        is_in_place = (storage.data_ptr(), storage.nbytes()) == (self.address, self.capacity)
        return is_in_place and storage.resizable()


class _Pool:
    """Holds buffers, both lent and idle, in the order in which they were last lent."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child must, since it has neither our thread nor an unheld lock."""
        self._lock = threading.Lock()
        self._buffers: list[_Buffer] = []
        self._is_watched = False

    def clear(self) -> None:
        with self._lock:
            self._buffers.clear()

    def reuse(self, tensor: Tensor, limit: int) -> bool:
        """Move a new tensor to the smallest idle buffer that fits, or else adopt its own storage.

        Batches vary in length, so a buffer also serves a tensor of down to half its size.
        """
        size = tensor.nbytes
        with self._lock:
            self._forget_beyond(limit)
            if size > limit:
                return False
            idle = self._idle_buffers()
            fitting = [buffer for buffer in idle if size <= buffer.capacity <= 2 * size]
            if fitting:
                self._lend(min(fitting, key=lambda buffer: buffer.capacity), tensor)
                return True
            for buffer in idle:
                if buffer.capacity < size <= 2 * buffer.capacity:
                    self._buffers.remove(buffer)
            self._adopt(tensor.untyped_storage())
            self._forget_beyond(limit)
            return False

    def _idle_buffers(self) -> list[_Buffer]:
        idle = []
        for buffer in [buffer for buffer in self._buffers if buffer.is_idle()]:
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
            tensor.new_empty(0, dtype=torch.uint8).set_(buffer.storage)[
                size : buffer.used_bytes
            ].zero_()
        buffer.used_bytes = size
        buffer.lent_at = time.monotonic()
        self._buffers.remove(buffer)
        self._buffers.append(buffer)

    def _adopt(self, storage: torch.UntypedStorage) -> None:
        if not self._is_watched:
            watcher = threading.Thread(target=self._watch, name="pydevsync-buffers", daemon=True)
            try:
                watcher.start()
            except RuntimeError:  # Python is ending, or the process may have no more threads
                return
            self._is_watched = True
        size = storage.nbytes()
        self._buffers.append(_Buffer(storage, storage.data_ptr(), size, size, time.monotonic()))

    def _forget_beyond(self, limit: int) -> None:
        """Drop the oldest buffers. One that is still lent is freed by its last tensor, as usual."""
        total = sum(buffer.capacity for buffer in self._buffers)
        while total > limit:
            total -= self._buffers.pop(0).capacity

    def _watch(self) -> None:
        """Drop each buffer when it has not been asked for in a while, and end with the last."""
        while True:
            time.sleep(_IDLE_SECONDS / 10)
            with self._lock:
                oldest = time.monotonic() - _IDLE_SECONDS
                self._buffers = [buffer for buffer in self._buffers if buffer.lent_at > oldest]
                if not self._buffers:
                    self._is_watched = False
                    return


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)
# Else the watcher might be freeing a storage, inside torch, just as Python ends its thread.
atexit.register(_pool.clear)


def prepare_buffer(tensor: Tensor) -> Tensor:
    """Return a tensor that was just allocated, with the memory that is quickest to write to."""
    if tensor.nbytes < _SMALLEST_BYTES:
        return tensor
    if tensor.is_cpu and _pool.reuse(tensor, _settings.recycle_bytes()):
        return tensor
    return backend_for(tensor.device).fresh(tensor)
