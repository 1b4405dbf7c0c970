"""A pipeline survives errors and Ctrl-C, frees its memory, and can be saved and compiled."""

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
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.pipelines import (
    PIPELINE_MARKS,
    ThreeStages,
    assert_close,
    random_batch,
    rows_seen_by,
    run_step,
)

pytestmark = PIPELINE_MARKS


def threads_inside(function):
    """Return how many threads are running a function at present."""
    stacks = (traceback.walk_stack(frame) for frame in sys._current_frames().values())
    return sum(any(frame.f_code is function.__code__ for frame, _ in stack) for stack in stacks)


@pytest.mark.parametrize("failing", [0, 2, 3, 4, 7])
def test_an_error_comes_back_with_its_traceback_and_the_next_step_works(devices, failing):
    """Each micro-batch passes the trap twice, and waits for the others in between."""
    trap_calls = []

    def trap():
        trap_calls.append(None)
        if len(trap_calls) == failing + 1:
            raise KeyError("planted")

    def forward_fn(model, x, y):
        trap()
        out = model.body(x).to(model.first)
        trap()
        return out.square().mean()

    model = pydevsync.enable_pipeline(
        ThreeStages(devices, forward_fn), micro_batches=4, check=False
    )
    with pytest.raises(KeyError, match="planted") as caught:
        model(*random_batch())
    assert caught.traceback[-1].name == "trap"
    assert caught.value.__notes__ == [f"(in micro-batch {failing % 4} of 4)"]
    assert len(trap_calls) == failing + 1 and not threads_inside(forward_fn)
    assert_close(
        run_step(model, *random_batch()), run_step(ThreeStages.on_cpu(forward_fn), *random_batch())
    )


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

    def forward_fn(model, x, y):
        calls.append(None)
        out = model.body(x)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
            for _ in range(6000):
                time.sleep(0.01)
                out = out * 1
        return out.to(model.first).square().mean()

    model = pydevsync.enable_pipeline(
        ThreeStages(devices, forward_fn), micro_batches=4, check=False
    )
    with pytest.raises(KeyboardInterrupt):
        model(*random_batch())
    assert len(calls) == 3 and not threads_inside(forward_fn)
    assert_close(
        run_step(model, *random_batch()), run_step(ThreeStages.on_cpu(forward_fn), *random_batch())
    )


@pytest.mark.virtual
def test_a_step_leaves_no_memory_behind(devices):
    def forward_fn(model, x, y):
        return checkpoint(model.body, x, use_reentrant=False).to(model.first).sum()

    model = pydevsync.enable_pipeline(ThreeStages(devices, forward_fn), micro_batches=4)
    model(*random_batch())
    gc.collect()
    gc.disable()
    try:
        before = [torch.accelerator.memory_allocated(index) for index in range(3)]
        model(*random_batch())
        assert [torch.accelerator.memory_allocated(index) for index in range(3)] == before
    finally:
        gc.enable()


def test_a_whole_model_is_saved_and_loaded_with_its_pipeline(devices):
    saved = io.BytesIO()
    torch.save(pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4), saved)
    saved.seek(0)
    model = torch.load(saved, weights_only=False)
    with rows_seen_by(model.middle) as sizes:
        assert_close(
            run_step(model, *random_batch()), run_step(ThreeStages.on_cpu(), *random_batch())
        )
    assert sizes == [2] * 4


def test_a_compiled_model_runs_uncut(devices):
    torch.compiler.reset()
    model = pydevsync.enable_pipeline(ThreeStages(devices), micro_batches=4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(
        run_step(compiled, *random_batch()), run_step(ThreeStages.on_cpu(), *random_batch())
    )
