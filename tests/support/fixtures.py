"""Fixtures that let one test run on every back end. conftest.py loads them."""

import contextlib
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from pydevsync import _backends
from pydevsync._backends import loading
from pydevsync._backends.reference import REFERENCE
from pydevsync._devices import accelerators
from pydevsync._loss import cross_entropy, torch_loss
from pydevsync._transport import copies, health, links, nccl, reductions
from pydevsync._transport.schedules import running
from pydevsync._transport.schedules.steps import PieceSizes
from support import emulator

CPU = torch.device("cpu")

# Every run draws the same examples, and none is timed.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _autograd_has_its_threads():
    """Without them, no test would meet the races of a backward pass over several devices."""
    assert torch.autograd.is_multithreading_enabled()


class Setup(NamedTuple):
    name: str
    device: torch.device


@contextlib.contextmanager
def using(backend, devices):
    with pytest.MonkeyPatch.context() as patch:
        for device in devices:
            patch.setitem(_backends._chosen, device, backend)
        yield


@pytest.fixture(
    params=[
        "reference",
        "portable",
        "avx2",
        "avx512",
        "neon",
        pytest.param("emulated", marks=pytest.mark.virtual),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    """Each back end, and a device that it serves. No call is left to torch's own loss."""
    name = request.param
    monkeypatch.setattr(cross_entropy, "_TINY_ELEMENTS", -1)
    monkeypatch.setattr(torch_loss, "serves", lambda *args, **kwargs: False)
    if name == "cuda":
        yield Setup(name, accelerators()[-1])
    elif name == "emulated":
        with using(emulator.backend(), accelerators()):
            yield Setup(name, accelerators()[1])
    elif name == "reference" or name in loading.instruction_sets():
        with using(REFERENCE if name == "reference" else loading.load_cpu(name), [CPU]):
            yield Setup(name, CPU)
    else:
        pytest.skip(f"this processor has no {name}")


@pytest.fixture
def devices():
    """Sixteen accelerators. With fewer real GPUs than that, they repeat."""
    return (accelerators() * 16)[:16]


@pytest.fixture
def emulated():
    """The CUDA back end, on the emulator, serves the virtual devices."""
    with using(emulator.backend(), accelerators()):
        yield emulator.controls()


@pytest.fixture
def unprobed(monkeypatch):
    """No pair of devices has been probed, and what this test finds is forgotten after it."""
    monkeypatch.setattr(health, "_faults", {})
    monkeypatch.setattr(health, "_mapped", {})


@pytest.fixture
def small_pieces(monkeypatch):
    """Tensors of a few kilobytes take the routes of large ones."""
    monkeypatch.setattr(copies, "SMALL_BYTES", 512)
    monkeypatch.setattr(copies, "PACKET_BYTES", 1024)
    monkeypatch.setattr(links, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(reductions, "_LARGE_BYTES", 1024)
    monkeypatch.setattr(nccl, "LARGE_BYTES", 1024)
    monkeypatch.setattr(running, "PIECE_SIZES", PieceSizes(smallest=512, largest=1024))
