"""Operations that have been put off, and the checks that they still give what they would have."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory

_CHANGED = (
    "pydevsync: these logits are built only when they are read, and the head's weights or its "
    "input have changed since the forward pass. Read them before the change, as by "
    "logits = logits.detach().clone(), or train without the fused head."
)

_serial_numbers = itertools.count()
# The threads of DataParallel and of autograd may all reach one value.
_lock = threading.RLock()
_wanted_before_step: "weakref.WeakSet[Value]" = weakref.WeakSet()
_step_hook: object = None


def _fingerprint(tensor: Tensor) -> Tensor:
    with _torch_private.unobserved():
        return backend_for(tensor.device).fingerprint_many([tensor])


class Input:
    """An ordinary tensor that an operation will read later.

    Attributes:
        tensor: It keeps the present memory, even if the original is given another.
    """

    def __init__(self, original: Tensor) -> None:
        self._original = original
        self.tensor = original.detach()
        self._version = _torch_private.version_of(original)
        self._fingerprint: Tensor | None = None

    def seal(self) -> None:
        """Remember the contents. Writes through ``.data``, and some optimizers, have no version."""
        if self._fingerprint is None and self._has_memory() and self.is_unchanged():
            self._fingerprint = _fingerprint(self.tensor)

    def _has_memory(self) -> bool:
        return self.tensor.untyped_storage().nbytes() > 0 and memory.is_materialized(self.tensor)

    def is_unchanged(self) -> bool:
        """Return whether it holds what it did. Once it is sealed, the host waits to find out."""
        if self.tensor.numel() and not self.tensor.untyped_storage().nbytes():
            return False
        if self._fingerprint is None:
            return _torch_private.version_of(self.tensor) == self._version
        return torch.equal(_fingerprint(self.tensor), self._fingerprint)

    def is_still_original(self) -> bool:
        """Return whether the original has kept this memory, which ``module.to`` takes from it."""
        return self._original.untyped_storage() is self.tensor.untyped_storage()


class Value:
    """The result of one operation on other values and on inputs.

    A value may be a view of another, and one that has been built may be written to. So all the
    values that are connected are built together, in the order in which they were made.

    Args:
        compute: Takes the tensors of the inputs. The parents have been built by then.
        on_build: Is told what has read the value, just before it is built.

    Attributes:
        tensor: None until the value is built.
    """

    def __init__(
        self,
        compute: Callable[..., Tensor],
        *,
        parents: Sequence["Value"] = (),
        inputs: Sequence[Input] = (),
        on_build: Callable[[str], None] | None = None,
    ) -> None:
        self.tensor: Tensor | None = None
        self._compute: Callable[..., Tensor] | None = compute
        self._parents = parents
        self._inputs = inputs
        self._on_build = on_build
        self._children: weakref.WeakSet[Value] = weakref.WeakSet()
        self._serial_number = next(_serial_numbers)
        with _lock:
            for parent in parents:
                parent._children.add(self)

    def _connected(self) -> list["Value"]:
        """Return the values that are built together with this one, oldest first."""
        found = {self}
        waiting = [self]
        with _lock:
            while waiting:
                value = waiting.pop()
                unseen = {*value._parents, *value._children} - found
                found |= unseen
                waiting += unseen
        return sorted(found, key=lambda value: value._serial_number)

    def _all_inputs(self) -> list[Input]:
        return [each for value in self._connected() for each in value._inputs]

    def can_be_made_again(self) -> bool:
        """Return whether the operands that it came from would still give this value."""
        if self.tensor is not None:
            return False
        inputs = self._all_inputs()
        return all(each.is_still_original() and each.is_unchanged() for each in inputs)

    def build(self, reader: str) -> Tensor:
        """Return the tensor, and compute it if this is the first time.

        Raises:
            RuntimeError: An input has changed.
        """
        with _lock:
            if self.tensor is None and not self._try_to_build(reader):
                raise RuntimeError(_CHANGED)
        assert self.tensor is not None
        return self.tensor

    def _try_to_build(self, reader: str) -> bool:
        values = self._connected()
        if not all(each.is_unchanged() for each in self._all_inputs()):
            return False
        for value in values:
            if value._on_build is not None:
                value._on_build(reader)
        with torch.inference_mode(False), torch.no_grad(), _torch_private.without_function_modes():
            # Each value lets go of its parents, so those that nobody else holds are freed at once.
            while values:
                values.pop(0)._build_alone()
        return True

    def _build_alone(self) -> None:
        if self._compute is not None:
            self.tensor = self._compute(*[each.tensor for each in self._inputs])
        self._compute = self._on_build = None
        self._parents = self._inputs = ()

    def release(self, *, is_built_before_step: bool) -> None:
        """Prepare to be held by code that may change the inputs before it reads the value.

        Args:
            is_built_before_step: Whether to build it if it is still held when an optimizer steps.
        """
        for value in self._connected():
            value._on_build = None
            for each in value._inputs:
                each.seal()
            if is_built_before_step and value._inputs:
                _build_before_step(value)


def _build_before_step(value: Value) -> None:
    global _step_hook
    with _lock:
        _wanted_before_step.add(value)
        if _step_hook is None:
            _step_hook = register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Build the values that are still held. One that is too late already raises when it is read."""
    with _lock:
        for value in list(_wanted_before_step):
            if value.tensor is None:
                value._try_to_build("an optimizer's step")
        _wanted_before_step.clear()
