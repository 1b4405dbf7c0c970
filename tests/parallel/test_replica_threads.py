"""The threads that run the replicas: their state, their errors, and when they can start."""

import dataclasses
import gc
import threading
import time
import traceback
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from cases.replicas import FromFunction
from pydevsync import DataParallel
from pydevsync._parallel import workers
from pydevsync.testing import check_streams
from support.commands import run_python
from support.numerics import assert_same


@dataclasses.dataclass
class ThreadState:
    grad_enabled: bool = True
    inference_mode: bool = False
    autocast_dtype: torch.dtype | None = None
    default_device_type: str = "cpu"


def test_workers_carry_the_callers_state_and_drop_it(devices):
    device_type = devices[0].type
    seen = []

    def forward(x):
        is_autocast = torch.is_autocast_enabled(device_type)
        state = ThreadState(
            grad_enabled=torch.is_grad_enabled(),
            inference_mode=torch.is_inference_mode_enabled(),
            autocast_dtype=torch.get_autocast_dtype(device_type) if is_autocast else None,
            default_device_type=torch.empty(0).device.type,
        )
        seen.append((state, torch.accelerator.current_stream(), threading.current_thread()))
        return x

    wrapped = DataParallel(FromFunction(forward), devices[:2])
    stream = torch.Stream(devices[1])
    x = torch.ones(2)
    with (
        torch.inference_mode(),
        torch.autocast(device_type, torch.bfloat16),
        stream,
        torch.device(device_type),
    ):
        wrapped(x)
    wrapped(x)
    states, streams, threads = zip(*seen, strict=True)
    changed_state = ThreadState(
        grad_enabled=False,
        inference_mode=True,
        autocast_dtype=torch.bfloat16,
        default_device_type=device_type,
    )
    assert states == (changed_state, changed_state, ThreadState(), ThreadState())
    assert stream in streams[:2]
    assert stream not in streams[2:]
    (worker,) = set(threads) - {threading.current_thread()}
    del wrapped
    gc.collect()
    worker.join(10)
    assert not worker.is_alive()


@pytest.mark.virtual
def test_a_step_has_no_race(emulated, devices):
    wrapped = DataParallel(nn.Linear(3, 2).to(devices[0]), devices[:3])
    wrapped(torch.ones(6, 3)).sum().backward()
    with check_streams():
        wrapped(torch.ones(6, 3)).sum().backward()
    assert_same(wrapped.bias.grad, torch.full((2,), 12.0))


def test_equal_seeds_are_made_different(devices, monkeypatch):
    generators = [torch.Generator().manual_seed(5) for _ in devices]
    monkeypatch.setattr(
        torch, "get_device_module", lambda _: types.SimpleNamespace(default_generators=generators)
    )
    workers.separate_generators([torch.device("cuda", index) for index in range(3)])
    seeds = [generator.initial_seed() for generator in generators[:4]]
    assert seeds[0] == seeds[3] == 5
    assert len(set(seeds[:3])) == 3


def test_inside_a_checkpoint_or_compile(devices):
    layer = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(devices[0])
    wrapped = DataParallel(layer, devices[:3])
    x = torch.randn(6, 3).to(devices[0])
    expected = torch.autograd.grad(layer(x).sum(), layer.parameters())
    for output in (
        checkpoint(wrapped, x, use_reentrant=False),
        torch.compile(wrapped, backend="eager")(x),
    ):
        # Two of autograd's threads must not run one checkpoint again at the same time.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(output.sum(), layer.parameters())
        torch.testing.assert_close(gradients, expected)


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


@pytest.mark.parametrize(
    "error",
    [ValueError("bad row"), Refusal(3, "no"), StopIteration(), KeyboardInterrupt()],
    ids=repr,
)
def test_an_error_comes_back_and_the_next_call_works(devices, error):
    is_interrupt = isinstance(error, KeyboardInterrupt)
    failing_replica = 0 if is_interrupt else 1  # only the caller's thread gets an interrupt

    def failing_forward(x):
        if x[0] == failing_replica:
            raise error
        time.sleep(0.05)
        return x

    wrapped = DataParallel(FromFunction(failing_forward), devices[:3])
    with pytest.raises(type(error)) as caught:
        wrapped(torch.arange(3.0))
    text = "".join(traceback.format_exception(caught.value)) + str(getattr(error, "__notes__", ""))
    assert "failing_forward" in text
    if not is_interrupt:
        assert f"replica 1 on device {devices[1]}" in text
    assert wrapped(torch.arange(3.0) + 5).tolist() == [5, 6, 7]


ON_TWO_THREADS = """
    import os, signal, threading, torch, pydevsync
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    layer = torch.nn.Linear(2, 2)
    wrapped = pydevsync.DataParallel(layer, ["cpu", "cpu"])
    x = torch.randn(4, 2)

    def check():
        expected = x.double() @ layer.weight.double().T + layer.bias.double()
        torch.testing.assert_close(wrapped(x), expected.float())
        torch.testing.assert_close(pydevsync.parallel_apply([layer] * 2, [x] * 2)[1], layer(x))
        print("right", flush=True)
"""


@pytest.mark.slow
def test_a_step_works_after_a_fork():
    code = """
    for _ in range(20):  # so that a worker is idle, which the child will not have
        wrapped(x)
    if os.fork() == 0:
        signal.alarm(30)
        check()
        os._exit(0)
    os.wait()
    """
    done = run_python(ON_TWO_THREADS + code, CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "right\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("before", ["wrapped(x)", "pass"])
def test_a_step_works_on_a_thread_that_outlives_the_main_one(before):
    code = f"""
    def train():
        threading.main_thread().join()
        check()

    {before}
    threading.Thread(target=train).start()
    """
    done = run_python(ON_TWO_THREADS + code, CUDA_VISIBLE_DEVICES="")
    if "create new thread" in done.stderr:
        pytest.skip("this Python starts no thread once the main one has ended")
    assert done.stdout == "right\n", done.stderr
