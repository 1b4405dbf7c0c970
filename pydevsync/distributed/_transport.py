"""The transport between ranks, on which ``_collectives/exchange.py`` runs plans and adjoints."""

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

_BITS_PER_NUMBER = 63


def _nothing(tensor: Tensor, join: int | None) -> Tensor:
    """Return what a rank gets that is not the receiver."""
    return tensor.new_empty((0,) if join is None else with_length(tensor.shape, join, 0))


class GroupTransport:
    """The ``RankTransport`` of one call, whose buffers are on ``device``."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._comm_device = device

    def execute(self, tensors: Tensors, plan: Plan) -> Tensors:
        ranks = plan.ranks
        assert ranks is not None
        with unobserved():
            if not memory.are_materialized(tensors):
                tensors = list(map(memory.in_memory, tensors))
            all_take_part = len(ranks.senders) == len(ranks.receivers)
            if all_take_part and plan.cut is None and plan.join is None:
                return AllReduce(self._group, self._comm_device).run(tensors, plan.op)
            outputs = Transfer(self._group, self._comm_device).deliver(tensors, plan)
        if ranks.own in ranks.receivers:
            return outputs
        return [_nothing(tensor, plan.join) for tensor in tensors]

    def all_reduce_(self, tensors: Tensors, plan: Plan) -> None:
        """Write the result of an all-reduce over its inputs, which are known to be writable."""
        if len(tensors) == 1 and memory.are_materialized(tensors):
            with unobserved(), torch.no_grad():
                torch.autograd.graph.increment_version(tensors)
                AllReduce(self._group, self._comm_device).run_in_place(tensors[0], plan.op)
        elif tensors:
            write_back(tensors, self.execute(tensors, plan))

    def agree_on_gradients(self, gradients: Sequence[Tensor | None], plan: Plan) -> list[int]:
        """This is never skipped, since a leaf that no rank has used must get no gradient."""
        assert plan.ranks is not None
        requires_grad = plan.ranks.requires_grad
        masks = [0] * (len(requires_grad) // _BITS_PER_NUMBER + 1)
        group = self._backward_group()
        for leaf, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if _torch_private.is_batched_gradient(gradient):
                error = TypeError(
                    f"{group.caller} takes no batch of gradients. Pass one at a time."
                )
                group.report(error)
                raise error
            masks[leaf // _BITS_PER_NUMBER] |= 1 << leaf % _BITS_PER_NUMBER
        messages = group.agree(
            make_message(group.caller, bytes(requires_grad), [self._group.number, *masks])
        )
        first = messages[0]
        for index, message in enumerate(messages):
            if message.numbers[0] != first.numbers[0]:
                shown = [f"call {each.numbers[0]} of the group" for each in (first, message)]
                raise group.disagreement("the call to differentiate", index, *shown)
            if message.content != first.content:  # only after an unchecked call
                shown = [str(list(map(bool, each.content))) for each in (first, message)]
                raise group.disagreement("which tensors require a gradient", index, *shown)
            masks = [a | b for a, b in zip(masks, message.numbers[1:], strict=True)]
        return [
            leaf
            for leaf in range(len(requires_grad))
            if masks[leaf // _BITS_PER_NUMBER] >> leaf % _BITS_PER_NUMBER & 1
        ]

    def _backward_group(self) -> Group:
        return Group(f"the backward pass of {self._group.caller}", self._group.process_group)

    def for_backward(self) -> "GroupTransport":
        return GroupTransport(self._backward_group(), self._comm_device)
