"""What the workers of the losses' tests run."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import pydevsync
from pydevsync import distributed
from pydevsync.testing import check_streams, enable_virtual_devices
from support import ranks, warm_ranks
from support.numerics import assert_near, exact, exact_confident_loss, exact_loss


def dtensors():
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    values, labels = torch.randn(8, 6), torch.tensor([0, 5, -100, 2, -100, -100, -100, 1])

    def check(placement, target, **options):
        logits = distribute_tensor(values, mesh, [placement]).requires_grad_()
        reference = exact(values)
        loss = pydevsync.cross_entropy(logits, target, **options)
        options.pop("inplace", None)
        expected = exact_loss(reference, labels, **options)
        loss.sum().backward()
        expected.sum().backward()
        assert_near(loss.full_tensor(), expected)
        assert_near(logits.grad.full_tensor(), reference.grad)

    for placement in (Shard(0), Replicate()):
        target = distribute_tensor(labels, mesh, [placement])
        check(placement, target)
        check(placement, target, reduction="none", label_smoothing=0.1)
        check(placement, target, normalizer=3, inplace="forward")
        check(placement, target, softcap=2.0, z_loss=0.01)
    check(Shard(1), distribute_tensor(labels, mesh, [Replicate()]))
    with loss_parallel():
        check(Shard(1), labels)
    return "checked"


def confident_labels():
    torch.manual_seed(0)
    values, labels = torch.randn(3, 80), torch.tensor([0, 39, 79])
    values[range(3), labels] += torch.tensor([20.0, 30.0, 40.0])
    shard = values.chunk(2, 1)[dist.get_rank()].clone().requires_grad_()

    loss = distributed.sharded_cross_entropy(shard, labels, dim=1, reduction="sum")
    loss.backward()

    expected, gradient = exact_confident_loss(values, labels)
    own_gradient = gradient.chunk(2, 1)[dist.get_rank()]
    torch.testing.assert_close(loss.double(), expected, rtol=2e-5, atol=0)
    torch.testing.assert_close(shard.grad.double(), own_gradient, rtol=2e-5, atol=0)


def unlike_operands(rank):
    """Keywords in which two ranks differ, some of them only by their order."""
    labels = torch.tensor([0, 1, 2, 5])
    return [
        {"target": labels.roll(rank)},
        {"target": labels.masked_fill(labels == 5 * rank, -100)},
        {"target": F.one_hot(labels, 6).float().roll(rank, 1)},
        {"target": F.one_hot(labels, 6).float().roll(rank, 0)},
        {"target": labels, "weight": torch.arange(1.0, 7.0).roll(rank)},
        {"target": labels, "normalizer": torch.tensor(3 + rank)},
    ]


def on_the_cpu():
    confident_labels()
    rank = dist.get_rank()
    for keywords in unlike_operands(rank):
        with pytest.raises(ValueError, match="rank"):
            distributed.sharded_cross_entropy(torch.ones(4, 3), dim=1, **keywords)

    own_target = F.one_hot(torch.tensor([rank, 2]), 3).float()
    loss = distributed.sharded_cross_entropy(torch.eye(2, 3), own_target, dim=0)
    whole_target = F.one_hot(torch.tensor([0, 2, 1, 2]), 3).double()
    assert_near(loss, F.cross_entropy(torch.eye(2, 3).repeat(2, 1).double(), whole_target))
    return "checked"


def on_accelerators():
    rank = dist.get_rank()
    enable_virtual_devices(2)
    device = torch.device("virt", rank)
    shard = torch.ones(4, 3, device=device)
    for keywords in pydevsync.migrate(unlike_operands(rank), device):
        assert distributed.sharded_cross_entropy(shard, dim=1, **keywords).isnan()
    for keywords in pydevsync.migrate(unlike_operands(0), device):
        assert distributed.sharded_cross_entropy(shard, dim=1, **keywords).isfinite()

    torch.accelerator.set_device_index(rank)
    with ranks.small_buckets(), check_streams():
        ranks.check_collectives(dist.group.WORLD, device, seeds=(1, 3))
    for seed in range(3):
        ranks.check_loss(seed, dist.group.WORLD, device)
    warm_ranks.warm_calls_send_one_header(device=device)
    warm_ranks.keys_in_any_order(device)
    warm_ranks.unchecked_calls(device=device)
    return "checked"
