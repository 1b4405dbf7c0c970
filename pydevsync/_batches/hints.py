"""``Split`` and ``Replicated``, the hints by which a program says where a value has its batch."""

import dataclasses
from typing import Any

from pydevsync import _tree
from pydevsync._tree.kinds import LEAF_TYPES


@dataclasses.dataclass(frozen=True)
class Split:
    """Tells DataParallel that ``value`` has its batch along ``dim``.

    As an argument, every tensor in it is split there, and a list of the batch's length by item. As
    an output, they are concatenated. The model, and its caller, get the bare value.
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


# Hints are dataclasses, which flattening would otherwise take apart.
LEAF_TYPES.update((Split, Replicated))


def without_hints(tree: object) -> Any:
    """Return a tree with bare values in place of its hints, or the tree itself if it has none."""
    leaves, tree_spec = _tree.flatten(tree, "DataParallel", "value")
    if not any(isinstance(leaf, (Split, Replicated)) for leaf in leaves):
        return tree
    bare_leaves = [
        without_hints(leaf.value) if isinstance(leaf, (Split, Replicated)) else leaf
        for leaf in leaves
    ]
    return _tree.unflatten(tree_spec, bare_leaves)
