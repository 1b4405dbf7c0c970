"""The rules for merging, as tables of shapes."""

import pytest

from pydevsync._batches import merge_rules
from pydevsync._batches.merge_rules import Chunking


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
    decision = merge_rules.decide_for_arrays(shapes, Chunking(rows, dim=0))
    assert (decision.if_equal.action, decision.otherwise.action) == (if_equal, otherwise)


@pytest.mark.parametrize(
    ("rows", "item_counts", "array_lengths", "action"),
    [
        ([4, 3], [4, 3], [{4}, {3}], "cat"),
        ([4, 4], [4, 4], [{7}, {7}], "cat"),
        ([4, 4], [4, 4], [{4}, {4}], "recurse"),
        ([4, 4], [4, 4], [{None}, {None}], "unclear"),
        ([4, 4], [3, 3], [{4}, {4}], "recurse"),
    ],
)
def test_merging_lists(rows, item_counts, array_lengths, action):
    assert (
        merge_rules.decide_for_lists(item_counts, array_lengths, Chunking(rows, dim=0)).action
        == action
    )
