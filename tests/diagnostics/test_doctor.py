"""What doctor finds in a model, in the links between devices, and in the back ends."""

import pytest
import torch
from accelerate import cpu_offload
from torch import nn

import pydevsync
from pydevsync._diagnostics import doctor
from pydevsync.testing import faulty_pair
from support.models import split, tiny

pytestmark = [pytest.mark.virtual, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(autouse=True)
def _two_devices(devices, monkeypatch):
    monkeypatch.setattr(doctor, "accelerators", lambda: devices[:2])


def codes(model=None):
    """Return the codes of the findings, each of which must be in the printed report."""
    report = pydevsync.doctor(model)
    for finding in report.findings:
        assert finding.cause in str(report) and finding.fix in str(report)
    return {finding.code for finding in report.findings}


def test_a_sound_split_model(devices):
    model = pydevsync.enable_pipeline(split(tiny("Llama"), *devices[:2]))
    report = pydevsync.doctor(model)
    assert report.findings == [] and report.peers["virt:0 to virt:1"] == "direct"
    assert report.model["virt:1"].layers == ["lm_head"]
    assert report.model["virt:1"].bytes == 97 * 16 * 4
    assert codes(pydevsync.DataParallel(nn.Linear(2, 2).to(devices[0]), devices[:2])) == set()
    assert codes(cpu_offload(tiny("Llama"), devices[0])) == {"idle-devices"}


def test_moved_after_dispatch_at_any_depth(devices):
    outer = nn.Sequential(nn.Sequential(split(tiny("Llama"), *devices[:2]))).to(devices[0])
    assert codes(outer) == {"moved-after-dispatch", "idle-devices"}
    assert "0.0.lm_head (mapped to virt:1, now on virt:0)" in str(pydevsync.doctor(outer))
    assert "data-parallel-over-split-model" in codes(nn.DataParallel(outer, [0, 1]))


def test_stray_and_meta_tensors(devices):
    model = nn.Sequential(nn.Linear(2, 2, device=devices[0]), nn.Linear(2, 2, device=devices[1]))
    model[0].tables = {"mask": torch.ones(2)}
    model.add_module("\x1b[2J", nn.Linear(2, 2, device="meta"))
    report = pydevsync.doctor(model)
    assert [finding.code for finding in report.findings] == ["meta-weights", "stray-tensors"]
    assert "0.tables on cpu" in str(report) and "\x1b" not in str(report)


def test_a_bad_link_and_a_back_end_that_cannot_load(devices, unprobed, monkeypatch):
    with faulty_pair(*devices[:2], "garbage"):
        assert codes() == {"bad-peer-link"}
    monkeypatch.setattr("pydevsync._backends.loading.instruction_sets", lambda: ["portable"])
    monkeypatch.setenv("PYDEVSYNC_KERNELS", "avx512")
    assert "backend-unavailable" in codes()


def test_state_that_to_does_not_reach(devices):
    model = nn.Linear(2, 2, device=devices[0])
    model.bias = nn.Parameter(torch.ones(2))
    model.helpers = [nn.Linear(2, 2)]
    model.table = torch.ones(2, device="meta")
    report = str(pydevsync.doctor(model))
    for words in ("bias on cpu", "helpers on cpu", "table: on the meta"):
        assert words in report
