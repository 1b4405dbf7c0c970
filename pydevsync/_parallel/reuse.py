"""Decides whether a step may run on the very tensors that the replicas had in the last one.

New values are then written over the old, and nothing is allocated, linked to autograd or put into a
module. That is most of the host's time for a model of many layers. It is right only if nobody can
tell: nothing else may hold one of the tensors or its memory, and none may have been altered.
"""

import operator
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.interface import Tensors
from pydevsync._transport.streams import current_streams

_GRAD_FN = operator.attrgetter("grad_fn")
_FLAGS = operator.attrgetter("requires_grad"), operator.attrgetter("retains_grad")


def _layout(tensors: Tensors) -> list[object]:
    """Return what an assignment to ``.data`` may change."""
    row = memory.TensorList(tensors)
    if not memory.are_materialized(row):
        return [object()]  # which equals nothing
    shapes = memory.shape_key(row) or memory.shapes(row)
    strides = None if memory.are_contiguous(row) else list(map(Tensor.stride, row))
    return [memory.unchecked_addresses(row), memory.dtypes(row), shapes, strides]


class LastStep:
    """Records the tensors of a step as the replicas got them.

    Its caller must hold no passing reference to a copy, when it is made or when it is asked.

    Args:
        copies: Those of all the replicas, each with memory of its own.
    """

    def __init__(
        self, originals: Tensors, copies: list[Tensor], devices: Sequence[torch.device]
    ) -> None:
        self._originals = originals
        self._copies = copies
        self._devices = list(devices)
        self._references = list(map(sys.getrefcount, copies))
        with _torch_private.without_function_modes():
            self._state = self._read_state()

    def _read_state(self) -> list[object]:
        return [
            torch.is_grad_enabled(),
            current_streams(self._devices),
            _layout(self._originals),
            _layout(self._copies),
            list(map(_GRAD_FN, self._copies)),
            *(list(map(flag, self._copies)) for flag in _FLAGS),
        ]

    def can_be_repeated(self, devices: Sequence[torch.device]) -> bool:
        # In that mode, Module.to puts another tensor behind each parameter, even if none moves.
        if torch.__future__.get_swap_module_params_on_conversion():
            return False
        with _torch_private.without_function_modes():
            return (
                list(devices) == self._devices
                and list(map(sys.getrefcount, self._copies)) == self._references
                and _torch_private.are_unshared(self._copies)
                and self._read_state() == self._state
            )
