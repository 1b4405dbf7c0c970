"""pydevsync.distributed on real gloo ranks, with tensors on the CPU and on virtual devices.

The checks themselves are in support/, since the ranks import them. They share one file here, so
that one pool of processes serves them all.
"""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import collective_cases, disagreeing_ranks, loss_ranks, strategies, warm_ranks
from support import ranks as value_ranks
from support.collectives import NAMES, NAMES_AND_OPS
from support.rank_pool import RankPool, Ranks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]

TWO_RANKS = Ranks(2)
WHOLE_GROUPS = {"1 rank": Ranks(1), "2 ranks": TWO_RANKS, "3 ranks": Ranks(3)}
GROUPS = {**WHOLE_GROUPS, "2 of 3 ranks": Ranks(3, subgroup=(1, 2))}
VIRTUAL = pytest.param("virt", marks=pytest.mark.virtual)

on_each_group = pytest.mark.parametrize("ranks", GROUPS.values(), ids=GROUPS)
on_each_whole_group = pytest.mark.parametrize("ranks", WHOLE_GROUPS.values(), ids=WHOLE_GROUPS)


def each_check(*checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    pools = {
        device_type: RankPool(device_type, tmp_path_factory.mktemp("stores"))
        for device_type in ("cpu", "virt")
    }
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(params=["cpu", VIRTUAL])
def pool(request, pools):
    """The pool for each type of device, with a new process group."""
    pool = pools[request.param]
    pool.forget_group()
    return pool


@on_each_group
@pytest.mark.parametrize(("name", "op"), NAMES_AND_OPS)
@strategies.examples(4)
@given(data=st.data())
def test_a_collective_equals_one_process(pool, ranks, name, op, data):
    for is_lone in (True, False):
        case = data.draw(collective_cases.rank_cases(name, op, ranks.size, is_lone=is_lone))
        pool.run(value_ranks.collective_equals_one_process, ranks, case=case)


@on_each_whole_group
@pytest.mark.parametrize("name", NAMES)
def test_outputs_are_no_views(pool, ranks, name):
    pool.run(value_ranks.outputs_are_no_views, ranks, name=name)


@on_each_whole_group
@each_check(
    value_ranks.second_derivative_of_a_product,
    value_ranks.second_derivative_of_a_gather,
    value_ranks.an_unused_leaf_gets_no_gradient,
    value_ranks.a_tensor_that_requires_a_gradient_on_one_rank,
    value_ranks.in_place_on_booleans_conjugates_and_strides,
    value_ranks.a_broadcast_replaces_other_leaves,
    value_ranks.a_scatter_with_sizes,
    loss_ranks.shards_padded_to_their_own_lengths,
)
def test_values(pool, ranks, check):
    pool.run(check, ranks)


@pytest.mark.parametrize("pool", [VIRTUAL], indirect=True)
def test_a_receiver_keeps_to_the_accelerator_that_it_has_used(pool):
    pool.run(value_ranks.a_receiver_keeps_to_the_accelerator_that_it_has_used, TWO_RANKS)


@on_each_group
@pytest.mark.parametrize("dim", [0, 1, 2])
@strategies.examples(8)
@given(data=st.data())
def test_the_loss_equals_one_process(pool, ranks, dim, data):
    case = data.draw(collective_cases.sharded_loss_cases(dim, ranks.size))
    pool.run(loss_ranks.loss_equals_one_process, ranks, case=case)


@each_check(loss_ranks.confident_labels_stay_exact, loss_ranks.probabilities_of_a_ranks_own_rows)
def test_the_loss(pool, check):
    pool.run(check, TWO_RANKS)


@pytest.mark.parametrize("name", loss_ranks.UNLIKE_OPERANDS)
def test_unlike_operands_raise_on_the_cpu_and_give_nan_on_an_accelerator(pool, name):
    pool.run(loss_ranks.unlike_operands_are_noticed, TWO_RANKS, name=name)


@pytest.mark.parametrize("pool", ["cpu"], indirect=True)
def test_the_loss_beside_ddp(pool):
    pool.run(loss_ranks.beside_ddp, TWO_RANKS)


@on_each_group
@pytest.mark.parametrize("step", warm_ranks.STEPS)
def test_a_warm_call_sends_one_header(pool, ranks, step):
    pool.run(warm_ranks.a_warm_call_sends_one_header, ranks, step=step)


@on_each_whole_group
@each_check(
    warm_ranks.keys_in_any_order,
    warm_ranks.keys_in_any_order_unchecked,
    warm_ranks.python_values_are_never_stale,
    warm_ranks.forgetting_keeps_the_ranks_in_step,
)
def test_agreement(pool, ranks, check):
    pool.run(check, ranks)


@on_each_group
@each_check(
    warm_ranks.unchecked_reductions_send_no_header,
    warm_ranks.unchecked_calls_follow_changing_shapes,
)
def test_unchecked_calls(pool, ranks, check):
    pool.run(check, ranks)


@pytest.mark.parametrize("name", disagreeing_ranks.BAD_CALLS)
def test_a_bad_call_raises_on_both_ranks(pool, name):
    pool.run(disagreeing_ranks.both_ranks_raise, TWO_RANKS, name=name)


@each_check(disagreeing_ranks.a_skipped_call, disagreeing_ranks.unchecked_calls_that_disagree)
def test_ranks_out_of_step(pool, check):
    pool.run(check, TWO_RANKS)


@pytest.mark.parametrize("pool", ["cpu"], indirect=True)
@pytest.mark.parametrize(("by", "words"), [("raising", "on purpose"), ("exiting", "has ended")])
def test_a_check_that_breaks_the_group_fails_alone(pool, by, words):
    with pytest.raises(AssertionError, match=words):
        pool.run(value_ranks.the_last_rank_breaks_the_group, Ranks(3), by=by)
    pool.run(value_ranks.a_scatter_with_sizes, TWO_RANKS)
