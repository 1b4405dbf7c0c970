"""What the ranks check of the losses. Each calls a check with the device for its own tensors."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import pydevsync
from pydevsync import distributed
from pydevsync.distributed._group import Group
from support.numerics import (
    assert_near,
    assert_same,
    backward_both,
    exact,
    exact_confident_loss,
    exact_loss,
    leaf,
)
from support.warm_ranks import counting

_LABELS = torch.tensor([0, 1, 2, 5])
_PROBABILITIES = F.one_hot(_LABELS, 6).float()
# For each rank, the keywords in which it differs from rank 0, some of them only by their order.
UNLIKE_OPERANDS = {
    "order of labels": lambda rank: {"target": _LABELS.roll(rank)},
    "ignored label": lambda rank: {"target": _LABELS.masked_fill(_LABELS.eq(5 * rank), -100)},
    "order of classes": lambda rank: {"target": _PROBABILITIES.roll(rank, 1)},
    "order of rows": lambda rank: {"target": _PROBABILITIES.roll(rank, 0)},
    "weight": lambda rank: {"target": _LABELS, "weight": torch.arange(1.0, 7.0).roll(rank)},
    "normalizer": lambda rank: {"target": _LABELS, "normalizer": torch.tensor(3 + rank)},
}


def loss_equals_one_process(case, device, group=None):
    """Check a ``ShardedLossCase`` twice. The second call is warm, and must send one header."""
    member = dist.get_rank(group)

    def own_part(tensor):
        return tensor.split(case.lengths, case.dim)[member]

    torch.manual_seed(case.loss.seed)
    logits = leaf(*case.loss.shape).detach()
    target = case.loss.random_target()
    given_target = own_part(target) if case.has_own_target else target
    weight = case.loss.random_weight(torch.float32)
    options = {"class_dim": case.loss.class_dim, "weight": weight, **case.loss.options}
    for is_warm in (False, True):
        shard = own_part(logits).to(device, copy=True).requires_grad_()
        reference = exact(logits)
        expected = exact_loss(reference, target, **options)
        with (
            mock.patch.object(
                Group, "all_gather", autospec=True, side_effect=Group.all_gather
            ) as all_gather,
            counting() as counts,
        ):
            loss = distributed.sharded_cross_entropy(
                shard.clone(),  # inplace may overwrite a tensor that is no leaf
                given_target.to(device),
                dim=case.dim,
                inplace=case.inplace,
                group=group,
                **options,
            )
            backward_both(loss, expected)
        assert all_gather.call_count == 1
        if is_warm:
            assert counts == {"pickles": 0, "rounds": 1}
        assert_near(loss, expected)
        largest = max(reference.grad.nan_to_num().abs().flatten().tolist(), default=0.0)
        assert_near(shard.grad, own_part(reference.grad), floor=largest)

    for other_loss in distributed.all_gather(loss.detach().unsqueeze(0), group=group):
        assert_same(other_loss, loss.detach())


def shards_padded_to_their_own_lengths(device):
    tokens = dist.get_rank() + 1
    shard = torch.zeros(2, 4, tokens, device=device)
    labels = torch.zeros(2, tokens, dtype=torch.int64, device=device)
    assert_near(distributed.sharded_cross_entropy(shard, labels, dim=0), torch.tensor(4.0).log())


def confident_labels_stay_exact(device):
    rank = dist.get_rank()
    logits = torch.randn(3, 80)
    labels = torch.tensor([0, 39, 79])
    logits[range(3), labels] += torch.tensor([20.0, 30.0, 40.0])
    shard = logits.chunk(2, 1)[rank].to(device, copy=True).requires_grad_()

    loss = distributed.sharded_cross_entropy(shard, labels, dim=1, reduction="sum")
    loss.backward()

    expected, gradient = exact_confident_loss(logits, labels)
    own_gradient = gradient.chunk(2, 1)[rank]
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=2e-5, atol=0)
    torch.testing.assert_close(shard.grad.cpu().double(), own_gradient, rtol=2e-5, atol=0)


def probabilities_of_a_ranks_own_rows(device):
    own_target = F.one_hot(torch.tensor([dist.get_rank(), 2]), 3).float()
    shard = torch.eye(2, 3)
    loss = distributed.sharded_cross_entropy(shard.to(device), own_target.to(device), dim=0)
    whole_target = F.one_hot(torch.tensor([0, 2, 1, 2]), 3).double()
    assert_near(loss, F.cross_entropy(shard.repeat(2, 1).double(), whole_target))


def unlike_operands_are_noticed(name, device):
    """On the CPU they raise. On an accelerator, which need not be current, the loss is NaN."""

    def loss_with_operands_of(rank):
        keywords = pydevsync.migrate(UNLIKE_OPERANDS[name](rank), device)
        return distributed.sharded_cross_entropy(torch.ones(4, 3, device=device), dim=1, **keywords)

    if device.type == "cpu":
        with pytest.raises(ValueError, match="rank"):
            loss_with_operands_of(dist.get_rank())
    else:
        with torch.accelerator.device_index(0):
            assert loss_with_operands_of(dist.get_rank()).isnan()
    assert loss_with_operands_of(0).isfinite()


def beside_ddp(device):
    """The recipe of the documentation, for a batch in uneven shards."""
    model = torch.nn.Linear(4, 5)
    x = torch.randn(7, 4)
    labels = torch.randint(5, (7,))
    (expected,) = torch.autograd.grad(F.cross_entropy(model(x), labels), model.weight)
    own = slice(2, 7) if dist.get_rank() == 0 else slice(0, 2)
    wrapped = torch.nn.parallel.DistributedDataParallel(model.to(device))
    loss = distributed.sharded_cross_entropy(wrapped(x[own]), labels[own], dim=0)
    (loss * dist.get_world_size()).backward()
    torch.testing.assert_close(model.weight.grad, expected)


def dtensors():
    """Check the plain loss on DTensors. Two ranks of ``pydevsync.launch`` run this."""
    # These take long to import, and no other check needs them.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import loss_parallel

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    values = torch.randn(8, 6)
    labels = torch.tensor([0, 5, -100, 2, -100, -100, -100, 1])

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
