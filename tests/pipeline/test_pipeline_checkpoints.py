"""Activation checkpoints inside and around a pipelined model."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import pydevsync
from pydevsync._pipeline import checkpoints
from pydevsync.testing import check_streams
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


def test_a_composable_checkpoint_runs_uncut(devices):
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4)
    composable_checkpoint(model.middle)
    with pytest.warns(pydevsync.DeviceWarning, match="this kind of checkpoint"):
        actual = run_step(model, *random_batch())
    assert_close(
        actual, run_step(ThreeStages.on_cpu().double(), *map(torch.Tensor.double, random_batch()))
    )


def test_a_checkpoint_that_goes_past_the_patch_runs_uncut(devices, monkeypatch):
    def forward_fn(model, x, y):
        return checkpoint(mse_of_body, model, x, y, use_reentrant=False)

    monkeypatch.setattr(checkpoints, "patched", contextlib.nullcontext)
    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    with pytest.warns(pydevsync.DeviceWarning, match="this kind of checkpoint"):
        model(*random_batch())
    with rows_seen_by(model.middle) as sizes:
        model(*random_batch())
    assert sizes == [8]


def test_an_unused_reentrant_checkpoint_leaves_no_gradient(devices):
    def forward_fn(model, x, y):
        hidden = model.layers[0](x.to(model.first))
        unused = checkpoint(model.layers[1], hidden.to(model.second), use_reentrant=True)
        return model.layers[2](hidden.to(model.last)), unused

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    model(*random_batch())[0].sum().backward()
    assert [layer.weight.grad is None for layer in model.layers] == [False, True, False]


@pytest.mark.virtual
def test_an_input_that_a_reentrant_checkpoint_both_uses_and_copies_does_not_race(devices):
    """Its gradient is the sum of one from its own device and one that is sent back."""

    def two_branches(model, hidden):
        near = hidden.tanh()
        far = model.layers[1](hidden.to(model.second))
        return far, near

    def forward_fn(model, x, y):
        hidden = model.layers[0](x.to(model.first))
        far, near = checkpoint(two_branches, model, hidden, use_reentrant=True)
        return model.layers[2](far.to(model.last) + near.to(model.last))

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    run_step(model, *random_batch())
    with check_streams():
        actual = run_step(model, *random_batch())
    assert_close(actual, run_step(ThreeStages.on_cpu(forward_fn), *random_batch()))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("where", ["around all devices", "around a return"])
def test_dropout_in_a_checkpoint_over_several_devices(devices, where, use_reentrant):
    """The output is the masks, and so is the input's gradient, if they are replayed."""

    def masked(model, x):
        for device in (model.first, model.second, model.last):
            x = F.dropout(x.to(device))
        return F.dropout(x.to(model.first)) if where == "around a return" else x

    def forward_fn(model, x, y):
        return checkpoint(masked, model, x, use_reentrant=use_reentrant)

    model = pydevsync.enable_pipeline(
        ThreeStages(devices, forward_fn), micro_batches=4, check=False
    )
    x = torch.ones(8, 60, device=devices[0], requires_grad=True)
    out = model(x)
    out.sum().backward()
    assert out.any() and torch.equal(x.grad.cpu(), out.detach().cpu())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_model_inside_a_checkpoint_runs_uncut(devices, use_reentrant):
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4, check=False)
    x = torch.ones(8, 6, device=devices[0], requires_grad=True)
    with rows_seen_by(model.layers[0]) as sizes:
        checkpoint(model, x, x, use_reentrant=use_reentrant).backward()
    assert sizes == [8, 8]


def test_a_subclass_of_torchs_checkpoint_keeps_its_own_backward(devices):
    class Doubling(CheckpointFunction):
        @staticmethod
        def backward(ctx, gradient):
            return CheckpointFunction.backward(ctx, 2 * gradient)

    def forward_fn(model, x, y):
        return Doubling.apply(torch.tanh, True, model.body(x))

    model = pydevsync.enable_pipeline(
        ThreeStages(devices, forward_fn), micro_batches=4, check=False
    )
    assert_close(
        run_step(model, *random_batch()), run_step(ThreeStages.on_cpu(forward_fn), *random_batch())
    )
