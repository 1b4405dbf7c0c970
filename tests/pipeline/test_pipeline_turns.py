"""The order in which micro-batches get the turn. They only name devices, so none are needed."""

import pytest
import torch

from pydevsync._parallel.workers import Pool
from pydevsync._pipeline.schedule import Schedule


def device(index):
    return torch.device("cuda", index)


def order_of_work(route, micro_batches):
    """Return the pairs (micro-batch, device) in the order in which their work is queued."""
    order = []

    def follow_route(schedule, progress):
        for index in route:
            if device(index) != progress.device:
                progress.move(device(index))
                if not schedule.may_run(progress):
                    schedule.pass_turn(progress)
            order.append((progress.index, index))

    Schedule([follow_route] * micro_batches, first_device=device(route[0]), pool=Pool()).run()
    return order


def test_micro_batches_that_never_return_to_a_device_run_one_after_another():
    assert order_of_work([0, 1], micro_batches=2) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_tied_head_waits_for_the_first_stages_of_all_micro_batches():
    first_phase = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)]
    heads = [(0, 0), (1, 0), (2, 0)]
    assert order_of_work([0, 1, 0], micro_batches=3) == first_phase + heads


def test_no_micro_batch_starts_after_an_error():
    started = []

    def fail_in_the_second(schedule, progress):
        started.append(progress.index)
        if progress.index == 1:
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        Schedule([fail_in_the_second] * 4, first_device=device(0), pool=Pool()).run()
    assert started == [0, 1]
