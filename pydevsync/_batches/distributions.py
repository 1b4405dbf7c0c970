"""Opens torch's distributions as containers, so that their parameters can be merged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from pydevsync._batches.hints import Replicated
from pydevsync._tree.kinds import Attribute, Keys, NodeType, node_type_of


def _is_cache(value: Any) -> bool:
    """Whether it is a transform's weak reference to its inverse, or the pair that it last saw."""
    return type(value).__name__ == "ReferenceType" or type(value) is tuple


def _open(value: Any) -> tuple[Sequence[Any], Keys]:
    children = []
    for child in vars(value).values():
        if isinstance(value, Distribution) and child is value.batch_shape and child:
            child = torch.zeros(child, dtype=torch.bool, device="cpu")  # so that it is joined too
        elif isinstance(child, Tensor) and not child.dim():
            child = Replicated(child)
        elif isinstance(value, Transform) and _is_cache(child):
            child = (None, None) if type(child) is tuple else None
        children.append(child)
    return children, [Attribute(name) for name in vars(value)]


def _close(old: Any, keys: Keys, children: list[Any]) -> Any:
    new = object.__new__(type(old))
    for name, child in zip(map(str, keys or ()), children, strict=True):
        was_shape = isinstance(vars(old)[name], torch.Size)
        vars(new)[name] = child.shape if was_shape and isinstance(child, Tensor) else child
    return new


def output_node_type(cls: type) -> NodeType | None:
    """Return how an output of this class is opened, or None for a leaf."""
    kind = node_type_of(cls)
    if kind is None and issubclass(cls, (Distribution, Transform)):
        return NodeType(_open, _close)
    return kind
