"""pydevsync.distributed on two ranks. The figures are the first rank's."""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from case import OURS, Case, Config
from harness import measure

import pydevsync
from families import with_gradients
from pydevsync import distributed

EACH, GATHERED = "a clone and dist.all_reduce each", "gather, then torch's loss"


def _all_reduce(name: str, tensors: list[torch.Tensor], target: float | None) -> Case:
    def each() -> list[torch.Tensor]:
        results = [tensor.clone() for tensor in tensors]
        for result in results:
            dist.all_reduce(result)
        return results

    return Case(
        f"all_reduce, {name}",
        {OURS: lambda: distributed.all_reduce(tensors), EACH: each},
        targets={EACH: target} if target else {},
        bus_bytes=sum(tensor.nbytes for tensor in tensors),
    )


def _loss(device: torch.device, rows: int, target: float | None) -> Case:
    rank, widths = dist.get_rank(), (25_129, 25_128)
    labels = torch.randint(50_257, (rows,), generator=torch.Generator().manual_seed(0)).to(device)
    shard = torch.randn(rows, widths[rank], device=device, requires_grad=True)

    def gathered() -> torch.Tensor:
        pieces = [shard.new_empty(rows, widths[0]) for _ in widths]
        dist.all_gather(pieces, F.pad(shard.detach(), (0, 1)) if rank else shard.detach())
        pieces = [shard if i == rank else pieces[i][:, :width] for i, width in enumerate(widths)]
        return F.cross_entropy(torch.cat(pieces, 1), labels)

    ours = with_gradients(lambda: distributed.sharded_cross_entropy(shard, labels, dim=1), shard)
    return Case(
        f"the sharded loss, {rows} x 50257 fp32",
        {OURS: ours, GATHERED: with_gradients(gathered, shard)},
        targets={GATHERED: target} if target else {},
    )


def _cases(device: torch.device, quick: bool) -> Iterator[Case]:
    yield _all_reduce("200 small tensors", list(torch.rand(200, 256, device=device)), 10)
    yield _all_reduce("one small tensor", [torch.rand(256, device=device)], None)
    for size in (4,) if quick else (6, 64, 640):
        tensor = torch.rand(size << 18, device=device)
        yield _all_reduce(f"one tensor of {size} MB", [tensor], 1 / 1.1 if size == 64 else None)
    for rows in (32,) if quick else (102, 1024):
        yield _loss(device, rows, 5 if rows == 1024 else None)


def _first_ranks(count: int) -> int:
    return distributed.broadcast([count])[0]


def _rank(config: Config) -> list[dict[str, Any]]:
    on_gpus = config.device.type == "cuda" and torch.cuda.device_count() > 1
    device = torch.device("cuda", dist.get_rank()) if on_gpus else torch.device("cpu")
    results = []
    for case in _cases(device, config.quick):
        case.name += f", 2 {'NCCL' if on_gpus else 'gloo'} ranks"
        if not config.selects(case.name):
            continue
        case.agree, case.profile_memory = _first_ranks, not config.quick
        if dist.get_rank() == 0:
            print(f"distributed: {case.name}", file=sys.stderr, flush=True)
        results.append(measure(case, dataclasses.replace(config, device=device)))
    return results


def cases(config: Config) -> Iterator[dict[str, Any]]:
    yield from pydevsync.launch(_rank, 2, args=(config,))[0]
