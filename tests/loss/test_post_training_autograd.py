"""The token statistics and the divergences under torch's compiler, transforms and modes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.numerics import exact, leaf, relative_error
from support.post_training import FIELDS, exact_divergence, exact_statistics

LABELS = torch.tensor([[3, -100, 0], [12, 5, 5]])
MASK = LABELS >= 0
OPTIONS = {"temperature": 0.8, "softcap": 7.0}


def combined(fields):
    """Return a loss that uses every field, each with its own weight."""
    return sum((value * (index + 1)).sum() for index, value in enumerate(fields))


def statistics(features, weight, teacher_features, teacher_weight):
    logits = F.linear(features, weight)
    return combined(pydevsync.token_statistics(logits, LABELS, fields=FIELDS, **OPTIONS))


def linear_statistics(features, weight, teacher_features, teacher_weight):
    actual = pydevsync.linear_token_statistics(features, weight, LABELS, fields=FIELDS, **OPTIONS)
    return combined(actual)


def expected_statistics(features, weight, teacher_features, teacher_weight):
    return combined(exact_statistics(F.linear(features, weight), LABELS, **OPTIONS).values())


def divergences(beta, reduction):
    """Return two entries of ``LOSSES``."""
    options = {"beta": beta, "mask": MASK, "reduction": reduction, **OPTIONS}

    def from_logits(features, weight, *teacher):
        logits = F.linear(features, weight)
        return pydevsync.divergence(logits, F.linear(*teacher), **options).square().sum()

    def from_heads(*operands):
        return pydevsync.linear_divergence(*operands, **options).square().sum()

    def expected(features, weight, *teacher):
        logits = F.linear(features, weight)
        return exact_divergence(logits, F.linear(*teacher), **options).square().sum()

    return {
        f"divergence {beta} {reduction}": (from_logits, expected),
        f"linear_divergence {beta} {reduction}": (from_heads, expected),
    }


# Each of our losses, with its float64 reference. Both take the four ``operands``.
LOSSES = {
    "token_statistics": (statistics, expected_statistics),
    "linear_token_statistics": (linear_statistics, expected_statistics),
    **divergences(0.0, "mean"),
    **divergences(1.0, "sum"),
    **divergences(0.4, "none"),
}
DIVERGENCE_NAMES = ["divergence 0.0 mean", "linear_divergence 0.0 mean"]
each_loss = pytest.mark.parametrize(("loss", "expected"), LOSSES.values(), ids=LOSSES)


def operands(dtype=torch.float32, devices=("cpu", "cpu")):
    """Return the features and the weight of a student, and those of its teacher."""
    student = [
        leaf(*shape, dtype=dtype, device=devices[0], spread=1) for shape in [(2, 3, 4), (13, 4)]
    ]
    teacher = [
        leaf(*shape, dtype=dtype, device=devices[1], spread=1) for shape in [(2, 3, 6), (13, 6)]
    ]
    return *student, *[tensor.detach() for tensor in teacher]


def compare(loss, expected, inputs, limit=1e-5):
    references = [exact(tensor) for tensor in inputs]
    value = loss(*inputs)
    expected_value = expected(*references)
    assert relative_error(value, expected_value) < limit
    student, exact_student = inputs[:2], references[:2]
    gradients = torch.autograd.grad(value, student)
    expected_gradients = torch.autograd.grad(expected_value, exact_student)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert relative_error(gradient, expected_gradient) < limit


@pytest.mark.slow
@each_loss
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_compiled_graph(loss, expected, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    compare(compiled, expected, operands())


@pytest.mark.slow
def test_inductor_compiles_all_four():
    pairs = [
        LOSSES[name] for name in ["token_statistics", "linear_token_statistics", *DIVERGENCE_NAMES]
    ]

    def total(*inputs):
        return sum(loss(*inputs) for loss, _ in pairs)

    def expected_total(*inputs):
        return sum(expected(*inputs) for _, expected in pairs)

    torch.compiler.reset()
    compare(torch.compile(total, fullgraph=True), expected_total, operands())


@pytest.mark.parametrize("name", DIVERGENCE_NAMES)
def test_one_compiled_graph_across_devices(devices, name):
    loss, expected = LOSSES[name]
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    compare(compiled, expected, operands(devices=devices))


@each_loss
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_inside_a_checkpoint(devices, loss, expected, use_reentrant):
    inputs = operands(devices=devices)
    references = [exact(tensor) for tensor in inputs]
    checkpoint(loss, *inputs, use_reentrant=use_reentrant).backward()
    expected(*references).backward()
    for tensor, reference in zip(inputs[:2], references, strict=False):
        assert relative_error(tensor.grad, reference.grad) < 1e-5


@each_loss
def test_under_autocast(loss, expected):
    features, weight, *teacher = (tensor.bfloat16().float().detach() for tensor in operands())
    inputs = features.bfloat16().requires_grad_(), weight.requires_grad_(), *teacher

    def with_autocast(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(*inputs)
        assert value.dtype == torch.float32
        return value

    is_fused = "linear" in loss.__name__ or "heads" in loss.__name__
    compare(with_autocast, expected, inputs, limit=6e-3 if is_fused else 5e-2)


@pytest.mark.slow
@each_loss
def test_second_derivatives(loss, expected):
    *student, teacher_features, teacher_weight = operands(torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda *student: loss(*student, teacher_features, teacher_weight),
        student,
        fast_mode=True,
        nondet_tol=1e-10,
    )


@pytest.mark.slow
@each_loss
def test_under_torch_func(loss, expected):
    features, *others = (tensor.detach() for tensor in operands(torch.float64))
    batch = torch.stack([features, 2 * features])
    actual = torch.func.vmap(torch.func.grad(loss), (0, None, None, None))(batch, *others)
    expected_gradients = [torch.func.grad(expected)(sample, *others) for sample in batch]
    torch.testing.assert_close(actual, torch.stack(expected_gradients))


def test_on_the_meta_device():
    features, weight, *teacher = (tensor.to("meta") for tensor in operands())
    actual = pydevsync.linear_token_statistics(features, weight, LABELS.to("meta"), fields=FIELDS)
    assert [value.shape for value in actual] == [LABELS.shape] * 6
    assert actual.argmax.dtype == torch.int64
    assert pydevsync.linear_divergence(features, weight, *teacher).is_meta
