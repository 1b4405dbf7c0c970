"""What the two CPU ranks of test_ddp_repairs.py run, under install()."""

import copy
import gc
import traceback
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.parallel import DistributedDataParallel as DDP

import pydevsync
from support.numerics import assert_near, exact

CHECKS = {}


def check(**variants):
    """Register a function once for each variant of its keywords, or once if there are none."""

    def register(function):
        for name, keywords in (variants or {"": {}}).items():
            CHECKS[f"{function.__name__} {name}".strip()] = function, keywords
        return function

    return register


def run_checks():
    """Return each check's traceback, which is empty if it passed."""
    pydevsync.install()
    outcomes = {}
    for name, (function, keywords) in CHECKS.items():
        torch.manual_seed(0)
        try:
            function(**keywords)
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
    return outcomes


def own_share(whole, sizes=None):
    """Return this rank's share of a batch."""
    shares = whole.chunk(2) if sizes is None else whole.split(sizes)
    return shares[dist.get_rank()]


def sum_over_ranks(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


@check(
    uneven={},
    rows={"shape": (7, 3)},
    one_row_each={"shape": (2, 3), "sizes": (1, 1), "slack": 100},
    one_rank_empty={"sizes": (7, 0)},
    channels_last={"memory_format": torch.channels_last},
    float64={"dtype": torch.float64},
    bfloat16_input={"dtype": torch.bfloat16},
    large_mean={"mean": 1000, "slack": 300},
    cumulative={"momentum": None},
    not_affine={"affine": False},
    no_running_statistics={"track_running_stats": False},
)
def sync_batch_norm_is_that_of_the_whole_batch(
    shape=(7, 3, 2, 4),
    sizes=(2, 5),
    dtype=torch.float32,
    memory_format=torch.contiguous_format,
    mean=0,
    slack=4,
    **options,
):
    layer = nn.SyncBatchNorm(3, **options, dtype=torch.promote_types(dtype, torch.float32))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(3, **options).double()
    reference.load_state_dict(layer.state_dict())
    # Nothing is compared until the last collective, or a rank that failed would leave the other.
    pairs = []
    for _ in range(2):
        whole = (torch.randn(shape) + mean).to(dtype, memory_format=memory_format)
        grad_output = torch.randn(shape).to(dtype)
        exact_input = exact(whole)
        expected = reference(exact_input)
        expected.backward(grad_output.double())

        input = own_share(whole, sizes).clone().requires_grad_()
        output = layer(input).mul_(1)  # the next layer may write to it
        output.backward(own_share(grad_output, sizes))

        pairs.append((output, own_share(expected, sizes)))
        pairs.append((input.grad, own_share(exact_input.grad, sizes)))
    for name, parameter in layer.named_parameters():
        pairs.append((sum_over_ranks(parameter.grad), reference.get_parameter(name).grad))

    assert output.dtype == dtype
    assert output.is_contiguous(memory_format=memory_format)
    for actual, exact_value in pairs:
        assert_near(actual, exact_value, slack=slack, floor=1)
    for name, buffer in layer.named_buffers():
        assert_near(buffer.float(), reference.get_buffer(name), slack=4)


@check()
def sync_batch_norm_trains_under_ddp():
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh())
    reference = copy.deepcopy(model).double()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda()
    wrapper = DDP(model, device_ids=[dist.get_rank()])
    whole = torch.randn(8, 4)
    wrapper(own_share(whole).cuda()).exp().mean().backward()
    reference(whole.double()).exp().mean().backward()
    for name, parameter in model.named_parameters():
        assert_near(parameter.grad, reference.get_parameter(name).grad, slack=20)
    assert_near(wrapper.eval()(whole), reference.eval()(whole.double()), slack=4)


@check()
def sync_batch_norm_keeps_to_its_group():
    groups = [dist.new_group([rank], backend="nccl") for rank in range(2)]
    layer = nn.SyncBatchNorm(3, process_group=groups[dist.get_rank()])
    input = own_share(torch.randn(8, 3))
    assert_near(layer(input), nn.BatchNorm1d(3).double()(input.double()), slack=4)


