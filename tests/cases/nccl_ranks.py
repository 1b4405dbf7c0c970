"""A program for two GPUs and NCCL, to be started by torchrun. It knows nothing of pydevsync.

Each check compares with float64 on the CPU. Rank 0 prints the name of each one that has passed.
"""

import copy
import datetime
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", RANK)


def on_gpu(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


def by_rank(*values):
    """Return the value for this rank."""
    return values[RANK]


def check_reductions():
    total = on_gpu([1 + RANK, 10])
    work = dist.all_reduce(total, async_op=True)
    (result,) = work.get_future().wait()
    assert result.device == total.device
    assert total.tolist() == [3, 20]
    dist.all_reduce(total, dist.ReduceOp.AVG)
    assert total.tolist() == [3, 20]
    if torch.cuda.is_available():
        assert dist.get_backend() == "nccl"
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(1))


def check_an_average_of_integers():
    count = torch.tensor(3 + RANK, device=DEVICE)
    dist.all_reduce(count, dist.ReduceOp.AVG)
    assert count.item() == 3


def check_that_reduce_writes_only_at_its_destination():
    values = on_gpu([1 + RANK] * 4)
    dist.reduce(values, dst=1)
    assert values.tolist() == by_rank([1] * 4, [3] * 4)


def check_shapes_that_only_nccl_takes():
    stacked = torch.empty(2, 2, device=DEVICE)
    dist.all_gather_into_tensor(stacked, on_gpu([RANK, 5]))
    assert stacked.tolist() == [[0, 5], [1, 5]]
    scalars = torch.empty(2, device=DEVICE)
    dist.all_gather_into_tensor(scalars, on_gpu(RANK + 7))
    assert scalars.tolist() == [7, 8]
    row = torch.empty(2, device=DEVICE)
    dist.reduce_scatter_tensor(row, stacked)
    assert row.tolist() == [2 * RANK, 10]


def check_uneven_lists():
    pieces = [torch.empty(size, device=DEVICE) for size in (1, 2)]
    dist.all_gather(pieces, on_gpu([RANK + 3] * (RANK + 1)))
    assert [piece.tolist() for piece in pieces] == [[3], [4, 4]]

    mine = torch.empty(RANK + 1, device=DEVICE)
    dist.reduce_scatter(mine, [piece + RANK for piece in pieces], op=dist.ReduceOp.MAX)
    assert mine.tolist() == by_rank([4], [5, 5])

    sent = by_rank([[1], [2]], [[3], [4, 5]])
    expected = by_rank([[1], [3]], [[2], [4, 5]])
    received = [torch.empty(len(values), device=DEVICE) for values in expected]
    dist.all_to_all(received, [on_gpu(values) for values in sent], async_op=True).wait()
    assert [piece.tolist() for piece in received] == expected


def check_objects_and_messages():
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": RANK})
    assert objects == [{"rank": 0}, {"rank": 1}]
    received = on_gpu([0])
    operations = [
        dist.P2POp(dist.isend, on_gpu([RANK + 1]), 1 - RANK),
        dist.P2POp(dist.irecv, received, 1 - RANK),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert received.item() == 2 - RANK


def check_groups():
    alone = by_rank(dist.new_group([0]), dist.new_group([1]))
    value = on_gpu([RANK + 1])
    dist.all_reduce(value, group=alone)
    assert value.item() == RANK + 1
    mesh = init_device_mesh("cuda", (2, 1), mesh_dim_names=("data", "model"))
    dist.all_reduce(value, group=mesh["data"].get_group())
    assert value.item() == 3


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()


def train_beside_float64(model, wrap):
    """Train a wrapped copy on this rank's half of each batch, and the model on the whole."""
    batches = torch.randn(3, 8, 4)
    on_rank = copy.deepcopy(model).to(DEVICE)
    train(wrap(on_rank), batches.chunk(2, dim=1)[RANK].to(DEVICE))
    train(model.double(), batches.double())
    return on_rank.state_dict(), model.float().state_dict()


def check_ddp_with_sync_batch_norm():
    def wrap(model):
        model[1] = nn.SyncBatchNorm.convert_sync_batchnorm(model[1])
        return DistributedDataParallel(model, device_ids=[RANK])

    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    actual, expected = train_beside_float64(model, wrap)
    torch.testing.assert_close(actual, expected, check_device=False)


def check_fsdp():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
    shards, expected = train_beside_float64(model, fully_shard)
    actual = {name: shard.full_tensor() for name, shard in shards.items()}
    torch.testing.assert_close(actual, expected, check_device=False)


def main():
    torch.manual_seed(0)
    torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl", device_id=DEVICE, timeout=datetime.timedelta(seconds=60))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            dist.barrier()
            if RANK == 0:
                print(name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
