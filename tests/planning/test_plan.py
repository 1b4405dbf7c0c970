"""plan_device_map on models in plain torch: its maps, its errors, and what it leaves alone."""

import copy
import gc
import json
import pickle
import random
import re
import sys

import numpy
import pytest
import torch
import torch.nn.functional as F
from accelerate import dispatch_model
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.paths import ROOT

sys.path.insert(0, str(ROOT / "benchmarks"))

from families.device_maps import Job, contiguous_maps

import pydevsync
from pydevsync import plan_device_map

pytestmark = pytest.mark.virtual
WIDTH = 32


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up = nn.Linear(WIDTH, inner)
        self.down = nn.Linear(inner, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Stack(nn.Module):
    """Blocks of the given inner widths. ``call`` runs a block, and ``score`` takes the loss."""

    def __init__(self, inners=(64,) * 4, classes=50, call=None, score=None):
        super().__init__()
        self.embed = nn.Embedding(classes, WIDTH)
        self.blocks = nn.ModuleList(map(Block, inners))
        self.head = nn.Linear(WIDTH, classes)
        self.call = call or (lambda block, x: block(x))
        self.score = score or (lambda logits, y: F.cross_entropy(logits, y.to(logits.device)))

    def forward(self, x, y):
        x = self.embed(x)
        for block in self.blocks:
            x = self.call(block, x)
        return {"loss": self.score(self.head(x), y)}


def tokens(count=256):
    return {"x": torch.randint(50, (count,)), "y": torch.randint(50, (count,))}


def assert_predicts(job, plan, error=0.01):
    measured = job.measured_peaks(plan)
    for stage in plan.stages:
        if stage.layers:
            assert stage.peak == pytest.approx(measured[stage.device.index], rel=error)
            assert measured[stage.device.index] <= stage.needed


def test_every_map_that_fits_with_five_percent_to_spare_is_matched():
    job = Job(Stack(inners=(200, 30, 90, 140), classes=120), tokens())
    runs = [["embed"], *([f"blocks.{index}"] for index in range(4)), ["head"]]
    maps = list(contiguous_maps(runs, 3))
    peaks_by_map = [job.measured_peaks(device_map) for device_map in maps]
    busiest_by_map = [max(job.work(device_map)) for device_map in maps]
    chosen_maps = set()
    for peaks in peaks_by_map:
        limits = {index: int(1.05 * peak) for index, peak in peaks.items()}
        chosen = maps.index(job.plan(None, max_memory=limits))
        busiest_of_fitting = [
            busiest
            for other_peaks, busiest in zip(peaks_by_map, busiest_by_map, strict=True)
            if all(1.05 * other_peaks[index] <= limits[index] + 1 for index in limits)
        ]
        assert all(peaks_by_map[chosen][index] <= limits[index] for index in limits)
        assert busiest_by_map[chosen] <= min(busiest_of_fitting) * (1 + 1e-9)
        chosen_maps.add(chosen)
    assert len(chosen_maps) > 3
    assert max(job.work(job.plan(range(3)))) == pytest.approx(min(busiest_by_map))


def gathered(logits, y):
    return logits.gather(1, y.to(logits.device)[:, None]).sum()


@pytest.mark.parametrize(
    "options",
    [
        {"call": lambda block, x: checkpoint(block, x, use_reentrant=True)},
        {"call": lambda block, x: checkpoint(block, x, use_reentrant=False)},
        {"call": lambda block, x: F.dropout(block(x), 0.5)},
        {"call": lambda block, x: block(x.clone().unsqueeze_(0)).squeeze(0)},
        {"score": gathered, "classes": 400},
    ],
    ids=["reentrant", "checkpoint", "dropout", "reshaped in place", "gather"],
)
def test_predicted_peaks(options):
    job = Job(Stack(**options), tokens(1024))
    plan = job.plan(range(3))
    assert set(plan.values()) == {0, 1, 2}
    assert_predicts(job, plan)


def test_the_margin_covers_gradients_that_arrive_in_any_order():
    model = Stack(call=lambda block, x: x.to(block.up.weight.device) + block(x))
    job = Job(model, tokens(1024))
    plan = job.plan(range(3))
    measured = job.measured_peaks(plan)
    assert set(measured) == {0, 1, 2}
    assert all(measured[stage.device.index] <= stage.needed for stage in plan.stages)


def test_the_optimizers_step_may_be_the_peak():
    job = Job(Stack(inners=(512,) * 4), tokens(2))
    assert_predicts(job, job.plan(range(2)))


def test_the_peak_when_accumulating():
    job = Job(Stack(inners=(512,) * 4), tokens(128))
    plan = job.plan(range(2))
    measured = job.measured_peaks(plan, batches=2)
    for stage in plan.stages:
        assert stage.accumulating_peak == pytest.approx(measured[stage.device.index], rel=0.01)
        assert stage.accumulating_peak > 1.05 * stage.peak


def test_optimizer_bytes_count_for_each_trainable_element():
    model = Stack()
    model.blocks.requires_grad_(False)
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    peaks = [
        plan_device_map(model, tokens(), [0], optimizer_bytes=size).stages[0].peak
        for size in (0, 2)
    ]
    assert peaks[1] - peaks[0] == 2 * trainable


def test_devices_are_filled_in_the_order_given():
    job = Job(Stack(), tokens())
    plan = job.plan([3, 1])
    assert (plan["embed"], plan["head"]) == (3, 1)
    assert_predicts(job, plan)


def test_a_device_without_room_is_left_out():
    job = Job(Stack(), tokens())
    plan = job.plan(None, max_memory={0: 0, 1: "1GiB", 2: "1.5 GB", "cpu": "9GiB"})
    assert set(plan.values()) == {1, 2}
    assert [stage.limit for stage in plan.stages] == [2**30, 1_500_000_000, 0]
    assert_predicts(job, plan)


def test_parts_whose_results_meet_without_a_move_share_a_device():
    job = Job(Stack(score=F.cross_entropy), tokens())
    plan = job.plan([2, 1])
    assert plan["head"] == plan["embed"] == 1  # where accelerate sends the labels
    assert plan["blocks.3"] == 2
    assert_predicts(job, plan)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(WIDTH))
        self.recurrent = nn.LSTM(WIDTH, WIDTH)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 2, 64), 3, enable_nested_tensor=False
        )

    def forward(self, x):
        return {"loss": self.encoder(self.recurrent(x + self.table)[0]).square().mean()}


