"""The public context manager and decorator ``auto_align``."""

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar, cast

from pydevsync import _torch_private
from pydevsync._align.mode import aligning
from pydevsync._align.moves import Move
from pydevsync._align.patches import patched
from pydevsync._align.policy import Policy

MAX_BYTES = 2**30
Function = TypeVar("Function", bound=Callable[..., object])


def check_max_bytes(caller: str, max_bytes: object) -> None:
    """Raise ``ValueError`` unless ``max_bytes`` is a number of at least 0."""
    is_valid = isinstance(max_bytes, (int, float)) and max_bytes >= 0
    if not is_valid or isinstance(max_bytes, bool):
        raise ValueError(f"{caller}: max_bytes is {max_bytes!r}, but must be 0 or above.")


class _OpenBlocks(threading.local):
    """A thread's blocks of one ``auto_align`` that have not ended yet, innermost last."""

    def __init__(self) -> None:
        self.stacks: list[contextlib.ExitStack] = []


class auto_align:
    """Inside this context, or decorated function, operands may be on different devices.

    An operand that is written fixes the device. Otherwise a layer runs on the accelerator that
    holds its weight, and any other call on the one that holds the most bytes. The other operands
    are copied there at each call, and their gradients go back. What torch accepts already is left
    alone, except that a copy between devices that corrupt it goes through the host. It holds for
    this thread, its backward passes and our DataParallel's workers; :func:`install` covers the
    process.

    Args:
        strict: Repair nothing, and raise ``DeviceMismatch`` with the line, the devices and the fix.
        max_bytes: Raise ``DeviceMismatch`` rather than move a larger tensor.
        fast_loss: Send torch's cross-entropy to our kernels.
    """

    def __init__(
        self, *, strict: bool = False, max_bytes: int = MAX_BYTES, fast_loss: bool = False
    ) -> None:
        check_max_bytes("auto_align", max_bytes)
        self._policy = Policy(strict=bool(strict), max_bytes=max_bytes, fast_loss=bool(fast_loss))
        self._open_blocks = _OpenBlocks()

    @property
    def moves(self) -> list[Move]:
        """The copies so far, summed by line, operator and pair of devices, most bytes first."""
        return self._policy.move_log.moves()

    def __call__(self, function: Function) -> Function:
        return cast(Function, _torch_private.decorate(lambda: self, function))

    def __enter__(self) -> "auto_align":
        stack = contextlib.ExitStack()
        stack.enter_context(patched())
        stack.enter_context(aligning(self._policy))
        self._open_blocks.stacks.append(stack)
        return self

    def __exit__(self, *_: object) -> None:
        self._open_blocks.stacks.pop().close()
