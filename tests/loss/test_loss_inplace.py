"""``inplace=True`` and ``"forward"``: when they overwrite the logits, and when they must not."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.numerics import (
    activation,
    assert_near,
    backward_both,
    exact,
    exact_loss,
    leaf,
    strided,
)

TARGET = torch.tensor([1, -100, 4, 0])
both_modes = pytest.mark.parametrize("inplace", [True, "forward"])


@pytest.fixture(autouse=True)
def _tiny_inputs_reach_the_kernels(monkeypatch):
    monkeypatch.setattr("pydevsync._loss.cross_entropy._TINY_ELEMENTS", -1)


def exact_gradient(x, target=TARGET, **options):
    reference = exact(x)
    exact_loss(reference, target, **options).sum().backward()
    return reference.grad


def assert_same_gradient_as_torch(program, inplace):
    """Run ``program(logits, loss_of)``, which calls backward, with our loss and with torch's."""
    x = leaf(4, 50, spread=1)
    reference = exact(x)
    program(x * 2, lambda logits: pydevsync.cross_entropy(logits, TARGET, inplace=inplace))
    program(reference * 2, lambda logits: F.cross_entropy(logits, TARGET))
    assert_near(x.grad, reference.grad, slack=2)


def test_true_overwrites_only_in_backward(backend):
    x = leaf(4, 50, device=backend.device)
    logits = x * 1
    loss = pydevsync.cross_entropy(logits, TARGET, inplace=True)
    assert torch.equal(logits, x)
    loss.backward()
    assert_near(logits, exact_gradient(x))


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"normalizer": torch.tensor(7)}])
def test_forward_overwrites_at_the_call_and_backward_writes_nothing(backend, options):
    x = leaf(4, 50, device=backend.device)
    logits = x * 1
    loss = pydevsync.cross_entropy(logits, TARGET, inplace="forward", **options)
    assert_near(logits, exact_gradient(x, **options))
    written = logits.detach().clone()

    (gradient,) = torch.autograd.grad(loss, logits)

    assert gradient.data_ptr() == logits.data_ptr()
    assert torch.equal(gradient, written)


# The longest rows do not fit in a GPU's shared memory, and each length gets another size of block.
@pytest.mark.slow
@pytest.mark.parametrize("classes", [2051, 20_011, 70_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{}, {"softcap": 5.0, "logit_scale": 0.7}, {"label_smoothing": 0.1, "z_loss": 0.01}],
    ids=["plain", "capped", "smoothed"],
)
def test_forward_on_long_rows_that_start_anywhere(backend, classes, dtype, options):
    values = leaf(4, classes, device=backend.device, dtype=dtype).detach()
    x = strided(values, "offset").requires_grad_()
    reference = exact(x)
    target = torch.tensor([0, -100, classes - 1, classes // 2])

    loss = pydevsync.cross_entropy(activation(x), target, inplace="forward", **options)
    expected = exact_loss(reference, target, **options)
    backward_both(loss, expected)

    assert_near(loss, expected)
    assert_near(x.grad, reference.grad, slack=2)


@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.float16, "mean"), (torch.float32, "none")], ids=str
)
def test_forward_acts_as_true_where_it_cannot_apply(backend, dtype, reduction):
    x = leaf(4, 50, device=backend.device, dtype=dtype)
    logits = x * 1
    loss = pydevsync.cross_entropy(logits, TARGET, inplace="forward", reduction=reduction)
    assert torch.equal(logits, x)
    loss.sum().backward()
    assert_near(logits, exact_gradient(x, reduction=reduction))


@pytest.mark.parametrize("weight", [None, torch.linspace(0.5, 4, 50)], ids=["count", "weights"])
def test_forward_on_shards_of_the_batch_has_the_divisor_of_the_whole(backend, weight):
    x = leaf(4, 50, device=backend.device)
    shards = [x[:1] * 1, x[1:] * 1]
    loss = pydevsync.sharded_cross_entropy(shards, TARGET, dim=0, weight=weight, inplace="forward")
    assert_near(torch.cat(shards), exact_gradient(x, weight=weight))
    (loss * 3).backward()
    assert_near(x.grad, 3 * exact_gradient(x, weight=weight))


