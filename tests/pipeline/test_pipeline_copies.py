"""The pipeline's copies keep the devices busy, never race, and behave as torch's do."""

import math

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import nn

import pydevsync
from pydevsync._transport.streams import on_streams
from pydevsync.testing import check_streams, timeline, traffic
from support.pipelines import (
    PIPELINE_MARKS,
    ThreeStages,
    assert_close,
    assert_pipelined_and_right,
    busy_devices,
    random_batch,
    random_input,
    run_step,
)

pytestmark = PIPELINE_MARKS


@pytest.mark.virtual
def test_a_tensor_from_the_models_own_stream_is_waited_for(devices):
    side = torch.Stream(devices[1])

    def forward_fn(model, x, y):
        hidden = x.to(model.second)
        current = torch.accelerator.current_stream(model.second.index)
        side.wait_stream(current)
        with on_streams([side]):
            extra = hidden * 2
        out = model.body(x).to(model.first)
        current.wait_stream(side)
        out = out + extra.to(model.first)
        side.wait_stream(current)
        return out

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    expected = run_step(model, *random_batch())
    with check_streams():
        assert_close(run_step(model, *random_batch()), expected)


@pytest.mark.virtual
@pytest.mark.parametrize(
    "ending",
    [
        lambda out: out * torch.tensor(2.0, device=out.device),
        lambda out: out[out > 0].sum(),
        lambda out: out.to(out.device.type),
        lambda out: out.to("cpu"),
    ],
    ids=["a constant", "a mask", "no index", "the host"],
)
def test_what_makes_the_host_wait_does_not_hold_up_the_others(devices, ending):
    model = ThreeStages(devices, lambda model, x, y: ending(model.body(x)))
    pydevsync.enable_pipeline(model, micro_batches=8, check=False)
    x = random_input(16).to(devices[0]).requires_grad_()
    assert busy_devices(lambda: model(x).sum().backward()) > 2.35


TO_THE_HOST = {
    "to": lambda out: out.to("cpu"),
    "cpu": lambda out: out.cpu(),
    "with a cast": lambda out: out.to("cpu", torch.float64),
}


@pytest.mark.virtual
@pytest.mark.parametrize("ending", TO_THE_HOST.values(), ids=TO_THE_HOST)
def test_a_gradient_from_the_host_does_not_wait_for_the_devices_earlier_work(devices, ending):
    model = ThreeStages(devices, lambda model, x, y: ending(model.body(x)))
    pydevsync.enable_pipeline(model, micro_batches=4, check=False)
    loss = model(random_input(16).to(devices[0])).sum()
    on_last_stage, on_idle_device = (torch.ones(200, 200).to(device) for device in devices[2:4])
    with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf) as recorded:
        torch.mm(on_last_stage, on_last_stage)
        loss.backward()
        torch.mm(on_idle_device, on_idle_device)
    assert recorded.overlap > 1.9


@pytest.mark.virtual
@pytest.mark.parametrize("ending", TO_THE_HOST.values(), ids=TO_THE_HOST)
@pytest.mark.parametrize("is_second_order", [False, True])
def test_gradients_from_the_host_are_right(devices, ending, is_second_order):
    def compute_gradients(model, x):
        loss = model(x.requires_grad_()).square().sum()
        if is_second_order:
            (grad_x,) = torch.autograd.grad(loss, x, create_graph=True)
            loss = grad_x.square().sum()
        return torch.autograd.grad(loss, [x, model.layers[2].weight])

    def forward_fn(model, x, y):
        return ending(model.body(x))

    reference = ThreeStages.on_cpu(forward_fn).double()
    expected = compute_gradients(reference, random_input(16).double())
    model = ThreeStages(devices, forward_fn)
    pydevsync.enable_pipeline(model, micro_batches=4, check=False)
    with check_streams():
        gradients = compute_gradients(model, random_input(16).to(devices[0]))
        for gradient, reference_gradient in zip(gradients, expected, strict=True):
            torch.testing.assert_close(gradient.cpu(), reference_gradient.float())


