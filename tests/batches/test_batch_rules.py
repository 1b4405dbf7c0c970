"""The rules for cutting and merging, as tables. Meta tensors show that they read no values."""

import pytest
import torch
import torch.nn.functional as F

from pydevsync import Replicated, Split
from pydevsync._batches import alternatives, cut_rules, merge_rules, trial_mode
from pydevsync._batches.merge_rules import Chunking
from pydevsync._torch_private import dispatching_to


def shaped(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("arguments", "cut"),
    [
        ({"x": shaped(8, 4), "y": shaped(8), "table": shaped(5, 4)}, {"x": 0, "y": 0}),
        ({"x": shaped(8, 4), "passages": shaped(24, 4)}, {"x": 0}),
        ({"x": shaped(2, 4), "names": ["a", "b"], "sizes": [1, 2, 3]}, {"x": 0, "names": 0}),
        ({"x": shaped(2), "layers": [shaped(2, 4)] * 2}, {"x": 0, "layers[0]": 0, "layers[1]": 0}),
        ({"rows": [shaped(3), shaped(5)]}, {"rows": 0}),
        ({"images": [shaped(3, 4)] * 2, "targets": [{}, {}]}, {"images": 0, "targets": 0}),
        ({"x": Replicated(shaped(8)), "state": Split(shaped(2, 8), 1)}, {"state": 1}),
        ({"groups": Split(shaped(24), 0), "x": Split(shaped(8), 0)}, {"groups": 0, "x": 0}),
    ],
)
def test_the_default_reading(arguments, cut):
    reading = cut_rules.default_reading(arguments, 0)
    assert {part.path: part.dim for part in reading if part.dim is not None} == cut
    assert all(part.reason for part in reading)


@pytest.mark.parametrize(
    ("lengths", "chunks", "sizes"),
    [
        ((8,), 3, [[3, 3, 2]]),
        ((24, 8), 5, [[6, 6, 6, 6], [2, 2, 2, 2]]),
        ((16, 24), 3, [[6, 6, 4], [9, 9, 6]]),
        ((8, 5), 2, [[4, 4], [3, 2]]),
        ((1,), 4, [[1]]),
    ],
)
def test_groups_of_rows_stay_with_their_sample(lengths, chunks, sizes):
    reading = alternatives.torch_spec({str(n): shaped(n) for n in lengths}, 0)
    samples = cut_rules.chunk_sizes(cut_rules.sample_count(reading), chunks, as_torch=True)
    assert list(cut_rules.sizes_by_length(reading, samples).values()) == sizes


def test_many_arguments_make_few_readings():
    arguments = {str(index): shaped(8 * (index % 3 + 1), 8) for index in range(60)}
    assert len(list(alternatives.candidate_specs(arguments, 0))) == alternatives.MAX_CANDIDATES


@pytest.mark.parametrize(
    ("rows", "shapes", "if_equal", "otherwise"),
    [
        ([4, 4], [(4, 3), (4, 3)], "cat", "cat"),
        ([4, 3], [(2, 4), (2, 3)], "cat", "cat"),
        ([4, 4], [(2, 4), (2, 4)], "first", "unclear"),
        ([4, 4], [(), ()], "reduce", "reduce"),
        ([4, 4], [(1,), (1,)], "reduce", "reduce"),
        ([4, 4], [(12, 5), (12, 5)], "unclear", "cat"),
        ([4, 4], [(7, 5), (9, 5)], "cat", "cat"),
        ([4, 4], [(1, 5), (1, 5)], "first", "cat"),
        ([4, 4], [(3,), (3,)], "first", "unclear"),
        ([4, 4], [(4,), (4, 1)], "unclear", "unclear"),
    ],
)
def test_merging_arrays(rows, shapes, if_equal, otherwise):
    choice = merge_rules.decide_for_arrays(shapes, Chunking(rows, dim=0))
    assert (choice.if_equal.action, choice.otherwise.action) == (if_equal, otherwise)


@pytest.mark.parametrize(
    ("rows", "counts", "inner_lengths", "action"),
    [
        ([4, 3], [4, 3], [{4}, {3}], "cat"),
        ([4, 4], [4, 4], [{7}, {7}], "cat"),
        ([4, 4], [4, 4], [{4}, {4}], "recurse"),
        ([4, 4], [4, 4], [{None}, {None}], "unclear"),
        ([4, 4], [3, 3], [{4}, {4}], "recurse"),
    ],
)
def test_merging_lists(rows, counts, inner_lengths, action):
    assert (
        merge_rules.decide_for_lists(counts, inner_lengths, Chunking(rows, dim=0)).action == action
    )


@pytest.mark.parametrize(
    "operation",
    [
        lambda table, index: table[index],
        lambda table, index: table.T[:, -index - 1],
        lambda table, index: table.index_put_((index,), torch.ones(())),
        lambda table, index: table.index_select(0, index),
        lambda table, index: table[:, 0].gather(0, index),
        lambda table, index: table[:, 0].scatter_add(0, index, torch.ones(2)),
        lambda table, index: table[:, 0].take(index),
        lambda table, index: F.embedding(index, table),
        lambda table, index: F.embedding_bag(index[None], table),
        lambda table, index: F.cross_entropy(table.T[:2], index),
    ],
)
def test_a_trial_refuses_an_index_before_a_gpu_would_assert(operation):
    with dispatching_to(trial_mode.TrialDispatcher(upcast=True, statistics={}).dispatch):
        operation(torch.ones(3, 4), torch.tensor([0, 2]))
        with pytest.raises(IndexError, match=r"out of bounds for a size of 3, in \w+"):
            operation(torch.ones(3, 4), torch.tensor([0, 3]))
