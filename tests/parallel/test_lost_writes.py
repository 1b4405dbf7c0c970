"""A write that will be lost, or a hook that sees one chunk, warns once and by its path."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import pydevsync
from pydevsync._parallel import lost_writes


class Writer(nn.Module):
    """It calls ``write`` with itself and its hidden features, which are ``h`` below."""

    def __init__(self, write=lambda net, h: None):
        super().__init__()
        torch.manual_seed(1)
        self.fc = nn.Linear(3, 3)
        self.write = write
        self.register_buffer("counts", torch.zeros(3))
        self.register_buffer("total", torch.zeros(()))
        self.book = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.terms = {}
        self.history = []
        self.helper = types.SimpleNamespace(best=0.0)
        self.seen = 0

    def forward(self, x):
        h = self.fc(x)
        self.write(self, h)
        return h


def warnings_of_steps(wrapped, batch_sizes):
    """Run a step with each batch size, and return the messages of DataParallel's warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for rows in batch_sizes:
            wrapped(torch.randn(rows, 3)).sum().backward()
    return [str(warning.message) for warning in seen if warning.category is pydevsync.DeviceWarning]


def build_head(net, h):
    if not hasattr(net, "head"):
        net.head = nn.Linear(3, 1, bias=False).to(h.device)
        nn.init.zeros_(net.head.weight)


def build_scale(net, h):
    if not hasattr(net, "scale"):
        net.scale = nn.Parameter(torch.ones(3, device=h.device))


# For each write, the path that its warning names, and the function that makes it.
LOST = {
    "buffer": ("counts", lambda net, h: net.counts.add_(h.detach().sum(0))),
    "buffer's data": ("counts", lambda net, h: net.counts.data.add_(h.data.sum(0))),
    "replaced data": ("counts", lambda net, h: setattr(net.counts, "data", h.data.sum(0))),
    "replaced buffer": ("counts", lambda net, h: setattr(net, "counts", h.detach().sum(0))),
    "parameter's data": ("book", lambda net, h: net.book.data.lerp_(h.data.mean(0), 0.01)),
    "rows in a buffer": ("total", lambda net, h: net.total.add_(len(h))),
    "elements through data": ("total", lambda net, h: net.total.data.add_(h.numel())),
    "rows in an integer": ("seen", lambda net, h: setattr(net, "seen", net.seen + len(h))),
    "dict": ("terms['box']", lambda net, h: net.terms.update(box=h.square().mean())),
    "list": ("history[0]", lambda net, h: net.history.append(h.sum().item())),
    "attribute": ("features", lambda net, h: setattr(net, "features", h)),
    "child's attribute": ("fc.maps", lambda net, h: setattr(net.fc, "maps", (h, h * 2))),
    "helper": ("helper.best", lambda net, h: setattr(net.helper, "best", h.max().item())),
    "layer": ("head.weight", build_head),
    "parameter": ("scale", build_scale),
}


@pytest.mark.parametrize("name", LOST)
def test_a_lost_write_warns_in_the_first_step_and_never_again(devices, name):
    path, write = LOST[name]
    wrapped = pydevsync.DataParallel(Writer(write).to(devices[0]), devices[:3])
    (message,) = warnings_of_steps(wrapped, [6])
    assert message.startswith(f"DataParallel: the model writes module.{path}")
    assert warnings_of_steps(wrapped, [6, 7, 6]) == []


@pytest.mark.parametrize("name", LOST)
def test_a_lost_write_warns_with_all_replicas_on_the_cpu(name):
    path, write = LOST[name]
    (message,) = warnings_of_steps(pydevsync.DataParallel(Writer(write), ["cpu"] * 2), [6])
    assert message.startswith(f"DataParallel: the model writes module.{path}")


def test_a_write_that_starts_later_and_in_one_chunk_warns(devices):
    def write(net, h):
        if len(h) == 1:
            net.terms["short"] = h

    wrapped = pydevsync.DataParallel(Writer(write).to(devices[0]), devices[:3])
    assert warnings_of_steps(wrapped, [6, 6, 6]) == []
    (message,) = warnings_of_steps(wrapped, [7])
    assert "module.terms['short']" in message


def test_a_write_that_only_training_makes_warns_after_evaluation(devices):
    def write(net, h):
        if net.training:
            net.counts.data.add_(h.data.sum(0))

    wrapped = pydevsync.DataParallel(Writer(write).to(devices[0]), devices[:3])
    assert warnings_of_steps(wrapped.eval(), [6, 6]) == []
    (message,) = warnings_of_steps(wrapped.train(), [6])
    assert "module.counts" in message


def cache_by_device(net, h):
    net.terms.setdefault((h.device, h.dtype), torch.ones(3, device=h.device))


