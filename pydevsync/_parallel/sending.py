"""Sends a chunk's tensors to its device."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._batches.split_rules import Arguments
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.calls import CALLER


def is_integer_vector_on_cpu(tensor: Tensor) -> bool:
    """Return whether it may be the lengths for packing a sequence, which must stay on the CPU."""
    return tensor.is_cpu and tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64)


def send_chunk(
    chunk: Arguments, device: torch.device, *, keep_integer_vectors: bool, always_copy: bool
) -> Arguments:
    """Return the chunk with its tensors on the device.

    Args:
        keep_integer_vectors: Leave those on the CPU, unless they are part of a packed sequence.
        always_copy: Also copy the tensors that are on the device already.
    """
    leaves, spec = _tree.flatten(chunk, CALLER, "arguments")
    tensors_by_id = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    if keep_integer_vectors:
        containers = [node.value for node in _tree.nodes_of(spec)]
        packed_sequences = [value for value in containers if type(value) is PackedSequence]
        packed_ids = {id(field) for sequence in packed_sequences for field in sequence}
        for tensor_id, tensor in list(tensors_by_id.items()):
            if is_integer_vector_on_cpu(tensor) and tensor_id not in packed_ids:
                del tensors_by_id[tensor_id]
    if always_copy:
        for tensor_id, tensor in tensors_by_id.items():
            if tensor.device == device:
                tensors_by_id[tensor_id] = tensor.clone()
    if any(tensor.device != device for tensor in tensors_by_id.values()):
        tensors_by_id = migrate_tensors(tensors_by_id, device)
    return _tree.unflatten(spec, [tensors_by_id.get(id(leaf), leaf) for leaf in leaves])
