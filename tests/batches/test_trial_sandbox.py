"""The trial takes the noise out of a model, and leaves no trace in it."""

import random
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pydevsync import DataParallel, DeviceWarning
from support.trials import assert_as_on_one_device, wrap

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")


class Noise(nn.Module):
    def __init__(self, add_noise):
        super().__init__()
        self.add_noise = add_noise

    def forward(self, x):
        return self.add_noise(x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        tokens = x.view(len(x), 2, 2)
        return super().forward(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


NOISY_LAYERS = {
    "dropout": lambda: nn.Dropout(0.7),
    "dropout in attention": lambda: SelfAttention(2, 1, dropout=0.5, batch_first=True),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm without state": lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    "instance norm": lambda: Noise(lambda x: F.instance_norm(x[:, None]).flatten(1)),
    "a sample": lambda: Noise(lambda x: x + torch.randn_like(x) * x.exp()),
    "stochastic depth": lambda: Noise(lambda x: x * (torch.rand_like(x[:, :1]) + 0.8).floor()),
    "a factor from numpy": lambda: Noise(lambda x: x * numpy.random.rand() * random.random()),
    "nothing": nn.Identity,
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", NOISY_LAYERS)
def test_noise_neither_fails_the_right_spec_nor_hides_a_wrong_program(devices, name, precision):
    warnings.filterwarnings("ignore", "DataParallel: batch norm")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    layer = nn.Sequential(nn.Linear(4, 4), NOISY_LAYERS[name](), nn.Linear(4, 4)).to(dtype)
    x = torch.randn(8, 4, dtype=dtype)
    group_lengths = []

    def barely_grouped(layer, x, groups):
        group_lengths.append(len(groups))
        return layer(x) + groups.view(len(x), -1).mean(1, keepdim=True) / 20

    def barely_related(layer, x):
        return layer(x) + x.mean(0) / 20

    with torch.autocast(devices[0].type, torch.bfloat16, enabled=precision == "autocast"):
        wrap(devices, barely_grouped, layer=layer)(x, torch.randn(24, dtype=dtype))
        with pytest.raises(DeviceWarning, match="relates the rows"):
            wrap(devices, barely_related, layer=layer)(x)
    assert group_lengths == [12, 12]


def test_randomness_that_the_sandbox_cannot_fix_is_no_reason_to_warn(devices):
    def noisy(layer, x):
        return layer(x) + torch.from_numpy(numpy.random.rand(len(x), 4)).to(x)

    assert wrap(devices, noisy)(torch.randn(8, 4)).shape == (8, 4)


HOOKED_ROWS = []


HOOK_CALLS = 0


def global_hook(module, args, output):
    global HOOK_CALLS
    HOOK_CALLS += 1
    HOOKED_ROWS.append(len(output))


class Recorder:
    def __init__(self):
        self.rows = {"seen": []}

    def __call__(self, module, args, output):
        self.rows["seen"].append(len(output))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4, max_norm=0.5)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.generator = torch.Generator().manual_seed(1)
        self.steps = []

    def forward(self, x, ids, notes):
        self.total.data.add_(x.sum())
        self.scale.data = self.scale.data * 2
        self.steps.append(len(x))
        notes.add(len(x))
        if self.steps == [3] and not hasattr(self, "extra"):
            self.extra = nn.Identity()
        return F.dropout(self.norm(x.mul_(2) + self.table(ids))) * random.random()


def test_a_trial_leaves_no_trace(devices):
    warnings.simplefilter("ignore")

    def state_after_a_call(check):
        global HOOK_CALLS
        HOOK_CALLS = 0
        HOOKED_ROWS.clear()
        torch.manual_seed(0)
        random.seed(0)
        model = Stateful().to(devices[0])
        in_closure = []
        recorder = Recorder()
        model.norm.register_forward_hook(lambda module, args, out: in_closure.append(len(out)))
        model.norm.register_forward_hook(recorder)
        model.norm.register_forward_hook(global_hook)
        x = torch.randn(6, 4).to(devices[0])
        notes = set()
        DataParallel(model, devices[:2], check=check)(x, torch.arange(6), notes)
        numbers = [model.state_dict(), x, torch.get_rng_state(), random.random()]
        objects = [model.steps, notes, in_closure, recorder.rows, list(HOOKED_ROWS), HOOK_CALLS]
        return numbers, objects

    numbers, objects = state_after_a_call(check=True)
    numbers_without_trial, objects_without_trial = state_after_a_call(check=False)
    torch.testing.assert_close(numbers, numbers_without_trial, rtol=0, atol=0)
    assert objects == objects_without_trial


def test_a_hook_that_changes_values_applies_in_the_trial(devices):
    wrapped = wrap(devices, lambda layer, x: layer(x))
    wrapped.module.layer.register_forward_hook(lambda module, args, out: out - out.mean(0))
    with pytest.raises(DeviceWarning, match="relates the rows"):
        wrapped(torch.randn(8, 4))


def test_the_real_step_under_autocast_has_its_gradients(devices):
    wrapped = wrap(devices, lambda layer, x: layer(x))
    with torch.autocast(devices[0].type, torch.bfloat16):
        output = wrapped(torch.ones(8, 4))
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert wrapped.module.layer.weight.grad.unique().tolist() == [8]


def test_a_model_that_differentiates_in_forward_is_tried_with_gradients(devices):
    def slopes(layer, x, groups):
        x = x.detach().requires_grad_()
        energy = (layer(x) * groups.view(len(x), -1).mean(1, keepdim=True)).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    assert_as_on_one_device(wrap(devices, slopes), torch.randn(8, 4), torch.randn(24))


def test_a_compiled_layer_is_compiled_only_for_the_real_chunks(devices):
    graphs = []

    def backend(graph, inputs):
        graphs.append([len(item) for item in inputs if item.dim() == 2 and len(item) != 4])
        return graph

    torch.compiler.reset()
    layer = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend=backend, dynamic=False)
    wrap(devices, lambda layer, x: layer(x), layer=layer)(torch.randn(12, 4))
    assert graphs and all(rows == [6] for rows in graphs)
