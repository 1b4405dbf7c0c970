"""The rules for splitting, as tables. Meta tensors show that they read no values."""

import pytest
import torch

from pydevsync import Replicated, Split
from pydevsync._batches import alternatives, split_rules


def meta_tensor(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("arguments", "split_dims"),
    [
        (
            {"x": meta_tensor(8, 4), "y": meta_tensor(8), "table": meta_tensor(5, 4)},
            {"x": 0, "y": 0},
        ),
        ({"x": meta_tensor(8, 4), "passages": meta_tensor(24, 4)}, {"x": 0}),
        ({"x": meta_tensor(2, 4), "names": ["a", "b"], "sizes": [1, 2, 3]}, {"x": 0, "names": 0}),
        (
            {"x": meta_tensor(2), "layers": [meta_tensor(2, 4)] * 2},
            {"x": 0, "layers[0]": 0, "layers[1]": 0},
        ),
        ({"rows": [meta_tensor(3), meta_tensor(5)]}, {"rows": 0}),
        ({"images": [meta_tensor(3, 4)] * 2, "targets": [{}, {}]}, {"images": 0, "targets": 0}),
        ({"x": Replicated(meta_tensor(8)), "state": Split(meta_tensor(2, 8), 1)}, {"state": 1}),
        (
            {"groups": Split(meta_tensor(24), 0), "x": Split(meta_tensor(8), 0)},
            {"groups": 0, "x": 0},
        ),
    ],
)
def test_the_default_spec(arguments, split_dims):
    spec = split_rules.default_spec(arguments, 0)
    assert {entry.path: entry.dim for entry in spec if entry.dim is not None} == split_dims
    assert all(entry.reason for entry in spec)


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
    spec = alternatives.torch_spec({str(length): meta_tensor(length) for length in lengths}, 0)
    sample_counts = split_rules.chunk_sizes(split_rules.sample_count(spec), chunks, as_torch=True)
    assert list(split_rules.sizes_by_length(spec, sample_counts).values()) == sizes


def test_many_arguments_make_few_candidates():
    arguments = {str(index): meta_tensor(8 * (index % 3 + 1), 8) for index in range(60)}
    assert len(list(alternatives.candidate_specs(arguments, 0))) == alternatives.MAX_CANDIDATES
