"""Compares tensors on several devices, by numbers that are computed where the tensors are."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from pydevsync._backends import backend_for, memory
from pydevsync._backends.interface import Tensors
from pydevsync._collectives.exchange import exchange
from pydevsync._collectives.plan import Plan


def in_memory_order(tensor: Tensor, model: Tensor) -> Tensor:
    """Return a view with the dimensions in the order that ``model`` has them in memory.

    The kernel then reads a channels-last weight where it is, with no temporary copy.
    """
    return tensor if model.is_contiguous() else tensor.permute(memory.order_of(model))


def read_fingerprints(lists: Sequence[Tensors]) -> list[list[int]]:
    """Return the fingerprint of each tensor. The host waits once, for all of them.

    Args:
        lists: Each has ordinary tensors of one device, and is not empty.
    """
    devices = [tensors[0].device for tensors in lists]
    parts = [
        [backend_for(device).fingerprint_many(tensors)]
        for device, tensors in zip(devices, lists, strict=True)
    ]
    plan = Plan([[device] for device in devices], [devices[:1]], join=0)
    ((joined,),) = exchange(parts, plan)
    values = iter(joined.tolist())
    return [list(itertools.islice(values, len(tensors))) for tensors in lists]
