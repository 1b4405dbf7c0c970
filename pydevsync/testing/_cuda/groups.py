"""The "nccl" process groups of virtual GPUs, which are gloo's with NCCL's wider rules.

csrc/collectives.cpp hands gloo the tensors as CPU views. This file adds what only NCCL does:
collectives on lists of unequal tensors, averages of integers, and a reduce that spares its inputs.
"""

import dataclasses
import datetime
import types
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_c10d: Any = torch._C._distributed_c10d
_all_to_all_in_torch: Any = dist.ProcessGroup.alltoall
_all_gather_in_torch: Any = dist.ProcessGroup.allgather
_all_reduce_in_torch: Any = dist.ProcessGroup.allreduce
_reduce_in_torch: Any = dist.ProcessGroup.reduce
_reduce_scatter_in_torch: Any = dist.ProcessGroup.reduce_scatter


@dataclasses.dataclass
class _Options:
    is_high_priority_stream: bool = False
    config: Any = dataclasses.field(default_factory=types.SimpleNamespace)
    global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
    group_name: str = ""
    _timeout: datetime.timedelta = datetime.timedelta(minutes=10)


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """It only constructs: torch keeps the C++ object, and hands it back as a plain gloo one."""

    Options: Any = _Options

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        options = options or _Options()
        super().__init__(store, rank, size, options._timeout)
        self.options.global_ranks_in_group = options.global_ranks_in_group
        self.options.group_name = options.group_name


def _finished(results: list[Tensor]) -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(results)
    return _c10d._create_work_from_future(future)


def _are_on_gpus(tensors: object) -> bool:
    return isinstance(tensors, list) and all(tensor.is_cuda for tensor in tensors)


def _is_one_uneven_list(lists: object) -> bool:
    if not isinstance(lists, list) or len(lists) != 1 or not _are_on_gpus(lists[0]):
        return False
    return len({tensor.shape for tensor in lists[0]}) > 1


def _all_to_all(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> dist.Work:
    # One rank cannot tell from its own tensors whether those of the others are equal.
    if not _are_on_gpus(outputs) or not _are_on_gpus(inputs):
        return _all_to_all_in_torch(group, outputs, inputs, *args, **kwargs)
    sent = torch.cat([tensor.detach().flatten() for tensor in inputs])
    sent_sizes = [tensor.numel() for tensor in inputs]
    received_sizes = [tensor.numel() for tensor in outputs]
    received = sent.new_empty(sum(received_sizes))
    group.alltoall_base(received, sent, received_sizes, sent_sizes).wait()
    for output, piece in zip(outputs, received.split(received_sizes), strict=True):
        output.detach().copy_(piece.view_as(output))
    return _finished(outputs)


def _all_gather(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> dist.Work:
    if not _is_one_uneven_list(outputs):
        return _all_gather_in_torch(group, outputs, inputs, *args, **kwargs)
    return _all_to_all(group, outputs[0], inputs * group.size())


def _options_in(*arguments: Any) -> Any:
    """Return the options of a call in the form that ``torch.distributed`` makes, or None."""
    return next((each for each in arguments if hasattr(each, "reduceOp")), None)


def _all_reduce(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
    options = _options_in(*args, *kwargs.values())
    is_average = options is not None and options.reduceOp == dist.ReduceOp.AVG
    if not is_average or not _are_on_gpus(tensors) or tensors[0].is_floating_point():
        return _all_reduce_in_torch(group, tensors, *args, **kwargs)
    _all_reduce_in_torch(group, tensors).wait()
    tensors[0].div_(group.size(), rounding_mode="trunc")
    return _finished(tensors)


def _reduce(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> dist.Work:
    """gloo's own would leave partial results in the tensors of the other ranks."""
    options = _options_in(*args, *kwargs.values())
    if options is None or not _are_on_gpus(tensors):
        return _reduce_in_torch(group, tensors, *args, **kwargs)
    total = _reduced(group, tensors[0].detach().clone(), options)
    if group.rank() == options.rootRank:
        tensors[0].detach().copy_(total)
    return _finished(tensors)


def _reduced(group: Any, tensor: Tensor, given_options: Any) -> Tensor:
    options = dist.AllreduceOptions()
    if given_options is not None:
        options.reduceOp = given_options.reduceOp
    group.allreduce([tensor], options).wait()
    return tensor


def _reduce_scatter(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> dist.Work:
    if not _is_one_uneven_list(inputs):
        return _reduce_scatter_in_torch(group, outputs, inputs, *args, **kwargs)
    joined = torch.cat([tensor.detach().flatten() for tensor in inputs[0]])
    totals = _reduced(group, joined, _options_in(*args, *kwargs.values()))
    pieces = totals.split([tensor.numel() for tensor in inputs[0]])
    (output,) = outputs
    output.detach().copy_(pieces[group.rank()].view_as(output))
    return _finished(outputs)


def _stay_out_of_split(backend: object, device: torch.device) -> None:
    """NCCL makes a group together with the ranks that are left out of it, and gloo without."""


def _copy_options(options: Any, memo: object) -> Any:
    """``split_group`` gives the new group a deep copy of its parent's options."""
    copied = type(options)()
    for name in ("_devices", "_threads", "_timeout", "global_ranks_in_group", "group_name"):
        setattr(copied, name, getattr(options, name))
    return copied


def provide() -> None:
    for module in (_c10d, dist.distributed_c10d, dist):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL
    timeout = {"default_pg_nccl_timeout": _Options._timeout}
    vars(dist.constants).update(timeout)
    vars(dist.distributed_c10d).update(timeout, _NCCL_AVAILABLE=True)
    for owner, name, method in (
        (dist.ProcessGroup, "alltoall", _all_to_all),
        (dist.ProcessGroup, "allgather", _all_gather),
        (dist.ProcessGroup, "allreduce", _all_reduce),
        (dist.ProcessGroup, "reduce", _reduce),
        (dist.ProcessGroup, "reduce_scatter", _reduce_scatter),
        (dist.ProcessGroupGloo, "perform_nocolor_split", _stay_out_of_split),
        (_c10d.ProcessGroupGloo._Options, "__deepcopy__", _copy_options),
    ):
        setattr(owner, name, method)
