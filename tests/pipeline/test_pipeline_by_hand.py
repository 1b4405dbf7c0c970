"""The pipeline on models that place their own parts, and on those that it must not cut."""

import contextlib
import gc
import io
import os
import signal
import sys
import threading
import time
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import pydevsync
from pydevsync._pipeline import checkpoints
from pydevsync._transport.streams import on_streams
from pydevsync.testing import check_streams, traffic
from support.pipelines import assert_close, busy_devices, rows_seen_by, step

pytestmark = [pytest.mark.distinct_devices(2), pytest.mark.filterwarnings("error:enable_pipeline")]
CPU = torch.device("cpu")


def plain(model, x, y):
    return F.mse_loss(model.body(x), y.to(model.last))


class Split(nn.Module):
    """Three layers on three devices. ``work`` is its ``forward``."""

    def __init__(self, devices, work=plain, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(6, 6).to(device) for device in devices[:3])
        self.middle = (middle or nn.Tanh()).to(devices[1])
        self.first, self.second, self.last = devices[:3]
        self.work = work

    def body(self, x):
        x = self.layers[0](x.to(self.first, self.layers[0].weight.dtype))
        x = self.middle(self.layers[1](x.to(self.second)))
        return self.layers[2](x.to(self.last))

    def forward(self, x, y=None, **options):
        return self.work(self, x, y, **options)


def rows(count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, 6, generator=generator), torch.randn(count, 6, generator=generator)


def is_cut_and_right(devices, work, calls, **options):
    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, **options)
    reference = Split([CPU] * 3, work).double()
    for call in calls:
        exact = [value.double() if value.is_floating_point() else value for value in call]
        step(model, *call)
        assert_close(step(model, *call), step(reference, *exact))
    with rows_seen_by(model.layers[0]) as sizes:
        model(*calls[0])
    return sizes == [2] * 4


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
    "work", [masked_mean, mean_that_ignores_its_mask, mean_of_a_selection, mean_by_a_derived_mask]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_first_mask_of_ones_decides_nothing(devices, work, dtype):
    mask = torch.rand(8, 6) > 0.4
    mask[2:4] = False
    calls = [(rows()[0], each.to(dtype)) for each in (torch.ones(8, 6), mask)]
    assert is_cut_and_right(devices, work, calls)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_loss_with_its_own_ignore_index_and_class_weights(devices, scale, weighted):
    def work(model, x, y):
        logits = model.body(x)
        weight = torch.arange(1, 7).to(logits) if weighted else None
        loss = F.cross_entropy(logits, y.to(model.last), weight, ignore_index=1)
        return loss if scale is None else scale * loss

    labels = [torch.tensor([2, 3, 4, 5] * 2), torch.tensor([2, 1, 1, 1, 0, 5, 1, 3])]
    assert is_cut_and_right(devices, work, [(rows()[0], each) for each in labels])


def test_equal_losses_of_a_head_that_starts_at_zero_hide_no_weights(devices):
    def zeroed(model):
        for parameter in model.layers[2].parameters():
            nn.init.zeros_(parameter)
        return model

    def work(model, x, mask):
        mask = mask.to(model.last)
        return (F.softplus(model.body(x)) * mask).sum() / mask.sum()

    mask = torch.rand(8, 6) > torch.linspace(0, 0.8, 8)[:, None]
    model = pydevsync.enable_pipeline(zeroed(Split(devices, work)), micro_batches=4)
    expected = step(zeroed(Split([CPU] * 3, work)).double(), rows()[0].double(), mask)
    assert_close(step(model, rows()[0], mask), expected)


@pytest.mark.parametrize("is_an_argument", [True, False])
def test_a_term_that_starts_at_zero_is_checked_again(devices, monkeypatch, is_an_argument):
    def work(model, x, y, weight=None):
        weight = model.weight if weight is None else weight
        return plain(model, x, y) + weight * in_batch_negatives(model, x, y)

    def call(model, weight):
        model.weight = weight
        return step(model, *rows(), **({"weight": weight} if is_an_argument else {}))

    if not is_an_argument:
        monkeypatch.setattr("pydevsync._pipeline.check._CALLS_THAT_ARE_CHECKED_AGAIN", (2,))
    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    call(model, 0.0)
    with pytest.warns(pydevsync.DeviceWarning, match="runs uncut"):
        assert_close(call(model, 1.0), call(Split([CPU] * 3, work), 1.0))


def test_each_output_has_its_own_merge(devices):
    def work(model, x, y):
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

    assert is_cut_and_right(devices, work, [rows(), rows(9, seed=1)])


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("scalars", ["mean", lambda x, y: len(x)])
def test_a_stated_merge(devices, scalars, check):
    assert is_cut_and_right(devices, plain, [rows(), rows(9)], scalars=scalars, check=check)


