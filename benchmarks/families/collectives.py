"""The collectives of one process."""

from collections.abc import Iterator

import torch
import torch.cuda.comm
import torch.cuda.nccl
from case import OURS, Case, Config

import pydevsync
from families import transfers
from pydevsync._devices import accelerators

ADDS, CAT = "a loop of adds", "torch.cat"
Tensors = list[torch.Tensor]


def _sum(terms: Tensors) -> torch.Tensor:
    total = terms[0] + terms[1].to(terms[0].device)
    for term in terms[2:]:
        total += term.to(total.device)
    return total


def _large(device: torch.device, megabytes: int, targets: bool) -> Iterator[Case]:
    terms = [torch.rand(megabytes << 18, device=device) for _ in range(8)]
    size = terms[0].nbytes
    yield Case(
        f"reduce, 8 x {megabytes} MB",
        {OURS: lambda: pydevsync.reduce(terms), ADDS: lambda: _sum(terms)},
        targets={ADDS: 2} if targets else {},
        traffic=9 * size,
    )
    for dim, pieces in enumerate([terms, [term.view(-1, 256) for term in terms]][: 1 + targets]):
        yield Case(
            f"gather, 8 x {megabytes} MB, dim {dim}",
            {
                OURS: lambda dim=dim, pieces=pieces: pydevsync.gather(pieces, dim=dim),
                CAT: lambda dim=dim, pieces=pieces: torch.cat(pieces, dim),
            },
            targets={CAT: 2} if targets else {},
            traffic=16 * size,
        )


def _into_out(device: torch.device, megabytes: int) -> Iterator[Case]:
    """Each contender reuses a buffer of its own."""
    terms = [torch.rand(megabytes << 18, device=device) for _ in range(8)]
    totals = torch.zeros(2, len(terms[0]), device=device)
    wholes = torch.zeros(2, 8 * len(terms[0]), device=device)

    def add_in_place() -> torch.Tensor:
        total = torch.add(terms[0], terms[1], out=totals[1])
        for term in terms[2:]:
            total += term
        return total

    yield Case(
        f"reduce, 8 x {megabytes} MB, out=",
        {OURS: lambda: pydevsync.reduce(terms, out=totals[0]), ADDS: add_in_place},
        traffic=9 * terms[0].nbytes,
    )
    yield Case(
        f"gather, 8 x {megabytes} MB, out=",
        {
            OURS: lambda: pydevsync.gather(terms, out=wholes[0]),
            CAT: lambda: torch.cat(terms, out=wholes[1]),
        },
        traffic=16 * terms[0].nbytes,
    )


def _across_gpus(elements: int) -> Iterator[Case]:
    count = torch.cuda.device_count()
    terms = [torch.rand(elements, device=index) for index in range(count)]

    def nccl() -> Tensors:
        outputs = list(map(torch.empty_like, terms))
        torch.cuda.nccl.all_reduce(terms, outputs)
        return outputs

    yield Case(
        f"all_reduce, {count} GPUs x {4 * elements} bytes",
        {
            OURS: lambda: pydevsync.all_reduce(terms),
            "torch.cuda.comm": lambda: torch.cuda.comm.broadcast(
                torch.cuda.comm.reduce_add(terms, 0), range(count)
            ),
            "NCCL": nccl if torch.distributed.is_nccl_available() else "this torch has no NCCL",
        },
        bus_bytes=4 * elements * 2 * (count - 1) / count,
    )


def cases(config: Config) -> Iterator[Case]:
    device = config.device
    for megabytes in (8,) if config.quick else (1, 6, 64, 256):
        yield from _large(device, megabytes, megabytes == 64 and device.type == "cpu")
    yield from _into_out(device, 1 if config.quick else 64)
    for elements in (256,) if config.quick else (16, 256, 4096):
        trees = [[torch.rand(elements, device=device) for _ in range(300)] for _ in range(4)]
        case = Case(
            f"reduce, 4 trees of 300 tensors of {elements} elements",
            {
                OURS: lambda trees=trees: pydevsync.reduce(trees),
                ADDS: lambda trees=trees: [
                    a + b + c + d for a, b, c, d in zip(*trees, strict=True)
                ],
            },
            targets={ADDS: 1.3} if elements == 256 else {},
        )
        if device.type != "cuda" or torch.cuda.device_count() < 2:
            case.contenders |= dict.fromkeys(("torch.cuda.comm", "NCCL"), "needs two GPUs")
        yield case
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        for elements in (256, 1 << 16, 1 << 20, 1 << 26)[: 2 if config.quick else 4]:
            yield from _across_gpus(elements)


def virtual_cases(config: Config) -> Iterator[Case]:
    devices = accelerators()
    trees = [[torch.rand(256).to(device) for _ in range(100)] for device in devices]

    def loop() -> list[Tensors]:
        totals = [_sum(list(terms)) for terms in zip(*trees, strict=True)]
        return [[total.to(device, copy=True) for total in totals] for device in devices]

    yield Case(
        "all_reduce, 4 trees of 100 small tensors",
        {OURS: lambda: pydevsync.all_reduce(trees), "a loop of adds and copies": loop},
        observe=transfers,
    )
