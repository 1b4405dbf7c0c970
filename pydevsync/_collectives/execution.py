"""Carries out a plan on ordinary tensors, with the kernels and without autograd."""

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


def empty_joined(model: Tensor, dim: int, length: int, device: torch.device) -> Tensor:
    """Like ``model``, channels-last or not, but with ``length`` along ``dim``."""
    shape = list(model.shape)
    shape[dim] = length
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(shape))
    if layout is None or model.is_contiguous() or not model.is_contiguous(memory_format=layout):
        layout = torch.contiguous_format
    return torch.empty(shape, dtype=model.dtype, device=device, memory_format=layout)


def _new_outputs(pieces: Sequence[Tensors], targets: Devices, plan: Plan) -> list[list[Tensor]]:
    if plan.join is None:
        return [memory.empty_like(pieces[0], devices, plan.dtypes) for devices in targets]
    columns = zip(*pieces, strict=True)
    lengths = [sum(piece.shape[plan.join] for piece in column) for column in columns]
    return [
        [
            empty_joined(model, plan.join, length, device)
            for model, length, device in zip(pieces[0], lengths, devices, strict=True)
        ]
        for devices in targets
    ]


def _gathers_by_nccl(outputs: Tensors, pieces: Tensors) -> bool:
    if len(outputs) != len(pieces) or pieces[0].nbytes <= nccl.LARGE_BYTES:
        return False
    devices = memory.devices(pieces)
    is_even = len(set(memory.shapes(pieces))) == 1
    return is_even and devices == memory.devices(outputs) and nccl.serves(devices, pieces[0].nbytes)


def _gather_by_nccl(outputs: Tensors, pieces: Tensors, dim: int) -> None:
    """NCCL lays the pieces end to end, by device. Any other order takes a copy on each device."""
    refuse_capture()
    memory.addresses(pieces)  # NCCL would read a freed tensor
    indices = [piece.device.index for piece in pieces]
    slots = [output.chunk(len(pieces), dim) for output in outputs]
    if indices == sorted(indices) and memory.lie_alike(slots[0][0], slots[0][0]):
        nccl.all_gather(outputs, [memory.laid_like(slots[0][0], piece) for piece in pieces])
        return
    stacks = [piece.new_empty(len(pieces), *piece.shape) for piece in pieces]
    nccl.all_gather(stacks, [piece.contiguous() for piece in pieces])
    for stack, targets in zip(stacks, slots, strict=True):
        arrived = [stack[sorted(indices).index(index)] for index in indices]
        backend_for(stack.device).copy_many(targets, arrived)


class _Work:
    """The copies and reductions of one plan. They are collected, so that all can run at once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._routes: list[Route] = []
        self._reductions: list[Reduction] = []

    def add(self, outputs: Sequence[Tensors], pieces: Sequence[Tensors]) -> None:
        """Every output is to get the result of all the pieces."""
        if self._plan.join is not None:
            self._add_join(outputs, pieces, self._plan.join)
            return
        rows = [*outputs, *pieces]
        for part in by_devices(rows, list(map(memory.devices, rows))):
            if len(pieces) == 1:
                self._routes.append(Route(part[:-1], part[-1]))
            else:
                self._reductions.append(Reduction(part[: len(outputs)], part[len(outputs) :]))

    def _add_join(self, outputs: Sequence[Tensors], pieces: Sequence[Tensors], dim: int) -> None:
        slots: list[list[Tensor]] = [[] for _ in outputs]
        sources: list[Tensor] = []
        leaves = zip(zip(*outputs, strict=True), zip(*pieces, strict=True), strict=True)
        for wholes, column in leaves:
            if _gathers_by_nccl(wholes, column):
                _gather_by_nccl(wholes, column, dim)
                continue
            sources += column
            lengths = [piece.shape[dim] for piece in column]
            for row, whole in zip(slots, wholes, strict=True):
                row += whole.split_with_sizes(lengths, dim)
        self._routes += routes_of(slots, sources)

    def run(self) -> None:
        if self._routes:
            broadcast_all(self._routes, self._plan.non_blocking)
        if self._reductions:
            reduce_all(self._reductions, self._plan.op)


def execute(inputs: Sequence[Tensors], plan: Plan) -> list[list[Tensor]]:
    """Return new outputs. Grad mode must be off if an input requires a gradient."""
    work = _Work(plan)
    if plan.cut is None:
        outputs = _new_outputs(inputs, plan.targets, plan)
        work.add(outputs, inputs)
    else:
        cuts = [
            [leaf.split_with_sizes(lengths, plan.cut) for leaf, lengths in zip(*row, strict=True)]
            for row in zip(inputs, plan.sizes, strict=True)
        ]
        outputs = []
        for output, devices in enumerate(plan.targets):
            pieces = [[parts[output] for parts in row] for row in cuts]
            outputs += _new_outputs(pieces, [devices], plan)
            work.add(outputs[-1:], pieces)
    work.run()
    return outputs


def execute_into(outputs: Sequence[Tensors], inputs: Sequence[Tensors], plan: Plan) -> None:
    """Fill the outputs of a plan that cuts nothing. They have no gaps, and overlap no tensor."""
    work = _Work(plan)
    work.add(outputs, inputs)
    work.run()
