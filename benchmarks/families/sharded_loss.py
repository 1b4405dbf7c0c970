"""The time of `sharded_cross_entropy` on logits that lie in four shards, forward plus backward.

A case is named for the rows and classes of all the logits, and for the dimension that is split.
The shards are spread over the GPUs, or all lie on the CPU.

- "Gather, then torch's loss" concatenates the shards on one device.
- "Torch on each shard" sends only partial results: a summed loss for a shard of the batch, and a
  log-sum-exp and the label's logit for each row of a shard of the vocabulary.
- "Our unsharded loss" has the same logits in one piece, and shows what sharding costs.

Virtual devices count the copies and bytes between devices, and the times that the host waits for
one. They show nothing about a real device's speed.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from case import OURS, Case, Config, Figures, Work
from torch import Tensor

import pydevsync
from families import BYTES_MOVED, GPT2_VOCABULARY, count_transfers, describe_size, with_gradients
from families.loss_peers import combine_class_shards, summarize_class_shard
from pydevsync._devices import accelerators

GATHERED = "gather, then torch's loss"
BY_SHARD = "torch on each shard"
UNSHARDED = "our unsharded loss"

_SHARDS = 4
_BATCH_DIM = 0
_DIM_NAMES = {_BATCH_DIM: "batch", 1: "vocabulary"}


def _torch_loss_of_batch_shards(shards: list[Tensor], labels: Tensor) -> Tensor:
    label_shards = labels.split([len(shard) for shard in shards])
    sums = [
        F.cross_entropy(shard, shard_labels.to(shard.device), reduction="sum").to(labels.device)
        for shard, shard_labels in zip(shards, label_shards, strict=True)
    ]
    return torch.stack(sums).sum() / len(labels)


def _torch_loss_of_class_shards(shards: list[Tensor], labels: Tensor) -> Tensor:
    summaries = []
    first_class = 0
    for shard in shards:
        summary = summarize_class_shard(shard, labels.to(shard.device), first_class)
        summaries.append(summary.to(labels.device))
        first_class += shard.shape[1]
    return combine_class_shards(summaries)


def _make_case(devices: list[torch.device], *, rows: int, classes: int, dim: int) -> Case:
    logits = torch.randn(rows, classes, device=devices[0], requires_grad=True)
    labels = torch.randint(classes, (rows,), device=devices[0])
    pieces = logits.detach().tensor_split(_SHARDS, dim)
    shards = [
        piece.to(device, copy=True).requires_grad_()
        for piece, device in zip(pieces, itertools.cycle(devices))
    ]

    def our_loss() -> Tensor:
        return pydevsync.sharded_cross_entropy(shards, labels, dim=dim)

    def gathered_loss() -> Tensor:
        return F.cross_entropy(torch.cat([shard.to(devices[0]) for shard in shards], dim), labels)

    def loss_by_shard() -> Tensor:
        if dim == _BATCH_DIM:
            return _torch_loss_of_batch_shards(shards, labels)
        return _torch_loss_of_class_shards(shards, labels)

    return Case(
        f"{describe_size(logits.shape, logits.dtype)}, {_SHARDS} shards of the {_DIM_NAMES[dim]}",
        {
            OURS: with_gradients(our_loss, *shards),
            GATHERED: with_gradients(gathered_loss, *shards),
            BY_SHARD: with_gradients(loss_by_shard, *shards),
            UNSHARDED: with_gradients(lambda: pydevsync.cross_entropy(logits, labels), logits),
        },
        unchecked=(UNSHARDED,),
    )


def _make_timed_case(devices: list[torch.device], *, rows: int, dim: int) -> Case:
    case = _make_case(devices, rows=rows, classes=GPT2_VOCABULARY, dim=dim)
    logits_bytes = rows * GPT2_VOCABULARY * torch.float32.itemsize
    case.memory_traffic = 3 * logits_bytes // len(devices)  # two reads and a write, on each device
    if rows == 2048:
        case.targets[UNSHARDED] = 1 / 1.15
    return case


def cases(config: Config) -> Iterator[Case]:
    devices = accelerators() if config.device.type == "cuda" else [config.device]
    row_counts = (64,) if config.quick else (205, 2048)
    for rows in row_counts:
        for dim in _DIM_NAMES:
            yield _make_timed_case(devices, rows=rows, dim=dim)


def virtual_cases(config: Config) -> Iterator[Case]:
    rows = 256

    def count_transfers_by_row(work: Work) -> Figures:
        figures = count_transfers(work)
        bytes_by_row = figures.pop(BYTES_MOVED) / rows / _SHARDS
        return {"bytes moved for each row and shard": bytes_by_row, **figures}

    for dim in _DIM_NAMES:
        case = _make_case(accelerators(), rows=rows, classes=4000, dim=dim)
        case.observe = count_transfers_by_row
        yield case
