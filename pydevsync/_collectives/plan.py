"""What every collective is a case of, and its meaning in ordinary torch operations.

Each of n inputs is cut into one piece for each of m outputs, or goes to all of them whole. Each
output then joins its n pieces, or reduces them:

                 cut   join                       cut   join
    broadcast     -     -     (n = 1)  reduce      -     -     (m = 1)
    scatter      dim    -     (n = 1)  gather      -    dim    (m = 1)
    all_reduce    -     -              all_to_all dim   dim
    all_gather    -    dim             reduce_scatter dim -

Swapping the two columns, and n with m, gives the adjoint. An input or output is a list of leaves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydevsync._backends import reference_bulk
from pydevsync._backends.interface import Tensors
from pydevsync._transport.copies import pick
from pydevsync._transport.links import move

Places = Sequence[Sequence[torch.device]]


class Plan(NamedTuple):
    sources: Places  # [input][leaf]
    targets: Places  # [output][leaf]
    cut: int | None = None
    sizes: Sequence[Sequence[Sequence[int]]] = ()  # [input][leaf][output], along ``cut``
    join: int | None = None
    op: str = "sum"
    dtypes: Sequence[torch.dtype] | None = None  # [leaf]; only one input can be cast
    non_blocking: bool = False

    def only(self, leaves: Sequence[int]) -> "Plan":
        return self._replace(
            sources=[pick(row, leaves) for row in self.sources],
            targets=[pick(row, leaves) for row in self.targets],
            sizes=[pick(row, leaves) for row in self.sizes],
            dtypes=None if self.dtypes is None else pick(self.dtypes, leaves),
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