@pytest.mark.parametrize("factor", [0.0, torch.inf])
def test_forward_keeps_an_ignored_row_zero_under_any_factor(backend, factor):
    x = leaf(4, 50, device=backend.device)
    (pydevsync.cross_entropy(x * 1, TARGET, inplace="forward") * factor).backward()
    assert_near(x.grad[[0, 2, 3]], exact_gradient(x)[[0, 2, 3]] * factor)
    assert not x.grad[1].any()


def test_forward_checks_the_labels_before_it_writes():
    x = leaf(4, 50)
    logits = x * 1
    with pytest.raises(IndexError, match=r"target\[3\] is 50"):
        pydevsync.cross_entropy(logits, torch.tensor([0, 1, 2, 50]), inplace="forward")
    assert torch.equal(logits, x)


def test_forward_has_no_second_derivative():
    x = leaf(4, 50)
    loss = pydevsync.cross_entropy(x * 1, TARGET, inplace="forward")
    with pytest.raises(RuntimeError, match="cannot take create_graph=True"):
        torch.autograd.grad(loss, x, create_graph=True)


@both_modes
def test_the_same_bits_every_time(backend, inplace):
    x = (torch.randn(4, 3000) - 100).to(backend.device).requires_grad_()
    gradients = []
    for _ in range(20):
        loss = pydevsync.cross_entropy(x.clone(), TARGET, inplace=inplace)
        gradients += torch.autograd.grad(loss, x)
    assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)


@both_modes
@pytest.mark.parametrize("shape", [(4, 8), (2, 2, 8)])
def test_a_variable_that_names_the_logits_does_not_stop_it(inplace, shape):
    model = torch.nn.Linear(8, 50)
    logits = model(torch.randn(shape))
    expected = exact_gradient(logits.view(4, 50))
    pydevsync.cross_entropy(logits.view(4, 50), TARGET, inplace=inplace).backward()
    assert_near(logits.view(4, 50), expected)
    assert_near(model.bias.grad, expected.sum(0))


@both_modes
def test_the_logits_are_freed_with_their_graph(inplace):
    logits = leaf(4, 50) * 1
    storage = weakref.ref(logits.untyped_storage())
    loss = pydevsync.cross_entropy(logits, TARGET, inplace=inplace)
    loss.backward()
    del logits
    assert storage() is None


@both_modes
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_written_without_gradients(inplace, mode):
    x = leaf(4, 50)
    logits = x * 1
    with mode():
        pydevsync.cross_entropy(logits, TARGET, inplace=inplace)
    pydevsync.cross_entropy(logits.detach(), TARGET, inplace=inplace)
    assert torch.equal(logits, x)


@both_modes
@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.view(2, 2, 50).view(4, 50)])
def test_a_parameter_is_left_alone(inplace, make, view):
    values = torch.randn(4, 50)
    parameter = make(values.clone())
    pydevsync.cross_entropy(view(parameter), TARGET, inplace=inplace).backward()
    assert torch.equal(parameter, values)
    assert_near(parameter.grad, exact_gradient(values))


@both_modes
def test_logits_that_overlap_the_target_are_left_alone(inplace):
    x = torch.rand(3, 5, 50, requires_grad=True)
    y = x * 1
    pydevsync.cross_entropy(y[:, 1:], y.detach()[:, :-1], class_dim=-1, inplace=inplace).backward()
    assert torch.equal(y, x)
    assert_near(x.grad[:, 1:], exact_gradient(x[:, 1:], x.detach()[:, :-1], class_dim=-1))


@both_modes
def test_expanded_logits_are_left_alone(inplace):
    x = leaf(1, 50)
    row = x * 1
    pydevsync.cross_entropy(row.expand(4, 50), TARGET, inplace=inplace).backward()
    assert torch.equal(row, x)
    assert_near(x.grad[0], exact_gradient(x.expand(4, 50)).sum(0))


@both_modes
def test_an_empty_shard_of_the_same_tensor(inplace):
    x = leaf(4, 50)
    y = x * 1
    pydevsync.sharded_cross_entropy([y[:4], y[4:]], TARGET, dim=0, inplace=inplace).backward()
    assert_near(x.grad, exact_gradient(x))


@both_modes
def test_an_operation_that_saved_the_logits_makes_backward_raise(inplace):
    loss = pydevsync.cross_entropy(leaf(4, 50).softmax(-1), TARGET, inplace=inplace)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_modes
