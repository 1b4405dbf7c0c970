"""NCCL for virtual GPUs: a process group over gloo, and the collectives of ``torch.cuda.nccl``."""

import dataclasses
import datetime
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_VERSION = 2 << 32 | 27 << 16 | 5
# The operators, in the order of ncclRedOp_t.
_OPERATORS = (torch.add, torch.mul, torch.maximum, torch.minimum)


@dataclasses.dataclass
class _Options:
    is_high_priority_stream: bool = False
    config: Any = dataclasses.field(default_factory=types.SimpleNamespace)
    global_ranks_in_group: list[int] = dataclasses.field(default_factory=list)
    group_name: str = ""
    _timeout: datetime.timedelta = datetime.timedelta(minutes=10)


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """csrc/collectives.cpp hands it the tensors as CPU views."""

    Options = _Options

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None) -> None:
        options = options or _Options()
        super().__init__(store, rank, size, options._timeout)
        self.options.global_ranks_in_group = options.global_ranks_in_group
        self.options.group_name = options.group_name

    def _group_start(self) -> None:
        """gloo does not group its calls."""

    def _group_end(self) -> None:
        """gloo does not group its calls."""


def _combined(inputs: Sequence[Tensor], op: int, device: torch.device) -> Tensor:
    terms = [tensor.detach().to(device).flatten() for tensor in inputs]
    return functools.reduce(_OPERATORS[op], terms)


def _write(outputs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for output, value in zip(outputs, values, strict=True):
        output.detach().view(-1).copy_(value)


def _reduce(inputs: Sequence[Tensor], output: Tensor, root: int, op: int, *_: object) -> None:
    _write([output], [_combined(inputs, op, output.device)])


def _all_reduce(inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: int, *_: object) -> None:
    _write(outputs, [_combined(inputs, op, outputs[0].device)] * len(outputs))


def _reduce_scatter(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], op: int, *_: object
) -> None:
    _write(outputs, _combined(inputs, op, outputs[0].device).chunk(len(outputs)))


def _broadcast(inputs: Sequence[Tensor], root: int, *_: object) -> None:
    _write(inputs, [inputs[root].detach().flatten()] * len(inputs))


def _all_gather(inputs: Sequence[Tensor], outputs: Sequence[Tensor], *_: object) -> None:
    joined = torch.cat([tensor.detach().to(outputs[0].device).flatten() for tensor in inputs])
    _write(outputs, [joined] * len(outputs))


def provide() -> None:
    vars(torch._C).update(
        _nccl_version=lambda: _VERSION,
        _nccl_version_suffix=lambda: b"",
        _nccl_reduce=_reduce,
        _nccl_all_reduce=_all_reduce,
        _nccl_reduce_scatter=_reduce_scatter,
        _nccl_broadcast=_broadcast,
        _nccl_all_gather=_all_gather,
    )
    for owner in (torch._C._distributed_c10d, dist.distributed_c10d, dist):
        vars(owner)["ProcessGroupNCCL"] = ProcessGroupNCCL
    timeout = {"default_pg_nccl_timeout": _Options._timeout}
    vars(dist.constants).update(timeout)
    vars(dist.distributed_c10d).update(timeout, _NCCL_AVAILABLE=True)
