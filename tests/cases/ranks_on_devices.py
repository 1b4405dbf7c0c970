"""Checks that pydevsync.distributed gives on an accelerator what it gives on the CPU.

The arguments are the type of the devices, the library of the group, and the number of ranks. It
prints, for each rank, the types of the devices on which the group gathered.
"""

import functools
import sys
from unittest import mock

import torch
import torch.distributed as dist

import pydevsync
from pydevsync import distributed
from pydevsync._devices import current_device
from pydevsync.distributed._group import Group
from pydevsync.testing import enable_virtual_devices

COLLECTIVES = [
    distributed.broadcast,
    distributed.scatter,
    distributed.gather,
    distributed.reduce,
    distributed.all_reduce,
    distributed.all_gather,
    distributed.reduce_scatter,
    distributed.all_to_all,
]

DEVICE_TYPE, LIBRARY, SIZE = sys.argv[1:]
if DEVICE_TYPE == "virt":
    enable_virtual_devices(1)


def run_collective(collective, device, group):
    """Return the outputs and the gradients. Small whole numbers make every sum exact."""
    torch.manual_seed(dist.get_rank())
    small = torch.randint(9, (4, 3)).to(device, torch.bfloat16).requires_grad_()
    large = torch.randint(9, (601, 512)).to(device, torch.float32).requires_grad_()
    counts = torch.randint(9, (5,)).to(device)
    outputs = collective([small, large, counts], group=group)
    assert {output.device for output in outputs} == {device}
    (outputs[0].sum() + outputs[1].square().sum()).backward()
    return outputs, small.grad, large.grad


def run_loss(dim, device, group):
    """Return the loss and the gradient of this rank's shard."""
    torch.manual_seed(0)
    logits = torch.randn(7, 301)
    labels = torch.randint(301, (7,))
    labels[2] = -100
    shard = logits.tensor_split(dist.get_world_size(), dim)[dist.get_rank()]
    shard = shard.to(device, copy=True).requires_grad_()
    loss = distributed.sharded_cross_entropy(shard, labels.to(device), dim=dim, group=group)
    assert loss.device == device
    loss.backward()
    return loss, shard.grad


def compare_with_the_cpu(library):
    group = dist.new_group(backend=library)
    runs = [functools.partial(run_collective, collective) for collective in COLLECTIVES]
    runs += [functools.partial(run_loss, dim) for dim in (0, 1)]
    device_types = set()
    for run in runs:
        expected = run(torch.device("cpu"), None)
        with mock.patch.object(
            Group, "all_gather", autospec=True, side_effect=Group.all_gather
        ) as all_gather:
            actual = run(current_device(), group)
        torch.testing.assert_close(actual, expected, check_device=False)
        for call in all_gather.call_args_list:
            _group, received, _sent = call.args
            device_types.add(received.device.type)
    return sorted(device_types)


if __name__ == "__main__":
    print(pydevsync.launch(compare_with_the_cpu, int(SIZE), args=(LIBRARY,)))