def test_a_second_backward_pass_raises(inplace):
    loss = pydevsync.cross_entropy(leaf(4, 50) * 1, TARGET, inplace=inplace)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def penalty(logits):
    return logits.square().sum(-1).mean()


def passing_hooks():
    return saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)


def hooked_penalty(logits):
    with passing_hooks():
        return penalty(logits)


def detaching_hooked_penalty(logits):
    with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return penalty(logits)


READERS = {
    "plain": penalty,
    "of a view": lambda logits: penalty(logits[:2]),
    "detached": lambda logits: (logits * logits.detach()).sum(),
    "checkpoint": lambda logits: checkpoint(penalty, logits, use_reentrant=False),
    "reentrant checkpoint": lambda logits: checkpoint(penalty, logits, use_reentrant=True),
    "by keyword": lambda logits: checkpoint(penalty, logits=logits, use_reentrant=False),
    "by closure": lambda logits: checkpoint(lambda: penalty(logits), use_reentrant=False),
    "hook": hooked_penalty,
    "detaching hook": detaching_hooked_penalty,
}
each_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)


@contextlib.contextmanager
def or_found_too_late():
    """Let the block raise the error that says that overwritten logits have been read."""
    try:
        yield
    except RuntimeError as error:
        assert "overwritten by their gradient" in str(error) or "inplace operation" in str(error)


@each_reader
@pytest.mark.parametrize("reader_first", [True, False])
def test_true_waits_for_every_other_reader(reader, reader_first):
    def program(logits, loss_of):
        functions = [reader, loss_of] if reader_first else [loss_of, reader]
        sum(function(logits) for function in functions).backward()

    assert_same_gradient_as_torch(program, inplace=True)


@each_reader
def test_forward_after_another_reader_is_right_or_raises(reader):
    def program(logits, loss_of):
        (reader(logits) + loss_of(logits)).backward()

    # Only Python holds the logits of these, and that cannot be told from a variable.
    may_raise = reader in (READERS["by keyword"], READERS["by closure"], hooked_penalty)
    with or_found_too_late() if may_raise else contextlib.nullcontext():
        assert_same_gradient_as_torch(program, inplace="forward")


@each_reader
def test_a_gradient_through_logits_that_forward_has_overwritten_raises(reader):
    logits = leaf(4, 50) * 2
    total = pydevsync.cross_entropy(logits, TARGET, inplace="forward") + reader(logits)
    with pytest.raises(RuntimeError, match="overwritten by their gradient"):
        total.backward()


@both_modes
@each_reader
def test_a_reader_in_a_later_backward_pass_is_right_or_raises(reader, inplace):
    def program(logits, loss_of):
        other = reader(logits)
        loss_of(logits).backward(retain_graph=True)
        other.backward()

    with or_found_too_late() if inplace == "forward" else contextlib.nullcontext():
        assert_same_gradient_as_torch(program, inplace)


@both_modes
@pytest.mark.parametrize("hooks", [passing_hooks, save_on_cpu])
def test_a_producer_that_saved_its_result_through_a_hook(hooks, inplace):
    def program(x, loss_of):
        with hooks():
            logits = x.tanh()
        loss_of(logits).backward()

    assert_same_gradient_as_torch(program, inplace)


@both_modes
@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_and_after_a_checkpoint(inplace, reentrant):
    def inside(x, loss_of):
        checkpoint(lambda x: loss_of(x * 3), x, use_reentrant=reentrant).backward()

    def after(x, loss_of):
        loss_of(checkpoint(torch.tanh, x, use_reentrant=reentrant)).backward()

    assert_same_gradient_as_torch(inside, inplace)
    assert_same_gradient_as_torch(after, inplace)


@both_modes
def test_two_losses_on_halves_of_one_tensor(inplace):
    def program(x, loss_of):
        first, second = torch.cat([x, x.flip(1)]).chunk(2)
        (loss_of(first) + loss_of(second)).backward()

    assert_same_gradient_as_torch(program, inplace)


def test_two_losses_on_the_same_logits_are_right_or_raise():
    def program(logits, loss_of):
        (loss_of(logits) + 2 * loss_of(logits)).backward()

    for inplace in (True, "forward"):
        with or_found_too_late():
            assert_same_gradient_as_torch(program, inplace)
