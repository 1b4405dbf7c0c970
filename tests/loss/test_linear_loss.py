"""linear_cross_entropy: its values, its chunks, its memory and its errors."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import pydevsync
from pydevsync._backends import products
from pydevsync._loss import chunks
from pydevsync.testing import traffic
from support import strategies
from support.numerics import (
    assert_near,
    backward_both,
    exact,
    exact_loss,
    leaf,
    record_product_rows,
    relative_error,
)


def in_chunks_of(rows):
    return SimpleNamespace(batch_chunk_size=rows)


def compare(operands, target, *, chunk_rows=None, skip_ignored=None, **options):
    """Compare the loss and the gradients of the features, weight and bias with float64 torch."""
    features, weight, bias = operands
    references = [exact(tensor) for tensor in operands]
    loss = pydevsync.linear_cross_entropy(
        features,
        weight,
        target,
        linear_bias=bias,
        options=in_chunks_of(chunk_rows),
        skip_ignored=skip_ignored,
        **options,
    )
    expected = exact_loss(F.linear(*references), target, class_dim=-1, **options)
    backward_both(loss, expected)
    assert loss.device == weight.device
    assert_near(loss, expected)
    for tensor, reference in zip(operands, references, strict=True):
        if tensor.requires_grad:
            assert_near(tensor.grad, reference.grad, slack=4)
        else:
            assert tensor.grad is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@strategies.examples(14)
@given(
    case=strategies.loss_cases(
        strategies.sometimes_empty(st.sampled_from([(3, 7, 5), (3, 7, 131)])), class_dims=[2]
    ),
    chunk_rows=st.sampled_from([None, 4, 21]),
    skip_ignored=st.booleans(),
)
def test_random_options_on_three_devices(backend, devices, dtype, case, chunk_rows, skip_ignored):
    strategies.seed_torch(case.seed)
    *token_shape, classes = case.shape
    operands = [
        leaf(*token_shape, 6, device=devices[2], dtype=dtype, spread=1),
        leaf(classes, 6, device=backend.device, dtype=dtype, spread=1),
        leaf(classes, device=backend.device, dtype=dtype, spread=1),
    ]
    compare(
        operands,
        case.random_target().to(devices[3]),
        weight=case.random_weight(dtype),
        chunk_rows=chunk_rows,
        skip_ignored=skip_ignored,
        **case.options,
    )


@pytest.mark.parametrize(
    "requires_grad",
    [flags for flags in itertools.product([False, True], repeat=3) if any(flags)],
    ids=str,
)
def test_any_operand_may_be_frozen(requires_grad, monkeypatch):
    add_product = mock.Mock(wraps=products.add_product)
    monkeypatch.setattr(products, "add_product", add_product)
    features, weight, bias = [
        leaf(*shape, spread=1).requires_grad_(flag)
        for shape, flag in zip([(9, 4), (5, 4), (5,)], requires_grad, strict=True)
    ]
    compare([features, weight, bias], torch.randint(5, (9,)))
    with torch.no_grad():
        loss = pydevsync.linear_cross_entropy(features, weight, torch.randint(5, (9,)))
    assert not loss.requires_grad
    assert add_product.call_count == (1 if weight.requires_grad else 0)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"normalizer": torch.tensor(3)}])
def test_no_counted_token_gives_zero_gradients(skip, rows, options):
    operands = [leaf(rows, 4), leaf(5, 4), leaf(5)]
    compare(operands, torch.full((rows,), -100), skip_ignored=skip, **options)


@pytest.mark.slow
@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("width", [2, 16], ids=["chunks", "kept chunk"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_ignored_token_reaches_no_gradient(backend, skip, width, reduction, create_graph):
    operands = [
        leaf(*shape, device=backend.device, spread=1) for shape in [(6, width), (5, width), (5,)]
    ]
    references = [exact(tensor) for tensor in operands]
    target = torch.tensor([0, -100, 2, -100, 4, 1])
    x, w, b = operands
    x.data[1] = torch.nan
    x.data[3] = torch.inf

    loss = pydevsync.linear_cross_entropy(
        x, w, target, linear_bias=b, reduction=reduction, skip_ignored=skip
    )
    gradients = torch.autograd.grad(loss.sum(), operands, create_graph=create_graph)

    F.cross_entropy(F.linear(*references), target, reduction=reduction).sum().backward()
    for gradient, reference in zip(gradients, references, strict=True):
        assert_near(gradient, reference.grad, slack=4)


@pytest.mark.parametrize(
    ("labels_on", "skip_ignored", "rows"),
    [("cpu", None, 2), ("cpu", False, 5), ("accelerator", None, 5), ("accelerator", True, 2)],
)
def test_when_an_accelerator_skips_tokens(devices, monkeypatch, labels_on, skip_ignored, rows):
    rows_in_products = record_product_rows(monkeypatch)
    operands = [leaf(*shape, device=devices[0], spread=1) for shape in [(5, 4), (7, 4), (7,)]]
    target = torch.tensor([-100, 3, -100, -100, 6])
    if labels_on == "accelerator":
        target = target.to(devices[0])
    compare(operands, target, skip_ignored=skip_ignored)
    assert rows_in_products == [rows]


@pytest.mark.parametrize(("tokens", "width", "classes"), [(0, 4, 5), (3, 0, 5), (0, 4, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_dimensions(backend, tokens, width, classes, reduction):
    shapes = (tokens, width), (classes, width), (classes,)
    operands = [leaf(*shape, device=backend.device) for shape in shapes]
    x, w, b = operands
    references = [exact(tensor) for tensor in operands]
    target = torch.arange(tokens)

    loss = pydevsync.linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction)
    expected = F.cross_entropy(F.linear(*references), target, reduction=reduction)
    backward_both(loss, expected)

    assert_near(loss, expected)
    for tensor, reference in zip(operands, references, strict=True):
        assert_near(tensor.grad, reference.grad)


@pytest.mark.parametrize("tokens", [20, 100], ids=["kept chunk", "chunks"])
def test_an_odd_vocabulary_gets_aligned_products(devices, tokens):
    assert products.class_ranges(131, torch.bfloat16, devices[0]) == [
        slice(0, 128),
        slice(128, 131),
    ]
    shapes = (tokens, 16), (131, 16), (131,)
    operands = [
        leaf(*shape, device=devices[0], dtype=torch.bfloat16, spread=0.5) for shape in shapes
    ]
    references = [exact(tensor) for tensor in operands]
    target = torch.randint(120, 131, (tokens,))

    x, w, b = operands
    pydevsync.linear_cross_entropy(x, w, target, linear_bias=b).backward()

    F.cross_entropy(F.linear(*references), target).backward()
    for tensor, reference in zip(operands, references, strict=True):
        assert relative_error(tensor.grad, reference.grad) < 0.01


@pytest.mark.virtual
def test_few_tokens_need_no_float32_sum_for_the_weight(emulated, devices):
    x, w = (leaf(rows, 256, device=devices[1], dtype=torch.bfloat16) for rows in (16, 512))
    torch.accelerator.reset_peak_memory_stats(1)
    before = torch.accelerator.memory_allocated(1)
    pydevsync.linear_cross_entropy(x, w, torch.arange(16)).backward()
    assert torch.accelerator.max_memory_allocated(1) - before < 1.5 * w.nbytes


def test_an_accelerator_takes_long_chunks(devices, monkeypatch):
    monkeypatch.setattr(chunks, "_WORKSPACE_BYTES", 1)
    rows_in_products = record_product_rows(monkeypatch)
    for device in ("cpu", devices[0]):
        x, w = torch.ones(4100, 2, device=device), torch.ones(3, 2, device=device)
        pydevsync.linear_cross_entropy(x, w, torch.zeros(4100, dtype=torch.long))
    assert rows_in_products == [1024, 1024, 1024, 1024, 4, 4096, 4]


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((7, 5), torch.bfloat16, False),
        ((7, 5), torch.float16, True),
        ((8, 0), torch.bfloat16, True),
    ],
)
def test_which_gpus_add_a_product_into_float32(monkeypatch, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert products._adds_into_float32(dtype, torch.device("cuda:0")) == expected


def test_one_token_and_a_weight_with_more_dimensions():
    compare([leaf(4, spread=1), leaf(5, 4, spread=1), leaf(5)], torch.tensor(3))
    x, w, target = leaf(3, 4), leaf(5, 2, 4), torch.randint(5, (3, 2))
    expected = F.cross_entropy(torch.einsum("nh,cdh->ncd", exact(x), exact(w)), target)
    assert_near(pydevsync.linear_cross_entropy(x, w, target), expected)


@pytest.mark.parametrize("where", ["cpu", "accelerator"])
def test_the_weights_gradient_is_no_worse_in_256_chunks(devices, where):
    device = devices[0] if where == "accelerator" else "cpu"
    x, w = (
        leaf(*shape, dtype=torch.bfloat16, device=device, spread=0.5)
        for shape in [(2048, 16), (32, 16)]
    )
    target = torch.randint(30, (2048,))
    exact_x, exact_w = exact(x), exact(w)
    F.cross_entropy(F.linear(exact_x, exact_w), target).backward()
    error_by_rows = {}
    for rows in (2048, 8):
        loss = pydevsync.linear_cross_entropy(x, w, target, options=in_chunks_of(rows))
        grad_x, grad_w = torch.autograd.grad(loss, (x, w))
        error_by_rows[rows] = relative_error(grad_w, exact_w.grad)
        assert relative_error(grad_x, exact_x.grad) < 0.01
        assert relative_error(grad_w[30:], exact_w.grad[30:]) < 0.01  # these are no label
    assert error_by_rows[8] < 1.1 * error_by_rows[2048] < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_gradient_scale(devices, dtype):
    """Without the scale, the float16 gradient of a class that is no label would be zero."""
    operands = [
        leaf(*shape, device=devices[0], spread=0.3) for shape in [(64, 8), (3000, 8), (3000,)]
    ]
    target, references = torch.randint(9, (64,)), [exact(tensor) for tensor in operands]
    x, w, b = operands
    with torch.autocast(devices[0].type, dtype):
        loss = pydevsync.linear_cross_entropy(x, w, target, linear_bias=b, normalizer=2**16)
    (loss * 2**16).backward()
    F.cross_entropy(F.linear(*references), target, reduction="sum").backward()
    assert loss.dtype == torch.float32
    for tensor, reference in zip(operands, references, strict=True):
        assert relative_error(tensor.grad[9:], reference.grad[9:]) < 0.01


def tied(w, loss_of):
    """Return the loss of a model whose embedding is also its head."""
    ids = torch.tensor([1, 4, 4, 0])
    return loss_of(w[ids].tanh(), w, ids.flip(0))


def scaled_tied_loss(w):
    return tied(w, pydevsync.linear_cross_entropy) * 0.37


def gradients_of_two_passes(w):
    loss = scaled_tied_loss(w)
    return [*torch.autograd.grad(loss, w, retain_graph=True), *torch.autograd.grad(loss, w)]


def gradients_under_a_checkpoint(w):
    return torch.autograd.grad(checkpoint(scaled_tied_loss, w, use_reentrant=False), w)


def gradients_when_compiled(w):
    compiled = torch.compile(scaled_tied_loss, fullgraph=True, backend="aot_eager")
    return torch.autograd.grad(compiled(w), w)


def gradients_by_torch_func(w):
    return [torch.func.grad(scaled_tied_loss)(w)]


@pytest.mark.parametrize(
    "gradients_of",
    [
        gradients_of_two_passes,
        pytest.param(gradients_under_a_checkpoint, marks=pytest.mark.slow),
        pytest.param(gradients_when_compiled, marks=pytest.mark.slow),
        pytest.param(gradients_by_torch_func, marks=pytest.mark.slow),
    ],
)
def test_tied_weights_under_torchs_tools(gradients_of):
    w = leaf(5, 3, spread=1)
    reference = exact(w)
    (tied(reference, lambda x, w, y: F.cross_entropy(x @ w.t(), y)) * 0.37).backward()
    for gradient in gradients_of(w):
        assert_near(gradient, reference.grad)


def test_second_derivatives():
    w = leaf(5, 3, dtype=torch.float64, spread=1)
    first = torch.autograd.grad(tied(w, pydevsync.linear_cross_entropy), w, create_graph=True)
    torch.testing.assert_close(
        first, torch.autograd.grad(tied(w, pydevsync.linear_cross_entropy), w)
    )
    assert torch.autograd.gradgradcheck(lambda w: tied(w, pydevsync.linear_cross_entropy), [w])


@pytest.mark.virtual
def test_the_weight_stays_and_the_logits_never_exist(emulated, devices):
    x, w = leaf(512, 4, device=devices[0]), leaf(500, 4, device=devices[1])
    target = torch.randint(500, (512,)).to(devices[2])
    pydevsync.linear_cross_entropy(x[:1], w, target[:1]).backward()
    torch.accelerator.reset_peak_memory_stats(1)
    before = torch.accelerator.memory_allocated(1)
    with traffic() as moved:
        pydevsync.linear_cross_entropy(x, w, target, options=in_chunks_of(32)).backward()
    assert (moved.bytes, moved.host_waits) == (2 * x.nbytes + target.nbytes, 0)
    assert torch.accelerator.max_memory_allocated(1) - before < 512 * 500 * 4 / 6


class Sharded(torch.Tensor):
    pass


def test_bad_input():
    x, w, target = torch.ones(2, 4), torch.ones(5, 4), torch.tensor([0, 5])
    freed = w.clone()
    freed.untyped_storage().resize_(0)
    for arguments, keywords, error, words in [
        ((x, w, target), {}, IndexError, r"target\[1\] is 5"),
        ((x, w.t(), target), {}, ValueError, r"\(classes, features\)"),
        ((x, torch.empty(0), target), {}, ValueError, "gathered first"),
        ((x, w.as_subclass(Sharded), target), {}, TypeError, "a Sharded"),
        ((x, w.to(torch.int8), target), {}, TypeError, "quantized"),
        ((x, w.to("meta"), target), {}, pydevsync.DeviceMismatch, "linear_weight is on the meta"),
        ((x, freed, target * 0), {}, RuntimeError, "no memory behind it"),
        ((x, w.half(), target), {}, TypeError, "one dtype"),
        ((x, w, target[:1]), {}, ValueError, "labels of shape"),
        ((x, w, target), {"linear_bias": x[0]}, ValueError, "linear_bias"),
        ((x, w, target), {"options": 8}, ValueError, "batch_chunk_size"),
    ]:
        with pytest.raises(error, match=words):
            pydevsync.linear_cross_entropy(*arguments, **keywords)
