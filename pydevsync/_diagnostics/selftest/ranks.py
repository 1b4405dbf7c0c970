"""Checks of ``pydevsync.distributed``, with a process for each GPU.

Every rank draws the inputs of all ranks from one seed, and so knows what it should receive.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from pydevsync import distributed
from pydevsync._backends import CPU
from pydevsync._backends.interface import OPS
from pydevsync._devices import current_device
from pydevsync._diagnostics.selftest import links
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import (
    GRAD_OUTPUT,
    TRANSFER_SHAPES,
    compare,
    exact,
    exact_reduction,
    near_one,
    random_labels,
)
from pydevsync._launch import launch

# A float32 sum may be left to the group's back end, and a 16-bit one needs more precision.
_DTYPES = (torch.float32, torch.bfloat16)


def _check_copying_collectives(inputs: list[Tensor], device: torch.device) -> None:
    rank = dist.get_rank()
    world_size = len(inputs)
    tensor = inputs[rank].to(device, copy=True)
    first = exact(inputs[0])
    whole = exact(torch.cat(inputs, dim=1))
    compare(distributed.broadcast(tensor), first)
    compare(distributed.scatter(tensor), first.tensor_split(world_size)[rank])
    compare(distributed.all_gather(tensor, dim=1), whole)
    compare(distributed.all_to_all(tensor, cat_dim=1), whole.tensor_split(world_size)[rank])
    gathered = distributed.gather(tensor, dim=1)
    if rank == 0:
        compare(gathered, whole)


def _check_reducing_collectives(inputs: list[Tensor], device: torch.device, op: str) -> None:
    rank = dist.get_rank()
    tensor = inputs[rank].to(device, copy=True)
    whole = exact_reduction(inputs, op)
    compare(distributed.all_reduce(tensor, op=op), whole)
    compare(distributed.reduce_scatter(tensor, op=op), whole.tensor_split(len(inputs))[rank])
    reduced = distributed.reduce(tensor, op=op)
    if rank == 0:
        compare(reduced, whole)
    distributed.all_reduce_(tensor, op=op)
    compare(tensor, whole)


def _check_sharded_loss(device: torch.device, dtype: torch.dtype, dim: int) -> None:
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    logits = torch.randn(67, 1001).to(dtype)
    labels = random_labels(logits.shape)
    shard = logits.tensor_split(world_size, dim)[rank].to(device).requires_grad_()
    loss = distributed.sharded_cross_entropy(shard, labels.to(device), dim=dim)
    (loss * GRAD_OUTPUT).backward()

    exact_logits = exact(logits).requires_grad_()
    expected = F.cross_entropy(exact_logits, labels)
    (expected_grad,) = torch.autograd.grad(expected * GRAD_OUTPUT, exact_logits)
    compare(loss, expected)
    compare(shard.grad, expected_grad.tensor_split(world_size, dim)[rank])


def _check_on_rank() -> None:
    torch.manual_seed(0)
    device = current_device()
    for dtype in _DTYPES:
        for shape in TRANSFER_SHAPES:
            inputs = [near_one(shape, dtype, CPU) for _ in range(dist.get_world_size())]
            _check_copying_collectives(inputs, device)
            for op in OPS:
                _check_reducing_collectives(inputs, device, op)
        for dim in (0, 1):
            _check_sharded_loss(device, dtype, dim)


def _check_ranks(gpus: Sequence[torch.device]) -> None:
    # Between processes NCCL chooses the routes, and on a bad pair it may hang.
    if links.are_all_direct(gpus):
        launch(_check_on_rank, nprocs=len(gpus))
    else:
        print("\npydevsync.distributed is not checked, since some copies go through the host.")


def checks(accelerators: Sequence[torch.device]) -> Iterator[Check]:
    """Yield one check for all the collectives and the sharded loss, if there are several GPUs."""
    if len(accelerators) > 1 and accelerators[0].type == "cuda" and dist.is_available():
        name = f"pydevsync.distributed, {len(accelerators)} ranks"
        yield Check(name, functools.partial(_check_ranks, accelerators))
