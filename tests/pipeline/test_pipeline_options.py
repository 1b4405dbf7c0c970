"""The arguments of ``enable_pipeline``, and the count of micro-batches that follows from them."""

import pytest
import torch

import pydevsync
from pydevsync._batches import split_rules
from pydevsync._pipeline.options import count_micro_batches
from support.pipelines import ThreeStages


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batches": 0},
        {"micro_batches": 2.0},
        {"micro_batches": True},
        {"dim": "0"},
        {"scalars": "max"},
        {"in_dims": ["a"]},
    ],
)
def test_a_bad_argument_changes_nothing(options):
    model = ThreeStages.on_cpu()
    with pytest.raises((TypeError, ValueError), match=f"enable_pipeline: {next(iter(options))}"):
        pydevsync.enable_pipeline(model, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("shape", "is_floating", "requested", "count"),
    [
        pytest.param((8, 96), False, None, 3, id="ids"),
        pytest.param((8, 96), True, None, 1, id="a vector of features for each row"),
        pytest.param((8, 96, 32), True, None, 3, id="a vector of features for each token"),
        pytest.param((8, 3, 128, 128), True, None, 2, id="images"),
        pytest.param((64, 512), False, None, 8, id="four for each device"),
        pytest.param((3, 512), False, None, 3, id="no more than rows"),
        pytest.param((8, 2), False, 5, 5, id="as requested"),
        pytest.param((3, 2), False, 5, 3, id="more requested than rows"),
    ],
)
def test_the_count_of_micro_batches(shape, is_floating, requested, count):
    spec = split_rules.default_spec({"x": torch.empty(shape, device="meta")}, 0)
    floating_shapes = {shape} if is_floating else set()
    actual = count_micro_batches(
        spec, requested=requested, device_count=2, floating_shapes=floating_shapes
    )
    assert actual == count
