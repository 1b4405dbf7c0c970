"""The call of an operator, as a dispatch mode sees it."""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pydevsync import _torch_private


class Operator(Hashable, Protocol):
    """One overload of an operator, such as ``torch.ops.aten.add.Tensor``."""

    @property
    def overloadpacket(self) -> object: ...

    @property
    def tags(self) -> list[torch.Tag]: ...

    @property
    def is_view(self) -> bool: ...

    def name(self) -> str: ...

    def __call__(self, *args: object, **kwargs: object) -> object: ...


def leaves_of(*values: object) -> Iterator[object]:
    """Yield an operator's arguments or results, and the items of those that are lists."""
    for value in values:
        # The exact types, since some of our own leaves are named tuples.
        if type(value) is list or type(value) is tuple:
            yield from leaves_of(*value)
        else:
            yield value


@functools.cache
def _written_keys(operator: Operator) -> list[int | str]:
    return _torch_private.written_arguments(operator)


class OperatorCall(NamedTuple):
    """An operator with its arguments."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> object:
        return self.operator(*self.args, **self.kwargs)

    def leaves(self) -> Iterator[object]:
        return leaves_of(*self.args, *self.kwargs.values())

    def map_arguments(self, function: Callable[[object], object]) -> "OperatorCall":
        """Apply a function to each argument, and to each item of one that is a list."""

        def apply(value: object) -> object:
            if type(value) is list or type(value) is tuple:
                return [function(item) for item in value]
            return function(value)

        args = tuple(map(apply, self.args))
        kwargs = {name: apply(value) for name, value in self.kwargs.items()}
        return OperatorCall(self.operator, args, kwargs)

    def arguments_by_name(self) -> dict[str, Any]:
        """Return the arguments that were given, under their names in the operator's schema."""
        names = [argument.name for argument in _torch_private.schema_of(self.operator).arguments]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def is_mutating(self) -> bool:
        return bool(_written_keys(self.operator))

    def written_tensors(self) -> list[Tensor]:
        """Return the arguments that the operator writes to."""
        keys = _written_keys(self.operator)
        if not keys:
            return []
        by_key = dict(enumerate(self.args)) | self.kwargs
        written = leaves_of([by_key.get(key) for key in keys])
        return [leaf for leaf in written if isinstance(leaf, Tensor)]
