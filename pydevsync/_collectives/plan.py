"""What every collective is a case of, and its meaning in ordinary torch operations.

Each of n inputs is cut into one piece for each of m outputs, or goes to all of them whole. Each
output then joins its n pieces, or reduces them:

                 cut   join                       cut   join
    broadcast     -     -     (n = 1)  reduce      -     -     (m = 1)
    scatter      dim    -     (n = 1)  gather      -    dim    (m = 1)
    all_reduce    -     -              all_to_all dim   dim
    all_gather    -    dim             reduce_scatter dim -

Swapping the two columns, and n with m, gives the adjoint. An input or output is a list of leaves.
The inputs and outputs are all on devices of this process, or else each is on a rank of a group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import reference_bulk
from pydevsync._backends.interface import Tensors
from pydevsync._transport.copies import pick
from pydevsync._transport.links import move

Devices = Sequence[Sequence[torch.device]]
Shapes = Sequence[Sequence[tuple[int, ...]]]


def with_length(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    """Return a shape with another length along one dimension."""
    dim %= len(shape)
    return (*shape[:dim], length, *shape[dim + 1 :])


class Ranks(NamedTuple):
    """The endpoints of a plan between processes, counted within their group.

    A process sees only its own tensors, so this also holds what it must know of the others'.
    """

    own: int
    senders: Sequence[int]  # [input]
    receivers: Sequence[int]  # [output]
    shapes: Shapes  # [input][leaf]
    requires_grad: Sequence[bool]  # [leaf]: on any rank


class Plan(NamedTuple):
    """One collective. With ``ranks``, each source and target lists this rank's own devices."""

    sources: Devices  # [input][leaf]
    targets: Devices  # [output][leaf]
    cut: int | None = None
    sizes: Sequence[Sequence[Sequence[int]]] = ()  # [input][leaf][output], along ``cut``
    join: int | None = None
    op: str = "sum"
    dtypes: Sequence[torch.dtype] | None = None  # [leaf]; only one input can be cast
    non_blocking: bool = False
    ranks: Ranks | None = None

    def only(self, leaves: Sequence[int]) -> "Plan":
        """Return the plan for some of the leaves, whose indices ascend."""
        ranks = self.ranks
        if ranks is not None:
            ranks = ranks._replace(
                shapes=[pick(row, leaves) for row in ranks.shapes],
                requires_grad=pick(ranks.requires_grad, leaves),
            )
        return self._replace(
            sources=[pick(row, leaves) for row in self.sources],
            targets=[pick(row, leaves) for row in self.targets],
            sizes=[pick(row, leaves) for row in self.sizes],
            dtypes=None if self.dtypes is None else pick(self.dtypes, leaves),
            ranks=ranks,
        )

    def piece_shapes(self, shapes: Shapes, output: int) -> Shapes:
        """Return the shapes of what inputs of these shapes send to one output."""
        if self.cut is None:
            return shapes
        pieces = []
        for row, sizes in zip(shapes, self.sizes, strict=True):
            pairs = zip(row, sizes, strict=True)
            pieces.append([with_length(shape, self.cut, cuts[output]) for shape, cuts in pairs])
        return pieces

    def _joined_lengths(self, shapes: Shapes, dim: int) -> list[list[list[int]]]:
        """Return the lengths of the pieces along ``dim``, as [output][leaf][input]."""

        def lengths_at(output: int) -> list[list[int]]:
            columns = zip(*self.piece_shapes(shapes, output), strict=True)
            return [[shape[dim] for shape in column] for column in columns]

        if self.cut is None:
            return [lengths_at(0)] * len(self.targets)
        return [lengths_at(output) for output in range(len(self.targets))]

    def adjoint(self, shapes: Shapes, dtypes: Sequence[torch.dtype]) -> "Plan":
        """Return the plan that sums the outputs' gradients at inputs of these shapes and dtypes."""
        sizes = [] if self.join is None else self._joined_lengths(shapes, self.join)
        ranks = self.ranks
        if ranks is not None:
            output_shapes = []
            first_input = self._replace(sizes=self.sizes[:1])
            for output in range(len(self.targets)):
                (row,) = first_input.piece_shapes(shapes[:1], output)
                if self.join is not None:
                    pairs = zip(row, sizes[output], strict=True)
                    row = [with_length(shape, self.join, sum(parts)) for shape, parts in pairs]
                output_shapes.append(row)
            ranks = ranks._replace(
                senders=ranks.receivers, receivers=ranks.senders, shapes=output_shapes
            )
        return Plan(
            sources=self.targets,
            targets=self.sources,
            cut=self.join,
            sizes=sizes,
            join=self.cut,
            dtypes=None if self.dtypes is None else dtypes,
            ranks=ranks,
        )


def _cut(tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensors:
    if not tensor.is_sparse:
        return tensor.split_with_sizes(sizes, dim)
    rows = torch.arange(tensor.shape[dim], device=tensor.device).split_with_sizes(sizes)
    return [tensor.index_select(dim, index) for index in rows]


def _fetch(piece: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if dtype == piece.dtype:
        return move(piece, device)
    if dtype.itemsize <= piece.dtype.itemsize:
        return move(piece.to(dtype), device)
    return move(piece, device).to(dtype)


def _reduce(pieces: Tensors, op: str) -> Tensor:
    if op in ("max", "min"):  # ties share the gradient equally
        return (
            torch.stack(list(pieces)).amax(0) if op == "max" else torch.stack(list(pieces)).amin(0)
        )
    return reference_bulk.combine(pieces, op)


def formula(terms: Tensors, plan: Plan, leaf: int) -> list[Tensor]:
    """The outputs for one leaf, of any kind of tensor and under any tracer."""
    dtype = terms[0].dtype if plan.dtypes is None else plan.dtypes[leaf]
    if plan.cut is None:
        columns: Sequence[Tensors] = [terms for _ in plan.targets]
    else:
        cuts = [
            _cut(term, row[leaf], plan.cut) for term, row in zip(terms, plan.sizes, strict=True)
        ]
        columns = list(zip(*cuts, strict=True))
    outputs: list[Tensor] = []
    for column, devices in zip(columns, plan.targets, strict=True):
        device = devices[leaf]
        if outputs and plan.cut is None:
            outputs.append(
                outputs[0].clone() if outputs[0].device == device else move(outputs[0], device)
            )
            continue
        pieces = [_fetch(piece, device, dtype) for piece in column]
        if len(pieces) == 1:
            outputs.append(pieces[0].clone() if pieces[0] is column[0] else pieces[0])
        elif plan.join is None:
            outputs.append(_reduce(pieces, plan.op))
        else:
            outputs.append(torch.cat(pieces, plan.join))
    return outputs
