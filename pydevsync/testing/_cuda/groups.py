"""The "nccl" process groups of virtual GPUs. csrc/collectives.cpp hands gloo their tensors."""

import dataclasses
import datetime
import types
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

_c10d: Any = torch._C._distributed_c10d


@dataclasses.dataclass
class _Options:
    """Stands in for ``ProcessGroupNCCL.Options``, with the fields that torch reads or sets."""

    is_high_priority_stream: bool = False
    config: types.SimpleNamespace = dataclasses.field(default_factory=types.SimpleNamespace)
    global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
    group_name: Any = ""
    _timeout: datetime.timedelta = datetime.timedelta(minutes=10)


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """A gloo group that is constructed as NCCL's is.

    It can override nothing else, since torch keeps the C++ object and hands it back as a plain gloo
    group.
    """

    Options: Any = _Options

    def __init__(self, store: Store, rank: int, size: int, options: _Options | None = None) -> None:
        if options is None:
            options = _Options()
        super().__init__(store, rank, size, options._timeout)
        self.options.global_ranks_in_group = options.global_ranks_in_group
        self.options.group_name = options.group_name


def _stay_out_of_split(backend: object, device: torch.device) -> None:
    """Do nothing. NCCL makes a group with the help of the ranks left out of it, and gloo not."""


def _copy_options(options: object, memo: object) -> object:
    """Copy gloo's options, since ``split_group`` gives a new group a deep copy of its parent's."""
    copied = type(options)()
    for name in ("_devices", "_threads", "_timeout", "global_ranks_in_group", "group_name"):
        setattr(copied, name, getattr(options, name))
    return copied


def provide() -> None:
    """Make ``torch.distributed`` believe that it has NCCL."""
    for module in (_c10d, dist.distributed_c10d, dist):
        vars(module)["ProcessGroupNCCL"] = ProcessGroupNCCL
    timeout = {"default_pg_nccl_timeout": _Options._timeout}
    vars(dist.constants).update(timeout)
    vars(dist.distributed_c10d).update(timeout, _NCCL_AVAILABLE=True)
    _c10d.ProcessGroupGloo.perform_nocolor_split = _stay_out_of_split
    _c10d.ProcessGroupGloo._Options.__deepcopy__ = _copy_options
