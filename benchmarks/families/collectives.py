"""The time of `reduce`, `gather` and `all_reduce` in one process.

"8 x 64 MiB" means eight float32 tensors of that size. The tensors lie on one device, unless the
case names GPUs or virtual devices.

- On the CPU, most of the lead on a large result comes from how its memory is allocated. The cases
  with `out=` leave that out, since every contender writes into a used buffer.
- For lists of small tensors, the peers are a loop over the tensors, torch's `_foreach` operators,
  and one flattened buffer for each list. The last returns views of one buffer, while our results
  are separate tensors.
- Between GPUs, the bus bandwidth is counted as nccl-tests counts it.
- Virtual devices count copies and bytes. A copy has no latency there, so their times do not show
  what fewer copies save on real devices.
"""

from collections.abc import Iterator, Sequence

import torch
import torch.cuda.comm
import torch.cuda.nccl
from case import OURS, Case, Config, Contenders
from torch import Tensor

import pydevsync
from families import FLATTENED, count_transfers, has_several_gpus, make_vector
from families.flattening import flatten, unflatten
from pydevsync._devices import accelerators

ADDS = "a loop of adds"
FOREACH = "torch._foreach_add"
CAT = "torch.cat"
CUDA_COMM = "torch.cuda.comm"
NCCL = "NCCL"

_LARGE_INPUTS = 8
# The size that has targets, and the further cases with ``dim=1`` and ``out=``.
_MAIN_MEBIBYTES = 64
_SMALL_ELEMENTS = 256


def _add_up(inputs: Sequence[Tensor]) -> Tensor:
    """Return the sum on the first input's device, with one allocation for the result."""
    first, second, *others = inputs
    total = first + second.to(first.device)
    for tensor in others:
        total += tensor.to(total.device)
    return total


def _make_gather_case(name: str, inputs: list[Tensor], *, dim: int, has_target: bool) -> Case:
    return Case(
        f"gather, {name}, dim={dim}",
        {OURS: lambda: pydevsync.gather(inputs, dim=dim), CAT: lambda: torch.cat(inputs, dim)},
        targets={CAT: 2} if has_target else {},
        memory_traffic=2 * sum(tensor.nbytes for tensor in inputs),
    )


def _large_cases(device: torch.device, mebibytes: int) -> Iterator[Case]:
    inputs = [make_vector(mebibytes, device) for _ in range(_LARGE_INPUTS)]
    name = f"{_LARGE_INPUTS} x {mebibytes} MiB"
    has_target = mebibytes == _MAIN_MEBIBYTES and device.type == "cpu"
    yield Case(
        f"reduce, {name}",
        {OURS: lambda: pydevsync.reduce(inputs), ADDS: lambda: _add_up(inputs)},
        targets={ADDS: 2} if has_target else {},
        memory_traffic=(_LARGE_INPUTS + 1) * inputs[0].nbytes,
    )
    yield _make_gather_case(name, inputs, dim=0, has_target=has_target)
    if has_target:
        matrices = [vector.view(-1, 256) for vector in inputs]
        yield _make_gather_case(name, matrices, dim=1, has_target=True)


def _cases_with_out(device: torch.device, mebibytes: int) -> Iterator[Case]:
    """Yield cases in which each contender reuses a buffer of its own."""
    inputs = [make_vector(mebibytes, device) for _ in range(_LARGE_INPUTS)]
    name = f"{_LARGE_INPUTS} x {mebibytes} MiB, out="
    length = len(inputs[0])
    our_sum, peer_sum = torch.zeros(2, length, device=device)
    our_gathered, peer_gathered = torch.zeros(2, _LARGE_INPUTS * length, device=device)

    def add_in_place() -> Tensor:
        first, second, *others = inputs
        total = torch.add(first, second, out=peer_sum)
        for tensor in others:
            total += tensor
        return total

    yield Case(
        f"reduce, {name}",
        {OURS: lambda: pydevsync.reduce(inputs, out=our_sum), ADDS: add_in_place},
        memory_traffic=(_LARGE_INPUTS + 1) * our_sum.nbytes,
    )
    yield Case(
        f"gather, {name}",
        {
            OURS: lambda: pydevsync.gather(inputs, out=our_gathered),
            CAT: lambda: torch.cat(inputs, out=peer_gathered),
        },
        memory_traffic=2 * our_gathered.nbytes,
    )