def test_stack_gives_a_value_for_each_micro_batch(devices):
    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4, scalars="stack")
    assert model(*rows()).shape == (4,)


def test_dim_in_dims_and_out_dims(devices):
    def work(model, x, table):
        return model.body(x + table.sum(1, keepdim=True)), table * 2

    x, table = torch.randn(3, 8, 6), torch.randn(3, 8, 6)
    options = {"dim": 1, "in_dims": {"y": None}, "out_dims": (1, None), "check": False}
    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, **options)
    assert_close(step(model, x, table), step(Split([CPU] * 3, work), x, table))


def test_the_trial_finds_a_table_with_the_batchs_length(devices):
    def work(model, x, table):
        return model.body(x) @ table.to(model.last).T

    assert is_cut_and_right(devices, work, [rows()])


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
    ("work", "cause"),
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
def test_a_call_that_would_differ_runs_uncut_and_says_why_once(devices, work, cause):
    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    reference = Split([CPU] * 3, work)
    with pytest.warns(pydevsync.DeviceWarning, match=f"Split runs uncut, since.*{cause}"):
        assert_close(step(model, *rows()), step(reference, *rows()))
    assert_close(step(model, *rows(seed=1)), step(reference, *rows(seed=1)))


def test_a_number_that_equal_micro_batches_share_is_not_taken_for_the_calls(devices):
    model = pydevsync.enable_pipeline(Split(devices, returns_a_number), micro_batches=2)
    with pytest.warns(pydevsync.DeviceWarning, match="a Python value in its output"):
        assert model(*rows(4))[1] == 4


def test_a_later_call_whose_outputs_do_not_fit_together_runs_uncut(devices):
    def work(model, x, y):
        return model.body(x)[:, : int(x.max())]

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    model(torch.full((8, 6), 3.0))
    with pytest.warns(pydevsync.DeviceWarning, match="its pieces do not fit"):
        assert model(torch.arange(8.0)[:, None].repeat(1, 6) // 2).shape == (8, 3)


def test_batch_norm_is_cut_only_in_eval_mode_or_without_the_check(devices):
    model = pydevsync.enable_pipeline(Split(devices, middle=nn.BatchNorm1d(6)), micro_batches=4)
    with rows_seen_by(model.middle) as sizes:
        with pytest.warns(pydevsync.DeviceWarning, match="batch norm in training"):
            model(*rows())
        model.eval()(*rows())
        pydevsync.enable_pipeline(model, micro_batches=2, check=False).train()(*rows())
    assert sizes == [8, 2, 2, 2, 2, 4, 4]


def test_a_backward_hook_gets_the_whole_batch(devices):
    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4)
    sizes = []
    model.middle.register_full_backward_hook(lambda _, inputs, outputs: sizes.append(len(*outputs)))
    with pytest.warns(pydevsync.DeviceWarning, match="backward hook"):
        step(model, *rows())
    assert sizes == [8]


def test_a_composable_checkpoint_runs_uncut(devices):
    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4)
    composable_checkpoint(model.middle)
    with pytest.warns(pydevsync.DeviceWarning, match="this kind of checkpoint"):
        actual = step(model, *rows())
    assert_close(actual, step(Split([CPU] * 3).double(), *map(torch.Tensor.double, rows())))


def test_a_checkpoint_that_goes_past_the_patch_runs_uncut(devices, monkeypatch):
    def work(model, x, y):
        return checkpoint(plain, model, x, y, use_reentrant=False)

    monkeypatch.setattr(checkpoints, "patched", contextlib.nullcontext)
    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    with pytest.warns(pydevsync.DeviceWarning, match="this kind of checkpoint"):
        model(*rows())
    with rows_seen_by(model.middle) as sizes:
        model(*rows())
    assert sizes == [8]


def test_an_unused_reentrant_checkpoint_leaves_no_gradient(devices):
    def work(model, x, y):
        hidden = model.layers[0](x.to(model.first))
        unused = checkpoint(model.layers[1], hidden.to(model.second), use_reentrant=True)
        return model.layers[2](hidden.to(model.last)), unused

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    model(*rows())[0].sum().backward()
    assert [layer.weight.grad is None for layer in model.layers] == [False, True, False]


