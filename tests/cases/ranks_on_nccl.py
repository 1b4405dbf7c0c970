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
from support import collective_cases, loss_ranks, ranks, warm_ranks
from support.collectives import NAMES_AND_OPS, REDUCING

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


def examples_of_first_rank(strategy, count):
    """Return the same examples on every rank. The simplest, which comes first, is left out."""
    examples = [None] * count
    if RANK == 0:
        examples = collective_cases.draw_examples(strategy, count + 1)[1:]
    dist.broadcast_object_list(examples)
    return examples


def check_values_and_gradients():
    size = dist.get_world_size()
    for name, op in NAMES_AND_OPS:
        count = 1 if name in REDUCING else 3  # A reduction comes once for each op.
        for is_lone in (True, False):
            strategy = collective_cases.rank_cases(name, op, size, is_lone=is_lone)
            for case in examples_of_first_rank(strategy, count):
                ranks.collective_equals_one_process(case, DEVICE)
    for dim in range(3):
        for case in examples_of_first_rank(collective_cases.sharded_loss_cases(dim, size), 2):
            loss_ranks.loss_equals_one_process(case, DEVICE)
    warm_ranks.unchecked_reductions_send_no_header(DEVICE)
    warm_ranks.unchecked_calls_follow_changing_shapes(DEVICE)


def check_that_warm_calls_wait_for_no_device():
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    for group in (None, mixed):
        for step in warm_ranks.STEPS:
            warm_ranks.a_warm_call_sends_one_header(step, DEVICE, group)
            with traffic() as moved, check_streams(), torch.cuda.stream(torch.cuda.Stream()):
                warm_ranks.run_step(step, 5, DEVICE, group)
            assert (moved.host_waits, moved.copies) == (0, 0), (step, moved)


def check_a_rank_with_its_tensor_on_the_host():
    mixed = dist.new_group(backend="cpu:gloo,cuda:nccl")
    own = torch.full((2,), RANK + 1.0, device="cpu" if RANK == 0 else DEVICE)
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
    mixed_labels = labels.to("cpu" if RANK == 0 else DEVICE)
    assert distributed.sharded_cross_entropy(shard, mixed_labels, dim=1).isnan()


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
