"""Carries out a plan on materialized tensors, with the kernels and without autograd.

As in a plan, lists of tensors are indexed by the input or output, and then by the leaf.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.plan import Devices, Plan
from pydevsync._transport import nccl
from pydevsync._transport.copies import Route, broadcast_all, by_devices, routes_of
from pydevsync._transport.links import refuse_capture
from pydevsync._transport.reductions import Reduction, reduce_all

_CHANNELS_LAST_BY_DIMS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _empty_for_cat(piece: Tensor, dim: int, length: int, device: torch.device) -> Tensor:
    """Allocate a tensor like ``piece``, channels-last or not, with ``length`` along ``dim``."""
    shape = list(piece.shape)
    shape[dim] = length
    memory_format = _CHANNELS_LAST_BY_DIMS.get(len(shape))
    if (
        memory_format is None
        or piece.is_contiguous()
        or not piece.is_contiguous(memory_format=memory_format)
    ):
        memory_format = torch.contiguous_format
    return torch.empty(shape, dtype=piece.dtype, device=device, memory_format=memory_format)


def _allocate_outputs(
    pieces: Sequence[Tensors], targets: Devices, plan: Plan
) -> list[list[Tensor]]:
    """Return an empty output for each target, with room for the result of these pieces."""
    cat_dim = plan.join
    if cat_dim is None:
        return [memory.empty_like(pieces[0], devices, plan.dtypes) for devices in targets]
    pieces_by_leaf = zip(*pieces, strict=True)
    lengths = [sum(piece.shape[cat_dim] for piece in of_leaf) for of_leaf in pieces_by_leaf]
    return [
        [
            _empty_for_cat(piece, cat_dim, length, device)
            for piece, length, device in zip(pieces[0], lengths, devices, strict=True)
        ]
        for devices in targets
    ]


def _can_gather_by_nccl(outputs: Tensors, pieces: Tensors) -> bool:
    """Return whether one leaf is an all-gather of large, equal pieces that NCCL can take."""
    if len(outputs) != len(pieces) or pieces[0].nbytes <= nccl.LARGE_BYTES:
        return False
    devices = memory.devices(pieces)
    is_even = len(set(memory.shapes(pieces))) == 1
    return is_even and devices == memory.devices(outputs) and nccl.serves(devices, pieces[0].nbytes)


def _gather_by_nccl(outputs: Tensors, pieces: Tensors, dim: int) -> None:
    """Concatenate the pieces of one leaf into each of its outputs.

    NCCL lays the pieces end to end, by device index. Any other order takes a copy on each device.
    """
    refuse_capture()
    memory.addresses(pieces)  # This raises for a freed tensor, which NCCL would read.
    device_indices = [piece.device.index for piece in pieces]
    nccl_order = sorted(device_indices)
    slots_by_output = [output.chunk(len(pieces), dim) for output in outputs]
    first_slot = slots_by_output[0][0]
    if device_indices == nccl_order and memory.has_no_gaps(first_slot):
        nccl.all_gather(outputs, [memory.with_strides_of(first_slot, piece) for piece in pieces])
        return
    stacks = [piece.new_empty(len(pieces), *piece.shape) for piece in pieces]
    nccl.all_gather(stacks, [piece.contiguous() for piece in pieces])
    for stack, slots in zip(stacks, slots_by_output, strict=True):
        received = [stack[nccl_order.index(index)] for index in device_indices]
        backend_for(stack.device).copy_many(slots, received)


class _Work:
    """The copies and reductions of one plan. They are collected, so that all can run at once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._routes: list[Route] = []
        self._reductions: list[Reduction] = []

    def add(self, outputs: Sequence[Tensors], pieces: Sequence[Tensors]) -> None:
        """Add the work that gives each of these outputs the result of all the pieces."""
        if self._plan.join is not None:
            self._add_cat(outputs, pieces, self._plan.join)
            return
        # A route or reduction needs each of its lists on one device, so the leaves are grouped.
        tensor_lists = [*outputs, *pieces]
        for group in by_devices(tensor_lists, list(map(memory.devices, tensor_lists))):
            group_outputs = group[: len(outputs)]
            group_pieces = group[len(outputs) :]
            if len(pieces) == 1:
                self._routes.append(Route(group_outputs, group_pieces[0]))
            else:
                self._reductions.append(Reduction(group_outputs, group_pieces))

    def _add_cat(self, outputs: Sequence[Tensors], pieces: Sequence[Tensors], dim: int) -> None:
        """Add a copy of each piece to its slot, which is a view, in each output."""
        slots_by_output: list[list[Tensor]] = [[] for _ in outputs]
        sources: list[Tensor] = []
        outputs_by_leaf = zip(*outputs, strict=True)
        pieces_by_leaf = zip(*pieces, strict=True)
        for leaf_outputs, leaf_pieces in zip(outputs_by_leaf, pieces_by_leaf, strict=True):
            if _can_gather_by_nccl(leaf_outputs, leaf_pieces):
                _gather_by_nccl(leaf_outputs, leaf_pieces, dim)
                continue
            sources += leaf_pieces
            lengths = [piece.shape[dim] for piece in leaf_pieces]
            for slots, output in zip(slots_by_output, leaf_outputs, strict=True):
                slots += output.split_with_sizes(lengths, dim)
        self._routes += routes_of(slots_by_output, sources)

    def run(self) -> None:
        if self._routes:
            broadcast_all(self._routes, self._plan.non_blocking)
        if self._reductions:
            reduce_all(self._reductions, self._plan.op)


def execute(inputs: Sequence[Tensors], plan: Plan) -> list[list[Tensor]]:
    """Return new outputs. Grad mode must be off if an input requires a gradient."""
    work = _Work(plan)
    if plan.split_dim is None:
        outputs = _allocate_outputs(inputs, plan.targets, plan)
        work.add(outputs, inputs)
    else:
        # This is indexed as [input][leaf][output].
        splits = [
            [
                tensor.split_with_sizes(lengths, plan.split_dim)
                for tensor, lengths in zip(tensors, sizes, strict=True)
            ]
            for tensors, sizes in zip(inputs, plan.split_sizes, strict=True)
        ]
        outputs = []
        for index, devices in enumerate(plan.targets):
            pieces = [[of_leaf[index] for of_leaf in of_input] for of_input in splits]
            (output,) = _allocate_outputs(pieces, [devices], plan)
            work.add([output], pieces)
            outputs.append(output)
    work.run()
    return outputs


def execute_into(outputs: Sequence[Tensors], inputs: Sequence[Tensors], plan: Plan) -> None:
    """Fill the outputs of a plan that splits nothing. They have no gaps, and overlap no tensor."""
    work = _Work(plan)
    work.add(outputs, inputs)
    work.run()
