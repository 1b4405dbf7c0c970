"""The values of tensors that have no memory, for a model that reads some on the host.

What follows from the example and the buffers alone, as a mask does, is known exactly. What depends
on a weight is not. Where that turns into integers, as a router's scores do, random numbers take
its place, so that all the indices and counts that follow agree with each other.

Nothing is computed until it is read.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A larger guess repeats along its first dimensions.
MOST_GUESSED_ELEMENTS = 1 << 24

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def map_arguments(function: Callable[[Any], Any], arguments: Arguments) -> Arguments:
    """Apply a function to each argument of an operator, and to each item of one that is a list."""

    def apply(value: Any) -> Any:
        if type(value) in (list, tuple):
            return [function(item) for item in value]
        return function(value)

    args, kwargs = arguments
    return tuple(map(apply, args)), {name: apply(value) for name, value in kwargs.items()}


def leaves_of(*values: Any) -> Iterator[Any]:
    """Yield an operator's arguments or results, and the items of those that are lists."""
    for value in values:
        if type(value) in (list, tuple):
            yield from leaves_of(*value)
        else:
            yield value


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
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def new_storage(self) -> torch.UntypedStorage:
        return torch.zeros(self.storage_bytes, dtype=torch.uint8, device="cpu").untyped_storage()


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _guess(layout: Layout, *, equal_rows: bool) -> Tensor:
    """Return ones for integers, and otherwise numbers between 0 and 1.

    They depend on the shape alone, so a checkpoint's second run takes the path of its first.
    """
    shape = layout.shape[-1:] if equal_rows else layout.shape
    while shape.numel() > MOST_GUESSED_ELEMENTS:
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
        equal_rows: Whether a guess at it has one row repeated.
    """

    contents: "Contents | None"
    layout: Layout
    equal_rows: bool = False

    @property
    def is_guess(self) -> bool:
        return self.contents is None or self.contents.is_guess

    def read(self) -> Tensor:
        """Return the tensor on the CPU, or a guess at it."""
        storage = None if self.contents is None else self.contents.storage()
        if storage is None:
            return _guess(self.layout, equal_rows=self.equal_rows)
        return self.layout.view(storage)


class Contents:
    """The bytes of one storage between two writes, and the way to compute them.

    Args:
        compute: Returns them, and may read the ``operands``.
    """

    def __init__(
        self, compute: Callable[[], torch.UntypedStorage], operands: list[Operand]
    ) -> None:
        self._compute: Callable[[], torch.UntypedStorage] | None = compute
        self._needed = [operand.contents for operand in operands if operand.contents is not None]
        self.is_guess = any(operand.is_guess for operand in operands)
        self._storage: torch.UntypedStorage | None = None

    def storage(self) -> torch.UntypedStorage | None:
        """Return the bytes, or None if the CPU cannot compute them."""
        # A chain of operators may be longer than Python's stack is deep.
        waiting = [self]
        while waiting:
            if waiting[-1]._needed:
                waiting.append(waiting[-1]._needed.pop())
            else:
                waiting.pop()._settle()
        return self._storage

    def _settle(self) -> None:
        compute = self._compute
        self._compute = None
        if compute is None:
            return
        try:
            self._storage = compute()
        except (RuntimeError, IndexError):
            # A guess may be out of range, or the operator may have no kernel for the CPU.
            self._storage = None


def _stored(tensor: Tensor, layout: Layout) -> torch.UntypedStorage:
    if tensor.is_cpu and Layout.of(tensor) == layout:
        return tensor.untyped_storage()
    storage = layout.new_storage()
    layout.view(storage).copy_(tensor)
    return storage


def contents_of_tensor(tensor: Tensor, layout: Layout) -> Contents:
    """Return the contents of a storage that holds a real tensor's values in this layout."""
    return Contents(lambda: _stored(tensor.detach(), layout), [])


def operands_in(arguments: Arguments) -> list[Operand]:
    leaves = leaves_of(*arguments[0], *arguments[1].values())
    return [leaf for leaf in leaves if isinstance(leaf, Operand)]


def run_on_cpu(operator: Any, arguments: Arguments) -> Any:
    """Call an operator with the values of its operands."""

    def on_cpu(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.read() if isinstance(value, Operand) else value

    args, kwargs = map_arguments(on_cpu, arguments)
    return operator(*args, **kwargs)


def contents_of_result(operator: Any, arguments: Arguments, index: int, layout: Layout) -> Contents:
    """Return the contents of the storage of one of an operator's new results."""

    def compute() -> torch.UntypedStorage:
        if "empty" in operator.name():
            return layout.new_storage()
        results = list(leaves_of(run_on_cpu(operator, arguments)))
        return _stored(results[index], layout)

    return Contents(compute, operands_in(arguments))


def contents_after_write(operator: Any, arguments: Arguments, written: Operand) -> Contents:
    """Return the contents of an operand's storage after an operator has written to it."""

    def compute() -> torch.UntypedStorage:
        before = None if written.contents is None else written.contents.storage()
        storage = written.layout.new_storage() if before is None else before.clone()
        target = written.layout.view(storage)

        def private(value: Any) -> Any:
            if not isinstance(value, Operand):
                return value
            # The operator may write to others too, whose earlier contents must not change.
            return target if value is written else value.read().clone()

        run_on_cpu(operator, map_arguments(private, arguments))
        return storage

    return Contents(compute, operands_in(arguments))
