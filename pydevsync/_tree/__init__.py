"""Trees: a tensor, or any nest of containers, as a list of leaves and a shape to put them in."""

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


class Node(NamedTuple):
    """The shape of a container. That of a leaf is None."""

    value: Any
    kind: NodeType
    keys: Keys
    children: "list[Node | None]"
    flat: bool  # every child is a leaf
    leaves: int
    items: int  # leaves and containers, at any depth


TreeSpec = Node | None


def step_of(keys: Keys, index: int) -> str:
    key = index if keys is None else keys[index]
    return f".{key}" if isinstance(key, Attribute) else f"[{key!r}]"


class _Flattening:
    def __init__(self, caller: str, name: str, batched: bool) -> None:
        self.caller = caller
        self.name = name
        self.batched = batched
        self.leaves: list[Any] = []
        self.trail: list[tuple[Any, Keys, int]] = []
        # Containers that were met before, and their first leaf. With it a nest that doubles at
        # each level reaches the limit without being walked.
        self.seen: dict[int, tuple[Node, int]] = {}

    def refuse(self, problem: str) -> ValueError:
        steps = [step_of(keys, index) for _, keys, index in self.trail]
        path = "".join(steps[:8]) + "..." * (len(steps) > 8)
        return ValueError(f"{self.caller}: {self.name}{path} {problem}.")

    def visit(self, value: Any) -> TreeSpec:
        kind = node_type_of(type(value))
        if kind is None:
            self.leaves.append(value)
            return None
        if id(value) in self.seen:
            node, first = self.seen[id(value)]
            self.leaves += self.leaves[first : first + node.leaves]
            return node
        if any(value is outer for outer, _, _ in self.trail):
            raise self.refuse("is a container that holds itself")
        if len(self.trail) == MAX_DEPTH:
            raise self.refuse(f"is nested more than {MAX_DEPTH} deep")
        if kind.as_stored is not None and not self.batched:
            kind = kind.as_stored
        children, keys = kind.flatten(value)
        first = len(self.leaves)
        items = 1 + len(children)
        shapes: list[TreeSpec] = [None] * len(children)
        flat = LEAF_TYPES.issuperset(map(type, children))
        if flat:
            self.leaves += children
        else:
            for index, child in enumerate(children):
                if items > MAX_ITEMS:
                    break
                self.trail.append((value, keys, index))
                shape = shapes[index] = self.visit(child)
                self.trail.pop()
                if shape is not None:
                    items += shape.items
        if items > MAX_ITEMS:
            raise self.refuse(f"holds more than {MAX_ITEMS:,} items")
        node = Node(value, kind, keys, shapes, flat, len(self.leaves) - first, items)
        self.seen[id(value)] = node, first
        return node


def flatten(
    tree: Any, caller: str, name: str, *, batched: bool = False
) -> tuple[list[Any], TreeSpec]:
    """Return the leaves of a tree, and its shape.

    Args:
        caller: The function that errors name, and ``name`` its argument.
        batched: The leaves will be cut or joined, so each must show its batch dimensions.
    """
    if isinstance(tree, Tensor):
        return [tree], None
    flattening = _Flattening(caller, name, batched)
    shape = flattening.visit(tree)
    return flattening.leaves, shape


def _build(shape: TreeSpec, leaves: Iterator[Any]) -> Any:
    if shape is None:
        return next(leaves)
    if shape.flat:
        children = list(itertools.islice(leaves, shape.leaves))
    else:
        children = [_build(child, leaves) for child in shape.children]
    return shape.kind.unflatten(shape.value, shape.keys, children)


def unflatten(shape: TreeSpec, leaves: Sequence[Any]) -> Any:
    """Return a tree of this shape with these leaves, in new containers."""
    return _build(shape, iter(leaves))


def path_of(shape: TreeSpec, leaf: int) -> str:
    """Return the path of the leaf with this index, such as ``['inputs'][0].mask``."""
    path = ""
    while shape is not None:
        for index, child in enumerate(shape.children):
            count = child.leaves if child else 1
            if leaf < count:
                path, shape = path + step_of(shape.keys, index), child
                break
            leaf -= count
    return path


def nodes_of(shape: TreeSpec) -> Iterator[Node]:
    if shape is not None:
        yield shape
        if not shape.flat:
            for child in shape.children:
                yield from nodes_of(child)


class Mismatch(Exception):
    """Two trees differ at ``path``."""

    def __init__(self, found: str, wanted: str) -> None:
        self.path, self.found, self.wanted = "", found, wanted


def _contents(value: Any, count: int, keys: Keys) -> str:
    inside = f"of {count}" if keys is None else f"with the keys {list(keys[:12])}"
    return f"{describe(value)} {inside}"


def _gather_like(shape: TreeSpec, value: Any, leaves: list[Any]) -> None:
    if shape is None:
        if node_type_of(type(value)):
            raise Mismatch(describe(value), "no container")
        return leaves.append(value)
    if type(value) is not type(shape.value):
        raise Mismatch(describe(value), describe(shape.value))
    children, keys = shape.kind.flatten(value)
    if keys != shape.keys and set(keys or ()) == set(shape.keys or ()):
        by_key = dict(zip(keys or (), children, strict=True))
        children, keys = [by_key[key] for key in shape.keys or ()], shape.keys
    if keys != shape.keys or len(children) != len(shape.children):
        wanted = _contents(shape.value, len(shape.children), shape.keys)
        raise Mismatch(_contents(value, len(children), keys), wanted)
    if (context := shape.kind.context) and not equal(context(value), context(shape.value)):
        raise Mismatch(f"described by {context(value)!r}", f"by {context(shape.value)!r}")
    if shape.flat and LEAF_TYPES.issuperset(map(type, children)):
        return leaves.extend(children)
    for index, child in enumerate(children):
        try:
            _gather_like(shape.children[index], child, leaves)
        except Mismatch as mismatch:
            mismatch.path = step_of(keys, index) + mismatch.path
            raise


def flatten_like(shape: TreeSpec, tree: Any, caller: str, name: str, model_name: str) -> list[Any]:
    """Return the leaves of a tree that must have this shape, in the order of the shape's."""
    leaves: list[Any] = []
    try:
        _gather_like(shape, tree, leaves)
    except Mismatch as at:
        raise ValueError(
            f"{caller}: {name}{at.path} is {at.found}, but {model_name}{at.path} is {at.wanted}. All "
            "must have one structure."
        ) from None
    return leaves


def flatten_alike(
    trees: Sequence[Any], caller: str, name: str, *, batched: bool = False
) -> tuple[list[list[Any]], TreeSpec]:
    """Return the leaves of each tree, in the order of the first, whose shape all must have."""
    first, shape = flatten(trees[0], caller, f"{name}[0]", batched=batched)
    rows = [first]
    for index in range(1, len(trees)):
        rows.append(flatten_like(shape, trees[index], caller, f"{name}[{index}]", f"{name}[0]"))
    return rows, shape
