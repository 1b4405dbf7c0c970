"""Carries out a plan on ordinary tensors, with the kernels and without autograd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.plan import Places, Plan
from pydevsync._transport.copies import by_devices, copy_all, spread
from pydevsync._transport.reductions import reduce_all


def _reduce(terms: Sequence[Tensors], targets: Places, plan: Plan) -> list[list[Tensor]]:
    outputs: list[list[Tensor]] = [memory.empty_like(terms[0], row, plan.dtypes) for row in targets]
    for part in by_devices([*outputs, *terms], [*targets, *plan.sources]):
        if len(terms) == 1:
            spread(part[:-1], part[-1], plan.non_blocking)
        else:
            reduce_all(part[: len(outputs)], part[len(outputs) :], plan.op)
    return outputs


def empty_joined(model: Tensor, dim: int, length: int, device: torch.device) -> Tensor:
    """Like ``model``, channels-last or not, but with ``length`` along ``dim``."""
    shape = list(model.shape)
    shape[dim] = length
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    if layout is None or model.is_contiguous() or not model.is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    return torch.empty(shape, dtype=model.dtype, device=device, memory_format=layout)


def _join(pieces: Sequence[Tensors], targets: Places, dim: int) -> list[list[Tensor]]:
    columns = list(zip(*pieces, strict=True))
    lengths = [[piece.shape[dim] for piece in column] for column in columns]
    outputs = [
        [
            empty_joined(column[0], dim, sum(sizes), device)
            for column, sizes, device in zip(columns, lengths, devices, strict=True)
        ]
        for devices in targets
    ]
    slots = [
        [
            slot
            for whole, sizes in zip(row, lengths, strict=True)
            for slot in whole.split_with_sizes(sizes, dim)
        ]
        for row in outputs
    ]
    copy_all(slots, [piece for column in columns for piece in column])
    return outputs


def execute(inputs: Sequence[Tensors], plan: Plan) -> list[list[Tensor]]:
    """Grad mode must be off if an input requires a gradient."""

    def deliver(pieces: Sequence[Tensors], targets: Places) -> list[list[Tensor]]:
        if plan.join is None:
            return _reduce(pieces, targets, plan)
        return _join(pieces, targets, plan.join)

    if plan.cut is None:
        return deliver(inputs, plan.targets)
    cuts = [
        [leaf.split_with_sizes(lengths, plan.cut) for leaf, lengths in zip(row, sizes, strict=True)]
        for row, sizes in zip(inputs, plan.sizes, strict=True)
    ]
    return [
        deliver([[pieces[output] for pieces in row] for row in cuts], [devices])[0]
        for output, devices in enumerate(plan.targets)
    ]
