"""What a wrapper holds on its devices between steps, and when it lets go of it."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

from pydevsync._parallel.hooks import HookWatch
from pydevsync._parallel.move_watch import MoveWatch
from pydevsync._parallel.replicas import Replicas
from pydevsync._parallel.resident import ResidentWeights


class ReplicaCache:
    """The replicas of each grad mode, and the one copy of the weights that they share.

    The modes have their own replicas since a checkpoint runs its replica again in the backward
    pass, which may come after a call under ``no_grad``. A step takes its replicas out and puts them
    back at its end, so those of a step that has raised are not used again.
    """

    def __init__(self) -> None:
        self.resident = ResidentWeights()
        self._lock = threading.RLock()
        self._steps_in_progress = 0
        # The key of these two is whether grad mode is on.
        self._replicas: dict[bool, Replicas] = {}
        self._hook_watches: dict[bool, HookWatch] = {}
        self._move_watch: MoveWatch | None = None
        self._has_released_since_step = False

    @contextlib.contextmanager
    def held_for_step(self) -> Iterator[None]:
        """Make the steps of other threads wait, and free nothing that this step may be using."""
        with self._lock:
            self._steps_in_progress += 1
            try:
                yield
            finally:
                self._steps_in_progress -= 1
                self._has_released_since_step = False

    def take(self, model: nn.Module, devices: list[torch.device]) -> Replicas | None:
        """Remove this grad mode's replicas, and return them if they still match the model."""
        grad_enabled = torch.is_grad_enabled()
        if any(cached.wrapper_devices != devices for cached in self._replicas.values()):
            self.clear()
        replicas = self._replicas.pop(grad_enabled, None)
        # The other mode's replicas would keep the old values of the weights beside the new.
        self._release_unused()
        if replicas is not None and replicas.is_current(model):
            return replicas
        self._hook_watches.pop(grad_enabled, None)
        self._move_watch = None
        return None

    def put(self, replicas: Replicas) -> None:
        """Keep the replicas of a step that has ended."""
        grad_enabled = torch.is_grad_enabled()
        if not grad_enabled and any(replica.is_changed for replica in replicas.copies):
            replicas.release()  # with whatever forward has stored in them
        self._replicas[grad_enabled] = replicas
        if self._move_watch is None:
            tensors = replicas.object_graph.tensors.values()
            self._move_watch = MoveWatch(tensors, replicas.primary_device, self._on_memory_freed)
        self._move_watch.renew()

    def hook_watch(self, replicas: Replicas, reported_paths: set[str]) -> HookWatch:
        """Return the watch over the hooks of the model, which lasts as long as these replicas."""
        grad_enabled = torch.is_grad_enabled()
        if grad_enabled not in self._hook_watches:
            self._hook_watches[grad_enabled] = HookWatch(replicas.model, reported_paths)
        return self._hook_watches[grad_enabled]

    def clear(self) -> None:
        with self._lock:
            self.resident.clear()
            self._replicas = {}
            self._hook_watches = {}
            self._move_watch = None

    def _release_unused(self) -> None:
        for replicas in self._replicas.values():
            replicas.release_if_unused()

    def _on_memory_freed(self, parameter_id: int, *, has_model_moved: bool) -> None:
        """Free the copies of a parameter that has new memory, unless a step is using them."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._steps_in_progress > 0:  # on this thread, which the lock lets in again
                return
            if has_model_moved:
                self.clear()
            self.resident.forget(parameter_id)
            if not self._has_released_since_step:
                self._has_released_since_step = True
                self._release_unused()
        finally:
            self._lock.release()
