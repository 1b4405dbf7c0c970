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
    pass, which may come after a call under ``no_grad``.
    """

    def __init__(self) -> None:
        self.resident = ResidentWeights()
        self._lock = threading.RLock()
        self._steps_in_progress = 0
        self._replicas: dict[bool, Replicas] = {}
        self._hook_watches: dict[bool, HookWatch] = {}
        self._move_watch: MoveWatch | None = None
        self._has_released = False  # since the last step

    @contextlib.contextmanager
    def held_for_step(self) -> Iterator[None]:
        with self._lock:
            self._steps_in_progress += 1
            try:
                yield
            finally:
                self._steps_in_progress -= 1
                self._has_released = False

    def take(self, model: nn.Module, devices: list[torch.device]) -> Replicas | None:
        """Remove this grad mode's replicas, and return them if they still match the model."""
        grad_enabled = torch.is_grad_enabled()
        if any(replicas.named_devices != devices for replicas in self._replicas.values()):
            self.clear()
        kept = self._replicas.pop(grad_enabled, None)
        # The other mode's would keep the old values of the weights beside the new.
        self._release_unused()
        if kept is not None and kept.is_current(model):
            return kept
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
            survey = replicas.survey
            tensors = survey.tensors.values()
            self._move_watch = MoveWatch(tensors, survey.primary_device, self._on_memory_freed)
        self._move_watch.renew()

    def hook_watch(self, replicas: Replicas, reported: set[str]) -> HookWatch:
        grad_enabled = torch.is_grad_enabled()
        if grad_enabled not in self._hook_watches:
            self._hook_watches[grad_enabled] = HookWatch(replicas.survey, reported)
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

    def _on_memory_freed(self, key: int, has_model_moved: bool) -> None:
        """Free the copies of a parameter that has new memory, unless a step is using them."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._steps_in_progress:
                return
            if has_model_moved:
                self.clear()
            self.resident.forget(key)
            if not self._has_released:
                self._has_released = True
                self._release_unused()
        finally:
            self._lock.release()
