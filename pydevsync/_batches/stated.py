"""Turns ``in_dims`` and ``out_dims`` into hints."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydevsync import _tree
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.shapes import is_sequence, lengths_in
from pydevsync._errors import describe
from pydevsync._tree.kinds import node_type_of


def check_form(dims: object, *, caller: str, name: str) -> None:
    """Raise TypeError unless ``dims`` is a nest of integers and None."""
    leaves, shape = _tree.flatten(dims, caller, name)
    for index, leaf in enumerate(leaves):
        if leaf is not None and type(leaf) is not int:
            raise TypeError(
                f"{caller}: {name}{_tree.path_of(shape, index)} is {leaf!r}, but must be a "
                "dimension, or None for what is replicated."
            )


def by_key(dims: Mapping[Any, Any] | Sequence[Any]) -> dict[Any, Any]:
    """Return the entries of a dict as they are, and those of a sequence by position."""
    return dict(dims) if isinstance(dims, Mapping) else dict(enumerate(dims))


def with_hints(value: Any, dims: Any, *, caller: str, path: str) -> Any:
    """Return ``value`` with the hints that ``dims`` states. A hint that is there already stays.

    Raises:
        ValueError: ``dims`` is nested in another way than ``value``.
    """
    if value is None or isinstance(value, (Split, Replicated)):
        return value
    if dims is None:
        return Replicated(value)
    if isinstance(dims, int):
        has_rows = lengths_in(value, dims) - {None} or (is_sequence(value) and value)
        return Split(value, dims) if has_rows else value
    kind = node_type_of(type(value))
    if kind is None:
        raise ValueError(f"{caller}: {path} is {describe(value)}, but its dims are {dims!r}.")
    children, keys = kind.flatten(value)
    stated = by_key(dims)
    hinted = list(children)
    found = 0
    for index, child in enumerate(children):
        key = keys[index] if keys is not None and keys[index] in stated else index
        if key in stated:
            child_path = path + _tree.step_of(keys, index)
            hinted[index] = with_hints(child, stated[key], caller=caller, path=child_path)
            found += 1
    # A key may be absent from one call, as a loss is from a call without labels.
    is_missing = not found if isinstance(dims, Mapping) else found < len(stated)
    if stated and is_missing:
        present = list(range(len(children)) if keys is None else keys)
        raise ValueError(f"{caller}: {path} has the items {present}, but its dims are {dims!r}.")
    return kind.unflatten(value, keys, hinted)
