"""Operations that have been deferred, and the checks that they still give what they would have."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from pydevsync import _torch_private
from pydevsync._backends import backend_for, memory

_INPUT_CHANGED_MESSAGE = (
    "pydevsync: these logits are built only when they are read, and the head's weights or its "
    "input have changed since the forward pass. Read them before the change, as by "
    "logits = logits.detach().clone(), or train without the fused head."
)

_serial_numbers = itertools.count()
# The threads of DataParallel and of autograd may all reach one value.
_lock = threading.RLock()
_to_build_before_step: "weakref.WeakSet[Value]" = weakref.WeakSet()
_step_hook: RemovableHandle | None = None


def _fingerprint(tensor: Tensor) -> Tensor:
    with _torch_private.unobserved():
        return backend_for(tensor.device).fingerprint_many([tensor])


class Input:
    """An ordinary tensor that a deferred operation will read.

    Attributes:
        tensor: An alias that keeps the present memory, even if the original is given another.
    """

    def __init__(self, original: Tensor) -> None:
        self._original = original
        self.tensor = original.detach()
        self._version = _torch_private.version_of(original)
        self._fingerprint: Tensor | None = None

    def record_fingerprint(self) -> None:
        """Remember the contents, and compare those from now on.

        The version alone would miss writes through ``.data``, and those of some optimizers.
        """
        if self._fingerprint is None and self._has_memory() and self.is_unchanged():
            self._fingerprint = _fingerprint(self.tensor)

    def _has_memory(self) -> bool:
        return self.tensor.untyped_storage().nbytes() > 0 and memory.is_materialized(self.tensor)

    def is_unchanged(self) -> bool:
        """Return whether it holds what it did. With a fingerprint, the host waits to find out."""
        is_freed = self.tensor.numel() > 0 and self.tensor.untyped_storage().nbytes() == 0
        if is_freed:
            return False
        if self._fingerprint is None:
            return _torch_private.version_of(self.tensor) == self._version
        return torch.equal(_fingerprint(self.tensor), self._fingerprint)

    def is_still_original(self) -> bool:
        """Return whether the original has kept this memory, which ``module.to`` takes from it."""
        return self._original.untyped_storage() is self.tensor.untyped_storage()


class Value:
    """The result of one deferred operation on other values and on inputs.

    A value may be a view of another, and one that has been built may be written to. So all the
    values that are connected are built together, in the order in which they were made.

    Args:
        compute: Takes the tensors of the inputs. The parents have been built by then.
        parents: The values that ``compute`` reads.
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

    def _connected_values(self) -> list["Value"]:
        """Return the values that are built together with this one, oldest first."""
        connected = {self}
        waiting = [self]
        with _lock:
            while waiting:
                value = waiting.pop()
                unseen = {*value._parents, *value._children} - connected
                connected |= unseen
                waiting += unseen
        return sorted(connected, key=lambda value: value._serial_number)

    def _all_inputs(self) -> list[Input]:
        return [input for value in self._connected_values() for input in value._inputs]

    def can_be_recomputed(self) -> bool:
        """Return whether the operands that it came from would still give this value."""
        if self.tensor is not None:
            return False
        inputs = self._all_inputs()
        return all(input.is_still_original() and input.is_unchanged() for input in inputs)

    def build(self, reader: str) -> Tensor:
        """Return the tensor, and compute it if this is the first time.

        Args:
            reader: What needs the tensor, such as a torch function's name, for ``on_build``.

        Raises:
            RuntimeError: An input has changed.
        """
        with _lock:
            if self.tensor is None and not self._try_to_build(reader):
                raise RuntimeError(_INPUT_CHANGED_MESSAGE)
        assert self.tensor is not None
        return self.tensor

    def _try_to_build(self, reader: str) -> bool:
        """Build all the connected values. Return False, and build none, if an input has changed."""
        values = self._connected_values()
        if not all(input.is_unchanged() for input in self._all_inputs()):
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
            self.tensor = self._compute(*[input.tensor for input in self._inputs])
        self._compute = None
        self._on_build = None
        self._parents = ()
        self._inputs = ()

    def release(self, *, is_built_before_step: bool) -> None:
        """Prepare to be held by code that may change the inputs before it reads the value.

        Args:
            is_built_before_step: Whether to build it if it is still held when an optimizer steps.
        """
        for value in self._connected_values():
            value._on_build = None
            for input in value._inputs:
                input.record_fingerprint()
            if is_built_before_step and value._inputs:
                _schedule_build_before_step(value)


def _schedule_build_before_step(value: Value) -> None:
    global _step_hook
    with _lock:
        _to_build_before_step.add(value)
        if _step_hook is None:
            _step_hook = register_optimizer_step_pre_hook(_build_held_values)


def _build_held_values(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Build the values that are still held. One whose inputs have changed raises when read."""
    with _lock:
        for value in list(_to_build_before_step):
            if value.tensor is None:
                value._try_to_build("an optimizer's step")
        _to_build_before_step.clear()