def _make_small_reduce_case(config: Config, elements: int) -> Case:
    lists = [[torch.rand(elements, device=config.device) for _ in range(300)] for _ in range(4)]

    def add_each() -> list[Tensor]:
        return [a + b + c + d for a, b, c, d in zip(*lists, strict=True)]

    def add_with_foreach() -> Sequence[Tensor]:
        first, second, *others = lists
        totals = torch._foreach_add(first, second)
        for tensors in others:
            torch._foreach_add_(totals, tensors)
        return totals

    def add_flattened() -> list[Tensor]:
        total = _add_up([flatten(tensors) for tensors in lists])
        return unflatten(total, like=lists[0])

    contenders: Contenders = {
        OURS: lambda: pydevsync.reduce(lists),
        ADDS: add_each,
        FOREACH: add_with_foreach,
        FLATTENED: add_flattened,
    }
    if not has_several_gpus(config):
        contenders |= dict.fromkeys((CUDA_COMM, NCCL), "needs two GPUs")
    return Case(
        f"reduce, 4 lists of 300 tensors of {elements} elements",
        contenders,
        targets={ADDS: 1.3} if elements == _SMALL_ELEMENTS else {},
    )


def _make_gpu_all_reduce_case(elements: int) -> Case:
    gpus = torch.cuda.device_count()
    inputs = [torch.rand(elements, device=index) for index in range(gpus)]
    input_bytes = inputs[0].nbytes

    def with_cuda_comm() -> Sequence[Tensor]:
        total = torch.cuda.comm.reduce_add(inputs, destination=0)
        return torch.cuda.comm.broadcast(total, range(gpus))

    def with_nccl() -> list[Tensor]:
        outputs = [torch.empty_like(tensor) for tensor in inputs]
        torch.cuda.nccl.all_reduce(inputs, outputs)
        return outputs

    return Case(
        f"all_reduce, {gpus} GPUs x {input_bytes} bytes",
        {
            OURS: lambda: pydevsync.all_reduce(inputs),
            CUDA_COMM: with_cuda_comm,
            NCCL: with_nccl if torch.distributed.is_nccl_available() else "this torch has no NCCL",
        },
        bus_bytes=input_bytes * 2 * (gpus - 1) / gpus,
    )


def cases(config: Config) -> Iterator[Case]:
    if config.quick:
        large_mebibytes = [8]
        small_elements = [_SMALL_ELEMENTS]
        gpu_elements = [1 << 8, 1 << 16]
    else:
        large_mebibytes = [1, 6, _MAIN_MEBIBYTES, 256]
        small_elements = [16, _SMALL_ELEMENTS, 4096]
        gpu_elements = [1 << 8, 1 << 16, 1 << 20, 1 << 26]

    for mebibytes in large_mebibytes:
        yield from _large_cases(config.device, mebibytes)
    yield from _cases_with_out(config.device, 1 if config.quick else _MAIN_MEBIBYTES)
    for elements in small_elements:
        yield _make_small_reduce_case(config, elements)
    if has_several_gpus(config):
        for elements in gpu_elements:
            yield _make_gpu_all_reduce_case(elements)


def virtual_cases(config: Config) -> Iterator[Case]:
    devices = accelerators()
    lists = [[torch.rand(_SMALL_ELEMENTS).to(device) for _ in range(100)] for device in devices]

    def all_reduce_each() -> list[list[Tensor]]:
        totals = [_add_up(inputs) for inputs in zip(*lists, strict=True)]
        return [[total.to(device, copy=True) for total in totals] for device in devices]

    def all_reduce_flattened() -> list[list[Tensor]]:
        total = _add_up([flatten(tensors) for tensors in lists])
        return [unflatten(total.to(device), like=lists[0]) for device in devices]

    yield Case(
        f"all_reduce, 100 tensors of {_SMALL_ELEMENTS} elements on each of {len(devices)} devices",
        {
            OURS: lambda: pydevsync.all_reduce(lists),
            "a loop of adds and copies": all_reduce_each,
            FLATTENED: all_reduce_flattened,
        },
        observe=count_transfers,
    )
