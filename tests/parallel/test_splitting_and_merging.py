"""DataParallel splits any arguments, and merges the outputs into those of one device."""

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import pydevsync
from cases import replicas as cases
from cases.replicas import FromFunction
from pydevsync import DataParallel, Replicated, Split, _tree
from support.models import gradients
from support.numerics import assert_same

NEAR = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


def counted_labels(x, labels):
    return (labels != -100).sum()


def run_step(model, args, kwargs):
    """Return the tensors that a step leads to, and then the leaves of its output that are none."""
    leaves, _ = _tree.flatten(model(*args, **kwargs), "test", "output")
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    other_leaves = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
    loss = 0
    for output in outputs:
        loss = loss + (output.cpu().flatten() * torch.linspace(1, 2, output.numel())).sum()
    loss.backward()
    tensors = {"outputs": outputs, "gradients": gradients(model), "buffers": list(model.buffers())}
    return tensors, other_leaves


def assert_case_matches_one_device(case, devices):
    reference, args, kwargs = case()
    expected_tensors, expected_other_leaves = run_step(reference, args, kwargs)
    module, args, kwargs = case()
    scalars = counted_labels if "labels" in kwargs else "mean"
    wrapped = DataParallel(module.to(devices[0]), devices, scalars=scalars)
    if case in cases.MATCH_OR_REFUSE:
        with pytest.raises(RuntimeError, match="Expected hidden size"):
            DataParallel(module, devices, check=False)(*args)
    tensors, other_leaves = run_step(wrapped, args, kwargs)
    torch.testing.assert_close(tensors, expected_tensors, **NEAR)
    assert other_leaves == expected_other_leaves


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    "case", cases.CASES + cases.MATCH_OR_REFUSE, ids=lambda case: case.__name__
)
def test_the_cases_match_one_device(devices, case, count):
    assert_case_matches_one_device(case, devices[:count])


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_the_cases_match_with_all_replicas_on_the_cpu(case):
    assert_case_matches_one_device(case, ["cpu"] * 3)


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 8, 9])
@pytest.mark.parametrize("scalars", ["stack", "mean"])
def test_no_row_is_dropped_or_repeated(devices, rows, scalars):
    def forward(x, names, records, array, layers, shared):
        assert len(x) == len(names) == len(records) == len(array) == len(layers[0])
        assert shared.shape == (11, 11)
        assert len(layers) == 11
        return {
            "x": x,
            "names": list(names),
            "ids": [record["id"] for record in records],
            "array": array,
            "flat": x.flatten(),
        }

    x = torch.randn(rows, 13)
    names = tuple(map(str, range(rows)))
    records = [{"id": row, "box": torch.ones(12 + row)} for row in range(rows)]
    output = DataParallel(FromFunction(forward), devices[:4], scalars=scalars)(
        x, names, records, numpy.arange(rows), [x] * 11, shared=torch.eye(11)
    )
    assert output["names"] == list(names)
    assert output["ids"] == list(range(rows))
    assert output["array"].tolist() == list(range(rows))
    assert_same([output["x"], output["flat"]], [x, x.flatten()])


def test_hints_and_another_dimension(devices):
    def forward(x, table, images):
        assert table.shape == (4, 4)
        assert len(images) == x.shape[1]
        return (
            x @ table,
            Replicated(table),
            Split(x.mean(0), 0),
            Split([image.sum() for image in images], 0),
        )

    x = torch.randn(3, 4, 4)
    table = torch.randn(4, 4)
    images = list(torch.ones(4, 4, 4))
    expected = x @ table, table, x.mean(0), [torch.tensor(16.0)] * 4
    for ids in (devices[:2], devices[:1], []):
        output = DataParallel(FromFunction(forward), ids, dim=1)(
            x, Replicated(table), Split(images, 0)
        )
        torch.testing.assert_close(output, expected, **NEAR)
    with pytest.raises(ValueError, match="but the batch has 3"):
        DataParallel(FromFunction(forward), devices[:2])(Split(x, 1), Split(x, 0), images)


