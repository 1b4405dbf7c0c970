"""cross_entropy against float64 torch, on every back end."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pydevsync
from support import strategies
from support.numerics import (
    FLOATS,
    activation,
    assert_near,
    backward_both,
    exact,
    exact_confident_loss,
    exact_loss,
    leaf,
)


def check(logits, target, weight=None, *, inplace=False, **options):
    """Compare the loss and its gradient with float64 torch, and return both."""
    reference = exact(logits)
    logits = logits.detach().requires_grad_()
    input = activation(logits) if inplace else logits
    loss = pydevsync.cross_entropy(
        input, target.to(logits.device), weight, inplace=inplace, **options
    )
    expected = exact_loss(reference, target, weight, **options)
    assert loss.device == logits.device
    backward_both(loss, expected)
    assert_near(loss, expected, floor=1.0)
    assert_near(logits.grad, reference.grad, slack=2, floor=0.05)
    return loss, logits.grad


def summed(logits, target, **options):
    return pydevsync.cross_entropy(logits, target, reduction="sum", **options)


def as_a_head(logits, target):
    """The product with the identity is exact, so the weight's gradient is that of the logits."""
    identity = torch.eye(len(logits), device=logits.device)
    return pydevsync.linear_cross_entropy(identity, logits.t(), target, reduction="sum")


CONFIDENT_LOSSES = {
    "plain": summed,
    "strided": lambda logits, target: summed(logits.t().contiguous().t(), target),
    "forward": lambda logits, target: summed(logits * 1, target, inplace="forward"),
    "shards": lambda logits, target: pydevsync.sharded_cross_entropy(
        logits.chunk(3, 1), target, dim=1, reduction="sum"
    ),
    "head": as_a_head,
}


# Around a vector, the switch between layouts, a block, and a real vocabulary, which is odd.
@pytest.mark.slow
@pytest.mark.parametrize("classes", [1, 2, 15, 16, 17, 31, 32, 65, 1023, 1025, 4099, 50_257])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inplace", [False, "forward"])
def test_row_lengths(backend, classes, dtype, inplace):
    target = torch.tensor([0, -100, classes - 1, classes // 2, 0, classes - 1, 0, 0, classes // 3])
    logits = leaf(9, classes, device=backend.device, dtype=dtype)
    _, gradient = check(logits, target, inplace=inplace)
    assert not gradient[1].any()


@st.composite
def logits_shapes(draw):
    """Draw one to three dimensions of rows, and then the classes."""
    classes = draw(st.sampled_from([3, 10, 33, 70, 300, 1100]))
    lengths = st.sampled_from([2, 3, 9] if classes > 100 else [2, 3, 9, 20])
    row_dims = draw(st.sampled_from([1, 2, 3]))
    return *[draw(lengths) for _ in range(row_dims)], classes


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.float32, marks=pytest.mark.slow),
        pytest.param(torch.float64, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("inplace", [False, True, "forward"])
@strategies.examples(12)
@given(
    data=st.data(),
    case=strategies.loss_cases(strategies.sometimes_empty(logits_shapes())),
    counts_from_end=st.booleans(),
)
def test_random_options_shapes_and_strides(backend, dtype, inplace, data, case, counts_from_end):
    strategies.seed_torch(case.seed)
    ndim = len(case.shape)

    def random_operand():
        layout = data.draw(strategies.memory_layouts(ndim))
        return layout.random_tensor(case.shape, dtype, backend.device)

    logits = random_operand()
    if case.has_probabilities:
        target = random_operand().abs_().div_(case.classes)
    else:
        target = case.random_target()
    class_dim = case.class_dim - ndim if counts_from_end else case.class_dim
    weight = case.random_weight(dtype)
    check(logits, target, weight, class_dim=class_dim, inplace=inplace, **case.options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 40, 17, 19), (3000, 5), (1, 2100, 9), (2,) * 11])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_many_rows_and_dimensions(backend, shape, smoothing):
    target = torch.randint(shape[1], shape[:1] + shape[2:])
    target.view(-1)[::7] = -100
    logits = leaf(*shape, device=backend.device)
    _, gradient = check(logits, target, torch.rand(shape[1]), label_smoothing=smoothing)
    assert gradient.is_contiguous()


