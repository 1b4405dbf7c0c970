"""Decides whether a step may run on the very tensors that the replicas had in the last one.

New values are then written over the old, and nothing is allocated, linked to autograd or put into a
module. That is most of the host's time for a model of many layers. It is right only if nobody can
tell: nothing else may hold one of the tensors or its memory, and none may have been altered.

Each property is read with ``map``, since this runs at every step for every tensor.
"""

import operator
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport.streams import current_streams


def _layout_of(tensors: Tensors) -> object:
    """Return a value that stays equal unless an assignment to ``.data`` has changed a tensor."""
    tensors = memory.TensorList(tensors)
    if not memory.are_materialized(tensors):
        return object()  # which equals nothing
    shapes = memory.shape_key(tensors) or memory.shapes(tensors)
    strides = None if memory.are_contiguous(tensors) else list(map(Tensor.stride, tensors))
    return (memory.unchecked_addresses(tensors), memory.dtypes(tensors), shapes, strides)


class _State(NamedTuple):
    """All that must be the same in two steps. The last three fields are those of the copies."""

    grad_enabled: bool
    streams: list[torch.Stream]
    layout_of_originals: object
    layout_of_copies: object
    grad_fns: list[Node | None]
    requires_grad: list[bool]
    retains_grad: list[bool]


class LastStep:
    """A record of the tensors of a step, as the replicas got them.

    It compares reference counts. So its caller must hold no temporary reference to a copy, when it
    is made or when it is asked.

    Args:
        copies: Those of all the replicas, each with memory of its own.
    """

    def __init__(
        self, originals: Tensors, copies: list[Tensor], devices: Sequence[torch.device]
    ) -> None:
        self._originals = originals
        self._copies = copies
        self._devices = list(devices)
        self._reference_counts = list(map(sys.getrefcount, copies))
        with _torch_private.without_function_modes():
            self._state = self._read_state()

    def _read_state(self) -> _State:
        return _State(
            grad_enabled=torch.is_grad_enabled(),
            streams=current_streams(self._devices),
            layout_of_originals=_layout_of(self._originals),
            layout_of_copies=_layout_of(self._copies),
            grad_fns=list(map(operator.attrgetter("grad_fn"), self._copies)),
            requires_grad=list(map(operator.attrgetter("requires_grad"), self._copies)),
            retains_grad=list(map(operator.attrgetter("retains_grad"), self._copies)),
        )

    def can_be_repeated(self, devices: Sequence[torch.device]) -> bool:
        """Return whether a step on these devices may overwrite the copies and run on them."""
        # In that mode, Module.to puts another tensor behind each parameter, even if none moves.
        if torch.__future__.get_swap_module_params_on_conversion():
            return False
        with _torch_private.without_function_modes():
            return (
                list(devices) == self._devices
                and list(map(sys.getrefcount, self._copies)) == self._reference_counts
                and _torch_private.are_unshared(self._copies)
                and self._read_state() == self._state
            )
