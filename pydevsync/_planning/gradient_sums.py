"""Finds the sums of gradients that autograd takes in place, as it never does under a mode."""

import collections

from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._planning.record import Allocation
from pydevsync._planning.stand_ins import StandIn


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
    """Autograd adds a new gradient into the earlier one, if that is no view and nothing holds it."""

    def __init__(self) -> None:
        self._new_gradients: list[Allocation] = []
        self._sums: list[tuple[Allocation, Allocation]] = []

    def watch(self, roots: list[Tensor]) -> None:
        for node in _nodes_that_add_to_a_sum(roots):
            node.register_hook(self._after_node)

    def _after_node(self, gradients: tuple[object, ...], _: object) -> None:
        made = [gradient for gradient in gradients if isinstance(gradient, StandIn)]
        self._new_gradients = [gradient.shared.allocation for gradient in made]

    def note(self, earlier: object, new: object, total: StandIn) -> None:
        """Take note of an addition, if it is autograd's own."""
        if not (isinstance(earlier, StandIn) and isinstance(new, StandIn)):
            return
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