def test_expanded_logits(backend):
    check(leaf(1, 50, device=backend.device).expand(6, 50), torch.arange(6))


@pytest.mark.parametrize("target", [torch.tensor(2), torch.tensor([2]), torch.rand(5)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_row(backend, target, reduction):
    logits = leaf(5, device=backend.device)
    loss = pydevsync.cross_entropy(logits, target, reduction=reduction)
    exact_target = target.double() if target.is_floating_point() else target
    assert_near(loss, F.cross_entropy(exact(logits), exact_target, reduction=reduction))


def test_uint8_labels_are_classes(backend):
    check(leaf(2, 200, device=backend.device), torch.tensor([156, 3], dtype=torch.uint8))
    check(leaf(1, 200, 3, device=backend.device), torch.tensor([[1, 156, 3]]).byte(), shift=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((0, 5), torch.zeros(0, dtype=torch.long)),
        ((2, 5, 0), torch.zeros(2, 0, dtype=torch.long)),
        ((0, 5), torch.zeros(0, 5)),
        ((3, 0), torch.full((3,), -100)),
        ((3, 0), torch.zeros(3, 0)),
        ((3, 5), torch.full((3,), -100)),
    ],
)
def test_nothing_to_count(backend, shape, target, reduction):
    logits = leaf(*shape, device=backend.device)
    loss = pydevsync.cross_entropy(logits, target, reduction=reduction)
    loss.sum().backward()
    assert_near(loss, F.cross_entropy(logits.detach().cpu(), target, reduction=reduction))
    assert logits.grad.shape == shape and not logits.grad.any()


def test_a_normalizer_makes_an_ignored_batch_zero(backend):
    logits = leaf(3, 5, device=backend.device)
    assert pydevsync.cross_entropy(logits, torch.full((3,), -100), normalizer=1) == 0


def test_labels_of_weight_zero(backend):
    weight = torch.tensor([0.0, 1.0, 1.0])
    loss, gradient = check(leaf(2, 3, device=backend.device), torch.tensor([0, 0]), weight)
    assert loss.isnan() and gradient.isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("classes", [6, 70, 5000])
@pytest.mark.parametrize("target_kind", ["labels", "smoothing", "soft"])
def test_infinities_and_nan_match_torch(backend, classes, target_kind):
    logits = torch.randn(9, classes)
    logits[0, 1] = -math.inf
    logits[1, 0] = -math.inf
    logits[2] = -math.inf
    logits[3, 2] = math.inf
    logits[4, 5] = math.nan
    logits[5, 0] = math.nan
    target = torch.zeros(9, dtype=torch.long)
    target = F.one_hot(target, classes).float() if target_kind == "soft" else target
    smoothing = 0.1 if target_kind == "smoothing" else 0.0
    check(logits.to(backend.device), target, reduction="none", label_smoothing=smoothing)
    options = {"reduction": "sum", "label_smoothing": smoothing, "inplace": "forward"}
    check(logits.to(backend.device), target, **options)


@pytest.mark.parametrize("classes", [6, 70])
def test_an_ignored_row_may_hold_anything(backend, classes):
    logits = leaf(9, classes, device=backend.device)
    logits.data[1] = math.nan
    logits.data[2] = -math.inf
    target = torch.tensor([0, -100, -100, 1, 1, 1, 1, 1, 1])
    losses = pydevsync.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)
    losses.backward(torch.ones(9).masked_fill(target < 0, math.nan).to(backend.device))
    assert losses.isfinite().all() and logits.grad.isfinite().all()
    assert not losses[1:3].any() and not logits.grad[1:3].any()


