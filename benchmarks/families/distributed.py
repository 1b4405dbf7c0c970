"""The time of the collectives and the sharded loss of `pydevsync.distributed`, on two ranks.

The ranks use NCCL if there are two GPUs, and else gloo on the CPU. The figures are the first
rank's. On the CPU the operating system's scheduler sets most of a small call's time, so those
times spread widely. A small tensor has 256 float32 elements.

- By default the ranks check that their calls agree, which costs one more round between them. The
  "unchecked" cases run with `PYDEVSYNC_CHECK_RANKS=0`, and like torch make no such check.
- For many small tensors, the peers are a call for each, and one call on a flattened buffer. That
  returns views of the buffer, while our results are separate tensors.
- The loss is forward plus backward on logits of rows x classes, with half of the classes on each
  rank. One peer gathers the logits. "Torch on each shard" gathers only a log-sum-exp and the
  label's logit for each row.
- The bus bandwidth is counted as nccl-tests counts it.
"""

import dataclasses
import os
import sys
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from case import OURS, Case, Config, Contenders, Result
from harness import measure
from torch import Tensor
from torch.distributed.nn import functional

import pydevsync
from families import (
    FLATTENED,
    GPT2_VOCABULARY,
    describe_size,
    has_several_gpus,
    make_vector,
    with_gradients,
)
from families.flattening import flatten, unflatten
from families.loss_peers import combine_class_shards, summarize_class_shard
from families.sharded_loss import BY_SHARD, GATHERED
from pydevsync import distributed

CALL_FOR_EACH = "a clone and dist.all_reduce for each tensor"
TORCH_FUNCTIONAL = "torch.distributed.nn.functional"
# A case with this in its name runs with PYDEVSYNC_CHECK_RANKS=0.
UNCHECKED = "unchecked"

_RANKS = 2


def _make_all_reduce_case(
    name: str, tensors: list[Tensor], *, min_speed_up: float | None = None
) -> Case:
    def all_reduce_each() -> list[Tensor]:
        results = [tensor.clone() for tensor in tensors]
        for result in results:
            dist.all_reduce(result)
        return results

    def all_reduce_flattened() -> list[Tensor]:
        buffer = flatten(tensors)
        dist.all_reduce(buffer)
        return unflatten(buffer, like=tensors)

    contenders: Contenders = {
        OURS: lambda: distributed.all_reduce(tensors),
        CALL_FOR_EACH: all_reduce_each,
    }
    if len(tensors) > 1:
        contenders[FLATTENED] = all_reduce_flattened
    return Case(
        f"all_reduce, {name}",
        contenders,
        targets={} if min_speed_up is None else {CALL_FOR_EACH: min_speed_up},
        bus_bytes=sum(tensor.nbytes for tensor in tensors),
    )


def _make_all_gather_case(device: torch.device) -> Case:
    """Return a case that gathers the features of a contrastive loss, forward and backward."""
    features = torch.rand(64, 128, device=device, requires_grad=True)

    def our_loss() -> Tensor:
        return distributed.all_gather(features).square().sum()

    def torch_loss() -> Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return torch.cat(functional.all_gather(features)).square().sum()

    return Case(
        f"all_gather and its gradient, {describe_size(features.shape, features.dtype)}",
        {
            OURS: with_gradients(our_loss, features),
            TORCH_FUNCTIONAL: with_gradients(torch_loss, features),
        },
    )


def _make_loss_case(
    device: torch.device, *, rows: int, classes: int, min_speed_up: float | None = None
) -> Case:
    """Return a case for an odd number of classes, of which the second rank has one fewer."""
    rank = dist.get_rank()
    widths = (classes // 2 + 1, classes // 2)
    labels = torch.randint(classes, (rows,), generator=torch.Generator().manual_seed(0)).to(device)
    shard = torch.randn(rows, widths[rank], device=device, requires_grad=True)

    def our_loss() -> Tensor:
        return distributed.sharded_cross_entropy(shard, labels, dim=1)

    def gathered_loss() -> Tensor:
        # torch gathers only tensors of one shape.
        padded_shard = shard.detach() if rank == 0 else F.pad(shard.detach(), (0, 1))
        padded_shards = [torch.empty_like(padded_shard) for _ in range(_RANKS)]
        dist.all_gather(padded_shards, padded_shard)
        shards = [padded[:, :width] for padded, width in zip(padded_shards, widths, strict=True)]
        shards[rank] = shard  # the gathered copy has no gradient
        return F.cross_entropy(torch.cat(shards, 1), labels)

    def loss_by_shard() -> Tensor:
        summary = summarize_class_shard(shard, labels, first_class=sum(widths[:rank]))
        summaries = [torch.empty_like(summary) for _ in range(_RANKS)]
        dist.all_gather(summaries, summary.detach())
        summaries[rank] = summary  # the gathered copy has no gradient
        return combine_class_shards(summaries)

    return Case(
        f"the sharded loss, {describe_size((rows, classes), shard.dtype)}",
        {
            OURS: with_gradients(our_loss, shard),
            GATHERED: with_gradients(gathered_loss, shard),
            BY_SHARD: with_gradients(loss_by_shard, shard),
        },
        targets={} if min_speed_up is None else {GATHERED: min_speed_up},
    )


def _cases_of_rank(config: Config) -> Iterator[Case]:
    device = config.device
    many_tensors = list(torch.rand(200, 256, device=device))
    one_tensor = [torch.rand(256, device=device)]
    yield _make_all_reduce_case("200 small tensors", many_tensors, min_speed_up=10)
    yield _make_all_reduce_case(f"200 small tensors, {UNCHECKED}", many_tensors)
    yield _make_all_reduce_case("one small tensor", one_tensor)
    yield _make_all_reduce_case(f"one small tensor, {UNCHECKED}", one_tensor, min_speed_up=0.9)

    targets_by_size = {4: None} if config.quick else {6: None, 64: 1 / 1.1, 640: None}
    for mebibytes, target in targets_by_size.items():
        name = f"one tensor of {mebibytes} MiB"
        yield _make_all_reduce_case(name, [make_vector(mebibytes, device)], min_speed_up=target)

    yield _make_all_gather_case(device)
    yield _make_loss_case(device, rows=64, classes=1001)
    targets_by_rows = {32: None} if config.quick else {102: None, 1024: 5}
    for rows, target in targets_by_rows.items():
        yield _make_loss_case(device, rows=rows, classes=GPT2_VOCABULARY, min_speed_up=target)


def _take_first_ranks_count(count: int) -> int:
    (first_ranks_count,) = distributed.broadcast([count])
    return first_ranks_count


def _measure_on_rank(config: Config) -> list[Result]:
    if has_several_gpus(config):
        backend = "NCCL"
        device = torch.device("cuda", dist.get_rank())
    else:
        backend = "gloo"
        device = torch.device("cpu")
    config = dataclasses.replace(config, device=device)

    results = []
    for case in _cases_of_rank(config):
        case.name += f", {_RANKS} {backend} ranks"
        if not config.selects(case.name):
            continue
        os.environ["PYDEVSYNC_CHECK_RANKS"] = "0" if UNCHECKED in case.name else "1"
        case.agree_on_count = _take_first_ranks_count
        case.profile_memory = not config.quick
        if dist.get_rank() == 0:
            print(f"distributed: {case.name}", file=sys.stderr, flush=True)
        results.append(measure(case, config))
    return results


def cases(config: Config) -> Iterator[Result]:
    """Yield results and not cases, since the ranks must measure each case together."""
    results_by_rank = pydevsync.launch(_measure_on_rank, _RANKS, args=(config,))
    yield from results_by_rank[0]