@pytest.mark.filterwarnings("ignore:The following device_map keys")
def test_torchs_own_layers_and_a_parameter_of_the_outermost_module():
    job = Job(Positions(), {"x": torch.randn(24, 4, WIDTH)})
    plan = job.plan(range(3))
    assert set(plan) == {"table", "recurrent", *(f"encoder.layers.{i}" for i in range(3))}
    assert_predicts(job, plan, error=0.03)


def test_a_tensor_that_dispatch_model_would_leave_behind_is_named():
    with pytest.warns(pydevsync.DeviceWarning, match="move 0.table to virt:0"):
        plan_device_map(nn.Sequential(Positions()), (torch.randn(5, 2, WIDTH),), range(2))


def test_a_model_without_a_loss_or_without_children():
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
    example = (torch.randn(8, WIDTH),)
    assert plan_device_map(layers, example, range(2)) == {"0": 0, "1": 0, "2": 1, "3": 1}
    assert plan_device_map(layers[0], example, range(2)) == {"": 0}


def test_values_that_follow_from_the_example_are_exact():
    def score(logits, y):
        marks = torch.zeros(len(y), dtype=torch.long, device=y.device)
        marks[::2] += y[::2]
        counts = torch.tensor([marks.sum(), (y > 10).sum()], device=y.device)
        raise ValueError(f"{counts.tolist()} {logits[(y > 10).to(logits.device)].shape}")

    model = Stack(score=score)
    batch = tokens()
    with pytest.raises(ValueError) as real:
        model(**batch)
    with pytest.raises(RuntimeError, match=re.escape(str(real.value))):
        plan_device_map(model.to("meta"), batch, range(2))


def test_a_layer_that_is_dropped_at_random_is_counted():
    dropping = Stack(call=lambda block, x: x if torch.rand([]) < 0.9 else block(x))
    plans = [plan_device_map(model, tokens(), range(2)) for model in (dropping, Stack())]
    assert plans[0].stages == plans[1].stages


class Stateful(Stack):
    def __init__(self):
        super().__init__(call=lambda block, x: F.dropout(block(x), 0.5))
        self.norm = nn.BatchNorm1d(50)
        self.calls = torch.zeros(())
        self.kept = []

    def forward(self, x, y):
        self.calls += torch.rand(3).sum() + random.random() + numpy.random.rand() + 1
        self.kept.append(self.embed(x))
        self.last = self.norm(self.head(self.kept[-1]))
        return super().forward(x, y)