HARMLESS = {
    "cached mask": lambda net, h: setattr(net, "mask", torch.ones(3, 3, device=h.device).tril()),
    "cache by device": cache_by_device,
    "penalty on weights": lambda net, h: net.terms.update(decay=net.fc.weight.square().sum()),
    "clamped weight": lambda net, h: net.fc.bias.data.clamp_(-0.1, 0.1),
    "steps in a buffer": lambda net, h: net.total.add_(1),
    "steps in an integer": lambda net, h: setattr(net, "seen", net.seen + 1),
    "flag": lambda net, h: setattr(net, "has_run", True),
    "device": lambda net, h: setattr(net, "where", (h.device, str(h.device))),
    "size of the chunk": lambda net, h: setattr(net, "sizes", (len(h), h.shape)),
    "layer without weights": lambda net, h: setattr(net, "activation", nn.ReLU()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_write_that_the_model_makes_too_is_silent(devices, name):
    wrapped = pydevsync.DataParallel(Writer(HARMLESS[name]).to(devices[0]), devices[:3])
    assert warnings_of_steps(wrapped, [8, 6, 6, 8]) == []


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_is_silent(devices, normalise):
    wrapped = pydevsync.DataParallel(normalise(nn.Linear(3, 3)).to(devices[0]), devices[:3])
    assert warnings_of_steps(wrapped, [6, 6, 6]) == []


@pytest.mark.parametrize("name", ["cached mask", "penalty on weights", "steps in a buffer"])
def test_values_are_compared_only_in_the_first_steps(devices, monkeypatch, name):
    compared = []
    differ = lost_writes._tensors_differ

    def counting(original, copy):
        compared.append(copy)
        return differ(original, copy)

    monkeypatch.setattr(lost_writes, "_tensors_differ", counting)
    wrapped = pydevsync.DataParallel(Writer(HARMLESS[name]).to(devices[0]), devices[:3])
    warnings_of_steps(wrapped, [6, 6])
    assert compared
    compared.clear()
    warnings_of_steps(wrapped, [6, 6])
    assert not compared


def test_without_the_check_no_value_is_read_and_a_written_buffer_still_warns(devices, monkeypatch):
    monkeypatch.delattr(lost_writes, "_tensors_differ")
    _, write = LOST["buffer"]
    net = Writer(write).to(devices[0])
    (message,) = warnings_of_steps(pydevsync.DataParallel(net, devices[:3], check=False), [6])
    assert "module.counts" in message


SAVED = {}
LAST = None


def save_in_global_dict(module, inputs, output):
    SAVED["features"] = output


def save_in_global(module, inputs, output):
    global LAST
    LAST = output


def save_through_helper(module, inputs, output):
    save_in_global_dict(module, inputs, output.detach())


class Recorder:
    def __init__(self, length=0):
        self.outputs = [None] * length

    def __call__(self, module, inputs, output=None):
        self.outputs.append(output)

    def keep(self, module, inputs, output):
        self.last = output


def in_closure(layer):
    saved = {}
    layer.register_forward_hook(lambda module, inputs, output: saved.update(features=output))


RECORDING = {
    "closure": in_closure,
    "global dict": lambda layer: layer.register_forward_hook(save_in_global_dict),
    "global": lambda layer: layer.register_forward_hook(save_in_global),
    "helper function": lambda layer: layer.register_forward_hook(save_through_helper),
    "method": lambda layer: layer.register_forward_hook(Recorder().keep),
    "long list": lambda layer: layer.register_forward_hook(Recorder(1000)),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(Recorder()),
    "backward": lambda layer: layer.register_full_backward_hook(Recorder().keep),
}


@pytest.mark.parametrize("name", RECORDING)
def test_a_hook_that_records_warns_once(devices, name):
    net = Writer().to(devices[0])
    net.register_forward_hook(lambda module, inputs, output: output * 2)
    wrapped = pydevsync.DataParallel(net, devices[:3])
    assert warnings_of_steps(wrapped, [6, 6]) == []
    RECORDING[name](net.fc)
    (message,) = warnings_of_steps(wrapped, [6])
    assert message.startswith("DataParallel: a hook on module.fc records")
    assert warnings_of_steps(wrapped, [6, 6]) == []


def test_hooks_that_are_right_on_any_chunk_are_silent(devices):
    by_device = {}
    settings = {"gain": 2.0}
    net = Writer().to(devices[0])
    net.fc.register_forward_hook(lambda module, inputs, output: output * settings["gain"])
    net.fc.register_forward_hook(lambda _, args, output: by_device.update({output.device: output}))
    net.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 2,))
    wrapped = pydevsync.DataParallel(net, list(dict.fromkeys(devices[:3])))
    for gain in (2.0, 3.0):
        settings["gain"] = gain
        assert warnings_of_steps(wrapped, [6, 6]) == []