@pytest.mark.virtual
def test_a_tensor_from_the_models_own_stream_is_waited_for(devices):
    side = torch.Stream(devices[1])

    def work(model, x, y):
        hidden = x.to(model.second)
        current = torch.accelerator.current_stream(model.second.index)
        side.wait_stream(current)
        with on_streams([side]):
            extra = hidden * 2
        out = model.body(x).to(model.first)
        current.wait_stream(side)
        out = out + extra.to(model.first)
        side.wait_stream(current)
        return out

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    expected = step(model, *rows())
    with check_streams():
        assert_close(step(model, *rows()), expected)


@pytest.mark.virtual
@pytest.mark.parametrize(
    "ending",
    [
        lambda out: out * torch.tensor(2.0, device=out.device),
        lambda out: out[out > 0].sum(),
        lambda out: out.to(out.device.type),
        lambda out: out.to("cpu"),
    ],
    ids=["a constant", "a mask", "no index", "the host"],
)
def test_what_makes_the_host_wait_does_not_hold_up_the_others(devices, ending):
    model = Split(devices, lambda model, x, y: ending(model.body(x)))
    pydevsync.enable_pipeline(model, micro_batches=8, check=False)
    x = rows(16)[0].to(devices[0]).requires_grad_()
    assert busy_devices(lambda: model(x).sum().backward()) > 2.35


@pytest.mark.virtual
def test_a_weight_that_the_model_sends_crosses_once(devices):
    def work(model, x, y):
        return F.linear(model.body(x), model.layers[0].weight.to(model.last))

    def copies(work):
        model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, check=False)
        model(*rows())
        with traffic() as counts:
            model(*rows())
        return counts.direct_copies

    assert is_cut_and_right(devices, work, [rows()])
    assert copies(work) == copies(lambda model, x, y: model.body(x)) + 1


def test_a_hook_that_is_added_later_and_keeps_features_gets_the_whole_batch(devices):
    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4)
    model(*rows())
    features = []
    model.middle.register_forward_hook(lambda module, args, out: features.append(out))
    with pytest.warns(pydevsync.DeviceWarning, match="keeps a tensor in a list"):
        model(*rows())
    assert [len(feature) for feature in features] == [8]


@pytest.mark.parametrize("alias", [lambda tensor: tensor, lambda tensor: tensor.data])
def test_copies_behave_as_torchs_do_when_either_side_is_written(devices, alias):
    def work(model, x, y):
        source = x.to(model.first) * 2
        copies = [source.to(model.last, copy=True) for _ in range(2)]
        alias(copies[0]).add_(1)
        copies.append(source.to(model.last, copy=True))
        alias(source).mul_(3)
        copies.append(source.to(model.last, copy=True))
        return model.body(x) + torch.stack(copies).mul(copies[0]).cumsum(0).sum(0)

    assert is_cut_and_right(devices, work, [rows()])


@pytest.mark.virtual
@pytest.mark.parametrize("reads", [False, True])
def test_a_write_after_a_late_copy_does_not_race(devices, reads):
    def work(model, x, y):
        early = x.to(model.second) * 1
        out = model.body(x)
        if reads:
            out.sum().item()
        out = out.to(model.first)
        out = out + early.to(model.first)
        early.zero_()
        return out

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    expected = step(model, *rows())
    with check_streams():
        assert_close(step(model, *rows()), expected)


@pytest.mark.virtual
def test_a_model_that_relies_on_alignment_overlaps_too(devices):
    model = nn.Sequential(*(nn.Linear(6, 6).to(device) for device in devices[:3]))
    x = rows(16)[0].to(devices[0]).requires_grad_()
    with pydevsync.auto_align():
        expected = step(model, x)
        pydevsync.enable_pipeline(model, micro_batches=8)
        assert_close(step(model, x), expected)
        assert busy_devices(lambda: model(x).sum().backward()) > 2.35


def test_others_queue_their_work_before_one_waits_for_a_value(devices):
    log = []

    def work(model, x, y):
        name = int(x[0, 0])
        x = model.layers[0](x.to(model.first)).to(model.second)
        log.append(f"{name} queued")
        x.sum().item()
        log.append(f"{name} read")
        return x.to(model.last)

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=2, check=False)
    model.layers[0].register_forward_hook(lambda *_: log.append("first stage"))
    model(torch.arange(2.0)[:, None].expand(2, 6))
    assert log == ["first stage", "0 queued", "first stage", "0 read", "1 queued", "1 read"]


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("where", ["around the model", "around all devices", "around a return"])
def test_dropout_in_a_checkpoint_over_several_devices(devices, where, use_reentrant):
    """The output is the masks, and so is the input's gradient, if they are replayed."""

    def masked(model, x):
        for device in (model.first, model.second, model.last):
            x = F.dropout(x.to(device))
        return F.dropout(x.to(model.first)) if where == "around a return" else x

    def work(model, x, y):
        if where == "around the model":
            return masked(model, x)
        return checkpoint(masked, model, x, use_reentrant=use_reentrant)

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, check=False)
    x = torch.ones(8, 60, device=devices[0], requires_grad=True)
    if where == "around the model":
        with rows_seen_by(model.layers[0]) as sizes:
            model.work = plain
            checkpoint(model, x[:, :6], x[:, :6], use_reentrant=use_reentrant).backward()
        assert sizes == [8, 8]
        return
    out = model(x)
    out.sum().backward()
    assert out.any() and torch.equal(x.grad.cpu(), out.detach().cpu())


