"""Treats torch's distributions as containers, so that their parameters can be merged."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from pydevsync._batches.hints import Replicated
from pydevsync._tree.kinds import Attribute, Keys, NodeType, node_type_of


def output_node_type(cls: type) -> NodeType | None:
    """Return how to flatten a model's output of this class, or None if it is a leaf."""
    node_type = node_type_of(cls)
    if node_type is None and issubclass(cls, (Distribution, Transform)):
        return NodeType(_flatten, _unflatten)
    return node_type


def _flatten(owner: Distribution | Transform) -> tuple[Sequence[object], Keys]:
    attributes = vars(owner)
    children = [_as_mergeable(owner, value) for value in attributes.values()]
    return children, [Attribute(name) for name in attributes]


def _as_mergeable(owner: Distribution | Transform, value: object) -> object:
    """Return an attribute's value in a form that the rules for outputs merge correctly."""
    if isinstance(owner, Distribution) and value is owner.batch_shape and value:
        # A tensor of the batch's shape is concatenated as the parameters are.
        return torch.zeros(owner.batch_shape, dtype=torch.bool, device="cpu")
    if isinstance(value, Tensor) and value.dim() == 0:
        return Replicated(value)
    if isinstance(owner, Transform):
        # Empty its caches: the last input and output, and the reference to its inverse.
        if type(value) is tuple:
            return None, None
        if type(value) is weakref.ReferenceType:
            return None
    return value


def _unflatten(original: object, keys: Keys, children: Sequence[object]) -> object:
    assert keys is not None
    merged = object.__new__(type(original))
    for name, child in zip(map(str, keys), children, strict=True):
        if isinstance(vars(original)[name], torch.Size) and isinstance(child, Tensor):
            child = child.shape
        vars(merged)[name] = child
    return merged
