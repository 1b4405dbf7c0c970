"""What a rank says about its tree, and the checks that all ranks' trees fit together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from pydevsync import _tree
from pydevsync._backends import memory
from pydevsync._collectives.operands import Operands, without
from pydevsync._errors import dtype_name
from pydevsync._tree.parts import NonTensorArray
from pydevsync.distributed._team import Team

Shape = tuple[int, ...]


class Route(NamedTuple):
    """A plan of pydevsync/_collectives/plan.py, with ranks for its inputs and outputs."""

    src: int | None = None  # the one sender, or None for all
    dst: int | None = None  # the one receiver, or None for all
    cut: int | None = None
    join: int | None = None
    op: str = "sum"


class Outline(NamedTuple):
    structure: Any
    others: list[Any]  # the leaves that are not tensors
    dtypes: list[torch.dtype]
    shapes: list[Shape]
    learns: list[bool]
    accelerated: bool


def _structure(shape: _tree.Shape) -> Any:
    if shape is None:
        return None
    children = len(shape.children) if shape.flat else list(map(_structure, shape.children))
    context = shape.kind.context and shape.kind.context(shape.value)
    return type(shape.value).__name__, shape.keys and list(map(repr, shape.keys)), children, context


def outline_of(operands: Operands) -> Outline:
    tensors = operands.rows[0]
    for leaf, tensor in () if memory.are_ordinary(tensors) else enumerate(tensors):
        if not memory.is_plain(tensor):
            raise TypeError(
                f"{operands.who}: {operands.name(0, leaf)} is sparse, quantized or of a subclass, "
                "but must be a plain dense tensor."
            )
    if tensors and memory.are_ordinary(tensors):
        memory.addresses(tensors)
    learning = torch.is_grad_enabled()
    return Outline(
        _structure(operands.shape),
        operands.others(),
        memory.dtypes(tensors),
        list(map(tuple, memory.shapes(tensors))),
        [learning and tensor.requires_grad for tensor in tensors],
        not all(tensor.is_cpu for tensor in tensors),
    )


def check_agreement(
    team: Team,
    outlines: Sequence[Outline],
    operands: Operands,
    free_dim: int | None,
    *,
    others: bool,
    batched: bool,
) -> None:
    """Tensors may differ along ``free_dim``, and the other leaves unless ``others``.

    If the trees are ``batched``, a TensorDict's arrays of objects are checked when they are joined.
    """
    first = outlines[0]
    for index, outline in enumerate(outlines):
        if outline.structure != first.structure or len(outline.others) != len(first.others):
            found = [(o.structure, f"{len(o.dtypes)} tensors") for o in (first, outline)]
            raise team.disagreement("the structure of the tree", index, *found)
    for index, outline in enumerate(outlines):
        for (place, a), (other_place, b) in zip(first.others, outline.others, strict=True):
            if batched and place == other_place and type(a) is type(b) is NonTensorArray:
                continue
            if place != other_place or (others and not _tree.equal(a, b)):
                subject = f"tree{_tree.path_of(operands.shape, min(place, other_place))}"
                raise team.disagreement(f"{subject}, which is no tensor", index, repr(a), repr(b))
        if (outline.dtypes, outline.shapes) == (first.dtypes, first.shapes):
            continue
        for leaf, shapes in enumerate(zip(first.shapes, outline.shapes, strict=True)):
            fixed = [
                (len(s), list(s) if free_dim is None else without(s, free_dim)) for s in shapes
            ]
            if fixed[0] != fixed[1] or first.dtypes[leaf] != outline.dtypes[leaf]:
                shown = [f"{dtype_name(o.dtypes[leaf])} {o.shapes[leaf]}" for o in (first, outline)]
                raise team.disagreement(
                    f"the dtype or shape of {operands.name(0, leaf)}", index, *shown
                )