def test_a_subclass_of_torchs_checkpoint_keeps_its_own_backward(devices):
    class Doubling(CheckpointFunction):
        @staticmethod
        def backward(ctx, gradient):
            return CheckpointFunction.backward(ctx, 2 * gradient)

    def work(model, x, y):
        return Doubling.apply(torch.tanh, True, model.body(x))

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, check=False)
    assert_close(step(model, *rows()), step(Split([CPU] * 3, work), *rows()))


def test_a_second_derivative(devices):
    def penalty(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x, x.detach()), x, create_graph=True)
        slope.square().sum().backward()
        return [parameter.grad.cpu().double() for parameter in model.parameters()]

    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4)
    x = rows()[0]
    assert_close(penalty(model, x), penalty(Split([CPU] * 3).double(), x.double()))


def threads_inside(function):
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return sum(any(frame.f_code is function.__code__ for frame, _ in stack) for stack in stacks)


@pytest.mark.parametrize("failing", [0, 2, 3, 4, 7])
def test_an_error_comes_back_with_its_traceback_and_the_next_step_works(devices, failing):
    """Each micro-batch passes the trap twice, and waits for the others in between."""
    passes = []

    def trap():
        passes.append(None)
        if len(passes) == failing + 1:
            raise KeyError("planted")

    def work(model, x, y):
        trap()
        out = model.body(x).to(model.first)
        trap()
        return out.square().mean()

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, check=False)
    with pytest.raises(KeyError, match="planted") as caught:
        model(*rows())
    assert caught.traceback[-1].name == "trap"
    assert caught.value.__notes__ == [f"(in micro-batch {failing % 4} of 4)"]
    assert len(passes) == failing + 1 and not threads_inside(work)
    assert_close(step(model, *rows()), step(Split([CPU] * 3, work), *rows()))


@pytest.fixture
def ctrl_c_raises():
    """A shell's background job starts with the signal ignored."""
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_every_micro_batch(devices, ctrl_c_raises):
    calls = []

    def work(model, x, y):
        calls.append(None)
        out = model.body(x)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
                out = out * 1
        return out.to(model.first).square().mean()

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4, check=False)
    with pytest.raises(KeyboardInterrupt):
        model(*rows())
    assert len(calls) == 3 and not threads_inside(work)
    assert_close(step(model, *rows()), step(Split([CPU] * 3, work), *rows()))


@pytest.mark.virtual
def test_a_step_leaves_no_memory_behind(devices):
    def work(model, x, y):
        return checkpoint(model.body, x, use_reentrant=False).to(model.first).sum()

    model = pydevsync.enable_pipeline(Split(devices, work), micro_batches=4)
    model(*rows())
    gc.collect()
    gc.disable()
    try:
        before = [torch.accelerator.memory_allocated(index) for index in range(3)]
        model(*rows())
        assert [torch.accelerator.memory_allocated(index) for index in range(3)] == before
    finally:
        gc.enable()


def test_a_whole_model_is_saved_and_loaded_with_its_pipeline(devices):
    saved = io.BytesIO()
    torch.save(pydevsync.enable_pipeline(Split(devices), micro_batches=4), saved)
    saved.seek(0)
    model = torch.load(saved, weights_only=False)
    with rows_seen_by(model.middle) as sizes:
        assert_close(step(model, *rows()), step(Split([CPU] * 3), *rows()))
    assert sizes == [2] * 4


def test_a_compiled_model_runs_uncut(devices):
    torch.compiler.reset()
    model = pydevsync.enable_pipeline(Split(devices), micro_batches=4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(step(compiled, *rows()), step(Split([CPU] * 3), *rows()))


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
def test_a_bad_argument_changes_nothing(devices, options):
    model = Split(devices)
    with pytest.raises((TypeError, ValueError), match=f"enable_pipeline: {next(iter(options))}"):
        pydevsync.enable_pipeline(model, **options)
    assert "forward" not in vars(model)
