"""The values of tensors that have no memory, for a model that reads some on the host.

What follows from the example and the buffers alone, as a mask does, is known exactly. What depends
on a weight is not. Where that turns into integers, as a router's scores do, random numbers take
its place, so that all the indices and counts that follow agree with each other.

Nothing is computed until it is read.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._planning.calls import OperatorCall, leaves_of

# A larger guess repeats along its first dimensions.
MAX_GUESSED_ELEMENTS = 1 << 24


class Layout(NamedTuple):
    """Where the elements of a tensor lie in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(
            tensor.dtype,
            tensor.shape,
            strides=tensor.stride(),
            offset=int(tensor.storage_offset()),
            storage_bytes=tensor.untyped_storage().nbytes(),
        )

    def view(self, storage: torch.UntypedStorage) -> Tensor:
        """Return the tensor that lies in a storage in this way."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def new_storage(self) -> torch.UntypedStorage:
        """Return a storage of zeros on the CPU."""
        return torch.zeros(self.storage_bytes, dtype=torch.uint8, device="cpu").untyped_storage()


def is_integer(dtype: torch.dtype) -> bool:
    """Return whether a dtype is one of the integers or bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


def _guess(layout: Layout, *, equal_rows: bool) -> Tensor:
    """Return ones for integers, and otherwise numbers between 0 and 1.

    They depend on the shape alone, so a checkpoint's second run takes the path of its first.
    """
    shape = layout.shape[-1:] if equal_rows else layout.shape
    while shape.numel() > MAX_GUESSED_ELEMENTS:
        shape = shape[1:]
    if is_integer(layout.dtype):
        guess = torch.ones(shape, dtype=layout.dtype, device="cpu")
    else:
        generator = torch.Generator().manual_seed(0)
        guess = torch.rand(shape, generator=generator, device="cpu").to(layout.dtype)
    return guess.expand(layout.shape)


class Operand(NamedTuple):
    """A tensor as it was when an operator took it.

    Attributes:
        contents: None if they are not known.
        guess_equal_rows: Whether a guess at it has one row repeated.
    """

    contents: "Contents | None"
    layout: Layout
    guess_equal_rows: bool = False

    @property
    def is_guess(self) -> bool:
        return self.contents is None or self.contents.is_guess

    def storage(self) -> torch.UntypedStorage | None:
        """Return the bytes of its storage, or None if they are not known."""
        return None if self.contents is None else self.contents.storage()

    def read(self) -> Tensor:
        """Return the tensor on the CPU, or a guess at it."""
        storage = self.storage()
        if storage is None:
            return _guess(self.layout, equal_rows=self.guess_equal_rows)
        return self.layout.view(storage)


class Contents:
    """The bytes of one storage between two writes, and the way to compute them.

    Args:
        compute: Returns them, and may read the ``operands``.

    Attributes:
        is_guess: Whether they follow from a guess.
    """

    def __init__(
        self, compute: Callable[[], torch.UntypedStorage], operands: list[Operand]
    ) -> None:
        self.is_guess = any(operand.is_guess for operand in operands)
        self._compute: Callable[[], torch.UntypedStorage] | None = compute
        self._pending_inputs = [
            operand.contents for operand in operands if operand.contents is not None
        ]
        self._storage: torch.UntypedStorage | None = None

    def storage(self) -> torch.UntypedStorage | None:
        """Return the bytes, or None if the CPU cannot compute them."""
        # The inputs go first. A chain of operators may be too long for recursion.
        stack = [self]
        while stack:
            contents = stack[-1]
            if contents._pending_inputs:
                stack.append(contents._pending_inputs.pop())
            else:
                contents._compute_once()
                stack.pop()
        return self._storage

    def _compute_once(self) -> None:
        compute = self._compute
        if compute is None:
            return
        self._compute = None
        try:
            self._storage = compute()
        except (RuntimeError, IndexError):
            # A guess may be out of range, or the operator may have no kernel for the CPU.
            self._storage = None


def _storage_holding(tensor: Tensor, layout: Layout) -> torch.UntypedStorage:
    """Return a storage on the CPU that holds a tensor's values in this layout."""
    if tensor.is_cpu and Layout.of(tensor) == layout:
        return tensor.untyped_storage()
    storage = layout.new_storage()
    layout.view(storage).copy_(tensor)
    return storage


def contents_of_tensor(tensor: Tensor, layout: Layout) -> Contents:
    """Return the contents of a storage that holds a real tensor's values in this layout."""
    return Contents(lambda: _storage_holding(tensor.detach(), layout), operands=[])


def operands_in(call: OperatorCall) -> list[Operand]:
    return [leaf for leaf in call.leaves() if isinstance(leaf, Operand)]


def run_on_cpu(call: OperatorCall) -> object:
    """Call an operator with the values of its operands."""

    def on_cpu(value: object) -> object:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.read() if isinstance(value, Operand) else value

    return call.map_arguments(on_cpu).run()


def contents_of_result(call: OperatorCall, index: int, layout: Layout) -> Contents:
    """Return the contents of the new storage of an operator's result number ``index``."""

    def compute() -> torch.UntypedStorage:
        if "empty" in call.operator.name():
            # Zeros, since memory that is not initialized would make the plan vary.
            return layout.new_storage()
        result = list(leaves_of(run_on_cpu(call)))[index]
        assert isinstance(result, Tensor)
        return _storage_holding(result, layout)

    return Contents(compute, operands_in(call))


def contents_after_write(call: OperatorCall, written: Operand) -> Contents:
    """Return the contents of an operand's storage after an operator has written to it."""

    def compute() -> torch.UntypedStorage:
        before = written.storage()
        storage = written.layout.new_storage() if before is None else before.clone()
        target = written.layout.view(storage)

        def writable_copy(value: object) -> object:
            if not isinstance(value, Operand):
                return value
            # The operator may write to others too, whose earlier contents must not change.
            return target if value is written else value.read().clone()

        run_on_cpu(call.map_arguments(writable_copy))
        return storage

    return Contents(compute, operands_in(call))