@pytest.mark.slow
@pytest.mark.parametrize("value", [1e8, -1e9, torch.finfo(torch.float32).min, 3e38])
@pytest.mark.parametrize("classes", [7, 5000])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"logit_scale": 0.3}])
def test_a_constant_row_gives_log_classes(backend, value, classes, options):
    logits = torch.full((8, classes), value, device=backend.device)
    loss, _ = check(logits, torch.arange(8) % classes, **options)
    assert loss.item() == pytest.approx(math.log(classes), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("value", [1e8, torch.finfo(torch.float32).min, 3e38])
def test_a_constant_row_has_its_gradient_under_a_transform(backend, value):
    target = torch.arange(8) % 7
    logits = torch.full((8, 7), value, device=backend.device)
    loss_of = functools.partial(pydevsync.cross_entropy, target=target, reduction="sum")
    gradient = torch.func.grad(loss_of)(logits)
    assert_near(gradient, 1 / 7 - F.one_hot(target).double())


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_whole_tiles_are_masked(backend, mask):
    logits = torch.full((1, 100_000), mask)
    logits[0, 50_000] = 2.0
    loss, gradient = check(logits.to(backend.device), torch.tensor([50_000]))
    assert loss == 0 and not gradient.any()


def test_a_wide_gap_stays_finite_with_smoothing(backend):
    logits = torch.zeros(2, 3000).index_fill(1, torch.tensor([2500]), 200.0)
    check(logits.to(backend.device), torch.tensor([1, 2500]), label_smoothing=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [2, 100])
def test_the_labels_gradient_near_certainty(backend, dtype, classes):
    logits = torch.zeros(8, classes)
    logits[:, 1] = math.log(999 * (classes - 1))
    _, gradient = check(logits.to(backend.device, dtype), torch.ones(8).long(), reduction="sum")
    assert (gradient[:, 1] < -3e-4).all()


@pytest.mark.slow
@pytest.mark.parametrize("margin", [10.0, 17.0, 25.0, 40.0])
@pytest.mark.parametrize("classes", [3, 70, 5000])
@pytest.mark.parametrize("loss_of", CONFIDENT_LOSSES.values(), ids=CONFIDENT_LOSSES)
def test_a_confident_label_keeps_its_relative_accuracy(backend, loss_of, classes, margin):
    target = torch.tensor([0, classes // 2, classes - 1])
    values = torch.randn(3, classes)
    values[range(3), target] = values.amax(1) + margin
    logits = values.to(backend.device).requires_grad_()

    loss = loss_of(logits, target)
    loss.backward()

    expected_loss, expected_gradient = exact_confident_loss(values, target)
    torch.testing.assert_close(loss.cpu().double(), expected_loss, rtol=2e-5, atol=0)
    torch.testing.assert_close(logits.grad.cpu().double(), expected_gradient, rtol=2e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("rise", [-200.0, 30.0, 95.0, 1e4])
@pytest.mark.parametrize("inplace", [False, "forward"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_whose_level_changes_on_the_way(backend, rise, inplace, dtype):
    steps = torch.randn(3, 9000)
    steps[0, 4000:] += rise
    steps[1, -1] += rise
    steps[2] += torch.linspace(0, rise, 9000)
    check(steps.to(backend.device, dtype), torch.tensor([5, 8999, 4000]), inplace=inplace)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_larger_than_the_caches(backend, dtype):
    """The CPU kernels write one of this size past the caches, in whole lines."""
    if backend.device.type != "cpu" or backend.name == "reference":
        pytest.skip("only the CPU kernels have stores of this kind")
    rows = 520 // dtype.itemsize
    target = torch.randint(50_257, (rows,))
    target[::9] = -100
    check(leaf(rows, 50_257, dtype=dtype), target)


@pytest.mark.slow
def test_float16_sums_do_not_overflow(backend):
    check(torch.zeros(1, 66_000).half().to(backend.device), torch.tensor([5]))
    check(torch.zeros(70_000, 3).half().to(backend.device), torch.zeros(70_000).long())


def test_a_grad_output_of_any_layout(backend):
    logits, target = leaf(4, 40, 3, device=backend.device), torch.randint(40, (4, 3))
    transposed = torch.rand(3, 4).index_fill(1, torch.tensor([0]), 0).t()
    for grad_output in (torch.tensor(0.37).expand(4, 3), transposed):
        reference = exact(logits)
        losses = pydevsync.cross_entropy(logits, target, reduction="none")
        (gradient,) = torch.autograd.grad(losses, logits, grad_output.to(backend.device))
        F.cross_entropy(reference, target, reduction="none").backward(grad_output.double())
        assert_near(gradient, reference.grad)


def test_a_negated_view_is_read_with_its_sign(backend):
    negated = torch.randn(4, 40, dtype=torch.complex64).to(backend.device).conj().imag
    assert negated.is_neg()
    check(negated, torch.arange(4))


@pytest.mark.parametrize("target_dtype", [torch.float32, torch.float64, torch.float16])
def test_soft_targets_promote(backend, target_dtype):
    logits, target = leaf(4, 50, device=backend.device, dtype=torch.bfloat16), torch.rand(4, 50)
    loss, _ = check(logits, target.to(target_dtype))
    assert loss.dtype == F.cross_entropy(logits.cpu(), target.to(target_dtype)).dtype


@pytest.mark.parametrize("dtype", FLOATS)
def test_autocast_and_output_dtype(backend, dtype):
    logits, target = leaf(4, 50, device=backend.device, dtype=dtype), torch.arange(4)
    with torch.autocast(backend.device.type, torch.bfloat16):
        loss, gradient = check(logits, target, torch.rand(50))
    assert loss.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert gradient.dtype == pydevsync.cross_entropy(logits, target).dtype == dtype
    in_float32 = pydevsync.cross_entropy(logits, target, output_dtype=torch.float32)
    assert in_float32.dtype == torch.float32
    assert_near(in_float32, exact_loss(exact(logits), target))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(300, 3000), (2, 70_001), (4, 19, 90, 90), (90_000, 4)])
def test_the_same_bits_for_any_thread_count(backend, shape):
    if backend.device.type != "cpu":
        shape = (min(shape[0], 2100), *shape[1:]) if len(shape) == 2 else (1, 19, 40, 40)
    logits = leaf(*shape, device=backend.device)
    target = torch.randint(shape[1], shape[:1] + shape[2:])
    results = []
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            loss = pydevsync.cross_entropy(logits, target, label_smoothing=0.1)
            results.append((loss, *torch.autograd.grad(loss, logits)))
    finally:
        torch.set_num_threads(threads)
    (first_loss, first_gradient), *others = results
    for loss, gradient in others:
        assert torch.equal(loss, first_loss)
        assert torch.equal(gradient, first_gradient)


def test_the_module_passes_every_option(backend):
    options = {
        "ignore_index": 3,
        "label_smoothing": 0.1,
        "class_dim": -1,
        "shift": True,
        "logit_scale": 0.5,
        "softcap": 3.0,
        "z_loss": 0.1,
        "normalizer": 4,
    }
    logits = leaf(2, 6, 9, device=backend.device)
    target = torch.randint(9, (2, 6))
    weight = torch.rand(9)
    module = pydevsync.CrossEntropyLoss(
        weight, **options, inplace=True, output_dtype=torch.float16, output_device="cpu"
    )
    loss = module(logits, target)
    assert (loss.dtype, loss.device.type) == (torch.float16, "cpu")
    assert_near(loss, exact_loss(exact(logits), target, weight, **options))
    assert list(module.state_dict()) == ["weight"]


def test_deprecated_flags_choose_the_reduction():
    logits, target = leaf(3, 5), torch.arange(3)
    with pytest.warns(UserWarning, match="reduction='sum'"):
        loss = pydevsync.cross_entropy(logits, target, None, False)  # size_average
    assert_near(loss, F.cross_entropy(exact(logits), target, reduction="sum"))


@pytest.mark.huge
@pytest.mark.parametrize(
    "backend", ["avx2", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_more_than_two_billion_elements(backend):
    logits = torch.zeros(44_000, 50_257, dtype=torch.bfloat16, device=backend.device)
    logits[-1] = torch.randn(50_257)
    target, last = torch.full((44_000,), 50_256), exact(logits[-1:])
    losses = pydevsync.cross_entropy(logits.requires_grad_(), target, reduction="none")
    expected = F.cross_entropy(last, target[-1:], reduction="none")
    losses.sum().backward()
    expected.backward()
    assert_near(losses[-1:], expected)
    assert_near(logits.grad[-1:], last.grad)
