"""The pipeline finds how to split each argument, and how to merge each output."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pydevsync
from support.pipelines import (
    PIPELINE_MARKS,
    ThreeStages,
    assert_close,
    assert_pipelined_and_right,
    mse_of_body,
    random_batch,
    random_input,
    rows_seen_by,
    run_step,
)

pytestmark = PIPELINE_MARKS


def masked_mean(model, x, mask):
    mask = mask.to(model.last)
    return (model.body(x).square() * mask).sum() / mask.sum()


def mean_that_ignores_its_mask(model, x, mask):
    return (model.body(x) * mask.to(model.last)).square().mean()


def mean_of_a_selection(model, x, mask):
    return model.body(x)[mask.to(model.last) > 0].square().mean()


def mean_by_a_derived_mask(model, x, mask):
    kept = (mask * (torch.arange(6) > 2)).to(model.last)
    return (model.body(x).square() * kept).sum() * (1 / kept.sum())


@pytest.mark.parametrize(
    "forward_fn",
    [masked_mean, mean_that_ignores_its_mask, mean_of_a_selection, mean_by_a_derived_mask],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_first_mask_of_ones_decides_nothing(devices, forward_fn, dtype):
    mask = torch.rand(8, 6) > 0.4
    mask[2:4] = False
    calls = [(random_input(), variant.to(dtype)) for variant in (torch.ones(8, 6), mask)]
    assert_pipelined_and_right(devices, forward_fn, calls)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_loss_with_its_own_ignore_index_and_class_weights(devices, scale, weighted):
    def forward_fn(model, x, y):
        logits = model.body(x)
        weight = torch.arange(1, 7).to(logits) if weighted else None
        loss = F.cross_entropy(logits, y.to(model.last), weight, ignore_index=1)
        return loss if scale is None else scale * loss

    labels = [torch.tensor([2, 3, 4, 5] * 2), torch.tensor([2, 1, 1, 1, 0, 5, 1, 3])]
    assert_pipelined_and_right(
        devices, forward_fn, [(random_input(), variant) for variant in labels]
    )


def test_equal_losses_of_a_head_that_starts_at_zero_hide_no_weights(devices):
    def zeroed(model):
        for parameter in model.layers[2].parameters():
            nn.init.zeros_(parameter)
        return model

    def forward_fn(model, x, mask):
        mask = mask.to(model.last)
        return (F.softplus(model.body(x)) * mask).sum() / mask.sum()

    mask = torch.rand(8, 6) > torch.linspace(0, 0.8, 8)[:, None]
    model = pydevsync.enable_pipeline(zeroed(ThreeStages(devices, forward_fn)), micro_batches=4)
    expected = run_step(
        zeroed(ThreeStages.on_cpu(forward_fn)).double(), random_input().double(), mask
    )
    assert_close(run_step(model, random_input(), mask), expected)


def test_each_output_has_its_own_reduction(devices):
    def forward_fn(model, x, y):
        out = model.body(x)
        return {
            "mean": out.square().mean(),
            "sum": out.sum(),
            "count": (out > 0).sum(),
            "columns": out.mean(0),
            "constant": model.layers[0].bias.sum(),
            "width": torch.tensor(6),
            "zero": out.new_zeros(()),
            "rows": [out, out.T],
        }

    assert_pipelined_and_right(devices, forward_fn, [random_batch(), random_batch(9, seed=1)])


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("scalars", ["mean", lambda x, y: len(x)])
def test_the_option_scalars_states_the_reduction(devices, scalars, check):
    assert_pipelined_and_right(
        devices, mse_of_body, [random_batch(), random_batch(9)], scalars=scalars, check=check
    )


def test_stack_gives_a_value_for_each_micro_batch(devices):
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4, scalars="stack")
    assert model(*random_batch()).shape == (4,)


def test_dim_in_dims_and_out_dims(devices):
    def forward_fn(model, x, table):
        return model.body(x + table.sum(1, keepdim=True)), table * 2

    x = torch.randn(3, 8, 6)
    table = torch.randn(3, 8, 6)
    options = {"dim": 1, "in_dims": {"y": None}, "out_dims": (1, None), "check": False}
    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4, **options)
    with rows_seen_by(model.middle) as lengths:
        assert_close(run_step(model, x, table), run_step(ThreeStages.on_cpu(forward_fn), x, table))
    assert lengths == [3] * 4  # four micro-batches, each whole in the first dimension


def test_the_trial_finds_a_table_with_the_batchs_length(devices):
    def forward_fn(model, x, table):
        return model.body(x) @ table.to(model.last).T

    assert_pipelined_and_right(devices, forward_fn, [random_batch()])
