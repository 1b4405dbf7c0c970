"""The table of collectives: the time of each on all accelerators, beside NCCL and torch's comm."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.cuda.comm
import torch.cuda.nccl
from torch import Tensor

from pydevsync._collectives import functions
from pydevsync._errors import dtype_name
from pydevsync._transport import health

HEADING = "collective      bytes each  dtype     pydevsync       NCCL  torch.cuda.comm"

# A float32 sum of the large size goes to NCCL, and a 16-bit one by our own schedule.
_CASES = ((4 << 10, torch.float32), (8 << 20, torch.float32), (8 << 20, torch.bfloat16))
_ROUNDS = 5

Work = Callable[[], object]


class Contenders(NamedTuple):
    """One collective in three ways. A peer that lacks it is None. All allocate their results."""

    name: str
    ours: Work
    nccl: Work | None
    comm: Work | None


def _nccl_broadcast(source: Tensor, devices: Sequence[torch.device]) -> None:
    others = [torch.empty_like(source, device=device) for device in devices[1:]]
    torch.cuda.nccl.broadcast([source, *others])


def _contenders(inputs: list[Tensor]) -> Iterator[Contenders]:
    nccl = torch.cuda.nccl
    comm = torch.cuda.comm
    count = len(inputs)
    first = inputs[0]
    devices = [tensor.device for tensor in inputs]
    indices = [device.index for device in devices]

    def empty_beside_each(length: int) -> list[Tensor]:
        return [tensor.new_empty(length) for tensor in inputs]

    def comm_all_to_all() -> list[Tensor]:
        columns = zip(*(comm.scatter(tensor, indices) for tensor in inputs), strict=True)
        return [torch.cat(column) for column in columns]

    yield Contenders(
        name="broadcast",
        ours=lambda: functions.broadcast(first, devices),
        nccl=lambda: _nccl_broadcast(first, devices),
        comm=lambda: comm.broadcast(first, indices),
    )
    yield Contenders(
        name="scatter",
        ours=lambda: functions.scatter(first, devices),
        nccl=None,
        comm=lambda: comm.scatter(first, indices),
    )
    yield Contenders(
        name="gather",
        ours=lambda: functions.gather(inputs),
        nccl=None,
        comm=lambda: comm.gather(inputs, destination=indices[0]),
    )
    yield Contenders(
        name="reduce",
        ours=lambda: functions.reduce(inputs),
        nccl=lambda: nccl.reduce(inputs, torch.empty_like(first)),
        comm=lambda: comm.reduce_add(inputs, indices[0]),
    )
    yield Contenders(
        name="all_reduce",
        ours=lambda: functions.all_reduce(inputs),
        nccl=lambda: nccl.all_reduce(inputs, empty_beside_each(len(first))),
        comm=lambda: comm.broadcast(comm.reduce_add(inputs, indices[0]), indices),
    )
    yield Contenders(
        name="all_gather",
        ours=lambda: functions.all_gather(inputs),
        nccl=lambda: nccl.all_gather(inputs, empty_beside_each(len(first) * count)),
        comm=lambda: comm.broadcast(comm.gather(inputs, destination=indices[0]), indices),
    )
    yield Contenders(
        name="reduce_scatter",
        ours=lambda: functions.reduce_scatter(inputs),
        nccl=lambda: nccl.reduce_scatter(inputs, empty_beside_each(len(first) // count)),
        comm=lambda: comm.scatter(comm.reduce_add(inputs, indices[0]), indices),
    )
    yield Contenders(
        name="all_to_all",
        ours=lambda: functions.all_to_all(inputs),
        nccl=None,
        comm=comm_all_to_all,
    )


def _time(work: Work | None, devices: Sequence[torch.device]) -> str:
    """Return the median time until all devices have finished, after one call to warm up."""
    if work is None:
        return "-"
    seconds = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        work()
        for device in devices:
            torch.accelerator.synchronize(device.index)
        seconds.append(time.perf_counter() - start)
    return f"{statistics.median(seconds[1:]) * 1e6:,.0f} us"


def measure(devices: Sequence[torch.device]) -> Iterator[str]:
    """Time every collective on two or more accelerators, and yield the rows of the table."""
    # On a bad pair the peers deliver wrong data, or hang.
    pairs = itertools.permutations(devices, 2)
    has_comm = devices[0].type == "cuda" and all(itertools.starmap(health.is_direct, pairs))
    has_nccl = has_comm and torch.distributed.is_nccl_available()
    for size, dtype in _CASES:
        length = size // dtype.itemsize // len(devices) * len(devices)
        inputs = [torch.ones(length, dtype=dtype, device=device) for device in devices]
        for contenders in _contenders(inputs):
            ours = _time(contenders.ours, devices)
            nccl = _time(contenders.nccl if has_nccl else None, devices)
            comm = _time(contenders.comm if has_comm else None, devices)
            work = f"{contenders.name:14} {inputs[0].nbytes:11,}  {dtype_name(dtype):8}"
            yield f"{work} {ours:>10} {nccl:>10} {comm:>16}"
