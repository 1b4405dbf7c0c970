"""sharded_cross_entropy: its values, its traffic and its errors."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pydevsync
from pydevsync.testing import check_streams, traffic
from support import strategies
from support.numerics import (
    activation,
    assert_near,
    backward_both,
    exact,
    exact_loss,
    leaf,
)


def split(whole, sizes, dim, devices):
    """Return the pieces of a tensor as leaves, each on the next of ``devices``."""
    pairs = zip(whole.detach().split(sizes, dim), devices, strict=False)
    return [piece.to(device, copy=True).requires_grad_() for piece, device in pairs]


def gradient_of(shards, dim):
    assert all(shard.grad.device == shard.device for shard in shards)
    return torch.cat([shard.grad.cpu() for shard in shards], dim)


@pytest.mark.parametrize("dim", [0, 1, 2])
@strategies.examples(14)
@given(
    data=st.data(),
    case=strategies.loss_cases(
        strategies.sometimes_empty(st.sampled_from([(3, 5, 7), (3, 5, 300)])), class_dims=[2, 1]
    ),
    dtype=strategies.floating_dtypes,
    inplace=st.sampled_from([False, True, "forward"]),
)
def test_random_shards_and_options(backend, devices, dim, data, case, dtype, inplace):
    strategies.seed_torch(case.seed)
    whole = leaf(*case.shape, dtype=dtype)
    reference = exact(whole)
    target = case.random_target()
    weight = case.random_weight(torch.float64 if dtype == torch.float64 else torch.float32)
    options = {"class_dim": case.class_dim, "weight": weight, **case.options}
    sizes = data.draw(strategies.split_sizes(case.shape[dim], most_pieces=4), label="sizes")
    shards = split(whole, sizes, dim, [backend.device, devices[2], backend.device, devices[0]])

    loss = pydevsync.sharded_cross_entropy(
        [activation(shard) for shard in shards],
        target.to(devices[3]),
        dim=dim,
        inplace=inplace,
        **options,
    )
    expected = exact_loss(reference, target, **options)
    backward_both(loss, expected)

    assert loss.device == backend.device
    assert_near(loss, expected)
    assert_near(gradient_of(shards, dim), reference.grad, slack=2)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_probabilities_of_no_classes_give_what_torch_does(dim, reduction):
    whole = torch.zeros(4, 0)
    loss = pydevsync.sharded_cross_entropy(
        whole.tensor_split(2, dim), whole, dim=dim, reduction=reduction
    )
    assert_near(loss, F.cross_entropy(whole, whole, reduction=reduction))


def test_labels_at_the_edges_of_shards_and_a_gap_of_200(backend):
    whole, target = leaf(6, 40), torch.tensor([0, 16, 17, 18, 38, 39])
    whole.data[:, 20] += 200
    whole.data[:3, :17] = -1e9
    shards, reference = split(whole, [17, 0, 1, 22], 1, [backend.device] * 4), exact(whole)
    options = {"label_smoothing": 0.1, "reduction": "none"}
    loss = pydevsync.sharded_cross_entropy(shards, target, dim=1, **options)
    expected = F.cross_entropy(reference, target, **options)
    backward_both(loss, expected)
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-5, atol=0)
    assert_near(gradient_of(shards, 1), reference.grad)


def test_a_shard_of_minus_infinity(backend):
    shards = [torch.full((2, 5), -torch.inf), torch.zeros(2, 4)]
    loss = pydevsync.sharded_cross_entropy(
        [shard.to(backend.device) for shard in shards], torch.tensor([5, 8]), dim=1
    )
    assert_near(loss, torch.tensor(4.0).log())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("labels", [[-100, -100, 1, 2], [-100] * 4])
def test_ignored_shards(devices, dim, labels):
    whole, target = leaf(4, 4), torch.tensor(labels)
    shards, reference = split(whole, 2, dim, devices), exact(whole)
    loss = pydevsync.sharded_cross_entropy(shards, target, dim=dim)
    expected = F.cross_entropy(reference, target)
    backward_both(loss, expected)
    assert_near(loss, expected)
    assert_near(gradient_of(shards, dim), reference.grad)


@pytest.mark.parametrize("dim", [0, 1])
def test_second_derivatives_and_a_frozen_shard(devices, dim):
    shards, target = (
        split(leaf(3, 3, dtype=torch.float64), 1, dim, devices),
        torch.tensor([2, 0, 1]),
    )
    frozen = shards.pop().detach()

    def loss(*others):
        return pydevsync.sharded_cross_entropy([*others, frozen], target, dim=dim, z_loss=0.1)

    assert torch.autograd.gradcheck(loss, shards) and torch.autograd.gradgradcheck(loss, shards)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_views_of_one_tensor_compiled_and_in_place(dim):
    whole, target = leaf(4, 6), torch.tensor([5, 0, 1, 3])
    reference = exact(whole)
    F.cross_entropy(reference, target).backward()

    def loss(x):
        return pydevsync.sharded_cross_entropy((x * 1).chunk(2, dim), target, dim=dim, inplace=True)

    for function in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        assert_near(torch.autograd.grad(function(whole), whole)[0], reference.grad)


@pytest.mark.virtual
@pytest.mark.parametrize("dim", [0, 1])
def test_little_travels_and_nothing_races(emulated, devices, dim):
    whole, target = leaf(64, 3000, dtype=torch.bfloat16), torch.randint(3000, (64,)).to(devices[0])
    shards = split(whole, whole.shape[dim] // 4, dim, devices)
    pydevsync.sharded_cross_entropy(shards, target, dim=dim).backward()
    torch.accelerator.reset_peak_memory_stats(1)
    before = torch.accelerator.memory_allocated(1)
    with check_streams(), traffic() as moved:
        loss = pydevsync.sharded_cross_entropy(shards, target, dim=dim, reduction="none")
        torch.autograd.grad(loss.sum(), shards)
    assert moved.host_waits == 0 and moved.bytes <= 3 * 64 * 40
    assert torch.accelerator.max_memory_allocated(1) - before < 1.1 * shards[1].nbytes


def test_bad_input(devices):
    x, labels = torch.zeros(2, 3), torch.tensor([0, 6])
    for shards, error, words in [
        ([x, x[:1]], ValueError, r"shards\[1\] is float32 \(1, 3\)"),
        ([x, x.half()], ValueError, r"shards\[1\] is float16"),
        ([x, x[0]], ValueError, r"shards\[1\]"),
        ([x, None], TypeError, r"shards\[1\] is None"),
        ([x, x.to("meta")], pydevsync.DeviceMismatch, r"shards\[1\] is on the meta"),
        (x, TypeError, "a list of tensors"),
        ([], ValueError, "empty"),
        ([x, x], IndexError, r"target\[1\] is 6"),
    ]:
        with pytest.raises(error, match=words):
            pydevsync.sharded_cross_entropy(shards, labels, dim=1)
    shards = [x.to(device) for device in devices[:2]]
    assert pydevsync.sharded_cross_entropy(shards, labels.to(devices[0]), dim=1).isnan()
