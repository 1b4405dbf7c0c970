"""pydevsync.distributed with tensors on three virtual GPUs, to be started by torchrun.

The default group has NCCL alone. Rank 0 prints the name of each check that has passed.
"""

import contextlib
import datetime
import gc
import os
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from pydevsync import DeviceWarning, distributed
from pydevsync.distributed import _group
from pydevsync.testing import check_streams, traffic

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import ranks, warm_ranks

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", RANK)


def check_a_subgroup_that_is_used_first():
    """The rank that is left out makes no call, and no rank has made its device current."""
    pair = dist.new_group([1, 2])
    if RANK > 0:
        total = distributed.all_reduce(torch.ones(2, device=DEVICE), group=pair)
        assert total.tolist() == [2, 2]
    torch.cuda.set_device(DEVICE)
    dist.barrier()


def check_values_and_gradients():
    with ranks.small_buckets():
        ranks.check_collectives(dist.group.WORLD, DEVICE, seeds=(0, 2, 4))
    for seed in range(6):
        ranks.check_loss(seed, dist.group.WORLD, DEVICE)
    warm_ranks.unchecked_calls(device=DEVICE)


def check_that_warm_calls_wait_for_no_device():
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for group in (None, mixed):
        warm_ranks.warm_calls_send_one_header(group, DEVICE)
        for run, _ in warm_ranks.all_steps(group, DEVICE):
            with traffic() as moved, check_streams(), torch.cuda.stream(torch.cuda.Stream()):
                run(rows=5)
            assert (moved.host_waits, moved.copies) == (0, 0), (run, moved)


def check_a_rank_with_its_tensor_on_the_host():
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    own = torch.full((2,), RANK + 1.0, device=DEVICE if RANK else "cpu")
    for group in (None, mixed):
        for setting in (contextlib.nullcontext(), warm_ranks.unchecked()):
            with setting, traffic() as moved:
                totals = [distributed.all_reduce(own, group=group)]
                totals += distributed.all_reduce([own, own], group=group)
            assert (moved.copies >= 4) == (RANK == 0)
            for total in totals:
                assert (total.device, total.tolist()) == (own.device, [6, 6])


def check_disagreements():
    with pytest.raises(ValueError, match="rank 2 has float32 \\(3,\\)"):
        distributed.all_reduce(torch.ones(2 + RANK // 2, device=DEVICE))
    labels = torch.tensor([0, RANK // 2])
    shard = torch.ones(2, 3, device=DEVICE)
    assert distributed.sharded_cross_entropy(shard, labels.to(DEVICE), dim=1).isnan()
    with pytest.raises(ValueError, match="the labels"):
        distributed.sharded_cross_entropy(shard, labels, dim=1)
    assert distributed.sharded_cross_entropy(
        shard, labels.to(DEVICE if RANK else "cpu"), dim=1
    ).isnan()


def check_a_skipped_call_within_the_timeout_of_its_group():
    hasty = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=2))
    dist.barrier()
    if RANK < 2:
        distributed.all_reduce(torch.ones(1, device=DEVICE), group=hasty)
    if RANK == 0:
        with pytest.raises(RuntimeError, match="did not complete"):
            distributed.all_reduce(torch.ones(1, device=DEVICE), group=hasty)
    dist.barrier()


def check_ranks_that_gloo_cannot_connect():
    group = dist.new_group()
    make_gloo = dist.ProcessGroupGloo

    def fail_on_one_rank(*arguments):
        gloo = make_gloo(*arguments)
        if RANK == 1:
            raise RuntimeError("no route")
        return gloo

    with (
        mock.patch.object(dist, "ProcessGroupGloo", fail_on_one_rank),
        pytest.warns(DeviceWarning, match="GLOO_SOCKET_IFNAME"),
    ):
        joined = distributed.all_gather(torch.ones(RANK, device=DEVICE), group=group)
    assert joined.tolist() == [1, 1, 1]


def check_that_a_destroyed_group_is_freed():
    group = dist.new_group()
    distributed.all_reduce(torch.ones(1, device=DEVICE), group=group)
    state = weakref.ref(_group._states[group])
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert state() is None


def main():
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=120))
    for name, check in list(globals().items()):
        if name.startswith("check_") and check.__module__ == __name__:
            check()
            if RANK == 0:
                print(name, flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
