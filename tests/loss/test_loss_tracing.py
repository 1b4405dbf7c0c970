"""What works through torch's loss works through ours: tracers, batched gradients and DTensor."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.fx.experimental.proxy_tensor import make_fx

import pydevsync
from support import loss_ranks
from support.numerics import HAS_TORCHSCRIPT, assert_near, exact, leaf

LOSSES = {
    "plain": lambda x, w, y: pydevsync.cross_entropy(x @ w.t(), y, output_dtype=x.dtype),
    "inplace": lambda x, w, y: pydevsync.cross_entropy(x @ w.t(), y, inplace=True),
    "forward": lambda x, w, y: pydevsync.cross_entropy(x @ w.t(), y, inplace="forward"),
    "shards": lambda x, w, y: pydevsync.sharded_cross_entropy(
        [x @ w[:3].t(), x @ w[3:].t()], y, dim=1
    ),
    "head": lambda x, w, y: pydevsync.linear_cross_entropy(x, w, y),
}
each_loss = pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)


class Loss(torch.nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        self.loss_of = loss_of

    def forward(self, x, w, y):
        return self.loss_of(x, w, y)


def operands(rows, ignored):
    labels = torch.randint(9, (rows,))
    labels[:ignored] = -100
    return leaf(rows, 4, spread=1), leaf(9, 4, spread=1), labels


def saved_jit_trace(module, example):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, example), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def export(module, example):
    rows = {0: torch.export.Dim("rows")}
    return torch.export.export(module, example, dynamic_shapes=(rows, None, rows)).module()


TRACERS = {
    "export": export,
    "make_fx": lambda module, example: make_fx(module, tracing_mode="symbolic")(*example),
    "fx": lambda module, example: torch.fx.symbolic_trace(module),
    "compile": lambda module, example: torch.compile(module, backend="aot_eager", fullgraph=True),
}
if HAS_TORCHSCRIPT:
    TRACERS["jit"] = saved_jit_trace


@pytest.mark.slow
@each_loss
@pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS.values(), ids=TRACERS)
def test_a_trace_serves_another_batch(tracer, loss_of):
    torch.compiler.reset()
    traced = tracer(Loss(loss_of), operands(rows=6, ignored=3))
    x, w, labels = operands(rows=11, ignored=1)
    exact_x, exact_w = exact(x), exact(w)

    loss = traced(x, w, labels)
    expected = F.cross_entropy(exact_x @ exact_w.t(), labels)
    loss.backward()
    expected.backward()

    assert_near(loss, expected)
    assert_near(x.grad, exact_x.grad, slack=4)
    assert_near(w.grad, exact_w.grad, slack=4)


@each_loss
def test_a_vectorized_jacobian(loss_of):
    x, w, labels = operands(rows=6, ignored=2)
    factors = torch.tensor([1.0, -0.37, 0.0])

    actual = jacobian(lambda x, w: loss_of(x, w, labels) * factors, (x, w), vectorize=True)

    expected = jacobian(
        lambda x, w: F.cross_entropy(x @ w.t(), labels) * factors, (exact(x), exact(w))
    )
    for ours, torchs in zip(actual, expected, strict=True):
        assert_near(ours, torchs, slack=4)


@pytest.mark.slow
def test_dtensors():
    assert pydevsync.launch(loss_ranks.dtensors, 2) == ["checked"] * 2
