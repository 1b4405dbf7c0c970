"""cross_entropy with the rest of torch: checkpoints, transforms, compilation."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.numerics import assert_near, backward_both, exact, exact_loss, leaf

OPTIONS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 5.0, "z_loss": 0.01}
TARGET = torch.tensor([1, -100, 4, 0])


def test_the_logits_stay_intact(backend):
    x = leaf(4, 50, device=backend.device)
    probabilities, reference = x.softmax(-1), exact(x)
    before = probabilities.detach().clone()
    first, second = (pydevsync.cross_entropy(probabilities, TARGET) for _ in range(2))
    backward_both(first, F.cross_entropy(reference.softmax(-1), TARGET))
    assert torch.equal(first, second) and torch.equal(probabilities, before)
    assert_near(x.grad, reference.grad)


def test_the_loss_may_be_changed_in_place(backend):
    x = leaf(4, 50, device=backend.device)
    reference = exact(x)
    for reduction in ("mean", "none"):
        loss = pydevsync.cross_entropy(x, TARGET, reduction=reduction)
        loss *= 3
        backward_both(loss, 3 * F.cross_entropy(reference, TARGET, reduction=reduction))
    assert_near(x.grad, reference.grad)


def test_without_gradients(backend):
    x = leaf(4, 50, device=backend.device)
    expected = F.cross_entropy(exact(x), TARGET)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = pydevsync.cross_entropy(x, TARGET, inplace=True)
        assert not loss.requires_grad
        assert_near(loss, expected)


def test_forward_keeps_three_floats_a_row(backend):
    x, saved = leaf(64, 500, device=backend.device), []
    target = torch.arange(64).to(backend.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        pydevsync.cross_entropy(x, target)
    assert sum(t.nbytes for t in saved) - x.nbytes - target.nbytes == 64 * 12 + 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(backend, reentrant):
    x = leaf(4, 50, device=backend.device)
    reference = exact(x)
    loss = checkpoint(
        lambda x: pydevsync.cross_entropy(x.sin(), TARGET, **OPTIONS), x, use_reentrant=reentrant
    )
    backward_both(loss, exact_loss(reference.sin(), TARGET, **OPTIONS))
    assert_near(x.grad, reference.grad)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_first_and_second_derivatives(backend, reduction):
    x = leaf(4, 5, device=backend.device, dtype=torch.float64)
    options = {"weight": torch.rand(5).double(), "reduction": reduction, **OPTIONS}
    loss_of = functools.partial(pydevsync.cross_entropy, target=TARGET, **options)
    assert torch.autograd.gradcheck(loss_of, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(loss_of, x)


def test_soft_targets_weights_and_normalizer_get_gradients(backend):
    inputs = [leaf(*shape, device=backend.device) for shape in ((4, 6), (4, 6), (6,), ())]
    references = [exact(tensor) for tensor in inputs]
    loss = pydevsync.cross_entropy(*inputs[:3], label_smoothing=0.1, normalizer=inputs[3])
    expected = F.cross_entropy(*references[:3], label_smoothing=0.1, reduction="sum")
    backward_both(loss, expected / references[3])
    for tensor, reference in zip(inputs, references, strict=True):
        assert_near(tensor.grad, reference.grad)


def test_torch_func(backend):
    xs, targets = leaf(3, 4, 6, device=backend.device).detach(), torch.randint(6, (3, 4))
    targets[1, 2] = -100
    transforms = [
        lambda f, x, y: torch.func.vmap(torch.func.grad(f))(x, y),
        lambda f, x, y: torch.func.hessian(f)(x[1], y[1]),
        lambda f, x, y: torch.func.jvp(lambda x: f(x, y[1]), (x[1],), (x[0],))[1],
    ]
    for transform in transforms:
        actual = transform(pydevsync.cross_entropy, xs, targets.to(backend.device))
        assert_near(actual, transform(F.cross_entropy, exact(xs).detach(), targets), slack=5)


def test_forward_mode(backend):
    x, tangent = (leaf(4, 6, device=backend.device).detach() for _ in range(2))
    reference = exact(x)
    F.cross_entropy(reference, TARGET).backward()
    with forward_ad.dual_level():
        loss = pydevsync.cross_entropy(forward_ad.make_dual(x, tangent), TARGET)
        derivative = forward_ad.unpack_dual(loss).tangent
    assert_near(derivative, (reference.grad * tangent.cpu()).sum(), floor=1.0)


def test_a_tensor_subclass_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    x = leaf(4, 6)
    loss = pydevsync.cross_entropy(x.as_subclass(Tagged), TARGET)
    assert type(loss) is Tagged
    assert_near(loss.as_subclass(torch.Tensor), F.cross_entropy(exact(x), TARGET))


@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compile_runs_the_kernels_in_one_graph(compiler, dynamic):
    options = {"class_dim": -1, "shift": True, **OPTIONS}

    def loss_of(x, target, weight, count):
        return pydevsync.cross_entropy(
            x * 2, target, weight, inplace=True, normalizer=count, output_device="cpu", **options
        )

    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, backend=compiler, dynamic=dynamic)
    for length, classes in ((5, 40), (7, 90))[: 1 + dynamic]:
        x, target = leaf(2, length, classes), torch.randint(classes, (2, length))
        reference, weight, count = exact(x), torch.rand(classes), torch.tensor(3)
        expected = exact_loss(reference * 2, target, weight, normalizer=count, **options)
        with torch.profiler.profile() as profile:
            loss = compiled(x, target, weight, count)
            backward_both(loss, expected)
        assert "pydevsync::logits_gradient" in {event.name for event in profile.events()}
        assert_near(loss, expected)
        assert_near(x.grad, reference.grad)
    target[1, 2] = classes
    with pytest.raises(IndexError, match=r"target\[1, 2\]"):
        compiled(x, target, weight, count)


def test_compile_with_labels_on_another_device(devices):
    torch.compiler.reset()
    compiled = torch.compile(pydevsync.cross_entropy, fullgraph=True, backend="aot_eager")
    x = leaf(4, 50, device=devices[1])
    reference = exact(x)
    backward_both(compiled(x, TARGET.to(devices[0])), F.cross_entropy(reference, TARGET))
    assert_near(x.grad, reference.grad)


def test_the_operators_match_their_schemas_and_fakes():
    operators = torch.ops.pydevsync
    x = torch.randn(50, 4).t()
    rows = x, TARGET, None, 0, 50, -100, 0.1, 1.0, 0.0
    finish = operators.row_stats(*rows)[None], TARGET, None, 50, -100, 0.0, "mean"
    _, _, saved = operators.finish_rows(*finish)
    factor = torch.tensor(0.37)
    features, matrix = torch.randn(4, 3), torch.randn(50, 3)
    layers = features, matrix, None, torch.randn(4, 2), torch.randn(50, 2), None, None, None
    head = *layers, TARGET, None, None, factor, [True, True, False, True, True], torch.float32
    options = "cross_entropy", -100, 0.1, 1.0, 0.0, 0.0, False, 1.0, 0.0, 0.0
    token_options = -100, 1.0, 0.0, True
    token_stats = operators.token_stats(x, TARGET, *token_options)
    pair = x, TARGET, torch.randn(4, 50)
    pair_options = -100, 1.0, 0.0, 1.0, 0.0, 0.5
    pair_stats = operators.divergence_stats(*pair, *pair_options)
    for operator, arguments in [
        (operators.checked_labels, (TARGET, 50, -100, False, "test")),
        (operators.row_stats, rows),
        (operators.finish_rows, finish),
        (operators.logits_gradient, (saved, factor, *rows)),
        (operators.logits_gradient_, (saved, factor, *rows)),
        (operators.stats_and_gradient_, (factor, *rows, 0.0)),
        (operators.scale_, (x, factor)),
        (operators.head_chunks, (*head, False, 3, False, *options)),
        (operators.token_stats, (x, TARGET, *token_options)),
        (operators.token_gradient, (x, TARGET, token_stats, torch.rand(4, 5), *token_options)),
        (operators.divergence_stats, (*pair, *pair_options)),
        (operators.divergence_gradient, (*pair, pair_stats, factor, *pair_options)),
        (operators.kept_chunk_product, (x, features, matrix, TARGET, None, factor, -100)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