@pytest.mark.virtual
def test_a_weight_that_the_model_sends_crosses_once(devices):
    def forward_fn(model, x, y):
        return F.linear(model.body(x), model.layers[0].weight.to(model.last))

    def count_copies(forward_fn):
        model = pydevsync.enable_pipeline(
            ThreeStages(devices, forward_fn), micro_batches=4, check=False
        )
        model(*random_batch())
        with traffic() as counts:
            model(*random_batch())
        return counts.direct_copies

    assert_pipelined_and_right(devices, forward_fn, [random_batch()])
    assert count_copies(forward_fn) == count_copies(lambda model, x, y: model.body(x)) + 1


@pytest.mark.parametrize("alias", [lambda tensor: tensor, lambda tensor: tensor.data])
def test_copies_behave_as_torchs_do_when_either_side_is_written(devices, alias):
    def forward_fn(model, x, y):
        source = x.to(model.first) * 2
        copies = [source.to(model.last, copy=True) for _ in range(2)]
        alias(copies[0]).add_(1)
        copies.append(source.to(model.last, copy=True))
        alias(source).mul_(3)
        copies.append(source.to(model.last, copy=True))
        return model.body(x) + torch.stack(copies).mul(copies[0]).cumsum(0).sum(0)

    assert_pipelined_and_right(devices, forward_fn, [random_batch()])


@pytest.mark.virtual
@pytest.mark.parametrize("reads", [False, True])
def test_a_write_after_a_late_copy_does_not_race(devices, reads):
    def forward_fn(model, x, y):
        early = x.to(model.second) * 1
        out = model.body(x)
        if reads:
            out.sum().item()
        out = out.to(model.first)
        out = out + early.to(model.first)
        early.zero_()
        return out

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    expected = run_step(model, *random_batch())
    with check_streams():
        assert_close(run_step(model, *random_batch()), expected)


@pytest.mark.virtual
def test_a_model_that_relies_on_alignment_overlaps_too(devices):
    model = nn.Sequential(*(nn.Linear(6, 6).to(device) for device in devices[:3]))
    x = random_input(16).to(devices[0]).requires_grad_()
    with pydevsync.auto_align():
        expected = run_step(model, x)
        pydevsync.enable_pipeline(model, micro_batches=8)
        assert_close(run_step(model, x), expected)
        assert busy_devices(lambda: model(x).sum().backward()) > 2.35


def test_others_queue_their_work_before_one_waits_for_a_value(devices):
    log = []

    def forward_fn(model, x, y):
        name = int(x[0, 0])
        x = model.layers[0](x.to(model.first)).to(model.second)
        log.append(f"{name} queued")
        x.sum().item()
        log.append(f"{name} read")
        return x.to(model.last)

    model = pydevsync.enable_pipeline(
        ThreeStages(devices, forward_fn), micro_batches=2, check=False
    )
    model.layers[0].register_forward_hook(lambda *_: log.append("first stage"))
    model(torch.arange(2.0)[:, None].expand(2, 6))
    assert log == ["first stage", "0 queued", "first stage", "0 read", "1 queued", "1 read"]


def test_a_second_derivative(devices):
    def penalty(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, x.detach()), x, create_graph=True)
        slope.square().sum().backward()
        return [parameter.grad.cpu().double() for parameter in model.parameters()]

    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4)
    x = random_input()
    assert_close(penalty(model, x), penalty(ThreeStages.on_cpu().double(), x.double()))


@pytest.mark.virtual
def test_a_copy_to_the_host_that_does_not_block_is_left_to_torch(devices):
    nodes = []

    def forward_fn(model, x, y):
        out = model.body(x)
        nodes.append(out.to("cpu", non_blocking=True).grad_fn.name())
        nodes.append(out.to("cpu", out.dtype, True).grad_fn.name())
        return out

    model = ThreeStages(devices, forward_fn)
    pydevsync.enable_pipeline(model, micro_batches=2, check=False)
    model(random_input().to(devices[0]))
    assert nodes == ["ToCopyBackward0"] * 4


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_work_on_the_host(devices, use_reentrant):
    def forward_fn(model, x, y):
        def block(hidden):
            return hidden.to("cpu").sin().to(model.last).cpu().cos_().to(model.last)

        out = torch.utils.checkpoint.checkpoint(block, model.body(x), use_reentrant=use_reentrant)
        return F.mse_loss(out, y.to(model.last))

    assert_pipelined_and_right(devices, forward_fn, [random_batch()])
