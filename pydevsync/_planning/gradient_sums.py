"""Finds the sums of gradients that autograd takes in place, as it never does under a mode."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._planning.record import Allocation
from pydevsync._planning.stand_ins import StandIn

aten = torch.ops.aten
_SCATTERS = (aten.scatter, aten.scatter_add, aten.index_add, aten.index_put, aten.masked_scatter)


def _nodes_that_add_to_a_sum(roots: list[Tensor]) -> list[Node]:
    """Return the nodes with a gradient for a tensor that has several uses."""
    senders: dict[tuple[Node, int], list[Node]] = collections.defaultdict(list)
    waiting = list({root.grad_fn for root in roots if root.grad_fn is not None})
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        for receiver, position in node.next_functions:
            if receiver is None:
                continue
            senders[receiver, position].append(node)
            if receiver not in seen:
                seen.add(receiver)
                waiting.append(receiver)
    return list({node for nodes in senders.values() if len(nodes) > 1 for node in nodes})


class GradientSums:
    """Notes the two kinds.

    The engine adds a new gradient into the earlier one, if that is no view and nothing holds it.
    And the derivatives of ``gather`` and of indexing scatter into zeros that they have just made.
    """

    def __init__(self) -> None:
        self._new_gradients: list[Allocation] = []
        self._zeros: Allocation | None = None
        self._sums: list[tuple[Allocation, Allocation]] = []

    def watch(self, roots: list[Tensor]) -> None:
        for node in _nodes_that_add_to_a_sum(roots):
            node.register_hook(self._after_node)

    def _after_node(self, gradients: tuple[object, ...], _: object) -> None:
        made = [gradient for gradient in gradients if isinstance(gradient, StandIn)]
        self._new_gradients = [gradient.shared.allocation for gradient in made]

    def note(self, operator: Any, operands: list[StandIn], result: StandIn) -> None:
        """Take note of an operator of the backward pass, in case it is such a sum."""
        zeros = self._zeros
        self._zeros = None
        if torch.is_grad_enabled():
            return
        if operator.overloadpacket in (aten.zeros, aten.new_zeros, aten.zeros_like):
            self._zeros = result.shared.allocation
        elif operator.overloadpacket in _SCATTERS and operands[0].shared.allocation is zeros:
            self._sums.append((operands[0].shared.allocation, result.shared.allocation))
        elif operator is aten.add.Tensor and len(operands) == 2:
            self._note_addition(operands[0], operands[1], result)

    def _note_addition(self, earlier: StandIn, new: StandIn, total: StandIn) -> None:
        if new.shared.allocation not in self._new_gradients:
            return
        self._new_gradients.remove(new.shared.allocation)
        allocation = earlier.shared.allocation
        # A possible copy may be its source itself, which others hold.
        if _torch_private.base_of(earlier) is earlier and allocation.source is None:
            self._sums.append((allocation, total.shared.allocation))

    def correct_record(self) -> None:
        """Let each sum take over the memory of an earlier gradient that ended right after it."""
        for earlier, total in self._sums:
            if earlier.end == total.start + 1:
                earlier.end = total.start
