"""The short way for an unchecked sum or mean of one floating tensor that needs no gradient.

With nothing to agree on and no backward pass, it needs no description and no plan. It makes the
same transfers as the general way, which another rank may be taking, and leaves all errors to that.
"""

from typing import Any

import torch
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import memory
from pydevsync.distributed._all_reduce import AllReduce
from pydevsync.distributed._group import Group, is_open


def _serves(tensor: Any, op: str, process_group: Any) -> bool:
    return (
        not _torch_private.is_traced()
        and op in ("sum", "mean")
        and memory.is_materialized(tensor)
        and tensor.dtype in memory.DTYPE_CODES
        and not tensor.requires_grad
        and is_open(process_group)
        and not _settings.check_ranks()
    )


def _transfers(caller: str, tensor: Tensor, process_group: Any) -> AllReduce:
    memory.materialized_address(tensor)  # it raises for a tensor whose memory was freed
    group = Group(caller, process_group)
    group.adopt([tensor.device])
    return AllReduce(group, group.comm_device(accelerated=True))


def all_reduce(tree: Any, op: str, process_group: Any) -> Any:
    """Return the result for a tensor or a list of one, or None to leave it to the general way."""
    is_list = type(tree) is list and len(tree) == 1
    tensor = tree[0] if is_list else tree
    if not _serves(tensor, op, process_group):
        return None
    with _torch_private.without_function_modes():
        totals = _transfers("distributed.all_reduce", tensor, process_group).run([tensor], op)
    return totals if is_list else totals[0]


def all_reduce_(tree: Any, op: str, process_group: Any) -> bool:
    """Write the result over a tensor, and return whether that was done."""
    if not _serves(tree, op, process_group) or not tree.is_contiguous() or tree.is_inference():
        return False
    with _torch_private.without_function_modes():
        transfers = _transfers("distributed.all_reduce_", tree, process_group)
        torch.autograd.graph.increment_version(tree)
        transfers.run_in_place(tree, op)
    return True
