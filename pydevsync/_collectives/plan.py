"""Describes any collective as a ``Plan``, and states its meaning in torch operations.

A collective has n inputs and m outputs, each of which is a list of tensors: the leaves of a tree.
Each input is split along ``split_dim`` into one piece for each output, or goes to all of them
whole. Each output then concatenates its n pieces along ``cat_dim``, or reduces them.

                     split_dim   cat_dim
    broadcast            -          -       n = 1
    reduce               -          -       m = 1
    scatter             dim         -       n = 1
    gather               -         dim      m = 1
    all_reduce           -          -
    all_gather           -         dim
    reduce_scatter      dim         -
    all_to_all          dim        dim

Swapping the two columns, and n with m, gives the adjoint: the collective of the backward pass.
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

# Both are indexed by the input or output, and then by the leaf.
Devices = Sequence[Sequence[torch.device]]
Shapes = Sequence[Sequence[tuple[int, ...]]]
# The lengths of the pieces, indexed as [input][leaf][output].
SplitSizes = Sequence[Sequence[Sequence[int]]]


def with_length(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    """Return a shape with another length along one dimension."""
    dim %= len(shape)
    return (*shape[:dim], length, *shape[dim + 1 :])


class Ranks(NamedTuple):
    """The ranks of a plan between processes, counted within their group.

    A process sees only its own tensors, so this also holds what it must know of the others'.

    Attributes:
        own: The rank of this process.
        senders: The rank that has each input.
        receivers: The rank that gets each output.
        shapes: The shapes of each input.
        requires_grad: For each leaf, whether it requires a gradient on any rank.
    """

    own: int
    senders: Sequence[int]
    receivers: Sequence[int]
    shapes: Shapes
    requires_grad: Sequence[bool]


class Plan(NamedTuple):
    """One collective, with everything but its tensors.

    Attributes:
        sources: The devices of each input. With ``ranks``, each lists this rank's own devices.
        targets: The devices of each output, likewise.
        split_dim: The dimension along which the inputs are split, or None if they go whole.
        split_sizes: The lengths of the pieces along ``split_dim``.
        join: The dimension along which the pieces are concatenated, or None to reduce them.
        op: The reduction.
        dtypes: The dtype of each leaf of the outputs. Only a plan with one input can cast.
        non_blocking: Whether the host may go on before a large upload has ended.
        ranks: Who sends and who receives, if the plan is between processes.
    """

    sources: Devices
    targets: Devices
    split_dim: int | None = None
    split_sizes: SplitSizes = ()
    join: int | None = None
    op: str = "sum"
    dtypes: Sequence[torch.dtype] | None = None
    non_blocking: bool = False
    ranks: Ranks | None = None

    def only(self, leaves: Sequence[int]) -> "Plan":
        """Return the plan for some of the leaves, whose indices ascend."""
        ranks = self.ranks
        if ranks is not None:
            ranks = ranks._replace(
                shapes=[pick(shapes, leaves) for shapes in ranks.shapes],
                requires_grad=pick(ranks.requires_grad, leaves),
            )
        return self._replace(
            sources=[pick(devices, leaves) for devices in self.sources],
            targets=[pick(devices, leaves) for devices in self.targets],
            split_sizes=[pick(sizes, leaves) for sizes in self.split_sizes],
            dtypes=None if self.dtypes is None else pick(self.dtypes, leaves),
            ranks=ranks,
        )

    def piece_shapes(self, input_shapes: Shapes, output: int) -> Shapes:
        """Return the shapes of the pieces that inputs of these shapes send to one output."""
        if self.split_dim is None:
            return input_shapes
        return [
            [
                with_length(shape, self.split_dim, lengths[output])
                for shape, lengths in zip(shapes, sizes, strict=True)
            ]
            for shapes, sizes in zip(input_shapes, self.split_sizes, strict=True)
        ]

    def _cat_sizes(self, input_shapes: Shapes, cat_dim: int) -> SplitSizes:
        """Return the lengths of the pieces along ``cat_dim``, as [output][leaf][input]."""

        def sizes_at(output: int) -> list[list[int]]:
            shapes_by_leaf = zip(*self.piece_shapes(input_shapes, output), strict=True)
            return [[shape[cat_dim] for shape in shapes] for shapes in shapes_by_leaf]

        if self.split_dim is None:
            return [sizes_at(0)] * len(self.targets)
        return [sizes_at(output) for output in range(len(self.targets))]

    def _output_shapes(self, input_shapes: Shapes, cat_sizes: SplitSizes) -> Shapes:
        """Return the shapes of each output: those of its first piece, but for ``cat_dim``."""
        first_input = self._replace(split_sizes=self.split_sizes[:1])
        output_shapes = []
        for output in range(len(self.targets)):
            (shapes,) = first_input.piece_shapes(input_shapes[:1], output)
            if self.join is not None:
                shapes = [
                    with_length(shape, self.join, sum(lengths))
                    for shape, lengths in zip(shapes, cat_sizes[output], strict=True)
                ]
            output_shapes.append(shapes)
        return output_shapes

    def adjoint(self, input_shapes: Shapes, input_dtypes: Sequence[torch.dtype]) -> "Plan":
        """Return the plan that sums the outputs' gradients at inputs of these shapes and dtypes."""
        cat_sizes = [] if self.join is None else self._cat_sizes(input_shapes, self.join)
        ranks = self.ranks
        if ranks is not None:
            ranks = ranks._replace(
                senders=ranks.receivers,
                receivers=ranks.senders,
                shapes=self._output_shapes(input_shapes, cat_sizes),
            )
        return Plan(
            sources=self.targets,
            targets=self.sources,
            split_dim=self.join,
            split_sizes=cat_sizes,
            join=self.split_dim,
            dtypes=None if self.dtypes is None else input_dtypes,
            ranks=ranks,
        )


