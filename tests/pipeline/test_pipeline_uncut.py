"""A call that would be wrong in micro-batches runs uncut, and a warning says why."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pydevsync
from support.pipelines import (
    PIPELINE_MARKS,
    ThreeStages,
    assert_close,
    mse_of_body,
    random_batch,
    rows_seen_by,
    run_step,
)

pytestmark = PIPELINE_MARKS


def in_batch_negatives(model, x, y):
    scores = model.body(x) @ y.to(model.last).T
    return F.cross_entropy(scores, torch.arange(len(x), device=model.last))


def largest(model, x, y):
    return model.body(x).max()


def functional_batch_norm(model, x, y):
    return F.batch_norm(model.body(x), None, None, training=True)


def keeps_a_loss(model, x, y):
    out = model.body(x)
    model.extra_loss = out.square().mean()
    return out


def passes_a_tensor_through_an_attribute(model, x, y):
    model.skip = x.to(model.first)
    out = model.body(x).to(model.first) + model.skip
    model.skip = None
    return out


def writes_a_buffer(model, x, y):
    out = model.body(x)
    model.layers[2].bias.data.lerp_(out.detach().mean(0), 0.5)
    return out.detach() + model.layers[0].bias.to(model.last)


def normalizes_a_gradient(model, x, y):
    out = model.body(x)
    if out.requires_grad:
        out.register_hook(lambda gradient: gradient / gradient.norm())
    return out


def attacks_its_input(model, x, y):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model.body(x).sum(), x)
    return model.body(x.detach() + slope)


def returns_a_number(model, x, y):
    return model.body(x), len(x)


def writes_an_argument(model, x, y):
    return model.body(x.mul_(2))


@pytest.mark.parametrize(
    ("forward_fn", "reason"),
    [
        (in_batch_negatives, "in-batch negatives"),
        (largest, "no sum or mean"),
        (functional_batch_norm, "batch norm"),
        (keeps_a_loss, "keeps a tensor in extra_loss"),
        (passes_a_tensor_through_an_attribute, "could not be tried"),
        (writes_a_buffer, "keeps a tensor in a buffer"),
        (returns_a_number, r"cannot merge output\[1\]"),
        (normalizes_a_gradient, "a tensor's hook"),
        (attacks_its_input, "a backward pass inside"),
        (writes_an_argument, "writes to its arguments"),
    ],
)
def test_a_call_that_would_differ_runs_uncut_and_says_why_once(devices, forward_fn, reason):
    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    reference = ThreeStages.on_cpu(forward_fn)
    with pytest.warns(pydevsync.DeviceWarning, match=f"ThreeStages runs uncut, since.*{reason}"):
        assert_close(run_step(model, *random_batch()), run_step(reference, *random_batch()))
    assert_close(run_step(model, *random_batch(seed=1)), run_step(reference, *random_batch(seed=1)))


def test_a_number_that_equal_micro_batches_share_is_not_taken_for_the_calls(devices):
    model = pydevsync.enable_pipeline(ThreeStages(devices, returns_a_number), micro_batches=2)
    with pytest.warns(pydevsync.DeviceWarning, match="a Python value in its output"):
        assert model(*random_batch(4))[1] == 4


def test_a_later_call_whose_outputs_do_not_fit_together_runs_uncut(devices):
    def forward_fn(model, x, y):
        return model.body(x)[:, : int(x.max())]

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    model(torch.full((8, 6), 3.0))
    with pytest.warns(pydevsync.DeviceWarning, match="its pieces do not fit"):
        assert model(torch.arange(8.0)[:, None].repeat(1, 6) // 2).shape == (8, 3)


def test_batch_norm_is_cut_only_in_eval_mode_or_without_the_check(devices):
    model = pydevsync.enable_pipeline(
        ThreeStages(devices, middle=nn.BatchNorm1d(6)), micro_batches=4
    )
    with rows_seen_by(model.middle) as sizes:
        with pytest.warns(pydevsync.DeviceWarning, match="batch norm in training"):
            model(*random_batch())
        model.eval()(*random_batch())
        pydevsync.enable_pipeline(model, micro_batches=2, check=False).train()(*random_batch())
    assert sizes == [8, 2, 2, 2, 2, 4, 4]


def test_a_backward_hook_gets_the_whole_batch(devices):
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4)
    sizes = []
    model.middle.register_full_backward_hook(lambda _, inputs, outputs: sizes.append(len(*outputs)))
    with pytest.warns(pydevsync.DeviceWarning, match="backward hook"):
        run_step(model, *random_batch())
    assert sizes == [8]


@pytest.mark.parametrize("is_an_argument", [True, False])
def test_a_term_that_starts_at_zero_is_checked_again(devices, monkeypatch, is_an_argument):
    def forward_fn(model, x, y, weight=None):
        weight = model.weight if weight is None else weight
        return mse_of_body(model, x, y) + weight * in_batch_negatives(model, x, y)

    def call(model, weight):
        model.weight = weight
        if is_an_argument:
            return run_step(model, *random_batch(), weight=weight)
        return run_step(model, *random_batch())

    if not is_an_argument:
        monkeypatch.setattr("pydevsync._pipeline.check._CALLS_THAT_ARE_CHECKED_AGAIN", (2,))
    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    call(model, 0.0)
    with pytest.warns(pydevsync.DeviceWarning, match="runs uncut"):
        assert_close(call(model, 1.0), call(ThreeStages.on_cpu(forward_fn), 1.0))


def test_a_hook_that_is_added_later_and_keeps_features_gets_the_whole_batch(devices):
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4)
    model(*random_batch())
    features = []
    model.middle.register_forward_hook(lambda module, args, out: features.append(out))
    with pytest.warns(pydevsync.DeviceWarning, match="keeps a tensor in a list"):
        model(*random_batch())
    assert [len(feature) for feature in features] == [8]
