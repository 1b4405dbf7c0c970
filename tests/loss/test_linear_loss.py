"""linear_cross_entropy."""

import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pydevsync
from pydevsync._backends import products
from pydevsync._loss import chunks
from pydevsync.testing import traffic
from support.numerics import (
    assert_near,
    backward_both,
    exact,
    exact_loss,
    leaf,
    random_options,
    record_product_rows,
)


def in_chunks_of(rows):
    return SimpleNamespace(batch_chunk_size=rows)


def error_of(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def compare(learned, target, slack=4, fused=(), **options):
    x, w, b = learned
    references = [exact(tensor) for tensor in learned]
    loss = pydevsync.linear_cross_entropy(x, w, target, linear_bias=b, **dict(fused), **options)
    expected = exact_loss(F.linear(*references), target, class_dim=-1, **options)
    backward_both(loss, expected)
    assert loss.device == w.device
    assert_near(loss, expected)
    for tensor, reference in zip(learned, references, strict=True):
        if tensor.requires_grad:
            assert_near(tensor.grad, reference.grad, slack=slack)
        else:
            assert tensor.grad is None


@pytest.mark.parametrize("seed", range(24))
def test_random_options_on_three_devices(backend, devices, seed):
    rng = random.Random(seed)
    classes, dtype = rng.choice([5, 131]), rng.choice([torch.float32, torch.float64])
    target, options = random_options(rng, (3, 7, classes), 2)
    if "weight" in options:
        options["weight"] = options["weight"].to(dtype)
    places = {(3, 7, 6): devices[2], (classes, 6): backend.device, (classes,): backend.device}
    learned = [leaf(*shape, device=place, dtype=dtype, spread=1) for shape, place in places.items()]
    fused = {
        "options": in_chunks_of(rng.choice([4, 21, None])),
        "skip_ignored": rng.choice([True, False]),
    }
    compare(learned, target.to(devices[3]), fused=fused, **options)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_operand_may_be_frozen(wanted, monkeypatch):
    add_product = mock.Mock(wraps=products.add_product)
    monkeypatch.setattr(products, "add_product", add_product)
    learned = [
        leaf(*s, spread=1).requires_grad_(w)
        for s, w in zip([(9, 4), (5, 4), (5,)], wanted, strict=True)
    ]
    compare(learned, torch.randint(5, (9,)))
    with torch.no_grad():
        assert not pydevsync.linear_cross_entropy(
            *learned[:2], torch.randint(5, (9,))
        ).requires_grad
    assert add_product.call_count == wanted[1]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"normalizer": torch.tensor(3)}])
