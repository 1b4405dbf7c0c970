"""The weights of bitsandbytes replicate with their quantization state."""

import gc

import pytest
import torch
from torch import nn

import pydevsync
from cases.quantized_layers import Linear4bit, Linear8bitLt
from pydevsync import DataParallel
from pydevsync.testing import traffic
from support.numerics import assert_near

pytestmark = pytest.mark.filterwarnings("error:DataParallel")
WIDTH = 128


class WithAdapter(nn.Module):
    def __init__(self, base, device):
        super().__init__()
        self.adapter = nn.Parameter(torch.randn(WIDTH).to(device))
        self.base = base

    def forward(self, x):
        return self.base(x * self.adapter)


@pytest.fixture(params=[Linear4bit, Linear8bitLt])
def model(request, devices):
    return WithAdapter(request.param(torch.randn(WIDTH, WIDTH).to(devices[0])), devices[0])


def assert_step_is_right(model, run):
    x = torch.randn(6, WIDTH)
    adapter = model.adapter.detach().cpu().double().requires_grad_()
    expected = (x.double() * adapter) @ model.base.dequantized().cpu().double().T
    expected.square().sum().backward()
    model.zero_grad()
    output = run(x.to(model.adapter.device))
    output.square().sum().backward()
    assert_near(output, expected, slack=5)
    assert_near(model.adapter.grad, adapter.grad, slack=5)


@pytest.mark.parametrize("check", [False, True])
def test_steps_are_right_and_the_model_stays_whole(model, devices, check):
    wrapped = DataParallel(model, devices[:3], check=check)
    assert wrapped.verify(torch.randn(6, WIDTH)).ok
    for run in (wrapped, wrapped, model, wrapped):
        assert_step_is_right(model, run)


def test_new_scales_reach_the_replicas(model, devices):
    wrapped = DataParallel(model, devices[:3])
    for _ in range(2):
        assert_step_is_right(model, wrapped)
    if isinstance(model.base, Linear4bit):
        holder = model.base.quant_state.state2
        name = "absmax"
    else:
        holder = model.base.state
        name = "SCB"
    getattr(holder, name).data.mul_(2)
    assert_step_is_right(model, wrapped)
    setattr(holder, name, getattr(holder, name) * 3)
    assert_step_is_right(model, wrapped)


def test_replicate(model, devices):
    def run(x):
        replicas = pydevsync.replicate(model, devices[:3])
        outputs = pydevsync.parallel_apply(replicas, pydevsync.scatter(x, devices[:3]))
        return pydevsync.gather(outputs)

    for caller in (run, model, run):
        assert_step_is_right(model, caller)


@pytest.mark.virtual
def test_a_device_gets_the_weight_once_and_keeps_its_replica(model, devices, monkeypatch):
    seen = []
    forward = WithAdapter.forward

    def recording_forward(module, x):
        seen.append(module)
        return forward(module, x)

    monkeypatch.setattr(WithAdapter, "forward", recording_forward)
    wrapped = DataParallel(model, devices[:2], check=False)
    x = torch.randn(2, WIDTH).to(devices[0])
    gc.collect()
    before = torch.accelerator.memory_allocated(devices[1])
    with traffic() as moved:
        for _ in range(3):
            wrapped(x)
    assert moved.bytes < 1.5 * WIDTH * WIDTH
    assert set(seen[-2:]) == set(seen[-4:-2])

    loss = wrapped(x).sum()
    seen.clear()
    del wrapped
    loss.backward()
    del loss
    assert torch.accelerator.memory_allocated(devices[1]) == before


@pytest.mark.virtual
@pytest.mark.parametrize("bits", [4, 8])
def test_the_real_package(devices, bits):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    if bits == 4:
        base = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4")
    else:
        base = bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False)
    model = WithAdapter(base.requires_grad_(False).to(devices[0]), devices[0])
    wrapped = DataParallel(model, devices[:3])
    x = torch.randn(6, WIDTH).to(devices[0])
    for _ in range(2):
        results = []
        for run in (wrapped, model):
            output = run(x)
            results.append([output, *torch.autograd.grad(output.square().sum(), model.adapter)])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
