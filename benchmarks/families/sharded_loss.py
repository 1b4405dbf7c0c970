"""sharded_cross_entropy, forward plus backward."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from case import OURS, Case, Config, Work

import pydevsync
from families import transfers, with_gradients
from pydevsync._devices import accelerators

UNSHARDED, GATHERED = "our unsharded loss", "gather, then torch's loss"


def _case(devices: list[torch.device], rows: int, classes: int, dim: int) -> Case:
    whole = torch.randn(rows, classes, device=devices[0], requires_grad=True)
    labels = torch.randint(classes, (rows,), device=devices[0])
    pieces = zip(whole.detach().tensor_split(4, dim), devices * 4, strict=False)
    shards = [piece.to(device, copy=True).requires_grad_() for piece, device in pieces]

    def gathered() -> torch.Tensor:
        return F.cross_entropy(torch.cat([shard.to(devices[0]) for shard in shards], dim), labels)

    def ours() -> torch.Tensor:
        return pydevsync.sharded_cross_entropy(shards, labels, dim=dim)

    return Case(
        f"{rows} x {classes} fp32, 4 shards of the {('batch', 'vocabulary')[dim]}",
        {
            OURS: with_gradients(ours, *shards),
            GATHERED: with_gradients(gathered, *shards),
            UNSHARDED: with_gradients(lambda: pydevsync.cross_entropy(whole, labels), whole),
        },
        unchecked=(UNSHARDED,),
    )


def cases(config: Config) -> Iterator[Case]:
    devices = accelerators() if config.device.type == "cuda" else [config.device]
    for rows in (64,) if config.quick else (205, 2048):
        for dim in (0, 1):
            case = _case(devices, rows, 50_257, dim)
            case.traffic = 3 * 4 * rows * 50_257 // len(devices)
            case.targets = {UNSHARDED: 1 / 1.15} if rows == 2048 else {}
            yield case
            del case


def virtual_cases(config: Config) -> Iterator[Case]:
    def per_row(work: Work) -> dict[str, float]:
        counts = transfers(work)
        return {"bytes a row a shard": counts.pop("bytes") / 256 / 4, **counts}

    for dim in (0, 1):
        case = _case(accelerators(), 256, 4000, dim)
        case.observe = per_row
        yield case
