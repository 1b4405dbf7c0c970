"""The search for a cut, and the costs that it compares, on records that are written by hand."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pydevsync._planning.groups import Group
from pydevsync._planning.record import FIRST_PART, Record, Use
from pydevsync._planning.search import Search
from pydevsync._planning.segments import Segment, SegmentCosts

FIRST = FIRST_PART
SECOND = FIRST_PART + 1


def new_record():
    return Record(block_bytes=1, guess_equal_rows=False)


def costs_of(record, group_count):
    """Return the costs of a record in which each part is a group."""
    record.end_forward()
    return SegmentCosts(record, [Group([FIRST_PART + index]) for index in range(group_count)])


def all_cuts(group_count, device_count):
    for inner in itertools.combinations_with_replacement(range(group_count + 1), device_count - 1):
        yield [Segment(start, stop) for start, stop in itertools.pairwise([0, *inner, group_count])]


@given(
    layers=st.lists(
        st.fixed_dictionaries(
            {
                "weights": st.integers(1, 50),
                "workspace": st.integers(0, 50),
                "work": st.integers(0, 9),
            }
        ),
        min_size=1,
        max_size=6,
    ),
    limits=st.lists(st.integers(0, 200), min_size=1, max_size=3),
)
def test_the_search_finds_the_best_of_all_cuts(layers, limits):
    record = new_record()
    for owner, layer in enumerate(layers, FIRST_PART):
        record.allocate(layer["weights"], owner, Use.WEIGHTS)
        record.free(record.allocate(layer["workspace"], owner))
        record.add_work(owner, operations=layer["work"])
    costs = costs_of(record, len(layers))

    def shortfall(cut):
        return max(
            costs.needed(segment) - limit for segment, limit in zip(cut, limits, strict=True)
        )

    def unevenness(cut):
        work = [costs.work(segment) for segment in cut]
        return max(work), sum(amount**2 for amount in work)

    search = Search(costs, limits, root_stage=0)
    cuts = list(all_cuts(len(layers), len(limits)))
    fitting = [cut for cut in cuts if shortfall(cut) <= 0]
    if fitting:
        best = search.most_even()
        assert [index for segment in best for index in segment.groups] == list(range(len(layers)))
        assert shortfall(best) <= 0
        assert unevenness(best) == min(map(unevenness, fitting))
    else:
        assert search.most_even() is None
        assert shortfall(search.nearest_to_fitting()) == min(map(shortfall, cuts))


def test_a_copy_within_a_device_is_not_made_and_keeps_its_source_alive():
    record = new_record()
    source = record.allocate(100, FIRST)
    copy = record.allocate(100, SECOND)
    copy.source = source
    record.free(source)
    record.allocate(7, SECOND)
    record.free(copy)
    costs = costs_of(record, group_count=2)
    peaks = [costs.peak(segment) for segment in (Segment(0, 1), Segment(1, 2), Segment(0, 2))]
    assert peaks == [100, 107, 107]


@pytest.mark.parametrize(("has_guesses", "needed"), [(False, 1020), (True, 1040)])
def test_the_margin_is_larger_where_sizes_were_guessed(has_guesses, needed):
    record = new_record()
    record.has_guesses = has_guesses
    record.allocate(1000, FIRST)
    assert costs_of(record, group_count=1).needed(Segment(0, 1)) == needed
