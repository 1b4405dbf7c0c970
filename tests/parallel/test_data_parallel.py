"""The wrapper itself: what it refuses, its copies, its warnings and ``verify``."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from cases.replicas import FromFunction
from pydevsync import DataParallel
from support.commands import run_python
from support.models import gradients, split, tiny
from support.numerics import assert_same


class Quantized(nn.Parameter):
    def to(self, *args, **kwargs):
        return self


@pytest.mark.virtual
def test_models_that_cannot_be_copied_are_refused_when_called(devices):
    mapped = split(tiny("Llama"), *devices[:2])
    quantized = nn.Linear(2, 2).to(devices[0])
    quantized.weight = Quantized(quantized.weight.data)
    for model, words in [
        (mapped, "device map"),
        (quantized, "weight is quantized"),
        (nn.Linear(2, 2), "device_ids.0."),
        (nn.LazyLinear(2), "not initialised"),
    ]:
        wrapped = DataParallel(model, devices[:2])
        with pytest.raises(RuntimeError, match=words):
            wrapped(torch.ones(2, 2))
    assert DataParallel(mapped, devices[:1]).module.lm_head.weight.device == devices[1]


def test_copies_checkpoints_and_attributes(devices):
    wrapped = DataParallel(nn.Linear(3, 2).to(devices[0]), devices[:2])
    x = torch.randn(4, 3)
    expected = wrapped(x)
    stock = nn.DataParallel(nn.Linear(3, 2), devices[:1])
    stock.load_state_dict(wrapped.state_dict())
    wrapped.load_state_dict(stock.state_dict())
    assert isinstance(wrapped, nn.DataParallel)
    assert wrapped.in_features == 3
    assert not hasattr(wrapped, "absent")
    for wrapper_copy in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert_same(wrapper_copy(x), expected)


@pytest.mark.slow
def test_with_no_accelerator_it_passes_through():
    code = """
        import torch, pydevsync
        layer, x = torch.nn.Linear(2, 2), torch.ones(3, 2)
        for ids in ([0, 1], None, ["cpu", "cpu"]):
            output = pydevsync.DataParallel(layer, ids)(pydevsync.Split(x, 0))
            torch.testing.assert_close(output, layer(x))
    """
    done = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr


def test_batch_norm_and_other_writes_warn_once(devices):
    model = nn.Sequential(nn.BatchNorm1d(3), torch.ao.quantization.MinMaxObserver())
    wrapped = DataParallel(model.to(devices[0]), devices[:2])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            wrapped(torch.randn(8, 3))
    about_batch_norm, about_observer = (str(warning.message) for warning in seen)
    assert about_batch_norm.startswith("DataParallel: batch norm")
    assert about_observer.startswith("DataParallel: the model writes")
    assert model[0].num_batches_tracked == 2


@pytest.mark.parametrize(
    ("layer", "scalars", "cause"),
    [
        (nn.Tanh, "mean", None),
        (nn.Tanh, "stack", "scalar"),
        (nn.Dropout, "mean", "random"),
        (lambda: nn.BatchNorm1d(3), "mean", "batch norm"),
        (lambda: nn.Softmax(0), "mean", "relates rows"),
    ],
)
def test_verify_names_the_cause_and_changes_nothing(devices, layer, scalars, cause):
    with_loss = FromFunction(lambda x: (x, x.square().mean()))
    model = nn.Sequential(nn.Linear(3, 3), layer(), with_loss).to(devices[0])
    x = torch.randn(7, 3, requires_grad=True)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = DataParallel(model, devices[:2], scalars=scalars).verify(x)
    if cause is None:
        assert report.ok
    else:
        assert cause in report.cause
        assert "gradient of 0.weight" in str(report)
    assert_same((model.state_dict(), torch.get_rng_state()), before)
    assert x.grad is None
    assert all(gradient is None for gradient in gradients(model))
