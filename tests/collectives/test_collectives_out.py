"""gather and reduce into the caller's tensors."""

import pytest
import torch
from tensordict import TensorDict

import pydevsync
from support.numerics import STRIDES, assert_same, strided

CPU = torch.device("cpu")


def trees_on(devices, dtype=torch.float32):
    return [
        {"large": torch.randn(31, 40).to(device, dtype), "small": [torch.randn(2, 3).to(device)]}
        for device in devices
    ]


def nans_like(tree, device, layout):
    """Return a tree of NaNs like one from ``trees_on``, but with its keys in the other order."""

    def nans(tensor):
        return strided(torch.full_like(tensor, torch.nan, device=device), layout)

    return {"small": [nans(tree["small"][0])], "large": nans(tree["large"])}


@pytest.mark.parametrize("layout", STRIDES)
@pytest.mark.parametrize("out_index", [None, 0, 5], ids=["cpu", "beside an input", "elsewhere"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("gather", {"dim": 0}), ("gather", {"dim": 1}), ("reduce", {"op": "mean"})],
)
def test_out_is_filled_and_returned(devices, small_pieces, name, options, out_index, layout):
    collective = getattr(pydevsync, name)
    trees = trees_on(devices[:3], torch.bfloat16)
    expected = collective(trees, **options)
    out = nans_like(expected, CPU if out_index is None else devices[out_index], layout)
    large = out["large"]
    assert collective(trees, out=out, **options) is out
    assert out["large"] is large
    assert_same(out, expected)


@pytest.mark.virtual
@pytest.mark.parametrize("name", ["gather", "reduce"])
def test_a_loop_allocates_no_result(devices, name):
    inputs = [torch.randn(50_000).to(devices[0]) for _ in range(3)]
    out = getattr(pydevsync, name)(inputs)
    torch.accelerator.reset_peak_memory_stats(0)
    getattr(pydevsync, name)(inputs, out=out)
    assert torch.accelerator.max_memory_allocated(0) == torch.accelerator.memory_allocated(0)


@pytest.mark.parametrize("index", range(3))
def test_out_may_be_one_of_the_trees(devices, small_pieces, index):
    trees = trees_on(devices[:3])
    expected = pydevsync.reduce(trees)
    assert_same(pydevsync.reduce(trees, out=trees[index]), expected)


@pytest.mark.parametrize("shift", [-7, 1, 999])
def test_out_may_overlap_an_input(shift):
    memory = torch.randn(5000)
    first = memory[1000:2000]
    second = torch.randn(1000)
    expected = first + second
    out = memory[1000 + shift : 2000 + shift]
    assert_same(pydevsync.reduce([first, second], out=out), expected)
    expected = torch.cat([second, first])
    out = memory[1000 + shift : 3000 + shift]
    assert_same(pydevsync.gather([second, first], out=out), expected)


def test_a_backward_pass_notices_that_out_was_overwritten():
    weight = torch.ones(3, requires_grad=True)
    out = torch.ones(3)
    loss = (weight * out).sum()
    pydevsync.reduce([torch.ones(3), torch.ones(3)], out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_are_averaged_without_gradients():
    layers = [torch.nn.Linear(2, 2) for _ in range(3)]
    expected = (layers[0].weight + layers[1].weight) / 2
    trees = [dict(layer.named_parameters()) for layer in layers]
    with torch.no_grad():
        pydevsync.reduce(trees[:2], op="mean", out=trees[2])
    assert_same(layers[2].weight, expected)


def test_other_leaves_come_from_the_trees():
    out = {"sum": torch.empty(2), "step": 1}
    result = pydevsync.reduce([{"sum": torch.ones(2), "step": 2}] * 2, out=out)
    assert result["sum"] is out["sum"]
    assert result["step"] == 2
    assert out["sum"].tolist() == [2, 2]


def test_tensordicts_are_gathered_into_one():
    parts = [TensorDict({"x": torch.randn(rows, 2)}, [rows]) for rows in (2, 3)]
    out = TensorDict({"x": torch.empty(5, 2)}, [5])
    pydevsync.gather(parts, out=out)
    assert_same(out["x"], torch.cat(parts)["x"])


@pytest.mark.slow
def test_out_compiles_in_one_graph():
    def total(first, second, out):
        return pydevsync.reduce([first, second], out=out)

    torch.compiler.reset()
    out = torch.empty(3)
    torch.compile(total, fullgraph=True, backend="eager")(torch.ones(3), torch.ones(3), out)
    assert out.tolist() == [2, 2, 2]


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(3)


# For each fault, what makes the second tensor of out from the first, and the error.
BAD = {
    "structure": (lambda first: (torch.zeros(3),), r"out\[1\] is .*tuple.*one structure"),
    "no tensor": (lambda first: 3, r"out\[1\] is .*must be a tensor"),
    "shape": (lambda first: torch.zeros(4), r"out\[1\] is .*result's shape \(3,\)"),
    "dtype": (lambda first: torch.zeros(3).double(), "its dtype torch.float32"),
    "meta": (lambda first: torch.zeros(3, device="meta"), "cannot hold values"),
    "gradient": (lambda first: torch.zeros(3, requires_grad=True), "requires a gradient"),
    "expanded": (lambda first: torch.zeros(1).expand(3), "elements that share memory"),
    "twice": (lambda first: first, "shares memory with another"),
    "inference": (lambda first: inference_tensor(), "inference mode"),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_out_is_refused_before_anything_is_written(fault):
    make, message = BAD[fault]
    first = torch.zeros(3)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        pydevsync.reduce([[torch.ones(3), torch.ones(3)]] * 2, out=[first, make(first)])
    assert not first.any()


def test_out_loses_no_gradient_and_agrees_with_device(devices):
    with pytest.raises(ValueError, match=r"trees\[1\] requires a gradient"):
        pydevsync.gather([torch.ones(1), torch.ones(1, requires_grad=True)], out=torch.zeros(2))
    with pytest.raises(pydevsync.DeviceMismatch, match="the result goes where out is"):
        pydevsync.gather([torch.ones(1)] * 2, devices[0], out=torch.zeros(2))
