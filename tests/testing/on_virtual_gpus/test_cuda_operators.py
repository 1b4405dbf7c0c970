"""Operators that CUDA runs in its own way give the CPU's numbers, and CUDA's errors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.numerics import assert_near, backward_both, exact, leaf

pytestmark = pytest.mark.virtual_gpus


def ones_on(device, *shape):
    return torch.ones(shape, device=device)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda: ones_on(0, 2) + ones_on(1, 2),
            "but found at least two devices, cuda:0 and cuda:1!",
        ),
        (
            lambda: ones_on(0, 2, 2) @ ones_on("cpu", 2, 2),
            "but got mat2 is on cpu, different from other",
        ),
        (
            lambda: torch.cat([ones_on(0, 2), ones_on(1, 2)]),
            "but got tensors is on cuda:1, different from",
        ),
        (
            lambda: ones_on("cpu", 2)[ones_on(0, 2).long()],
            "indices should be either on cpu or on the same",
        ),
        (
            lambda: F.conv1d(ones_on("cpu", 1, 1, 2), ones_on(0, 1, 1, 1)),
            r"Input type \(torch.FloatTensor\) and weight type \(torch.cuda.FloatTensor\) should",
        ),
        (
            lambda: nn.GRU(2, 2).cuda()(ones_on("cpu", 1, 2)),
            "Input and parameter tensors are not at",
        ),
        (lambda: ones_on(0, 2).numpy(), "can't convert cuda:0 device type tensor to numpy"),
    ],
)
def test_a_mistake_fails_with_torchs_words(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 5, num_layers=2, bidirectional=True),
    "GRU": lambda: nn.GRU(4, 5, bias=False),
    "convolution": lambda: nn.ConvTranspose1d(3, 6, 2, groups=3),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "RMS norm": lambda: nn.RMSNorm(4),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_cpus_values_and_gradients(name):
    def first(output):
        return output[0] if isinstance(output, tuple) else output

    layer = LAYERS[name]()
    reference = copy.deepcopy(layer).double()
    x = leaf(6, 3, 4, device="cuda:1", spread=1)
    exact_x = exact(x)
    output = first(layer.to("cuda:1")(x))
    expected = first(reference(exact_x))
    backward_both(output, expected)
    assert_near(output, expected, slack=10)
    assert_near(x.grad, exact_x.grad, slack=50)
    with torch.inference_mode():
        assert_near(first(layer.eval()(x)), first(reference.eval()(exact_x)), slack=10)


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_a_softmax_from_half_to_float(function):
    x = leaf(3, 7, device="cuda", dtype=torch.float16)
    exact_x = exact(x)
    output = function(x, -1, dtype=torch.float32)
    expected = function(exact_x, -1)
    backward_both(output, expected)
    assert_near(output, expected)
    assert_near(x.grad, exact_x.grad)


def test_a_product_with_a_wider_result():
    a, b = torch.randn(2, 30, 30, device="cuda").bfloat16()
    assert_near(torch.mm(a, b, out_dtype=torch.float32), exact(a) @ exact(b))


def test_integers_are_counted_as_mixtures_of_experts_do():
    counts = torch.histc(torch.tensor([0, 3, 3, 1]).int().cuda(), bins=4, min=0, max=3)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 1, 0, 2])


def test_the_ctc_loss():
    log_probs = torch.randn(9, 2, 4).log_softmax(-1)
    targets = torch.tensor([[1, 2, 3], [2, 2, 1]])
    loss = F.ctc_loss(log_probs.cuda(), targets.cuda(), (9, 8), (3, 2))
    assert_near(loss, F.ctc_loss(log_probs.double(), targets, (9, 8), (3, 2)))
