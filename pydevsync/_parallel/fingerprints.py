"""Compares tensors on several devices without moving them.

A tensor's *fingerprint* is a 64-bit hash of its values, which a kernel computes on its device.
"""

import itertools
from collections.abc import Sequence

from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan


def in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a view with the dimensions in the order that ``like`` has them in memory.

    The kernel then reads a channels-last weight where it is, with no temporary copy.
    """
    return tensor if like.is_contiguous() else tensor.permute(memory.dim_order(like))


def read_fingerprints(tensor_lists: Sequence[Tensors]) -> list[list[int]]:
    """Return the fingerprint of each tensor. The host waits once, for all of them.

    Args:
        tensor_lists: Each has materialized tensors of one device, and is not empty.
    """
    devices = [tensors[0].device for tensors in tensor_lists]
    fingerprints_by_device = [
        [backend_for(device).fingerprint_many(tensors)]
        for device, tensors in zip(devices, tensor_lists, strict=True)
    ]
    gather = Plan(sources=[[device] for device in devices], targets=[[devices[0]]], join=0)
    ((gathered,),) = exchange(fingerprints_by_device, gather)
    fingerprints = iter(gathered.tolist())
    return [list(itertools.islice(fingerprints, len(tensors))) for tensors in tensor_lists]
