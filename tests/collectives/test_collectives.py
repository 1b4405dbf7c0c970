"""The eight collectives: values, gradients and bad input."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves

import pydevsync
from support import collective_cases, strategies
from support.collectives import EXACT, NAMES, NAMES_AND_OPS, call, meaning
from support.numerics import assert_near, assert_same, exact, leaf

CPU = torch.device("cpu")


def check_leaf(case, inputs, outputs):
    """Compare one leaf's outputs and gradients with their meaning in float64."""
    if not inputs[0].is_floating_point():
        assert_same(outputs, meaning(case.name, [each.cpu() for each in inputs], **case.options))
        return
    references = [exact(each) for each in inputs]
    expected = meaning(case.name, references, **case.options)
    for output, reference in zip(outputs, expected, strict=True):
        assert_near(output, reference)

    grad_outputs = [torch.rand(each.shape).to(each.device, each.dtype) for each in outputs]
    gradients = torch.autograd.grad(
        outputs, inputs, grad_outputs, retain_graph=True, materialize_grads=True
    )
    exact_grad_outputs = [each.cpu().double() for each in grad_outputs]
    expected_gradients = torch.autograd.grad(
        expected, references, exact_grad_outputs, materialize_grads=True
    )
    for gradient, reference, tensor in zip(gradients, expected_gradients, inputs, strict=True):
        assert gradient.device == tensor.device
        assert_near(gradient, reference, slack=3)