@pytest.mark.parametrize("fails", [False, True])
def test_a_dispatched_model_and_the_random_state_do_not_change(fails):
    old_map = {"embed": 1, "blocks": 1, "head": 2, "norm": 2}
    model = dispatch_model(Stateful(), old_map).eval()
    gradient = torch.ones_like(model.head.weight)
    model.head.weight.grad = gradient
    batch = tokens()
    if fails:
        batch["y"] = torch.ones(3).long()
    attributes = [dict(vars(module)) for module in model.modules()]
    weights = list(model.parameters())
    state = copy.deepcopy(model.state_dict())
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    torch.accelerator.reset_peak_memory_stats(0)
    allocated = torch.accelerator.memory_allocated(0)

    if fails:
        with pytest.raises(RuntimeError, match=r"failed with .*The model is unchanged"):
            plan_device_map(model, batch, range(3))
    else:
        assert set(plan_device_map(model, batch, range(3)).values()) == {0, 1, 2}

    assert torch.accelerator.max_memory_allocated(0) <= allocated
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    numpy.testing.assert_equal(numpy.random.get_state(), numpy_state)
    assert (model.calls.item(), model.kept) == (0, [])
    assert [dict(vars(module)) for module in model.modules()] == attributes
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert model.head.weight.grad is gradient
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model(**tokens())["loss"].isfinite()


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_callers_modes_and_the_models_device_do_not_matter(context):
    batch = tokens()
    limits = {0: "1GiB", 1: "1GiB"}
    expected = plan_device_map(Stack(), batch, max_memory=limits)
    with context():
        model = Stack().to("meta")
        assert plan_device_map(model, batch, max_memory=limits).stages == expected.stages


def test_the_default_limit_is_what_is_free_without_the_model():
    gc.collect()
    model = Stack()
    free = torch.accelerator.get_memory_info(1)[0]
    other = torch.empty(1 << 20, dtype=torch.uint8, device=1)
    plan = plan_device_map(model.to(1), tokens(), [1])
    assert plan.stages[0].limit == pytest.approx(free - other.nbytes, abs=4096)


def test_the_map_prints_as_a_table_and_copies_as_a_dict():
    plan = plan_device_map(Stack(), tokens(), range(2))
    header, first, second = str(plan).splitlines()
    assert header.split()[:4] == ["device", "work", "peak", "limit"]
    assert re.fullmatch(r"virt:0 +\d+% +[\d.]+ KiB .* embed, blocks.0-1", first)
    assert second.endswith("blocks.2-3, head")
    for copied in (
        pickle.loads(pickle.dumps(plan)),
        copy.deepcopy(plan),
        json.loads(json.dumps(plan)),
    ):
        assert list(copied.items()) == list(plan.items())
    assert b"pydevsync" not in pickle.dumps(plan)
    plan["head"] = 0
    assert str(plan) == str(dict(plan))


def test_the_shortage_that_is_reported_is_exactly_what_is_missing():
    job = Job(Stack(), tokens(2048))
    with pytest.raises(torch.OutOfMemoryError, match="no map fits") as caught:
        job.plan(None, max_memory={0: 10**6, 1: 10**6})
    message = str(caught.value)
    assert "more devices" in message and "checkpoints" in message and "LoRA" not in message
    shortfall = re.search(r"\(([\d,]+) bytes\)", message)[1]
    limit = 10**6 + int(shortfall.replace(",", ""))
    assert len(set(job.plan(None, max_memory={0: limit, 1: limit}).values())) == 2
    with pytest.raises(torch.OutOfMemoryError, match=r"lacks 1 B "):
        job.plan(None, max_memory={0: limit - 1, 1: limit - 1})


def test_a_model_that_cannot_be_cut_is_told_why():
    job = Job(Stack(call=lambda block, x: x + block(x)), tokens(2048))
    with pytest.raises(torch.OutOfMemoryError, match="More devices would not help"):
        job.plan(None, max_memory=dict.fromkeys(range(4), "4MB"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "model is a str"),
        ({"model": nn.ReLU()}, ValueError, "no parameter or buffer"),
        ({"model": nn.LazyLinear(3)}, ValueError, "weight has no shape yet"),
        ({"model": Stack().requires_grad_(False)}, RuntimeError, "training=False"),
        ({"example": torch.ones(3)}, TypeError, r"write \(tensor,\)"),
        ({"example": {"z": 1}}, RuntimeError, "unexpected keyword argument 'z'"),
        ({"devices": []}, ValueError, "devices names no accelerator"),
        ({"devices": 2}, TypeError, "must be a list"),
        ({"devices": [0, "virt:0"]}, ValueError, "virt:0 twice"),
        ({"devices": [0, "cpu"]}, ValueError, r"devices\[1\] is 'cpu'"),
        ({"devices": [99]}, ValueError, "no such device"),
        ({"max_memory": 5}, TypeError, "must map devices to sizes"),
        ({"max_memory": {0: "lots"}}, ValueError, r"max_memory\[0\] is 'lots'"),
        ({"max_memory": {0: -1}}, ValueError, r"max_memory\[0\] is -1"),
        ({"max_memory": {0: 1, "virt:0": 2}}, ValueError, "virt:0 twice"),
        ({"max_memory": {"cpu": 1}}, ValueError, "max_memory names no accelerator"),
        ({"optimizer_bytes": -8}, ValueError, "optimizer_bytes is -8"),
        ({"training": "no"}, TypeError, "training is 'no'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=f"plan_device_map: .*{message}"):
        plan_device_map(**{"model": Stack(), "example": tokens()} | changes)
