"""Finds the sums of gradients that autograd takes in place in a real step.

Under a dispatch mode it takes them all out of place, which would make the planned peak too large.
"""

import collections
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._planning.calls import Operator
from pydevsync._planning.record import Allocation
from pydevsync._planning.stand_ins import StandIn

aten = torch.ops.aten
_ZEROS = (aten.zeros, aten.new_zeros, aten.zeros_like)
_SCATTERS = (aten.scatter, aten.scatter_add, aten.index_add, aten.index_put, aten.masked_scatter)


class _Sum(NamedTuple):
    """The result of an operator, and the operand that a real step would have overwritten."""

    accumulator: Allocation
    result: Allocation


def _nodes_that_add_to_a_sum(roots: list[Tensor]) -> set[Node]:
    """Return the nodes with a gradient for a tensor that has several uses."""
    senders_by_edge: dict[tuple[Node, int], list[Node]] = collections.defaultdict(list)
    seen = {root.grad_fn for root in roots if root.grad_fn is not None}
    stack = list(seen)
    while stack:
        node = stack.pop()
        for receiver, position in node.next_functions:
            if receiver is None:
                continue
            senders_by_edge[receiver, position].append(node)
            if receiver not in seen:
                seen.add(receiver)
                stack.append(receiver)
    nodes = set()
    for senders in senders_by_edge.values():
        if len(senders) > 1:
            nodes.update(senders)
    return nodes


class GradientSums:
    """Notes the sums during the backward pass, and corrects the record after it.

    There are two cases. The engine adds a new gradient into the earlier one, if that is no view and
    nothing holds it. And the derivatives of ``gather`` and of indexing scatter into zeros that they
    have just made.
    """

    def __init__(self) -> None:
        self._new_gradients: list[Allocation] = []
        self._latest_zeros: Allocation | None = None
        self._sums: list[_Sum] = []

    def watch(self, roots: list[Tensor]) -> None:
        """Prepare for a backward pass from these tensors."""
        for node in _nodes_that_add_to_a_sum(roots):
            node.register_hook(self._after_node)

    def _after_node(self, grad_inputs: tuple[object, ...], grad_outputs: object) -> None:
        self._new_gradients = [
            gradient.allocation for gradient in grad_inputs if isinstance(gradient, StandIn)
        ]

    def note(self, operator: Operator, operands: list[StandIn], result: StandIn) -> None:
        """Take note of an operator of the backward pass, in case it is such a sum."""
        zeros = self._latest_zeros
        self._latest_zeros = None
        if torch.is_grad_enabled():
            return
        if operator.overloadpacket in _ZEROS:
            self._latest_zeros = result.allocation
        elif operator.overloadpacket in _SCATTERS and operands[0].allocation is zeros:
            self._sums.append(_Sum(operands[0].allocation, result.allocation))
        elif operator is aten.add.Tensor and len(operands) == 2:
            earlier, new = operands
            self._note_addition(earlier, new, result)

    def _note_addition(self, earlier: StandIn, new: StandIn, result: StandIn) -> None:
        if new.allocation not in self._new_gradients:
            return
        self._new_gradients.remove(new.allocation)
        is_view = _torch_private.base_of(earlier) is not earlier
        # A possible copy may be its source itself, which others hold.
        is_possible_copy = earlier.allocation.source is not None
        if not is_view and not is_possible_copy:
            self._sums.append(_Sum(earlier.allocation, result.allocation))

    def correct_record(self) -> None:
        """Let each sum take over the memory of an accumulator that ended right after it."""
        for accumulator, result in self._sums:
            if accumulator.end == result.start + 1:
                accumulator.end = result.start
