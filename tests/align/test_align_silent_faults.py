"""Alignment repairs what torch accepts and then gets wrong, or refuses only in backward."""

import copy
import warnings

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pydevsync
from pydevsync import auto_align
from pydevsync.testing import faulty_pair
from support.numerics import assert_near, assert_same, exact, leaf, needs_torchscript

pytestmark = [
    pytest.mark.virtual,
    pytest.mark.usefixtures("unprobed"),
    pytest.mark.filterwarnings("ignore:pydevsync. copies from"),
]


def assign(x, target, index):
    target[index] = x
    return target


def copy_list(x, target):
    torch._foreach_copy_([target], [x])
    return target


def to_current_device(x, target):
    with torch.accelerator.device_index(target.device.index):
        return x.to(target.device.type)


# Each puts the values of x on the device of target.
COPIES = {
    "to a device": lambda x, target: x.to(target.device),
    "to a name": lambda x, target: x.to(device=str(target.device), non_blocking=True),
    "to an index": lambda x, target: x.to(target.device.index, torch.float64, copy=True),
    "to the current device": to_current_device,
    "to a tensor": lambda x, target: x.to(target),
    "type_as": lambda x, target: x.type_as(other=target),
    "copy_": lambda x, target: target.copy_(x),
    "assignment": lambda x, target: assign(x, target, slice(None)),
    "assignment by index": lambda x, target: assign(x, target, torch.arange(3)),
    "as_tensor": lambda x, target: torch.as_tensor(x, device=target.device),
}
DETACHED_COPIES = {
    "tensor": lambda x, target: torch.tensor(data=x, device=target.device),
    "asarray": lambda x, target: torch.asarray(x, device=target.device),
    "new_tensor": lambda x, target: target.new_tensor(x),
    "foreach": copy_list,
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_copy_and_its_gradient_avoid_a_bad_pair(devices, name, direction):
    x = leaf(3, 2, device=devices[0])
    grad_output = torch.rand(3, 2)
    pair = (devices[0], devices[1]) if direction == "forward" else (devices[1], devices[0])
    with faulty_pair(*pair, "garbage"):
        with auto_align():
            output = COPIES[name](x, torch.zeros(3, 2, device=devices[1]))
        output.backward(grad_output.to(devices[1], output.dtype))
    assert output.device == devices[1]
    assert_same(output.float(), x)
    assert_same(x.grad, grad_output)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("name", DETACHED_COPIES)
@pytest.mark.parametrize("fault", ["zeros", "first time"])
def test_a_detached_copy_avoids_a_bad_pair(devices, name, fault):
    x = torch.randn(3, 2, device=devices[0])
    with faulty_pair(*devices[:2], fault), auto_align():
        output = DETACHED_COPIES[name](x, torch.zeros(3, 2, device=devices[1]))
    assert output.device == devices[1]
    assert_same(output, x)


def test_a_good_pair_keeps_torchs_own_copy(devices):
    x = leaf(3, device=devices[0])
    with auto_align():
        output = x.to(devices[1])
    ((source, _),) = output.grad_fn.next_functions
    assert source.variable is x


def test_a_compiled_copy_avoids_a_bad_pair(devices):
    x = leaf(3, device=devices[0])
    torch.compiler.reset()
    function = torch.compile(lambda x: x.to(devices[1]) * 2, fullgraph=True, backend="aot_eager")
    with faulty_pair(*devices[:2], "zeros"), auto_align():
        assert_same(function(x), x * 2)


@needs_torchscript
def test_the_probe_stays_out_of_a_trace(devices):
    x = torch.randn(3, device=devices[0])
    with auto_align(), warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(lambda x: x.to(devices[1]), x)
    operators = [node.kind() for node in traced.graph.nodes() if node.kind().startswith("aten")]
    assert operators == ["aten::to"]


def test_a_device_mapped_model_trains_on_a_bad_pair(devices):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    exact_model = copy.deepcopy(model).double()
    x = torch.randn(5, 4)
    expected = exact_model(x.double())
    expected.square().sum().backward()
    try:
        pydevsync.install()
        with faulty_pair(*devices[:2], "zeros"), faulty_pair(devices[1], devices[0], "zeros"):
            accelerate.dispatch_model(model, {"0": devices[0], "1": devices[1]})
            output = model(x)
            output.square().sum().backward()
    finally:
        pydevsync.uninstall()
    assert_near(output, expected)
    assert_near(model[0].weight.grad, exact_model[0].weight.grad)


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("overflowing", [(0, 1), (1,), (0, 1, 2)], ids=str)
def test_a_fused_optimizer_skips_a_step_that_overflows(
    devices, optimizer_class, unscale_first, overflowing
):
    weights = [leaf(3, device=device) for device in devices[:3]]
    exact_weights = [exact(weight) for weight in weights]
    optimizer = optimizer_class(weights, lr=0.1, fused=True)
    scaler = torch.amp.GradScaler(devices[0].type, init_scale=8.0)

    def step(factors):
        optimizer.zero_grad()
        losses = [
            (weight.square() * factor).sum()
            for weight, factor in zip(weights, factors, strict=True)
        ]
        scaler.scale(sum(loss.to(devices[0]) for loss in losses)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    with auto_align():
        step([torch.inf if index in overflowing else 1.0 for index in range(3)])
        step([1.0, 1.0, 1.0])

    sum(weight.square().sum() for weight in exact_weights).backward()
    optimizer_class(exact_weights, lr=0.1).step()
    assert scaler.get_scale() == 4
    for weight, exact_weight in zip(weights, exact_weights, strict=True):
        assert_near(weight, exact_weight)


@pytest.mark.parametrize(
    "operation",
    [
        F.mse_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        torch.pow,
        torch.float_power,
        pytest.param(lambda base, exponent: base**exponent, id="operator"),
        pytest.param(lambda base, exponent: exponent.__rpow__(base), id="reflected"),
    ],
)
def test_a_number_on_the_host_that_only_forward_accepts(devices, operation):
    operands = [
        torch.tensor(0.4, requires_grad=True),
        torch.tensor(0.7, device=devices[0], requires_grad=True),
    ]
    exact_operands = [exact(operand) for operand in operands]
    with auto_align():
        output = operation(*operands)
    output.backward()
    operation(*exact_operands).backward()
    for operand, exact_operand in zip(operands, exact_operands, strict=True):
        assert_near(operand.grad, exact_operand.grad)


def test_a_number_on_the_host_stays_there_if_backward_accepts_it(devices):
    number = torch.tensor(2.0, requires_grad=True)
    x = torch.rand(3, device=devices[0], requires_grad=True)
    with auto_align() as alignment:
        (number * x**number).sum().backward()
        with torch.no_grad():
            number**x
    assert alignment.moves == []
