"""``Split`` and ``Replicated``."""

import dataclasses
from typing import Any

from pydevsync import _tree
from pydevsync._tree.kinds import LEAF_TYPES


@dataclasses.dataclass(frozen=True)
class Split:
    """Tells DataParallel that ``value`` has its batch along ``dim``.

    As an argument, every tensor in it is cut there, and a list of the batch's length by item. As
    an output, they are joined. The model, and its caller, get the bare value.
    """

    value: Any
    dim: int

    def __post_init__(self) -> None:
        if type(self.dim) is not int:
            raise TypeError(f"Split: dim is {self.dim!r}, but must be an integer.")


@dataclasses.dataclass(frozen=True)
class Replicated:
    """Tells DataParallel that ``value`` has no batch dimension.

    As an argument, every replica gets all of it. As an output, the first replica's is returned.
    """

    value: Any


# So that flattening a tree stops at a hint.
LEAF_TYPES.update((Split, Replicated))


def without_hints(tree: Any) -> Any:
    """The tree itself if it has none."""
    leaves, shape = _tree.flatten(tree, "DataParallel", "value")
    if not any(isinstance(leaf, (Split, Replicated)) for leaf in leaves):
        return tree
    bare = [without_hints(v.value) if isinstance(v, (Split, Replicated)) else v for v in leaves]
    return _tree.unflatten(shape, bare)
