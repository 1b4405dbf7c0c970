"""The values of token_statistics and linear_token_statistics, on every back end."""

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
    exact,
    exact_confident_loss,
    leaf,
    record_product_rows,
    relative_error,
    strided,
)
from support.post_training import FIELDS, compare_statistics, exact_statistics, labels_for

LOG_PROB_AND_ENTROPY = ("log_prob", "entropy")


def compare(logits, labels, fields=FIELDS, **options):
    """Compare the statistics and their gradient with the definitions, and return the former."""
    reference = exact(logits)
    statistics = pydevsync.token_statistics(
        logits, labels.to(logits.device), fields=fields, **options
    )
    expected = exact_statistics(reference, labels, fields=fields, **options)
    compare_statistics(statistics, expected, fields)
    if reference.grad is not None:
        assert_near(logits.grad, reference.grad, slack=2, floor=0.1)
    return statistics


def compare_head(operands, labels, fields=FIELDS, *, skip_ignored=None, **options):
    """Do the same for a head, which is a list of features, a weight, and perhaps a bias."""
    references = [exact(operand) for operand in operands]
    features, weight, *bias = operands
    statistics = pydevsync.linear_token_statistics(
        features,
        weight,
        labels,
        linear_bias=bias[0] if bias else None,
        fields=fields,
        skip_ignored=skip_ignored,
        **options,
    )
    expected = exact_statistics(F.linear(*references), labels, **options)
    compare_statistics(statistics, expected, fields, slack=2)
    limit = 5e-3 if features.itemsize == 2 else 1e-5
    for operand, reference in zip(operands, references, strict=True):
        if reference.grad is not None:
            assert relative_error(operand.grad, reference.grad) < limit


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [1, 17, 1025, 9001])
def test_every_field_and_the_gradient(backend, classes, dtype):
    statistics = compare(
        leaf(5, classes, device=backend.device, dtype=dtype), labels_for((5,), classes)
    )
    assert statistics.entropy.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@strategies.examples(6)
@given(
    shape=strategies.token_shapes,
    classes=strategies.token_classes,
    layout=strategies.named_layouts,
    fields=strategies.field_lists(fewest=1),
    options=strategies.statistics_options,
    seed=strategies.seeds,
)
def test_random_shapes_layouts_and_options(
    backend, dtype, shape, classes, layout, fields, options, seed
):
    strategies.seed_torch(seed)
    values = leaf(*shape, classes, device=backend.device, dtype=dtype).detach()
    logits = strided(values, layout).requires_grad_()
    compare(logits, labels_for(shape, classes), fields, **options)


@pytest.mark.parametrize(
    "fields", [*[(name,) for name in FIELDS if name != "argmax"], FIELDS], ids="+".join
)
def test_each_row_gets_its_own_grad_output(backend, fields):
    """The first is 0, as under a mask."""
    logits = leaf(6, 70, device=backend.device)
    compare(logits, torch.randint(70, (6,)), fields)
    assert not logits.grad[0].any()
    assert logits.grad[1:].all()


@pytest.mark.slow
def test_a_large_gradient_is_written_around_the_caches():
    compare(
        leaf(260, 50_257, dtype=torch.bfloat16), labels_for((260,), 50_257), LOG_PROB_AND_ENTROPY
    )


@pytest.mark.slow
@pytest.mark.parametrize("classes", [50_257, 152_064])
def test_nothing_beyond_the_last_class_joins_the_normalizer(backend, classes):
    values = -15 + 0.1 * torch.randn(2, classes)
    values[:, 1234] = 3
    compare(values.to(backend.device).requires_grad_(), torch.tensor([1234, classes - 1]))


def test_grad_outputs_may_have_any_strides(backend):
    logits = leaf(4, 6, 33, device=backend.device)
    reference = exact(logits)
    labels = torch.randint(33, (4, 6))
    weights = torch.randn(3, 4)

    def loss(log_prob, entropy):
        return (log_prob.t()[::2] * weights.to(log_prob.device)).sum() + entropy[:, 1].sum()

    statistics = pydevsync.token_statistics(logits, labels, fields=LOG_PROB_AND_ENTROPY)
    loss(statistics.log_prob, statistics.entropy).backward()
    expected = exact_statistics(reference, labels)
    loss(expected["log_prob"], expected["entropy"]).backward()
    assert_near(logits.grad, reference.grad)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 5003])
