"""The transfers and process groups that serve several GPUs, exercised on a single one."""

import contextlib
import subprocess
import sys
from unittest import mock

import pytest
import torch

from pydevsync._backends import backend_for
from pydevsync._transport import links
from pydevsync._transport.streams import on_streams
from pydevsync.testing import check_streams
from support import emulator
from support.fixtures import using
from support.numerics import assert_same
from support.paths import CASES

RANKS = CASES / "ranks_on_devices.py"


@pytest.fixture
def device(devices):
    """An accelerator that the CUDA back end serves, on the emulator if need be."""
    if devices[0].type == "cuda":
        yield devices[0]
    else:
        with using(emulator.backend(), devices[:1]):
            yield devices[0]


@contextlib.contextmanager
def exposing_races(late_stream):
    """On a GPU, one stream is held up. The virtual devices see a race without that."""
    torch.accelerator.synchronize(late_stream.device_index)
    if late_stream.device.type == "cuda":
        with on_streams([late_stream]):
            torch.cuda._sleep(200_000_000)
        yield
    else:
        with check_streams():
            yield
    torch.accelerator.synchronize(late_stream.device_index)


@pytest.mark.parametrize("late", ["sender", "receiver"])
def test_copy_between_orders_two_streams(device, late):
    streams = {"receiver": torch.Stream(device), "sender": torch.Stream(device)}
    values = [torch.arange(1, 70_002), torch.randn(3, 5), torch.ones(1, dtype=torch.bfloat16)]
    originals = [value.to(device) for value in values]
    sources = [torch.zeros_like(original) for original in originals]
    targets = [torch.zeros_like(original) for original in originals]
    results = [torch.zeros_like(original) for original in originals]
    backend = backend_for(device)
    native_streams = []
    for stream in streams.values():
        with on_streams([stream]):
            native_streams.append(backend.stream_on(device))

    with exposing_races(streams[late]):
        with on_streams([streams["sender"]]):
            for source, original in zip(sources, originals, strict=True):
                source.copy_(original)
        with on_streams([streams["receiver"]]):
            for target in targets:
                target.zero_()
        # copy_between asks for the target's stream first, and then for the source's.
        with mock.patch.object(backend, "stream_on", side_effect=native_streams):
            backend.copy_between(targets, sources)
        with on_streams([streams["receiver"]]):
            for result, target in zip(results, targets, strict=True):
                result.copy_(target)
        with on_streams([streams["sender"]]):
            for source in sources:
                source.zero_()

    assert_same(results, values)


# Less than a piece, exactly the ring of pieces, and several turns of it with a short last piece.
@pytest.mark.parametrize("length", [1, 3000, 10_001])
def test_staging_within_one_device(device, small_pieces, length):
    values = torch.randint(1, 256, (2, length), dtype=torch.uint8)
    sources = values.to(device)
    targets = torch.zeros_like(sources)
    stream = torch.Stream(device)

    with exposing_races(stream), on_streams([stream]):
        # The second call asks for pinned memory while that of the first is still in use.
        links._stage(targets[0], sources[0])
        links._stage(targets[1], sources[1])
        sources.zero_()

    assert_same(targets, values)


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("library", "size"), [pytest.param("nccl", 1, marks=pytest.mark.gpu), ("gloo", 1), ("gloo", 2)]
)
def test_ranks_with_tensors_on_an_accelerator(devices, library, size):
    command = [sys.executable, RANKS, devices[0].type, library, str(size)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    comm_device = "cuda" if library == "nccl" else "cpu"
    assert done.stdout.splitlines()[-1] == str([[comm_device]] * size)