@check()
def sync_batch_norm_refuses_what_batch_norm_refuses():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        nn.SyncBatchNorm(3)(own_share(torch.ones(1, 3), (1, 0)))
    with pytest.raises(RuntimeError, match="has 1 channels, but the layer has 3"):
        nn.SyncBatchNorm(3)(torch.ones(4, 1))


@check()
def an_nccl_group_runs_over_gloo():
    group = dist.new_group(backend="nccl")
    dist.barrier(group, device_ids=[dist.get_rank()])
    value = torch.tensor([dist.get_rank() + 1.0]).cuda()
    dist.all_reduce(value, group=group)
    assert dist.get_backend(group) == "gloo"
    assert value.item() == 3


class Model(nn.Linear):
    """It returns its result in a container, and keeps it as a model that logs would."""

    def __init__(self, pack=lambda output: output):
        super().__init__(4, 3)
        self.pack = pack

    def forward(self, input):
        self.last_output = super().forward(input).view(-1)
        return self.pack(self.last_output)


def whole_batch_gradient(model, whole):
    loss = nn.functional.linear(whole, model.weight, model.bias).square().mean()
    return torch.autograd.grad(loss, model.weight)[0]


@check(
    plain={},
    unused_parameters={"find_unused_parameters": True},
    static_graph={"static_graph": True},
    bucket_views={"gradient_as_bucket_view": True},
    written_in_place={"unpack": lambda output: output.mul_(1)},
    nested={"pack": lambda output: {"a": [1, output]}, "unpack": lambda output: output["a"][1]},
    in_an_object={
        "pack": lambda output: types.SimpleNamespace(a=output),
        "unpack": lambda output: output.a,
    },
)
def a_temporary_wrapper_synchronizes(pack=lambda x: x, unpack=lambda x: x, **options):
    model = Model(pack)
    for _ in range(2):
        model.zero_grad()
        whole = torch.randn(8, 4)
        loss = unpack(DDP(model, **options)(own_share(whole))).square().mean()
        gc.collect()
        loss.backward()
        torch.testing.assert_close(model.weight.grad, whole_batch_gradient(model, whole))


@check()
def a_temporary_wrapper_outlasts_a_pass_that_keeps_the_graph():
    model = Model()
    whole = torch.randn(8, 4)
    input = own_share(whole).requires_grad_()
    loss = DDP(model)(input).square().mean()
    torch.autograd.grad(loss, input, create_graph=True)
    loss.backward()
    torch.testing.assert_close(model.weight.grad, whole_batch_gradient(model, whole))


def watched_output(model, **options):
    """Return the output of a temporary wrapper, and a weak reference to that wrapper's reducer."""
    wrapper = DDP(model, **options)
    return wrapper(torch.ones(2, 4)), weakref.ref(wrapper.reducer)


@check(plain={}, unused_parameters={"find_unused_parameters": True})
def a_temporary_wrapper_does_not_leak(**options):
    output, reducer = watched_output(Model(), **options)
    assert reducer() is not None
    output.sum().backward()
    assert reducer() is None

    output, reducer = watched_output(Model(), **options)
    del output
    assert reducer() is None


@check()
def a_new_wrapper_takes_over_from_a_temporary_one():
    model = Model()
    unrelated_output, unrelated_reducer = watched_output(Model())
    stale_output, _ = watched_output(model)
    wrapper = DDP(model)
    input = own_share(torch.randn(8, 4))
    with wrapper.no_sync():
        wrapper(input).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, whole_batch_gradient(model, input))
    assert unrelated_reducer() is not None
    del stale_output, unrelated_output


@check(
    outside={"wrap": lambda model, backend: torch.compile(DDP(model), backend=backend)},
    inside={"wrap": lambda model, backend: DDP(torch.compile(model, backend=backend))},
)
def a_compiled_wrapper_keeps_its_one_graph(wrap):
    torch.compiler.reset()
    counter = CompileCounter()
    model = Model()
    wrapper = wrap(model, counter)
    for step in range(3):
        model.zero_grad()
        whole = torch.randn(8, 4)
        loss = wrapper(own_share(whole).clone()).square().mean()
        if step == 2:
            del wrapper
            gc.collect()
        loss.backward()
        torch.testing.assert_close(model.weight.grad, whole_batch_gradient(model, whole))
    assert counter.frame_count == 1