@pytest.mark.parametrize("margin", [10, 20, 30, 40])
def test_a_confident_token_keeps_its_digits(backend, margin, classes):
    values = torch.zeros(1, classes)
    values[0, 1] = margin
    labels = torch.tensor([1])
    logits = values.to(backend.device, copy=True).requires_grad_()
    log_prob = pydevsync.token_statistics(logits, labels).log_prob
    log_prob.backward()
    loss, gradient = exact_confident_loss(values, labels)
    torch.testing.assert_close(log_prob.cpu().double()[0], -loss, rtol=2e-5, atol=0)
    torch.testing.assert_close(logits.grad.cpu().double(), -gradient, rtol=2e-5, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("excluded", [slice(3, 4), slice(0, 2100), slice(5, None)], ids=str)
def test_classes_at_minus_infinity_count_as_absent(backend, excluded, dtype):
    values = leaf(3, 2200, dtype=dtype).detach()
    values[:, excluded] = -math.inf
    labels = values.argmax(-1)
    fields = ("log_prob", "entropy", "logsumexp", "log_sum_squares", "argmax")
    logits = values.to(backend.device).requires_grad_()
    assert compare(logits, labels, fields).entropy.isfinite().all()
    assert not logits.grad[:, excluded].any()


@pytest.mark.parametrize("value", [1e8, -1e30, torch.finfo(torch.float32).min])
def test_a_constant_row_has_the_entropy_of_its_length(backend, value):
    logits = torch.full((2, 3001), value, device=backend.device)
    statistics = pydevsync.token_statistics(
        logits, torch.tensor([0, 7]), fields=FIELDS, temperature=1.3
    )
    assert_near(statistics.entropy, torch.full((2,), math.log(3001)))
    assert_near(statistics.log_prob, torch.full((2,), -math.log(3001)))
    assert_near(statistics.mean_logit, torch.full((2,), value / 1.3, dtype=torch.float64))
    assert statistics.argmax.tolist() == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("height", [0.5, 8.0, 300.0])
@pytest.mark.parametrize("offset", [0.0, -3000.0, 2e5])
def test_a_row_that_keeps_rising(backend, height, offset):
    values = offset + torch.linspace(0, height, 9001) + 0.05 * torch.randn(2, 9001)
    fields = ("log_prob", "entropy", "log_sum_squares", "argmax")
    for asked in (LOG_PROB_AND_ENTROPY, fields):
        logits = values.to(backend.device, copy=True).requires_grad_()
        compare(logits, torch.tensor([9000, 4000]), asked)


def test_argmax_takes_the_first_maximum(backend):
    logits = torch.randint(-20, 3, (40, 4099)).bfloat16()
    logits[::2] = logits[::2].where(torch.rand(20, 4099) < 0.002, -21)
    labels = torch.zeros(40, dtype=torch.int64)
    statistics = pydevsync.token_statistics(logits.to(backend.device), labels, fields="argmax")
    assert torch.equal(statistics.argmax.cpu(), logits.argmax(-1))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_logit_spoils_only_a_row_that_counts(backend, bad):
    values = torch.randn(3, 1500)
    values[:2, 1200] = bad
    logits = values.to(backend.device, copy=True).requires_grad_()
    statistics = pydevsync.token_statistics(logits, torch.tensor([4, -100, 4]), fields=FIELDS)
    (statistics.log_prob + statistics.entropy).sum().backward()
    assert statistics.log_prob.isnan().tolist() == [True, False, False]
    assert statistics.argmax.tolist() == [1200, 0, values[2].argmax()]
    assert logits.grad.isnan().any(-1).tolist() == [True, False, False]
    assert not logits.grad[1].any()


def test_a_label_out_of_range_raises_or_gives_nan(backend):
    logits = leaf(2, 5, device=backend.device)
    labels = torch.tensor([1, 5], device=backend.device)
    if logits.is_cpu:
        with pytest.raises(IndexError, match=r"target\[1\] is 5"):
            pydevsync.token_statistics(logits, labels)
        return
    log_prob = pydevsync.token_statistics(logits, labels).log_prob
    log_prob.sum().backward()
    assert log_prob.isnan().tolist() == [False, True]
    assert logits.grad.isnan().all(-1).tolist() == [False, True]


def test_one_row_and_no_rows(backend):
    compare(leaf(9, device=backend.device), torch.tensor(3))
    logits = leaf(0, 4, 9, device=backend.device)
    statistics = pydevsync.token_statistics(logits, torch.zeros(0, 4, dtype=torch.int64))
    statistics.log_prob.sum().backward()
    assert statistics.log_prob.shape == (0, 4)
    assert logits.grad.shape == logits.shape


def test_a_result_may_be_changed_in_place():
    logits = leaf(3, 9)
    reference = exact(logits)
    labels = torch.tensor([1, 2, 3])
    statistics = pydevsync.token_statistics(logits, labels, fields=LOG_PROB_AND_ENTROPY)
    (statistics.log_prob.mul_(2) + statistics.entropy).sum().backward()
    expected = exact_statistics(reference, labels)
    (2 * expected["log_prob"] + expected["entropy"]).sum().backward()
    assert_near(logits.grad, reference.grad)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@strategies.examples(3)
@given(
    has_bias=st.booleans(),
    most_rows=st.sampled_from([4, 100]),
    skip_ignored=st.sampled_from([None, False]),
    fields=strategies.field_lists(fewest=2),
    options=strategies.statistics_options,
    seed=strategies.seeds,
)
def test_a_head_with_random_options(
    backend, dtype, has_bias, most_rows, skip_ignored, fields, options, seed
):
    strategies.seed_torch(seed)
    shapes = [(3, 5, 16), (131, 16)]
    if has_bias:
        shapes.append((131,))
    operands = [leaf(*shape, device=backend.device, dtype=dtype, spread=0.7) for shape in shapes]
    labels = labels_for((3, 5), 131)
    with mock.patch.object(chunks, "_MOST_ROWS", most_rows):
        compare_head(operands, labels, fields, skip_ignored=skip_ignored, **options)


def test_a_head_without_tokens():
    features, weight = leaf(2, 0, 4), leaf(9, 4)
    statistics = pydevsync.linear_token_statistics(features, weight, labels_for((2, 0), 9))
    statistics.log_prob.sum().backward()
    assert statistics.log_prob.shape == (2, 0)
    assert features.grad.shape == features.shape
    assert not weight.grad.any()


def test_a_body_behind_strided_features_gets_its_gradient():
    body = leaf(5, 3, 8, spread=1)
    weight = leaf(11, 8, spread=1)
    labels = torch.randint(11, (3, 5))
    reference = exact(body)
    statistics = pydevsync.linear_token_statistics(body.transpose(0, 1), weight, labels)
    expected = exact_statistics(F.linear(reference.transpose(0, 1), exact(weight)), labels)
    compare_statistics(statistics, expected, ("log_prob",))
    assert_near(body.grad, reference.grad, slack=2)


@pytest.mark.slow
def test_the_error_of_a_gradient_does_not_grow_with_the_chunks(monkeypatch):
    labels = torch.randint(200, (1024,))
    values = [leaf(*shape, dtype=torch.bfloat16, spread=0.5) for shape in [(1024, 16), (200, 16)]]
    references = [exact(value) for value in values]
    exact_statistics(F.linear(*references), labels)["entropy"].sum().backward()
    errors = []
    for rows in (1024, 4):
        monkeypatch.setattr(chunks, "_MOST_ROWS", rows)
        statistics = pydevsync.linear_token_statistics(*values, labels, fields=("entropy",))
        gradients = torch.autograd.grad(statistics.entropy.sum(), values)
        errors.append(
            max(map(relative_error, gradients, [reference.grad for reference in references]))
        )
    assert errors[1] < 1.1 * errors[0] < 4e-3


def test_ignored_tokens_cost_a_head_no_products(monkeypatch):
    rows = record_product_rows(monkeypatch)
    labels = torch.tensor([-100, 3, -100, -100, 5])
    compare_head([leaf(5, 4, spread=1), leaf(9, 4, spread=1)], labels)
    assert rows == [2, 2]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"fields": ("log_prob", "entropies")}, ValueError, "'entropies' is no field.*entropy"),
        ({"fields": ()}, ValueError, r"fields is \(\)"),
        ({"temperature": 0}, ValueError, "temperature is 0, but must be a finite number above 0"),
        ({"temperature": -0.5}, ValueError, "temperature is -0.5"),
        ({"temperature": math.nan}, ValueError, "temperature is nan"),
        ({"target": torch.zeros(3, 2).long()}, ValueError, r"\(3, 2\).*labels of shape \(2, 3\)"),
        ({"target": torch.zeros(2, 3, 7)}, ValueError, r"need labels of shape \(2, 3\)"),
        ({"target": torch.zeros(2, 3)}, TypeError, "labels must be int64"),
        ({"input": torch.zeros(2, 3, 0)}, ValueError, "have 0 classes"),
        ({"input": torch.zeros(1).expand(2, 3, 2**24 + 1)}, ValueError, "from 1 to 16777216"),
        ({"input": [1.0]}, TypeError, "input is .*but must be a tensor"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(changes, error, message):
    arguments = {"input": torch.zeros(2, 3, 7), "target": torch.zeros(2, 3).long()} | changes
    with pytest.raises(error, match=f"token_statistics: .*{message}"):
        pydevsync.token_statistics(**arguments)


@pytest.mark.parametrize(
    ("weight_shape", "message"), [((7, 5), r"\(2, 4\).*\(7, 5\)"), ((7, 3, 4), r"\(7, 3\)")]
)
def test_a_weight_of_the_wrong_shape_is_refused(weight_shape, message):
    with pytest.raises(ValueError, match=f"linear_token_statistics: .*{message}"):
        pydevsync.linear_token_statistics(leaf(2, 4), leaf(*weight_shape), torch.tensor([0, 1]))
