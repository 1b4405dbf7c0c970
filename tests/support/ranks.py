"""What the ranks check of the collectives' values and gradients.

Every rank of a group calls a check, with the device for its own tensors. rank_pool.py runs them.
"""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist

from pydevsync import distributed
from pydevsync.distributed import _all_reduce, _transfer
from pydevsync.testing import check_streams
from support.collectives import WITH_ONE_INPUT, WITH_ONE_OUTPUT, meaning
from support.numerics import assert_near, assert_same, exact, leaf


@contextlib.contextmanager
def small_buckets():
    """Make tensors of a few hundred bytes take the routes of large ones."""
    with (
        mock.patch.object(_all_reduce, "_BUCKET_BYTES", 1000),
        mock.patch.object(_transfer, "_ONE_STEP_BYTES", 200),
    ):
        yield


def _keywords(name, root_rank, dim, split_dim, op):
    return {
        "broadcast": {"src": root_rank},
        "scatter": {"src": root_rank, "dim": dim},
        "gather": {"dst": root_rank, "dim": dim},
        "all_gather": {"dim": dim},
        "all_to_all": {"cat_dim": dim, "split_dim": split_dim},
        "reduce": {"dst": root_rank, "op": op},
        "all_reduce": {"op": op},
        "reduce_scatter": {"dim": dim, "op": op},
    }[name]


def _expected_outputs(case, inputs):
    """Return the output of each member that gets one, given one leaf of all members' inputs."""
    name = case.collective.name
    if name in WITH_ONE_INPUT:
        inputs = [inputs[case.root]] * len(inputs)
    outputs = meaning(name, inputs, **case.collective.options)
    return {case.root: outputs[0]} if name in WITH_ONE_OUTPUT else dict(enumerate(outputs))


def _compare_with_one_process(case, device, group):
    """Every rank makes all ranks' inputs, and so knows what one process would get from them."""
    name = case.collective.name
    global_ranks = dist.get_process_group_ranks(group)
    member = dist.get_rank(group)
    is_sender = name not in WITH_ONE_INPUT or member == case.root
    torch.manual_seed(case.collective.seed)
    inputs_by_leaf = [
        leaf_case.random_inputs([device] * len(global_ranks), requires_grad=case.requires_grad)
        for leaf_case in case.collective.leaves
    ]
    tree = {"tensors": [inputs[member] for inputs in inputs_by_leaf], "tag": "same"}
    before = [tensor.detach().clone() for tensor in tree["tensors"]]
    argument = None if case.receivers_pass_none and not is_sender else tree
    keywords = _keywords(name, global_ranks[case.root], **case.collective.options)

    result = getattr(distributed, name)(argument, group=group, **keywords)

    assert result["tag"] == "same"
    assert_same(tree["tensors"], before)
    own_losses = []
    exact_losses = []  # those of all ranks
    tensors_and_references = []
    for inputs, output in zip(inputs_by_leaf, result["tensors"], strict=True):
        references = [exact(tensor) for tensor in inputs]
        expected = _expected_outputs(case, references)
        assert (output.device, output.dtype) == (device, inputs[member].dtype)
        if member not in expected:
            assert not output.numel()
        elif output.is_floating_point():
            assert_near(output, expected[member])
        else:
            assert_same(output, expected[member].detach().to(output.dtype))
        if inputs[member].requires_grad:
            factors = {key: torch.rand(value.shape).bfloat16() for key, value in expected.items()}
            own_losses.append((output.cpu() * factors.get(member, 1)).sum())
            exact_losses += [(expected[key] * factors[key]).sum() for key in expected]
            tensors_and_references.append((inputs[member], references[member]))

    if own_losses:
        sum(own_losses).backward()
        sum(exact_losses).backward()
    if is_sender:
        for tensor, reference in tensors_and_references:
            assert_near(tensor.grad, reference.grad, slack=3)


