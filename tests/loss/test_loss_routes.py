"""The routes that a loss takes around the pipeline's kernels: torch's loss, and the fast path."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import pydevsync
from pydevsync._backends.reference import REFERENCE
from pydevsync._loss import contiguous, cross_entropy, pipeline
from support import strategies
from support.fixtures import CPU, using
from support.numerics import (
    FLOATS,
    assert_near,
    assert_same,
    backward_both,
    exact,
    exact_loss,
    leaf,
    strided,
)


@pytest.fixture(params=["cpu", "accelerator"])
def without_kernels(request, devices, monkeypatch):
    """Yield a device that has only torch's operators."""
    monkeypatch.setattr(cross_entropy, "_TINY_ELEMENTS", -1)
    device = CPU if request.param == "cpu" else devices[0]
    with using(REFERENCE, [device]):
        yield device


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@strategies.examples(11)
@given(
    case=strategies.loss_cases(st.just((3, 5, 40)), for_torch=True),
    layout=strategies.named_layouts,
)
def test_torchs_loss_with_random_options(without_kernels, dtype, case, layout):
    strategies.seed_torch(case.seed)
    values = leaf(*case.shape, device=without_kernels, dtype=dtype).detach()
    logits = strided(values, layout).requires_grad_()
    reference = exact(logits)
    target = case.random_target()
    weight = case.random_weight(torch.float64 if dtype == torch.float64 else torch.float32)
    options = {"class_dim": case.class_dim, **case.options}

    with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as torchs_loss:
        loss = pydevsync.cross_entropy(logits, target, weight, **options)
    expected = exact_loss(reference, target, weight, **options)
    backward_both(loss, expected)

    assert torchs_loss.call_count == 1
    # On an accelerator, torch rounds each log-probability to 16 bits.
    slack = 10 if dtype.itemsize == 2 and not logits.is_cpu else 2
    assert_near(loss, expected, slack=slack)
    error = (exact(logits.grad) - reference.grad).abs().max()
    assert error <= slack * 8 * torch.finfo(dtype).eps * reference.grad.abs().max()


def test_torchs_loss_keeps_an_ignored_row_out_of_the_gradient(without_kernels):
    logits = leaf(3, 40, device=without_kernels)
    logits.data[1] = math.nan
    loss = pydevsync.cross_entropy(logits, torch.tensor([0, -100, 2]), label_smoothing=0.1)
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()
    assert not logits.grad[1].any()


def test_a_bad_label_never_reaches_torchs_loss(without_kernels):
    logits = leaf(3, 40, device=without_kernels)
    target = torch.tensor([0, 40, -3]).to(without_kernels)
    if logits.is_cpu:
        with pytest.raises(IndexError, match=r"target\[1\] is 40"):
            pydevsync.cross_entropy(logits, target)
    else:
        losses = pydevsync.cross_entropy(logits, target, reduction="none")
        assert losses.isnan().tolist() == [False, True, True]


@pytest.mark.virtual
@pytest.mark.parametrize(("options", "most"), [({}, 40), ({"softcap": 30.0}, 200)])
def test_an_accelerator_without_kernels_runs_few_operators(devices, options, most):
    logits = torch.zeros(256, 50_257, device=devices[0], requires_grad=True)
    target = torch.arange(256).to(devices[0])
    with torch.profiler.profile() as profile:
        pydevsync.cross_entropy(logits, target, **options).backward()
    calls = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = [
        event
        for event in calls
        if event.cpu_parent is None or not event.cpu_parent.name.startswith("aten::")
    ]
    assert 0 < len(outermost) <= most


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01}])
def test_the_fast_path_gives_the_pipelines_bits(backend, dtype, reduction, options):
    if backend.name == "reference":
        pytest.skip("the fast path needs kernels")
    logits = leaf(2, 3, 70, device=backend.device, dtype=dtype)
    target = torch.tensor([[0, -100, 69], [5, 5, 1]]).to(backend.device)

    def step():
        loss = pydevsync.cross_entropy(logits, target, class_dim=-1, reduction=reduction, **options)
        return loss, torch.autograd.grad(loss, logits, torch.full_like(loss, 0.375))

    with mock.patch.object(pipeline, "run", side_effect=AssertionError):
        fast = step()
    with mock.patch.object(contiguous, "try_loss", return_value=None):
        assert_same(fast, step())


def test_the_fast_path_follows_logits_that_move_between_its_passes():
    logits, target = leaf(4, 70, dtype=torch.bfloat16), torch.arange(4)
    reference = exact(logits)
    loss = pydevsync.cross_entropy(logits, target)
    abandoned = logits.data
    logits.data = abandoned.clone()
    abandoned.fill_(math.nan)
    loss.backward()
    exact_loss(reference, target).backward()
    assert_near(logits.grad, reference.grad)


@pytest.mark.parametrize("freed", [0, 1], ids=["logits", "labels"])
def test_the_fast_path_reads_nothing_that_was_freed_between_its_passes(freed):
    operands = leaf(4, 70, dtype=torch.bfloat16), torch.arange(4)
    loss = pydevsync.cross_entropy(*operands)
    operands[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory behind it"):
        loss.backward()


def test_logits_that_have_escaped_from_torch_func():
    escaped = []

    def keep(values):
        escaped.append(values * 2)
        return values.sum()

    values, target = leaf(4, 70, dtype=torch.bfloat16).detach(), torch.arange(4)
    torch.func.grad(keep)(values)
    assert_near(pydevsync.cross_entropy(escaped[0], target), exact_loss(exact(values) * 2, target))


@pytest.mark.parametrize(
    ("dtype", "options", "goes_to_torch"),
    [
        (torch.float32, {}, True),
        (torch.float64, {"label_smoothing": 0.1}, True),
        (torch.bfloat16, {}, False),
        (torch.float32, {"output_dtype": torch.float32}, False),
    ],
)
def test_which_tiny_inputs_go_to_torch(dtype, options, goes_to_torch):
    logits, target = leaf(64, 10, dtype=dtype), torch.randint(10, (64,))
    loss = pydevsync.cross_entropy(logits, target, **options)
    assert (loss.grad_fn.name() != "LossFunctionBackward") == goes_to_torch