def check_random_nest(data, name, devices):
    case = data.draw(collective_cases.device_cases(name, len(devices), leaf_count=4), label="case")
    strategies.seed_torch(case.seed)
    inputs_by_leaf = [leaf_case.random_inputs(devices) for leaf_case in case.leaves]
    trees = [
        {"a": [a, (b,)], "b": c, "c": {"d": d}} for a, b, c, d in zip(*inputs_by_leaf, strict=True)
    ]

    results = call(name, trees, devices, **case.options)

    tensors = [tensor for tensor in tree_leaves([results, trees]) if tensor.numel()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
    outputs_by_leaf = zip(*map(tree_leaves, results), strict=True)
    for inputs, outputs in zip(inputs_by_leaf, outputs_by_leaf, strict=True):
        assert [output.device for output in outputs] == devices[: len(outputs)]
        assert {output.dtype for output in outputs} == {inputs[0].dtype}
        check_leaf(case, inputs, outputs)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("name", NAMES)
@strategies.examples(5)
@given(data=st.data())
def test_random_nests(devices, small_pieces, count, name, data):
    distinct = st.just(devices[:count])
    mixed = st.lists(st.sampled_from([CPU, *devices[:4]]), min_size=count, max_size=count)
    check_random_nest(data, name, data.draw(distinct | mixed, label="devices"))


@pytest.mark.parametrize("name", NAMES)
@strategies.examples(4)
@given(data=st.data())
def test_random_nests_on_the_cpu(small_pieces, name, data):
    check_random_nest(data, name, [CPU] * 3)


@pytest.mark.parametrize(("name", "op"), NAMES_AND_OPS)
def test_first_and_second_derivatives(devices, name, op):
    mixed = [devices[0], CPU, devices[1]]
    inputs = [leaf(2, 2, device=device, dtype=torch.float64) for device in mixed]

    def function(*tensors):
        outputs = call(name, tensors, mixed, dim=1, split_dim=0, op=op)
        return torch.cat([output.cpu().flatten().sin() for output in outputs])

    assert torch.autograd.gradcheck(function, inputs, fast_mode=False)
    # Autograd adds gradients in the order in which the devices' threads deliver them.
    assert torch.autograd.gradgradcheck(function, inputs, nondet_tol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_one_node_a_call_and_no_gradient_for_unused_leaves(devices, name):
    trees = [
        [leaf(4, device=d), leaf(4, device=d), torch.ones(4).to(d), torch.arange(4).to(d)]
        for d in devices[:2]
    ]
    results = call(name, trees, devices[:2])
    assert len({tensor.grad_fn for tree in results for tensor in tree[:2]}) == 1
    assert not any(tensor.requires_grad for tree in results for tensor in tree[2:])
    results[-1][0].sum().backward()
    assert trees[0][0].grad is not None
    assert trees[0][1].grad is None


@pytest.mark.parametrize("op", EXACT)
def test_a_tensor_listed_twice_gets_both_gradients(op):
    x = leaf(5, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: pydevsync.reduce([x, x], op=op), [x])


def test_sizes_and_other_leaves(devices):
    pieces = pydevsync.scatter({"x": torch.arange(5), "tag": "a"}, devices[:3], sizes=[0, 4, 1])
    assert [(piece["x"].tolist(), piece["tag"]) for piece in pieces] == [
        ([], "a"),
        ([0, 1, 2, 3], "a"),
        ([4], "a"),
    ]
    pieces[1] = dict(reversed(pieces[1].items()))
    whole = pydevsync.gather(pieces, "cpu")
    assert (whole["x"].tolist(), whole["x"].device, whole["tag"]) == ([0, 1, 2, 3, 4], CPU, "a")
    assert pydevsync.all_reduce([{"a": None}, {"a": None}]) == [{"a": None}] * 2


def test_leaves_of_one_tree_on_several_devices(devices):
    trees = [
        [torch.ones(2).to(a), torch.ones(3).to(b)] for a, b in (devices[:2], (CPU, devices[2]))
    ]
    results = pydevsync.all_reduce(trees)
    assert [t.device for t in tree_leaves(results)] == [t.device for t in tree_leaves(trees)]
    assert_same(results, [[torch.full((2,), 2.0), torch.full((3,), 2.0)]] * 2)


def test_channels_last_is_kept(devices):
    images = torch.randn(4, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    pieces = pydevsync.scatter(images, devices[:2])
    whole = pydevsync.gather(pieces)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (*pieces, whole))
    assert_same(whole, images)


def test_complex_conjugate_and_sparse_inputs():
    z = torch.randn(3, dtype=torch.complex64)
    dense = torch.eye(4)
    assert_same(pydevsync.reduce([z, z.conj()], op="mean"), (z + z.conj()) / 2)
    assert_same(pydevsync.reduce([z.conj().imag, z.real]), z.real - z.imag)
    assert pydevsync.reduce([dense.to_sparse()] * 2).is_sparse
    assert_same(pydevsync.reduce([dense.to_sparse(), dense]), 2 * dense)
    assert_same(
        pydevsync.gather(pydevsync.scatter(dense.to_sparse(), ["cpu"] * 3)).to_dense(), dense
    )


def test_all_reduce_in_place(devices):
    a = torch.ones(3, 2, device=devices[0])
    b = torch.full((2, 3), 2.0, device=devices[1]).t()
    product = (leaf(3, 2, device=devices[0]) * a).sum()
    assert pydevsync.all_reduce_([a, b, a]) is None
    assert_same([a, b], [torch.full((3, 2), 4.0)] * 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_under_compile_vmap_and_a_default_device(devices):
    def work(x):
        return pydevsync.reduce(pydevsync.scatter({"x": x}, ["cpu", "cpu"]), op="mean")["x"]

    x = torch.randn(3, 4)
    expected = (x[:, :2] + x[:, 2:]) / 2
    assert_same(torch.vmap(work)(x), expected)
    assert_same(torch.compile(work, backend="aot_eager")(x[0]), expected[0])
    with torch.device(devices[0]):
        assert_same(work(x[0]), expected[0])
        assert_same(pydevsync.migrate([x, x[0]], devices[1]), [x, x[0]])


def test_several_threads_at_once(devices, unprobed, small_pieces):
    def work(number):
        inputs = [torch.full((700,), float(number), device=device) for device in devices[:4]]
        for _ in range(5):
            assert_same(pydevsync.all_reduce(inputs), [torch.full((700,), 4.0 * number)] * 4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


X = torch.zeros(4, 2)
PACKED = pack_sequence([X, X])


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (
            lambda: pydevsync.reduce([{"a": X}, {"b": X}]),
            ValueError,
            "trees[1] is a dict with the keys ['b']",
        ),
        (lambda: pydevsync.reduce([{"a": [X]}, {"a": X}]), ValueError, "trees[1]['a'] is float32"),
        (lambda: pydevsync.reduce([[X], [X, X]]), ValueError, "a list of 2"),
        (
            lambda: pydevsync.reduce([[X, X], [X, X[:1]]]),
            ValueError,
            "trees[1][1] is float32 (1, 2)",
        ),
        (lambda: pydevsync.all_reduce([X, X.double()]), ValueError, "trees[1] is float64"),
        (lambda: pydevsync.reduce([[X, 1], [X, 2]]), ValueError, "trees[1][1] is 2"),
        (lambda: pydevsync.reduce([[X], [None]]), ValueError, "trees[1][0] is None"),
        (lambda: pydevsync.gather([X, X.t()]), ValueError, "apart from dimension 0"),
        (lambda: pydevsync.gather([X, X[0]]), ValueError, "trees[1] is float32 (2,)"),
        (lambda: pydevsync.gather([X[0, 0]] * 2), ValueError, "unsqueeze"),
        (lambda: pydevsync.gather([PACKED] * 2), TypeError, "PackedSequence"),
        (lambda: pydevsync.gather(X), TypeError, "must be a list"),
        (lambda: pydevsync.gather([]), ValueError, "is empty"),
        (
            lambda: pydevsync.scatter({"k": X}, ["cpu"] * 2, sizes=[1, 2]),
            ValueError,
            "tree['k'] is",
        ),
        (lambda: pydevsync.scatter(X, ["cpu"] * 2, sizes=[5, -1]), ValueError, "none below 0"),
        (lambda: pydevsync.scatter(X, ["cpu"], dim=2), ValueError, "no such dimension"),
        (lambda: pydevsync.broadcast(X, ["cpu", 99]), ValueError, "devices[1] is 99"),
        (lambda: pydevsync.broadcast(X, "cpu"), TypeError, "a list of devices"),
        (
            lambda: pydevsync.reduce([[X], [X.to("meta")]]),
            pydevsync.DeviceMismatch,
            "trees[1][0] is on the meta",
        ),
        (lambda: pydevsync.reduce([X], op="add"), ValueError, "sum, mean, max, min, prod"),
        (lambda: pydevsync.reduce([X.long()], op="mean"), TypeError, "cannot hold a mean"),
        (
            lambda: pydevsync.all_reduce_([X, torch.ones(1).expand(4, 2)]),
            ValueError,
            "share memory",
        ),
        (lambda: pydevsync.all_reduce_([X, leaf(4, 2)]), ValueError, "no_grad"),
    ],
)
def test_bad_input(bad, error, words):
    with pytest.raises(error, match=re.escape(words)):
        bad()
    assert not X.any()
    assert_same(pydevsync.reduce([X + 1, X]), X + 1)


@pytest.mark.parametrize("size", [8, 100_000])
def test_freed_memory_is_never_read(devices, size):
    whole = torch.ones(2 * size)
    part = whole[size:]
    whole.untyped_storage().resize_(0)
    for bad in (
        lambda: pydevsync.reduce([part, part]),
        lambda: pydevsync.migrate(part, devices[0]),
    ):
        with pytest.raises(RuntimeError, match="no memory behind it"):
            bad()


@pytest.mark.parametrize(
    "function",
    [
        lambda v: pydevsync.reduce([v, v]),
        lambda v: pydevsync.gather([v, v]),
        lambda v: pydevsync.migrate(v, "cpu", dtype=torch.float64),
        lambda v: pydevsync.cross_entropy(v, torch.tensor([0, 1]), reduction="none", z_loss=0.1),
        lambda v: pydevsync.linear_cross_entropy(v, v, torch.tensor([0, 1]), reduction="none"),
    ],
)
def test_gradients_that_have_no_memory_or_stand_for_several(function):
    """The gradient of ``sgn`` is a zero tensor, and a vectorized Jacobian sends a batch."""
    x = leaf(2, 3)
    assert not torch.autograd.grad(function(x).sgn().sum(), x)[0].any()
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(function, x, vectorize=True),
        torch.autograd.functional.jacobian(function, x, vectorize=False),
    )
