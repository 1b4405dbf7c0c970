"""pydevsync.distributed on two ranks. The figures are the first rank's."""

import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from case import OURS, Case, Config, Work
from harness import measure
from torch.distributed.nn import functional

import pydevsync
from families import with_gradients
from pydevsync import distributed

EACH = "a clone and dist.all_reduce each"
FLAT = "one flattened buffer"
GATHERED = "gather, then torch's loss"
TORCHS = "torch.distributed.nn.functional"
UNCHECKED = ", unchecked"


def _all_reduce(name: str, tensors: list[torch.Tensor], targets: dict[str, float]) -> Case:
    def each() -> list[torch.Tensor]:
        results = [tensor.clone() for tensor in tensors]
        for result in results:
            dist.all_reduce(result)
        return results

    def flat() -> list[torch.Tensor]:
        buffer = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(buffer)
        pieces = buffer.split([tensor.numel() for tensor in tensors])
        return [piece.view_as(tensor) for piece, tensor in zip(pieces, tensors, strict=True)]

    contenders: dict[str, Work | str] = {OURS: lambda: distributed.all_reduce(tensors), EACH: each}
    if len(tensors) > 1:
        contenders[FLAT] = flat
    return Case(
        f"all_reduce, {name}",
        contenders,
        targets=targets,
        bus_bytes=sum(tensor.nbytes for tensor in tensors),
    )


def _all_gather(device: torch.device) -> Case:
    """The features of a contrastive loss, forward and backward."""
    features = torch.rand(64, 128, device=device, requires_grad=True)

    def ours() -> torch.Tensor:
        return distributed.all_gather(features).square().sum()

    def torchs() -> torch.Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return torch.cat(functional.all_gather(features)).square().sum()

    return Case(
        "all_gather and its gradient, 64 x 128",
        {OURS: with_gradients(ours, features), TORCHS: with_gradients(torchs, features)},
    )


def _loss(device: torch.device, rows: int, classes: int, target: float | None) -> Case:
    """The number of classes is odd, so the second rank has one fewer."""
    rank = dist.get_rank()
    widths = (classes // 2 + 1, classes // 2)
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0)).to(device)
    shard = torch.randn(rows, widths[rank], device=device, requires_grad=True)

    def gathered() -> torch.Tensor:
        pieces = [shard.new_empty(rows, widths[0]) for _ in widths]
        dist.all_gather(pieces, F.pad(shard.detach(), (0, 1)) if rank else shard.detach())
        pieces = [shard if i == rank else pieces[i][:, :width] for i, width in enumerate(widths)]
        return F.cross_entropy(torch.cat(pieces, 1), labels)

    ours = with_gradients(lambda: distributed.sharded_cross_entropy(shard, labels, dim=1), shard)
    return Case(
        f"the sharded loss, {rows} x {classes} fp32",
        {OURS: ours, GATHERED: with_gradients(gathered, shard)},
        targets={GATHERED: target} if target else {},
    )


def _cases(device: torch.device, quick: bool) -> Iterator[Case]:
    many = list(torch.rand(200, 256, device=device))
    one = [torch.rand(256, device=device)]
    yield _all_reduce("200 small tensors", many, {EACH: 10})
    yield _all_reduce(f"200 small tensors{UNCHECKED}", many, {})
    yield _all_reduce("one small tensor", one, {})
    yield _all_reduce(f"one small tensor{UNCHECKED}", one, {EACH: 0.9})
    for size in (4,) if quick else (6, 64, 640):
        tensor = torch.rand(size << 18, device=device)
        targets = {EACH: 1 / 1.1} if size == 64 else {}
        yield _all_reduce(f"one tensor of {size} MB", [tensor], targets)
    yield _all_gather(device)
    yield _loss(device, 64, 1001, None)
    for rows in (32,) if quick else (102, 1024):
        yield _loss(device, rows, 50_257, 5 if rows == 1024 else None)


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
        os.environ["PYDEVSYNC_CHECK_RANKS"] = "0" if UNCHECKED in case.name else "1"
        case.agree, case.profile_memory = _first_ranks, not config.quick
        if dist.get_rank() == 0:
            print(f"distributed: {case.name}", file=sys.stderr, flush=True)
        results.append(measure(case, dataclasses.replace(config, device=device)))
    return results


def cases(config: Config) -> Iterator[dict[str, Any]]:
    yield from pydevsync.launch(_rank, 2, args=(config,))[0]