def test_no_counted_token_gives_zero_gradients(skip, rows, options):
    learned = [leaf(rows, 4), leaf(5, 4), leaf(5)]
    compare(learned, torch.full((rows,), -100), fused={"skip_ignored": skip}, **options)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("width", [2, 16], ids=["chunks", "kept chunk"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_an_ignored_token_reaches_no_gradient(backend, skip, width, reduction, create_graph):
    learned = [leaf(*s, device=backend.device, spread=1) for s in [(6, width), (5, width), (5,)]]
    references = [exact(tensor) for tensor in learned]
    target = torch.tensor([0, -100, 2, -100, 4, 1])
    x, w, b = learned
    x.data[1], x.data[3] = torch.nan, torch.inf

    loss = pydevsync.linear_cross_entropy(
        x, w, target, linear_bias=b, reduction=reduction, skip_ignored=skip
    )
    gradients = torch.autograd.grad(loss.sum(), learned, create_graph=create_graph)

    F.cross_entropy(F.linear(*references), target, reduction=reduction).sum().backward()
    for gradient, reference in zip(gradients, references, strict=True):
        assert_near(gradient, reference.grad, slack=4)


@pytest.mark.parametrize(
    ("labels_on", "skip_ignored", "rows"),
    [("cpu", None, 2), ("cpu", False, 5), ("accelerator", None, 5), ("accelerator", True, 2)],
)
def test_when_an_accelerator_skips_tokens(devices, monkeypatch, labels_on, skip_ignored, rows):
    rows_in_products = record_product_rows(monkeypatch)
    learned = [leaf(*shape, device=devices[0], spread=1) for shape in [(5, 4), (7, 4), (7,)]]
    target = torch.tensor([-100, 3, -100, -100, 6])
    given = target if labels_on == "cpu" else target.to(devices[0])
    compare(learned, given, fused={"skip_ignored": skip_ignored})
    assert rows_in_products == [rows]


@pytest.mark.parametrize(("tokens", "width", "classes"), [(0, 4, 5), (3, 0, 5), (0, 4, 0)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_empty_dimensions(backend, tokens, width, classes, reduction):
    shapes = (tokens, width), (classes, width), (classes,)
    x, w, b = learned = [leaf(*shape, device=backend.device) for shape in shapes]
    references = [exact(tensor) for tensor in learned]
    target = torch.arange(tokens)

    loss = pydevsync.linear_cross_entropy(x, w, target, linear_bias=b, reduction=reduction)
    expected = F.cross_entropy(F.linear(*references), target, reduction=reduction)
    backward_both(loss, expected)

    assert_near(loss, expected)
    for tensor, reference in zip(learned, references, strict=True):
        assert_near(tensor.grad, reference.grad)


@pytest.mark.parametrize("tokens", [20, 100], ids=["kept chunk", "chunks"])
def test_an_odd_vocabulary_gets_aligned_products(devices, tokens):
    assert products.class_ranges(131, torch.bfloat16, devices[0]) == [
        slice(0, 128),
        slice(128, 131),
    ]
    shapes = (tokens, 16), (131, 16), (131,)
    learned = [leaf(*s, device=devices[0], dtype=torch.bfloat16, spread=0.5) for s in shapes]
    references = [exact(tensor) for tensor in learned]
    target = torch.randint(120, 131, (tokens,))

    pydevsync.linear_cross_entropy(*learned[:2], target, linear_bias=learned[2]).backward()

    F.cross_entropy(F.linear(*references), target).backward()
    for tensor, reference in zip(learned, references, strict=True):
        assert error_of(tensor.grad, reference.grad) < 0.01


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
    place = devices[0] if where == "accelerator" else "cpu"
    x, w = (
        leaf(*s, dtype=torch.bfloat16, device=place, spread=0.5) for s in [(2048, 16), (32, 16)]
    )
    target, references = torch.randint(30, (2048,)), (exact(x), exact(w))
    F.cross_entropy(F.linear(*references), target).backward()
    errors = []
    for rows in (2048, 8):
        loss = pydevsync.linear_cross_entropy(x, w, target, options=in_chunks_of(rows))
        d_x, d_w = torch.autograd.grad(loss, (x, w))
        errors.append(error_of(d_w, references[1].grad))
        assert error_of(d_x, references[0].grad) < 0.01
        assert error_of(d_w[30:], references[1].grad[30:]) < 0.01
    assert errors[1] < 1.1 * errors[0] < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_gradient_scale(devices, dtype):
    """Without the scale, the float16 gradient of a class that is no label would be zero."""
    learned = [leaf(*s, device=devices[0], spread=0.3) for s in [(64, 8), (3000, 8), (3000,)]]
    target, references = torch.randint(9, (64,)), [exact(tensor) for tensor in learned]
    with torch.autocast(devices[0].type, dtype):
        loss = pydevsync.linear_cross_entropy(
            *learned[:2], target, linear_bias=learned[2], normalizer=2**16
        )
    (loss * 2**16).backward()
    F.cross_entropy(F.linear(*references), target, reduction="sum").backward()
    assert loss.dtype == torch.float32
    for tensor, reference in zip(learned, references, strict=True):
        assert error_of(tensor.grad[9:], reference.grad[9:]) < 0.01


def tied(w, loss_of):
    ids = torch.tensor([1, 4, 4, 0])
    return loss_of(w[ids].tanh(), w, ids.flip(0))


@pytest.mark.parametrize("how", ["twice", "checkpoint", "compile", "func"])
def test_tied_weights_under_torchs_tools(how):
    w = leaf(5, 3, spread=1)
    reference = exact(w)
    (tied(reference, lambda x, w, y: F.cross_entropy(x @ w.t(), y)) * 0.37).backward()

    def loss(w):
        return tied(w, pydevsync.linear_cross_entropy) * 0.37

    if how == "func":
        return assert_near(torch.func.grad(loss)(w), reference.grad)
    if how == "compile":
        result = torch.compile(loss, fullgraph=True, backend="aot_eager")(w)
    else:
        result = checkpoint(loss, w, use_reentrant=False) if how == "checkpoint" else loss(w)
    for _ in range(2 if how == "twice" else 1):
        assert_near(torch.autograd.grad(result, w, retain_graph=how == "twice")[0], reference.grad)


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
