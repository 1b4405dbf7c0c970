"""linear_cross_entropy."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import assert_near, backward_both, exact, exact_loss, leaf, random_options
from torch.utils.checkpoint import checkpoint

import pydevsync
from pydevsync._loss import chunks as head
from pydevsync.testing._controls import traffic


def chunks(rows):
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
        "options": chunks(rng.choice([4, 21, None])),
        "skip_ignored": rng.choice([True, False]),
    }
    compare(learned, target.to(devices[3]), fused=fused, **options)


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_operand_may_be_frozen(wanted, monkeypatch):
    products = []
    monkeypatch.setattr(
        head, "add_product", lambda *a, f=head.add_product, **k: products.append(f(*a, **k))
    )
    learned = [
        leaf(*s, spread=1).requires_grad_(w)
        for s, w in zip([(9, 4), (5, 4), (5,)], wanted, strict=True)
    ]
    compare(learned, torch.randint(5, (9,)))
    with torch.no_grad():
        assert not pydevsync.linear_cross_entropy(
            *learned[:2], torch.randint(5, (9,))
        ).requires_grad
    assert len(products) == wanted[1]


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("rows", [0, 6])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"normalizer": torch.tensor(3)}])
def test_no_counted_token_gives_zero_gradients(skip, rows, options):
    learned = [leaf(rows, 4), leaf(5, 4), leaf(5)]
    compare(learned, torch.full((rows,), -100), fused={"skip_ignored": skip}, **options)


def test_a_skipped_token_is_not_read():
    x, w = leaf(3, 4), leaf(5, 4)
    x.data[1] = torch.nan
    pydevsync.linear_cross_entropy(x, w, torch.tensor([0, -100, 2])).backward()
    assert w.grad.isfinite().all() and not x.grad[1].any()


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
        loss = pydevsync.linear_cross_entropy(x, w, target, options=chunks(rows))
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
        pydevsync.linear_cross_entropy(x, w, target, options=chunks(32)).backward()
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
