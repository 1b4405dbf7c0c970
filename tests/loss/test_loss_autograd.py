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

    def pack(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        pydevsync.cross_entropy(x, target)
    extra_bytes = sum(tensor.nbytes for tensor in saved) - x.nbytes - target.nbytes
    assert extra_bytes == 64 * 3 * 4 + 4  # and the mean's divisor


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(backend, reentrant):
    x = leaf(4, 50, device=backend.device)
    reference = exact(x)
    loss = checkpoint(
        lambda x: pydevsync.cross_entropy(x.sin(), TARGET, **OPTIONS), x, use_reentrant=reentrant
    )
    backward_both(loss, exact_loss(reference.sin(), TARGET, **OPTIONS))
    assert_near(x.grad, reference.grad)


@pytest.mark.slow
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
    *operands, normalizer = inputs
    *exact_operands, exact_normalizer = references
    loss = pydevsync.cross_entropy(*operands, label_smoothing=0.1, normalizer=normalizer)
    expected = F.cross_entropy(*exact_operands, label_smoothing=0.1, reduction="sum")
    backward_both(loss, expected / exact_normalizer)
    for tensor, reference in zip(inputs, references, strict=True):
        assert_near(tensor.grad, reference.grad)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compile_runs_the_kernels_in_one_graph(compiler, dynamic):
    options = {"class_dim": -1, "shift": True, **OPTIONS}

    def loss_of(x, target, weight, count):
        return pydevsync.cross_entropy(
            x * 2, target, weight, inplace=True, normalizer=count, output_device="cpu", **options
        )

    torch.compiler.reset()
    compiled = torch.compile(loss_of, fullgraph=True, backend=compiler, dynamic=dynamic)
    sizes = [(5, 40), (7, 90)] if dynamic else [(5, 40)]
    for length, classes in sizes:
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


@pytest.mark.slow
def test_the_operators_match_their_schemas_and_fakes():
    operators = torch.ops.pydevsync
    logits = torch.randn(50, 4).t()
    factor = torch.tensor(0.37)
    scaling = {"ignore_index": -100, "scale": 1.0, "softcap": 0.0}
    teacher_scaling = {"teacher_scale": 1.0, "teacher_softcap": 0.0}

    rows = {"logits": logits, "target": TARGET, "weight": None, "smoothing": 0.1, **scaling}
    rows |= {"first_class": 0, "total_classes": 50}
    finish = {"stats": operators.row_stats(**rows)[None], "labels": TARGET, "weight": None}
    finish |= {"classes": 50, "ignore_index": -100, "z_loss": 0.0, "reduction": "mean"}
    _, _, saved = operators.finish_rows(**finish)

    layer = {"features": torch.randn(4, 3), "linear_weight": torch.randn(50, 3), "target": TARGET}
    head = {
        **layer,
        **dict.fromkeys(["bias", "teacher_features", "teacher_weight", "teacher_bias"]),
        **dict.fromkeys(["weight", "label_count"]),
        **scaling,
        **teacher_scaling,
        "adapter_features": torch.randn(4, 2),
        "adapter_weight": torch.randn(50, 2),
        "factor": factor,
        "needs_grad": [True, True, False, True, True],
        "dtype": torch.float32,
        "wide_products": False,
        "chunk_rows": 3,
        "keep_chunk": False,
        "objective": "cross_entropy",
        "smoothing": 0.1,
        "z_loss": 0.0,
        "all_statistics": False,
        "beta": 0.0,
    }
    kept_chunk = {**layer, "logits_gradient": logits, "count": None, "ignore_index": -100}

    tokens = {"logits": logits, "labels": TARGET, "all_statistics": True, **scaling}
    token_stats = operators.token_stats(**tokens)
    pair = {"logits": logits, "labels": TARGET, "teacher": torch.randn(4, 50), "beta": 0.5}
    pair |= scaling | teacher_scaling
    pair_stats = operators.divergence_stats(**pair)

    labels = {"labels": TARGET, "classes": 50, "ignore_index": -100, "shift": False, "who": "test"}
    for operator, arguments in [
        (operators.checked_labels, labels),
        (operators.row_stats, rows),
        (operators.finish_rows, finish),
        (operators.logits_gradient, {**rows, "saved": saved, "factor": factor}),
        (operators.logits_gradient_, {**rows, "saved": saved, "factor": factor}),
        (operators.stats_and_gradient_, {**rows, "factor": factor, "z_loss": 0.0}),
        (operators.scale_, {"values": logits, "factor": factor}),
        (operators.head_chunks, head),
        (operators.token_stats, tokens),
        (operators.token_gradient, {**tokens, "stats": token_stats, "factor": torch.rand(4, 5)}),
        (operators.divergence_stats, pair),
        (operators.divergence_gradient, {**pair, "stats": pair_stats, "factor": factor}),
        (operators.kept_chunk_product, {**kept_chunk, "factor": factor}),
    ]:
        assert set(torch.library.opcheck(operator, (), arguments).values()) == {"SUCCESS"}
