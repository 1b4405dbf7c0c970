"""Turns the arguments ``in_dims`` and ``out_dims`` into hints.

As in ``torch.vmap``, each is a nest of dimensions and None that mirrors the values it describes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydevsync import _tree
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.shapes import is_sequence, lengths_in
from pydevsync._errors import describe
from pydevsync._tree.kinds import node_type_of


def check_form(dims: object, *, caller: str, name: str) -> None:
    """Raise TypeError unless ``dims`` is a nest of integers and None."""
    leaves, tree_spec = _tree.flatten(dims, caller, name)
    for index, leaf in enumerate(leaves):
        if leaf is not None and type(leaf) is not int:
            raise TypeError(
                f"{caller}: {name}{_tree.path_of(tree_spec, index)} is {leaf!r}, but must be a "
                "dimension, or None for what is replicated."
            )


def by_key(dims: Mapping[Any, object] | Sequence[object]) -> dict[Any, Any]:
    """Return the entries of a dict as they are, and those of a sequence by position."""
    return dict(dims) if isinstance(dims, Mapping) else dict(enumerate(dims))


def with_hints(value: object, dims: Any, *, caller: str, path: str) -> object:
    """Return ``value`` with the hints that ``dims`` states. A hint that is there already stays.

    Raises:
        ValueError: ``dims`` is nested in another way than ``value``.
    """
    if value is None or isinstance(value, (Split, Replicated)):
        return value
    if dims is None:
        return Replicated(value)
    if isinstance(dims, int):
        return Split(value, dims) if _can_be_split(value, dims) else value
    node_type = node_type_of(type(value))
    if node_type is None:
        raise ValueError(f"{caller}: {path} is {describe(value)}, but its dims are {dims!r}.")

    children, keys = node_type.flatten(value)
    dims_by_key = by_key(dims)
    hinted_children = list(children)
    matches = 0
    for index, child in enumerate(children):
        # A child may be named by its key or by its position.
        key = keys[index] if keys is not None and keys[index] in dims_by_key else index
        if key in dims_by_key:
            child_path = path + _tree.step_of(keys, index)
            child_dims = dims_by_key[key]
            hinted_children[index] = with_hints(child, child_dims, caller=caller, path=child_path)
            matches += 1

    # A key may be absent from one call, as a loss is from a call without labels.
    needed_matches = 1 if isinstance(dims, Mapping) else len(dims_by_key)
    if dims_by_key and matches < needed_matches:
        present = list(range(len(children)) if keys is None else keys)
        raise ValueError(f"{caller}: {path} has the items {present}, but its dims are {dims!r}.")
    return node_type.unflatten(value, keys, hinted_children)


def _can_be_split(value: object, dim: int) -> bool:
    """Return whether a value holds an array with this dimension, or is a sequence with items."""
    has_array_with_dim = any(length is not None for length in lengths_in(value, dim))
    return has_array_with_dim or (is_sequence(value) and len(value) > 0)
