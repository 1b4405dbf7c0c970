"""Sends a chunk's tensors to its device."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._migration import migrate_tensors


def is_integer_vector_on_cpu(value: object) -> bool:
    """Whether it may be the lengths for packing a sequence, which must stay on the CPU."""
    if not isinstance(value, Tensor):
        return False
    return value.is_cpu and value.dim() == 1 and value.dtype in (torch.int32, torch.int64)


@dataclasses.dataclass(frozen=True)
class Placer:
    caller: str
    keeps_integer_vectors: bool

    def place(self, chunk: Mapping[str, Any], device: torch.device, *, copies: bool = False) -> Any:
        """Return the chunk on the device. With ``copies``, it shares no tensor that was there."""
        leaves, shape = _tree.flatten(chunk, self.caller, "arguments")
        moving = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        if self.keeps_integer_vectors:
            nodes = [node.value for node in _tree.nodes_of(shape)]
            packed = {id(part) for node in nodes if type(node) is PackedSequence for part in node}
            for key, tensor in list(moving.items()):
                if is_integer_vector_on_cpu(tensor) and key not in packed:
                    del moving[key]
        if copies:
            for key, tensor in moving.items():
                if tensor.device == device:
                    moving[key] = tensor.clone()
        moved = moving
        if any(tensor.device != device for tensor in moving.values()):
            moved = migrate_tensors(moving, device)
        return _tree.unflatten(shape, [moved.get(id(leaf), leaf) for leaf in leaves])
