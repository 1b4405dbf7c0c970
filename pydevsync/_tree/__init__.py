"""Trees: a tensor, or any nest of containers, as a list of leaves and a spec to put them back in.

It does the job of torch's pytree, but also opens containers that nobody has registered, such as
dataclasses and subclasses of dict. docs/trees.md describes the result for users.

This file walks trees; start at ``flatten``. kinds.py says how each class of container is opened,
with the help of subclasses.py and tensordicts.py, and parts.py has what those three share.
opaque.py warns of tensors in an object that is not opened.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pydevsync._errors import describe
from pydevsync._tree.kinds import node_type_of
from pydevsync._tree.parts import LEAF_TYPES, Attribute, Keys, NodeType
from pydevsync._tree.parts import equal as equal

MAX_DEPTH = 100
MAX_ITEMS = 10_000_000
# An error shows at most this many steps of a path, and this many keys of a container.
_MAX_STEPS_SHOWN = 8
_MAX_KEYS_SHOWN = 12


class Node(NamedTuple):
    """The spec of a container. That of a leaf is None.

    Attributes:
        value: The container that was flattened. A new one takes its class and settings from it.
        kind: How it is taken apart and put together.
        keys: The key of each child, or None if the children are only numbered.
        children: The spec of each child.
        flat: Whether every child is of a type in ``LEAF_TYPES``, so that none needs a visit.
        leaves: The number of leaves, at any depth.
        items: The number of leaves and containers, at any depth.
    """

    value: Any
    kind: NodeType
    keys: Keys
    children: "list[Node | None]"
    flat: bool
    leaves: int
    items: int


TreeSpec = Node | None


def step_of(keys: Keys, index: int) -> str:
    """Return the part of a path that leads to a container's child: ``[0]``, ``['a']`` or ``.a``."""
    key = index if keys is None else keys[index]
    return f".{key}" if isinstance(key, Attribute) else f"[{key!r}]"


class _Flattener:
    """One walk through a tree that collects its leaves. The arguments are those of ``flatten``."""

    def __init__(self, caller: str, name: str, *, batched: bool) -> None:
        self._caller = caller
        self._name = name
        self._batched = batched
        self.leaves: list[Any] = []
        # Each container above the current value, with its keys and the index of the child taken.
        self._ancestors: list[tuple[object, Keys, int]] = []
        # By its id, each container that has been walked, with the index of its first leaf. So a
        # nest that doubles at each level reaches MAX_ITEMS without being walked.
        self._seen: dict[int, tuple[Node, int]] = {}

    def _error(self, problem: str) -> ValueError:
        steps = [step_of(keys, index) for _, keys, index in self._ancestors]
        path = "".join(steps[:_MAX_STEPS_SHOWN])
        if len(steps) > _MAX_STEPS_SHOWN:
            path += "..."
        return ValueError(f"{self._caller}: {self._name}{path} {problem}.")

    def visit(self, value: object) -> TreeSpec:
        """Add a value's leaves to ``self.leaves``, and return its spec."""
        node_type = node_type_of(type(value))
        if node_type is None:
            self.leaves.append(value)
            return None
        if id(value) in self._seen:
            node, first_leaf = self._seen[id(value)]
            self.leaves += self.leaves[first_leaf : first_leaf + node.leaves]
            return node
        if any(value is ancestor for ancestor, _, _ in self._ancestors):
            raise self._error("is a container that holds itself")
        if len(self._ancestors) == MAX_DEPTH:
            raise self._error(f"is nested more than {MAX_DEPTH} deep")

        if node_type.as_stored is not None and not self._batched:
            node_type = node_type.as_stored
        children, keys = node_type.flatten(value)
        first_leaf = len(self.leaves)
        item_count = 1 + len(children)
        child_specs: list[TreeSpec] = [None] * len(children)
        is_flat = LEAF_TYPES.issuperset(map(type, children))
        if is_flat:
            self.leaves += children
        else:
            for index, child in enumerate(children):
                if item_count > MAX_ITEMS:
                    break
                self._ancestors.append((value, keys, index))
                child_spec = self.visit(child)
                self._ancestors.pop()
                if child_spec is not None:
                    child_specs[index] = child_spec
                    item_count += child_spec.items
        if item_count > MAX_ITEMS:
            raise self._error(f"holds more than {MAX_ITEMS:,} items")

        leaf_count = len(self.leaves) - first_leaf
        node = Node(value, node_type, keys, child_specs, is_flat, leaf_count, item_count)
        self._seen[id(value)] = (node, first_leaf)
        return node


def flatten(
    tree: object, caller: str, name: str, *, batched: bool = False
) -> tuple[list[Any], TreeSpec]:
    """Return the leaves of a tree, and its spec.

    Args:
        caller: The public function that errors name.
        name: What errors call the tree.
        batched: The leaves will be split or concatenated, so each must show its batch dimensions.

    Raises:
        ValueError: The tree holds itself, or exceeds ``MAX_DEPTH`` or ``MAX_ITEMS``.
    """
    if isinstance(tree, Tensor):
        return [tree], None
    flattener = _Flattener(caller, name, batched=batched)
    spec = flattener.visit(tree)
    return flattener.leaves, spec


