"""Under alignment, a layer runs on the accelerator that holds its weight."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from pydevsync import auto_align
from support.numerics import assert_near

pytestmark = pytest.mark.distinct_devices(2)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)


class Square(nn.Bilinear):
    def forward(self, x):
        return super().forward(x, x)


# Each input is larger than its layer's weights, so the rule of the most bytes would move those.
LAYERS = {
    "Linear": (lambda: nn.Linear(4, 4), (64, 4)),
    "GPT-2's linear layer": (lambda: Conv1D(4, 4), (64, 4)),
    "Bilinear": (lambda: Square(4, 4, 2), (64, 4)),
    "Conv1d": (lambda: nn.Conv1d(4, 4, 1), (16, 4, 4)),
    "Conv2d": (lambda: nn.Conv2d(4, 4, 1), (8, 4, 4, 4)),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(4, 4, 1), (4, 4, 4, 2, 2)),
    "LayerNorm": (lambda: nn.LayerNorm(4), (64, 4)),
    "RMSNorm": (lambda: nn.RMSNorm(4, eps=1e-5), (64, 4)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (16, 4, 4)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4).eval(), (64, 4)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4, affine=True), (16, 4, 4)),
    "PReLU": (lambda: nn.PReLU(4), (64, 4)),
    "Embedding": (lambda: nn.Embedding(4, 4), (64, 4)),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(4, 4), (64, 4)),
    "GRU": (lambda: nn.GRU(4, 2), (8, 16, 4)),
    "RNNCell": (lambda: nn.RNNCell(4, 2), (64, 4)),
    "MultiheadAttention": (lambda: SelfAttention(4, 2), (8, 16, 4)),
}


def first_output(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_where_its_weight_is(devices, name):
    make_layer, shape = LAYERS[name]
    layer = make_layer()
    exact_layer = copy.deepcopy(layer).double()
    takes_indices = name.startswith("Embedding")
    x = torch.randint(4, shape) if takes_indices else torch.randn(shape)
    expected = first_output(exact_layer(x if takes_indices else x.double()))
    grad_output = torch.rand(expected.shape)
    expected.backward(grad_output.double())

    layer.to(devices[1])
    with auto_align() as alignment:
        output = first_output(layer(x.to(devices[0])))
    output.backward(grad_output.to(devices[1]))

    assert output.device == devices[1]
    assert {move.source for move in alignment.moves} == {str(devices[0])}
    assert_near(output, expected, slack=10)
    for parameter, exact in zip(layer.parameters(), exact_layer.parameters(), strict=True):
        assert_near(parameter.grad, exact.grad, slack=10)


def test_the_weight_moves_if_the_input_would_pass_max_bytes(devices):
    layer = nn.Linear(4, 4, device=devices[1])
    x = torch.ones(64, 4, device=devices[0])
    with auto_align(max_bytes=x.nbytes):
        assert layer(x).device == devices[1]
    with auto_align(max_bytes=x.nbytes - 1):
        assert layer(x).device == devices[0]


def test_elsewhere_the_most_bytes_win(devices):
    weight = nn.Parameter(torch.ones(4, 4, device=devices[1]))
    x = torch.ones(64, 4, device=devices[0])
    with auto_align():
        assert (x @ weight).device == devices[0]
        assert torch.addmm(x, x, weight.detach()).device == devices[0]
        assert F.linear(x, torch.ones(999, 4)).device == devices[0]


@pytest.mark.virtual
def test_a_split_by_hand_saves_memory(devices):
    def block():
        return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def bytes_kept_for_backward():
        before = torch.accelerator.memory_allocated(0)
        with auto_align():
            output = model(x)
        assert output.requires_grad
        return torch.accelerator.memory_allocated(0) - before

    model = nn.Sequential(*(block() for _ in range(8))).to(devices[0])
    x = torch.randn(8, 64, 32, device=devices[0])
    whole = bytes_kept_for_backward()
    model[4:].to(devices[1])
    assert bytes_kept_for_backward() < 0.55 * whole
