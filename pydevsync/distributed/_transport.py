"""The transport between ranks, on which ``_collectives/exchange.py`` runs plans and adjoints.

It chooses between ``AllReduce`` and the general ``Transfer``, and lets the ranks agree on a
backward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.plan import Plan, with_length
from pydevsync._collectives.writing import write_back
from pydevsync.distributed._all_reduce import AllReduce
from pydevsync.distributed._group import Group, unobserved
from pydevsync.distributed._messages import make_message
from pydevsync.distributed._transfer import Transfer

# A set of leaves travels as a mask with one bit for each. A message's numbers have a sign bit.
_BITS_PER_NUMBER = 63


def _leaves_to_mask(leaves: Sequence[int], leaf_count: int) -> list[int]:
    mask = [0] * (leaf_count // _BITS_PER_NUMBER + 1)
    for leaf in leaves:
        mask[leaf // _BITS_PER_NUMBER] |= 1 << (leaf % _BITS_PER_NUMBER)
    return mask


def _mask_to_leaves(mask: Sequence[int], leaf_count: int) -> list[int]:
    return [
        leaf
        for leaf in range(leaf_count)
        if mask[leaf // _BITS_PER_NUMBER] & (1 << (leaf % _BITS_PER_NUMBER))
    ]


def _empty_output(tensor: Tensor, cat_dim: int | None) -> Tensor:
    """Return what a rank gets for one of its tensors if it is not the receiver."""
    shape = (0,) if cat_dim is None else with_length(tensor.shape, cat_dim, 0)
    return tensor.new_empty(shape)


class GroupTransport:
    """The ``RankTransport`` of one call, whose buffers are on ``comm_device``."""

    def __init__(self, group: Group, comm_device: torch.device) -> None:
        self._group = group
        self._comm_device = comm_device

    def execute(self, tensors: Tensors, plan: Plan) -> Tensors:
        ranks = plan.ranks
        assert ranks is not None
        keeps_shapes = plan.split_dim is None and plan.join is None
        is_all_reduce = keeps_shapes and len(ranks.senders) == len(ranks.receivers)
        with unobserved():
            if not memory.are_materialized(tensors):
                tensors = list(map(memory.materialize, tensors))
            if is_all_reduce:
                return AllReduce(self._group, self._comm_device).run(tensors, plan.op)
            outputs = Transfer(self._group, self._comm_device).run_plan(tensors, plan)
        if ranks.own in ranks.receivers:
            return outputs
        return [_empty_output(tensor, plan.join) for tensor in tensors]

    def all_reduce_(self, tensors: Tensors, plan: Plan) -> None:
        """Write the result of an all-reduce over its inputs, which are known to be writable."""
        if len(tensors) == 1 and memory.are_materialized(tensors):
            with unobserved(), torch.no_grad():
                torch.autograd.graph.increment_version(tensors)
                AllReduce(self._group, self._comm_device).run_in_place(tensors[0], plan.op)
        elif tensors:
            write_back(tensors, self.execute(tensors, plan))

    def agree_on_gradients(self, gradients: Sequence[Tensor | None], plan: Plan) -> list[int]:
        """Return the leaves that have a gradient on any rank, or raise if the ranks disagree.

        Not even an unchecked call skips this, since a leaf that no rank has used must get no
        gradient.
        """
        assert plan.ranks is not None
        requires_grad = plan.ranks.requires_grad
        group = self._backward_group()
        own_leaves = []
        for leaf, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if _torch_private.is_batched_gradient(gradient):
                error = TypeError(
                    f"{group.caller} takes no batch of gradients. Pass one at a time."
                )
                group.report_error(error)
                raise error
            own_leaves.append(leaf)

        mask = _leaves_to_mask(own_leaves, len(requires_grad))
        numbers = [self._group.call_number, *mask]
        messages = group.agree(make_message(group.caller, bytes(requires_grad), numbers))
        first = messages[0]
        first_call_number, *_ = first.numbers
        for member, message in enumerate(messages):
            call_number, *their_mask = message.numbers
            if call_number != first_call_number:
                raise group.disagreement(
                    "the call to differentiate",
                    member,
                    of_first=f"call {first_call_number} of the group",
                    of_member=f"call {call_number} of the group",
                )
            if message.content != first.content:  # This can happen only after an unchecked call.
                raise group.disagreement(
                    "which tensors require a gradient",
                    member,
                    of_first=list(map(bool, first.content)),
                    of_member=list(map(bool, message.content)),
                )
            mask = [ours | theirs for ours, theirs in zip(mask, their_mask, strict=True)]
        return _mask_to_leaves(mask, len(requires_grad))

    def _backward_group(self) -> Group:
        return Group(f"the backward pass of {self._group.caller}", self._group.process_group)

    def for_backward(self) -> "GroupTransport":
        return GroupTransport(self._backward_group(), self._comm_device)