def _build(spec: TreeSpec, leaves: Iterator[object]) -> object:
    if spec is None:
        return next(leaves)
    if spec.flat:
        children = list(itertools.islice(leaves, spec.leaves))
    else:
        children = [_build(child, leaves) for child in spec.children]
    return spec.kind.unflatten(spec.value, spec.keys, children)


def unflatten(spec: TreeSpec, leaves: Sequence[object]) -> Any:
    """Return a tree with this spec and these leaves, in new containers."""
    return _build(spec, iter(leaves))


def path_of(spec: TreeSpec, leaf: int) -> str:
    """Return the path of the leaf with this index, such as ``['inputs'][0].mask``."""
    path = ""
    while spec is not None:
        for index, child in enumerate(spec.children):
            leaf_count = 1 if child is None else child.leaves
            if leaf < leaf_count:
                path += step_of(spec.keys, index)
                spec = child
                break
            leaf -= leaf_count
    return path


def nodes_of(spec: TreeSpec) -> Iterator[Node]:
    """Yield the spec of every container in a tree, each before those inside it."""
    if spec is not None:
        yield spec
        if not spec.flat:
            for child in spec.children:
                yield from nodes_of(child)


class _Mismatch(Exception):
    """A tree differs from a spec. ``path`` grows as the error passes up through the containers."""

    def __init__(self, actual: str, expected: str) -> None:
        self.path = ""
        self.actual = actual
        self.expected = expected


def _describe_container(container: object, child_count: int, keys: Keys) -> str:
    if keys is None:
        return f"{describe(container)} of {child_count}"
    return f"{describe(container)} with the keys {list(keys[:_MAX_KEYS_SHOWN])}"


def _children_like(node: Node, value: object) -> Sequence[object]:
    """Return a container's children in the order of a node's, or raise if it does not match."""
    if type(value) is not type(node.value):
        raise _Mismatch(describe(value), describe(node.value))
    children, keys = node.kind.flatten(value)
    if keys != node.keys and set(keys or ()) == set(node.keys or ()):
        # The keys differ only in their order.
        by_key = dict(zip(keys or (), children, strict=True))
        children = [by_key[key] for key in node.keys or ()]
        keys = node.keys
    if keys != node.keys or len(children) != len(node.children):
        raise _Mismatch(
            _describe_container(value, len(children), keys),
            _describe_container(node.value, len(node.children), node.keys),
        )
    context_of = node.kind.context
    if context_of is not None and not equal(context_of(value), context_of(node.value)):
        raise _Mismatch(f"described by {context_of(value)!r}", f"by {context_of(node.value)!r}")
    return children


def _collect_leaves_like(spec: TreeSpec, value: object, leaves: list[object]) -> None:
    """Add the leaves of a value that must match ``spec`` to ``leaves``."""
    if spec is None:
        if node_type_of(type(value)) is not None:
            raise _Mismatch(describe(value), "no container")
        leaves.append(value)
        return
    children = _children_like(spec, value)
    if spec.flat and LEAF_TYPES.issuperset(map(type, children)):
        leaves.extend(children)
        return
    for index, child in enumerate(children):
        try:
            _collect_leaves_like(spec.children[index], child, leaves)
        except _Mismatch as mismatch:
            mismatch.path = step_of(spec.keys, index) + mismatch.path
            raise


def flatten_like(spec: TreeSpec, tree: object, caller: str, name: str, spec_name: str) -> list[Any]:
    """Return the leaves of a tree that must match ``spec``, in the order of the spec's leaves.

    Args:
        caller: The public function that errors name.
        name: What errors call the tree.
        spec_name: What errors call the tree from which the spec was made.
    """
    leaves: list[object] = []
    try:
        _collect_leaves_like(spec, tree, leaves)
    except _Mismatch as mismatch:
        raise ValueError(
            f"{caller}: {name}{mismatch.path} is {mismatch.actual}, but "
            f"{spec_name}{mismatch.path} is {mismatch.expected}. All must have one structure."
        ) from None
    return leaves


def flatten_alike(
    trees: Sequence[object], caller: str, name: str, *, batched: bool = False
) -> tuple[list[list[Any]], TreeSpec]:
    """Return the leaves of each tree, and the spec of the first, which all must match."""
    first_leaves, spec = flatten(trees[0], caller, f"{name}[0]", batched=batched)
    all_leaves = [first_leaves]
    for index in range(1, len(trees)):
        leaves = flatten_like(spec, trees[index], caller, f"{name}[{index}]", f"{name}[0]")
        all_leaves.append(leaves)
    return all_leaves, spec