def test_each_way_to_merge_scalars(devices):
    x = torch.arange(7.0)
    for scalars, expected in [("stack", [1.0, 4.0, 6.0]), ("mean", 3.0), ("sum", 10.0)]:
        output = DataParallel(FromFunction(torch.mean), devices[:3], "cpu", scalars=scalars)(x)
        assert output.is_cpu
        assert output.tolist() == pytest.approx(expected)
    assert DataParallel(FromFunction(torch.mean), devices[:3])(x[:1]).shape == (1,)
    assert DataParallel(FromFunction(torch.mean), devices[:1])(x).shape == ()
    with pytest.raises(ValueError, match="'stack', 'mean', 'sum' or a function"):
        DataParallel(FromFunction(torch.mean), scalars="max")


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda x: {"centre": x.mean(0)}, r"output\['centre'\]: it differs"),
        (lambda x: [x, float(x.sum())], r"output\[1\]"),
        (lambda x: x if x[0, 0] else None, "its type differs"),
        (lambda x: {int(x[0, 0]): x}, "its keys"),
        (lambda x: x @ x.t(), "do not fit"),
    ],
)
def test_an_unclear_merge_names_the_output(devices, forward, words):
    with pytest.raises(ValueError, match=words):
        DataParallel(FromFunction(forward), devices[:2])(torch.arange(35.0).view(7, 5))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 5, batch_first=True)

    def forward(self, x, lengths=None, labels=None):
        if lengths is None:
            return self.rnn(x)[0]
        assert lengths.is_cpu
        _, state = self.rnn(
            pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        )
        return nn.functional.cross_entropy(state[0], labels, reduction="none")


def test_what_must_stay_on_the_cpu(devices):
    model = Recurrent()
    x = torch.randn(4, 6, 3)
    lengths = torch.tensor([2, 6, 1, 3])
    labels = lengths % 5
    sequences = [row[:length] for row, length in zip(x, lengths, strict=True)]
    packed = pack_sequence(sequences, enforce_sorted=False)
    expected_losses = model(x, lengths, labels)
    expected_states = pad_packed_sequence(model(packed))
    wrapped = DataParallel(model.to(devices[0]), devices[:2])
    torch.testing.assert_close(wrapped(x, lengths, labels), expected_losses, **NEAR)
    torch.testing.assert_close(pad_packed_sequence(wrapped(packed)), expected_states, **NEAR)


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("ragged", [False, True])
def test_samples_in_a_sequence(devices, container, ragged):
    def forward(images, targets, factors):
        samples = zip(images, targets, factors, strict=True)
        return torch.stack(
            [image.sum() * target["id"] * factor for image, target, factor in samples]
        )

    heights = [3, 4, 5, 6, 7] if ragged else [3] * 5
    images = container(torch.randn(height, 4) for height in heights)
    targets = container({"id": index} for index in range(5))
    arguments = images, targets, container(range(5))
    torch.testing.assert_close(
        DataParallel(FromFunction(forward), devices[:3])(*arguments), forward(*arguments), **NEAR
    )


def test_a_batch_in_another_dimension_of_equal_chunks_is_found_and_not_guessed(devices):
    x = torch.randn(4, 6)
    assert_same(DataParallel(FromFunction(torch.t), devices[:2])(x), x.t())
    with pytest.raises(ValueError, match="may be in dimension 1"):
        DataParallel(FromFunction(torch.t), devices[:2], check=False)(x)


def test_a_subclass_that_scatters_for_itself(devices):
    class Unbalanced(DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return [(x,) for x in pydevsync.scatter(inputs[0], device_ids, sizes=[1, 4])], [{}, {}]

    assert Unbalanced(FromFunction(torch.mean), devices[:2], scalars="mean")(torch.arange(5.0)) == 2


def test_replicas_that_share_a_device_do_not_share_a_replicated_argument():
    def forward(x, offset):
        return x + offset.add_(1)

    wrapped = DataParallel(FromFunction(forward), ["cpu"] * 3, check=False)
    output = wrapped(torch.zeros(6, 2), Replicated(torch.zeros(2)))
    assert_same(output, torch.ones(6, 2))