def collective_equals_one_process(case, device, group=None):
    """Check the values and gradients of a ``RankCase``, and on a virtual device its streams."""
    stream_check = check_streams() if device.type == "virt" else contextlib.nullcontext()
    with small_buckets(), stream_check:
        _compare_with_one_process(case, device, dist.group.WORLD if group is None else group)


def outputs_are_no_views(name, device):
    """Autograd refuses a write to a view that a function has returned."""
    with small_buckets():
        for length in (dist.get_world_size(), 300):
            for dtype in (torch.float32, torch.bfloat16):
                output = getattr(distributed, name)(leaf(length, dtype=dtype, device=device))
                output.mul_(2).sum().backward()


def second_derivative_of_a_product(device):
    """Its gradient takes all the inputs as they were, although one is overwritten later."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    inputs = torch.arange(2.0 * size, dtype=torch.float64).view(size, 2).requires_grad_()
    own = inputs[rank].detach().to(device).requires_grad_()

    def gradient_penalty(loss, tensor):
        (gradient,) = torch.autograd.grad(loss, tensor, create_graph=True)
        return gradient.square().sum()

    overwritten = own.clone()
    product = distributed.all_reduce(overwritten, op="prod")
    overwritten.zero_()
    gradient_penalty(product.square().sum(), own).backward()
    gradient_penalty(size * inputs.prod(0).square().sum(), inputs).backward()
    assert_near(own.grad, inputs.grad[rank])


def second_derivative_of_a_gather(device):
    size = dist.get_world_size()
    x = torch.ones(3, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(distributed.all_gather(x).pow(3).sum(), x, create_graph=True)
    gradient.sum().backward()
    assert gradient.tolist() == [3 * size] * 3
    assert x.grad.tolist() == [6 * size] * 3


def an_unused_leaf_gets_no_gradient(device):
    used = leaf(2, device=device)
    unused = leaf(2, device=device)
    distributed.all_reduce([used, unused])[0].sum().backward()
    assert used.grad.tolist() == [dist.get_world_size()] * 2
    assert unused.grad is None


def a_tensor_that_requires_a_gradient_on_one_rank(device):
    is_first = dist.get_rank() == 0
    x = torch.ones(2, device=device, requires_grad=is_first)
    distributed.all_reduce(x).sum().backward()
    if is_first:
        assert x.grad.tolist() == [dist.get_world_size()] * 2


def in_place_on_booleans_conjugates_and_strides(device):
    size = dist.get_world_size()
    tree = [
        torch.tensor([dist.get_rank() == 0], device=device),
        torch.full((2,), 1j, device=device).conj(),
        torch.ones(2, 2, device=device).t(),
    ]
    distributed.all_reduce_(tree)
    assert [tensor.flatten()[0].item() for tensor in tree] == [True, -1j * size, size]


def a_broadcast_replaces_other_leaves(device):
    rank = dist.get_rank()
    last = dist.get_world_size() - 1
    tree = {"step": rank, "x": torch.tensor(rank, device=device)}
    assert distributed.broadcast(tree, src=last) == {"step": last, "x": last}


def a_scatter_with_sizes(device):
    size = dist.get_world_size()
    sizes = [1] * (size - 1) + [2]
    values = torch.arange(size + 1, device=device)
    assert_same(distributed.scatter(values, sizes=sizes), values.split(sizes)[dist.get_rank()])


def a_receiver_keeps_to_the_accelerator_that_it_has_used(device):
    """A rank that passes None gets its result there, and not on its current device."""
    other = torch.device(device.type, (device.index + 1) % 3)
    ones = torch.ones(2, device=other)
    distributed.all_reduce(ones)
    assert distributed.broadcast(ones if dist.get_rank() == 0 else None).device == other


def the_last_rank_breaks_the_group(device, by):
    """This fails on purpose, for the test of the pool, while the other ranks wait."""
    if dist.get_rank() == dist.get_world_size() - 1:
        if by == "exiting":
            os._exit(1)
        raise KeyError("on purpose")
    distributed.all_reduce(torch.ones(1, device=device))
