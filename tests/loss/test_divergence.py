"""The values of divergence and linear_divergence, on every back end."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pydevsync
from pydevsync._loss import chunks
from support import strategies
from support.numerics import (
    FLOATS,
    assert_near,
    backward_both,
    exact,
    leaf,
    record_product_rows,
    relative_error,
    strided,
)
from support.post_training import BETAS, exact_divergence, exact_linear


def compare(logits, teacher, **options):
    """Compare the divergence and its gradient with the definition, and return the divergence."""
    reference = exact(logits)
    loss = pydevsync.divergence(logits, teacher, **options)
    expected = exact_divergence(reference, teacher, **options)
    assert_near(loss, expected, floor=0.5)
    backward_both(loss, expected)
    assert_near(logits.grad, reference.grad, slack=2, floor=0.02)
    return loss


def compare_heads(student, teacher, *, limit, **options):
    """Do the same for two heads, each a list of features, a weight, and perhaps a bias.

    ``limit`` is the relative error that is allowed.
    """
    references = [exact(operand) for operand in student]
    loss = pydevsync.linear_divergence(
        *student[:2],
        *teacher[:2],
        linear_bias=student[2] if len(student) > 2 else None,
        teacher_bias=teacher[2] if len(teacher) > 2 else None,
        **options,
    )
    expected = exact_divergence(F.linear(*references), exact_linear(*teacher), **options)
    assert relative_error(loss, expected) < limit
    # As under a GradScaler, without which a float16 gradient would vanish.
    backward_both(1024 * loss, 1024 * expected)
    for operand, reference in zip(student, references, strict=True):
        assert relative_error(operand.grad, reference.grad) < limit
    assert all(operand.grad is None for operand in teacher)


def random_mask(shape, dtype):
    """Return a mask that keeps most tokens and always the last, or None if there is no dtype."""
    if dtype is None:
        return None
    mask = torch.rand(shape) < 0.7
    mask.view(-1)[-1:] = True
    return mask.to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [1, 17, 9001])
def test_the_loss_and_the_gradient(backend, classes, dtype, beta):
    logits, teacher = (leaf(3, classes, device=backend.device, dtype=dtype) for _ in range(2))
    loss = compare(logits, teacher, beta=beta)
    assert loss.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert teacher.grad is None


@pytest.mark.parametrize("student_dtype", FLOATS, ids=str)
@strategies.examples(7)
@given(
    shape=strategies.token_shapes,
    classes=strategies.token_classes,
    teacher_dtype=strategies.floating_dtypes,
    layouts=st.tuples(strategies.named_layouts, strategies.named_layouts),
    mask_dtype=strategies.mask_dtypes,
    options=strategies.divergence_options,
    seed=strategies.seeds,
)
def test_random_shapes_layouts_dtypes_and_options(
    backend, student_dtype, teacher_dtype, shape, classes, layouts, mask_dtype, options, seed
):
    strategies.seed_torch(seed)
    logits, teacher = (
        strided(leaf(*shape, classes, device=backend.device, dtype=dtype).detach(), layout)
        for dtype, layout in zip([student_dtype, teacher_dtype], layouts, strict=True)
    )
    compare(logits.requires_grad_(), teacher, mask=random_mask(shape, mask_dtype), **options)


@pytest.mark.parametrize("beta", BETAS)
def test_each_row_gets_its_own_grad_output(backend, beta):
    logits, teacher = (leaf(3, 4, 70, device=backend.device) for _ in range(2))
    reference = exact(logits)
    grad_output = torch.randn(4, 6)[:, ::2]
    grad_output[0, 0] = 0
    losses = pydevsync.divergence(logits, teacher, beta=beta, reduction="none")
    losses.t().backward(grad_output.to(backend.device))
    exact_divergence(reference, teacher, beta=beta, reduction="none").t().backward(grad_output)
    assert_near(logits.grad, reference.grad, slack=2)
    assert not logits.grad[0, 0].any()


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("classes", [50_257, 152_064])
def test_nothing_beyond_the_last_class_joins_the_normalizers(backend, classes, beta):
    values = -15 + 0.1 * torch.randn(2, 1, classes)
    values[0, :, 1234] = 3
    values[1, :, 1234] = -3
    logits, teacher = values.to(backend.device)
    compare(logits.requires_grad_(), teacher, beta=beta)


@pytest.mark.parametrize("beta", BETAS)
def test_a_student_that_equals_its_teacher_gets_exactly_nothing(backend, beta):
    logits = leaf(4, 3001, device=backend.device)
    loss = pydevsync.divergence(logits, logits, beta=beta, temperature=0.7)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@pytest.mark.parametrize("beta", BETAS)
def test_two_confident_rows_keep_their_digits(backend, beta):
    logits = torch.tensor([[0.0, 20.0, -1.0]], device=backend.device, requires_grad=True)
    teacher = torch.tensor([[0.0, 23.0, 1.0]], device=backend.device)
    reference = exact(logits)
    loss = pydevsync.divergence(logits, teacher, beta=beta)
    expected = exact_divergence(reference, teacher, beta=beta)
    backward_both(loss, expected)
    torch.testing.assert_close(loss.cpu().double(), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(logits.grad.cpu().double(), reference.grad, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("value", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("excluded", [slice(3, 4), slice(0, 2100)], ids=str)
def test_classes_that_both_exclude_count_as_absent(backend, excluded, value, beta):
    values = 3 * torch.randn(2, 3, 2200)
    values[..., excluded] = value
    logits, teacher = values.to(backend.device)
    assert compare(logits.requires_grad_(), teacher, beta=beta).isfinite()
    assert not logits.grad[:, excluded].any()


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("side", [0, 1], ids=["student", "teacher"])
@pytest.mark.parametrize("excluded", [slice(3, 4), slice(0, 2100)], ids=str)
def test_a_class_that_one_side_excludes_makes_one_kl_infinite(backend, excluded, side, beta):
    values = torch.randn(2, 3, 2200)
    values[side, :, excluded] = -math.inf
    logits, teacher = values.to(backend.device)
    # KL(q, p), at beta 0, is infinite if the student excludes a class, and KL(p, q) conversely.
    if beta == side:
        assert pydevsync.divergence(logits, teacher, beta=beta) == math.inf
    else:
        assert compare(logits.requires_grad_(), teacher, beta=beta).isfinite()


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("side", [0, 1], ids=["student", "teacher"])
def test_a_nan_spoils_only_a_row_that_counts(backend, side, beta):
    values = torch.randn(2, 3, 1500)
    values[side, :2, 1200] = math.nan
    logits, teacher = values.to(backend.device)
    mask = torch.tensor([True, False, True])
    losses = pydevsync.divergence(
        logits.requires_grad_(), teacher, beta=beta, mask=mask, reduction="none"
    )
    losses.sum().backward()
    assert losses.isnan().tolist() == [True, False, False]
    assert logits.grad.isnan().any(-1).tolist() == [True, False, False]
    assert not logits.grad[1].any()


@pytest.mark.parametrize("beta", [1e-3, 1e-60, 1 - 1e-12])
def test_the_mixture_falls_to_zero_towards_its_ends(backend, beta):
    logits, teacher = (leaf(3, 99, device=backend.device, spread=30) for _ in range(2))
    assert compare(logits, teacher, beta=beta) < 0.02


def test_with_every_token_masked_the_mean_is_nan_and_the_gradient_zero(backend):
    logits, teacher = (leaf(3, 9, device=backend.device) for _ in range(2))
    loss = pydevsync.divergence(logits, teacher, mask=torch.zeros(3, dtype=torch.bool))
    loss.backward()
    assert loss.isnan()
    assert not logits.grad.any()


@pytest.mark.parametrize("student_dtype", FLOATS, ids=str)
@strategies.examples(4)
@given(
    teacher_dtype=strategies.floating_dtypes,
    student_has_bias=st.booleans(),
    teacher_has_bias=st.booleans(),
    most_rows=st.sampled_from([8, 100]),
    mask_dtype=strategies.mask_dtypes,
    options=strategies.divergence_options,
    seed=strategies.seeds,
)
def test_two_heads_with_random_options(
    backend,
    student_dtype,
    teacher_dtype,
    student_has_bias,
    teacher_has_bias,
    most_rows,
    mask_dtype,
    options,
    seed,
):
    strategies.seed_torch(seed)

    def head(width, dtype, has_bias):
        shapes = [(3, 5, width), (131, width)]
        if has_bias:
            shapes.append((131,))
        return [leaf(*shape, device=backend.device, dtype=dtype, spread=0.7) for shape in shapes]

    student = head(8, student_dtype, student_has_bias)
    teacher = head(20, teacher_dtype, teacher_has_bias)
    mask = random_mask((3, 5), mask_dtype)
    limit = 6e-3 if student_dtype.itemsize == 2 else 2e-5
    with mock.patch.object(chunks, "_MOST_ROWS", most_rows):
        compare_heads(student, teacher, limit=limit, mask=mask, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_two_heads_without_tokens(reduction):
    features, weight = leaf(2, 0, 4), leaf(9, 4)
    teacher = leaf(2, 0, 6), leaf(9, 6)
    loss = pydevsync.linear_divergence(features, weight, *teacher, reduction=reduction)
    loss.sum().backward()
    no_logits = exact_linear(features, weight)
    assert_near(loss, exact_divergence(no_logits, no_logits, reduction=reduction))
    assert features.grad.shape == features.shape
    assert not weight.grad.any()


@pytest.mark.slow
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("spread", [3, 30])
def test_a_teacher_close_to_its_student_in_bfloat16(backend, spread, beta):
    """Logits that were rounded to bfloat16 would put these gradients off by tens of percent."""
    features = leaf(24, 64, device=backend.device, dtype=torch.bfloat16, spread=1)
    weight = leaf(500, 64, device=backend.device, dtype=torch.bfloat16, spread=spread / 8)
    noise = 0.02 * spread / 8 * torch.randn(500, 64).to(backend.device)
    teacher = [features.detach(), (weight.detach() + noise).bfloat16()]
    compare_heads([features, weight], teacher, limit=0.01, beta=beta)


def test_a_body_behind_strided_features_gets_its_gradient():
    body = leaf(5, 3, 8, spread=1)
    weight = leaf(11, 8, spread=1)
    teacher = leaf(3, 5, 6, spread=1), leaf(11, 6, spread=1)
    reference = exact(body)
    logits = F.linear(reference.transpose(0, 1), exact(weight))
    loss = pydevsync.linear_divergence(body.transpose(0, 1), weight, *teacher)
    backward_both(loss, exact_divergence(logits, exact_linear(*teacher)))
    assert_near(body.grad, reference.grad, slack=2)


@pytest.mark.slow
def test_the_error_of_a_gradient_does_not_grow_with_the_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_ROWS", 8)
    shapes = [(1024, 16), (200, 16)]
    student, teacher = (
        [leaf(*shape, dtype=torch.bfloat16, spread=0.5) for shape in shapes] for _ in range(2)
    )
    compare_heads(student, teacher, limit=4e-3, beta=0.5)


def test_a_reduced_loss_makes_each_chunk_once_and_leaves_out_masked_tokens(monkeypatch):
    rows = record_product_rows(monkeypatch)
    student, teacher = ([leaf(5, 4, spread=1), leaf(9, 4, spread=1)] for _ in range(2))
    compare_heads(student, teacher, limit=1e-5, mask=torch.tensor([0, 1, 0, 1, 1]))
    assert rows == [3]


@pytest.mark.slow
def test_unequal_vocabularies_are_refused_and_a_slice_serves():
    student = [leaf(3, 4, spread=1), leaf(151_936, 4, spread=1)]
    features, weight = leaf(3, 6, spread=1), leaf(152_064, 6, spread=1)
    with pytest.raises(ValueError, match="student has 151936 classes, but the teacher has 152064"):
        pydevsync.linear_divergence(*student, features, weight)
    with torch.profiler.profile(record_shapes=True) as profile:
        pydevsync.linear_divergence(*student, features, weight[:151_936])
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::copy_"]
    assert [151_936, 6] not in copied
    compare_heads(student, [features.detach(), weight.detach()[:151_936]], limit=1e-4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "beta is 1.5, but must be a number between"),
        ({"beta": -0.1}, ValueError, "beta is -0.1"),
        ({"beta": math.nan}, ValueError, "beta is nan"),
        ({"temperature": 0.0}, ValueError, "temperature is 0.0"),
        ({"teacher_softcap": -1}, ValueError, "teacher_softcap is -1"),
        ({"reduction": "batchmean"}, ValueError, "reduction is 'batchmean'"),
        ({"teacher_input": torch.zeros(2, 3, 8)}, ValueError, "7 classes, but the teacher has 8"),
        ({"teacher_input": torch.zeros(3, 2, 7)}, ValueError, r"\(2, 3, 7\).*\(3, 2, 7\)"),
        ({"teacher_input": torch.zeros(2, 3, 7).long()}, TypeError, "teacher_input is int64"),
        ({"teacher_input": None}, TypeError, "teacher_input is .*must be a tensor"),
        ({"mask": torch.ones(2, 4).bool()}, ValueError, r"mask is bool \(2, 4\).*\(2, 3\)"),
        ({"mask": torch.ones(2, 3)}, TypeError, r"Pass mask.bool\(\)"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(changes, error, message):
    arguments = {"input": torch.zeros(2, 3, 7), "teacher_input": torch.zeros(2, 3, 7)} | changes
    with pytest.raises(error, match=f"divergence: .*{message}"):
        pydevsync.divergence(**arguments)


def test_a_teacher_whose_operands_do_not_fit_is_refused():
    student = leaf(2, 4), leaf(7, 4)
    with pytest.raises(ValueError, match=r"teacher_input is .*\(2, 5\).*teacher_weight .*\(7, 6\)"):
        pydevsync.linear_divergence(*student, leaf(2, 5), leaf(7, 6))
    with pytest.raises(ValueError, match=r"teacher_bias is .*\(6,\)"):
        pydevsync.linear_divergence(*student, leaf(2, 6), leaf(7, 6), teacher_bias=leaf(6))
    with pytest.raises(TypeError, match=r"teacher_weight is .*must be a tensor"):
        pydevsync.linear_divergence(*student, leaf(2, 6), None)
