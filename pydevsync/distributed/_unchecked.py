"""The fast path for an unchecked sum or mean of one floating tensor that needs no gradient.

A call is *unchecked* under ``PYDEVSYNC_CHECK_RANKS=0``. With nothing to agree on and no backward
pass, it needs no description and no plan. It makes the same transfers as the general path, which
another rank may be taking, and leaves all errors to that.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pydevsync import _settings, _torch_private
from pydevsync._backends import memory
from pydevsync.distributed._all_reduce import AllReduce
from pydevsync.distributed._group import Group, is_open


def _is_eligible(tensor: Any, op: str, process_group: dist.ProcessGroup | None) -> bool:
    """Return whether the fast path can take a call. ``tensor`` is whatever the user passed."""
    return (
        not _torch_private.is_traced()
        and op in ("sum", "mean")
        and memory.is_materialized(tensor)
        and tensor.dtype in memory.DTYPE_CODES
        and not tensor.requires_grad
        and is_open(process_group)
        and not _settings.check_ranks()
    )


def _begin_call(caller: str, tensor: Tensor, process_group: dist.ProcessGroup | None) -> AllReduce:
    memory.materialized_address(tensor)  # This raises for a tensor whose memory was freed.
    group = Group(caller, process_group)
    group.note_accelerator([tensor.device])
    return AllReduce(group, group.comm_device(uses_accelerator=True))


def try_all_reduce(tree: Any, op: str, process_group: dist.ProcessGroup | None) -> Any:
    """Return the result for a tensor or a list of one, or None to leave it to the general path."""
    is_list = type(tree) is list and len(tree) == 1
    tensor = tree[0] if is_list else tree
    if not _is_eligible(tensor, op, process_group):
        return None
    with _torch_private.without_function_modes():
        results = _begin_call("distributed.all_reduce", tensor, process_group).run([tensor], op)
    return results if is_list else results[0]


def try_all_reduce_(tree: Any, op: str, process_group: dist.ProcessGroup | None) -> bool:
    """Write the result over a tree that is one tensor, and return whether that was done."""
    if not _is_eligible(tree, op, process_group) or not tree.is_contiguous() or tree.is_inference():
        return False
    with _torch_private.without_function_modes():
        all_reduce = _begin_call("distributed.all_reduce_", tree, process_group)
        torch.autograd.graph.increment_version(tree)
        all_reduce.run_in_place(tree, op)
    return True
