"""The table of collectives: the time of each on all accelerators, beside NCCL and torch's comm."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.cuda.comm
import torch.cuda.nccl
from torch import Tensor

from pydevsync._collectives import functions
from pydevsync._diagnostics.selftest import links
from pydevsync._errors import dtype_name

HEADING = "collective      bytes each  dtype     pydevsync       NCCL  torch.cuda.comm"

# The bytes of each input, and its dtype.
# A float32 sum of the large size goes to NCCL, and a 16-bit one by our own schedule.
_CASES = ((4 << 10, torch.float32), (8 << 20, torch.float32), (8 << 20, torch.bfloat16))
_ROUNDS = 5

_Collective = Callable[[], object]


class _Implementations(NamedTuple):
    """One collective in three libraries, or None where one lacks it. All allocate their results."""

    name: str
    ours: _Collective
    nccl: _Collective | None
    comm: _Collective | None


def _nccl_broadcast(source: Tensor, devices: Sequence[torch.device]) -> None:
    others = [torch.empty_like(source, device=device) for device in devices[1:]]
    torch.cuda.nccl.broadcast([source, *others])


def _implementations(inputs: list[Tensor]) -> Iterator[_Implementations]:
    nccl = torch.cuda.nccl
    comm = torch.cuda.comm
    count = len(inputs)
    first = inputs[0]
    devices = [tensor.device for tensor in inputs]
    indices = [device.index for device in devices]

    def empty_on_each_device(length: int) -> list[Tensor]:
        return [tensor.new_empty(length) for tensor in inputs]

    def comm_all_to_all() -> list[Tensor]:
        columns = zip(*(comm.scatter(tensor, indices) for tensor in inputs), strict=True)
        return [torch.cat(column) for column in columns]

    yield _Implementations(
        name="broadcast",
        ours=lambda: functions.broadcast(first, devices),
        nccl=lambda: _nccl_broadcast(first, devices),
        comm=lambda: comm.broadcast(first, indices),
    )
    yield _Implementations(
        name="scatter",
        ours=lambda: functions.scatter(first, devices),
        nccl=None,
        comm=lambda: comm.scatter(first, indices),
    )
    yield _Implementations(
        name="gather",
        ours=lambda: functions.gather(inputs),
        nccl=None,
        comm=lambda: comm.gather(inputs, destination=indices[0]),
    )
    yield _Implementations(
        name="reduce",
        ours=lambda: functions.reduce(inputs),
        nccl=lambda: nccl.reduce(inputs, torch.empty_like(first)),
        comm=lambda: comm.reduce_add(inputs, indices[0]),
    )
    yield _Implementations(
        name="all_reduce",
        ours=lambda: functions.all_reduce(inputs),
        nccl=lambda: nccl.all_reduce(inputs, empty_on_each_device(len(first))),
        comm=lambda: comm.broadcast(comm.reduce_add(inputs, indices[0]), indices),
    )
    yield _Implementations(
        name="all_gather",
        ours=lambda: functions.all_gather(inputs),
        nccl=lambda: nccl.all_gather(inputs, empty_on_each_device(len(first) * count)),
        comm=lambda: comm.broadcast(comm.gather(inputs, destination=indices[0]), indices),
    )
    yield _Implementations(
        name="reduce_scatter",
        ours=lambda: functions.reduce_scatter(inputs),
        nccl=lambda: nccl.reduce_scatter(inputs, empty_on_each_device(len(first) // count)),
        comm=lambda: comm.scatter(comm.reduce_add(inputs, indices[0]), indices),
    )
    yield _Implementations(
        name="all_to_all",
        ours=lambda: functions.all_to_all(inputs),
        nccl=None,
        comm=comm_all_to_all,
    )


def _format_time(collective: _Collective | None, devices: Sequence[torch.device]) -> str:
    """Return the median time until all devices have finished, after one call to warm up."""
    if collective is None:
        return "-"
    seconds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        collective()
        for device in devices:
            torch.accelerator.synchronize(device.index)
        seconds.append(time.perf_counter() - start)
    return f"{statistics.median(seconds[1:]) * 1e6:,.0f} us"


def measure(devices: Sequence[torch.device]) -> Iterator[str]:
    """Time every collective on two or more accelerators, and yield the rows of the table."""
    # On a bad pair the other libraries deliver wrong data, or hang.
    has_comm = devices[0].type == "cuda" and links.are_all_direct(devices)
    has_nccl = (
        has_comm and torch.distributed.is_available() and torch.distributed.is_nccl_available()
    )
    for size, dtype in _CASES:
        # NCCL splits only a length that the devices share evenly.
        length = size // dtype.itemsize
        length -= length % len(devices)
        inputs = [torch.ones(length, dtype=dtype, device=device) for device in devices]
        for collective in _implementations(inputs):
            ours = _format_time(collective.ours, devices)
            nccl = _format_time(collective.nccl if has_nccl else None, devices)
            comm = _format_time(collective.comm if has_comm else None, devices)
            label = f"{collective.name:14} {inputs[0].nbytes:11,}  {dtype_name(dtype):8}"
            yield f"{label} {ours:>10} {nccl:>10} {comm:>16}"
