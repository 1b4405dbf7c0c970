"""pydevsync.distributed on real gloo ranks. The checks themselves are in ranks.py."""

import pytest
import torch

import pydevsync
from support import loss_ranks, ranks

pytestmark = pytest.mark.timeout(240)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_values_and_gradients_equal_one_process(size):
    assert pydevsync.launch(ranks.values_and_gradients, size) == ["checked"] * size


def test_disagreements_a_skipped_call_and_ddp():
    assert pydevsync.launch(ranks.two_ranks, 2) == [("checked", "checked")] * 2


def test_unlike_targets_raise_on_the_cpu_and_confident_labels_stay_exact():
    assert pydevsync.launch(loss_ranks.on_the_cpu, 2) == ["checked"] * 2


@pytest.mark.virtual
def test_on_accelerators_values_are_right_and_unlike_targets_give_nan():
    assert pydevsync.launch(loss_ranks.on_accelerators, 2) == ["checked"] * 2


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="no process group"):
        pydevsync.distributed.all_reduce(torch.ones(1))