def _split(tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensors:
    """Split a tensor. A sparse one has no views, so its pieces are copies."""
    if not tensor.is_sparse:
        return tensor.split_with_sizes(sizes, dim)
    indices = torch.arange(tensor.shape[dim], device=tensor.device)
    return [tensor.index_select(dim, index) for index in indices.split_with_sizes(sizes)]


def _move_and_cast(piece: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move a piece, and cast it on whichever side makes fewer bytes travel."""
    if dtype == piece.dtype:
        return move(piece, device)
    if dtype.itemsize <= piece.dtype.itemsize:
        return move(piece.to(dtype), device)
    return move(piece, device).to(dtype)


def _reduce(pieces: Tensors, op: str) -> Tensor:
    # With amax and amin, ties share the gradient equally.
    if op == "max":
        return torch.stack(list(pieces)).amax(0)
    if op == "min":
        return torch.stack(list(pieces)).amin(0)
    return reference_bulk.combine(pieces, op)


def _combine(pieces: Tensors, plan: Plan, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return one leaf of one output as a new tensor, given its piece from each input."""
    moved = [_move_and_cast(piece, device, dtype) for piece in pieces]
    if len(moved) == 1:
        return moved[0].clone() if moved[0] is pieces[0] else moved[0]
    if plan.join is None:
        return _reduce(moved, plan.op)
    return torch.cat(moved, plan.join)


def reference_outputs(inputs: Tensors, plan: Plan, leaf: int) -> list[Tensor]:
    """Return one leaf of each output, given that leaf of each input.

    This uses only torch's operations, so it takes any kind of tensor and runs under any tracer.
    """
    dtype = inputs[0].dtype if plan.dtypes is None else plan.dtypes[leaf]
    devices = [target[leaf] for target in plan.targets]
    if plan.split_dim is None:
        # All outputs are equal, so the first is computed and the others are copies of it.
        outputs: list[Tensor] = []
        for device in devices:
            if not outputs:
                outputs.append(_combine(inputs, plan, device, dtype))
            elif device == outputs[0].device:
                outputs.append(outputs[0].clone())
            else:
                outputs.append(move(outputs[0], device))
        return outputs

    pieces_by_input = [
        _split(tensor, sizes[leaf], plan.split_dim)
        for tensor, sizes in zip(inputs, plan.split_sizes, strict=True)
    ]
    pieces_by_output = list(zip(*pieces_by_input, strict=True))
    return [
        _combine(pieces, plan, device, dtype)
        for pieces, device in zip(pieces_by_output, devices, strict=True)
    ]
