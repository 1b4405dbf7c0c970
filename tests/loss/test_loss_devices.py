"""cross_entropy with its operands on several devices."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from pydevsync.testing import check_streams, traffic
from support.numerics import assert_near, backward_both, exact, exact_loss, leaf

CPU = torch.device("cpu")


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_each_operand_on_its_own_device(devices, order):
    here, target_device, weight_device, count_device = ([CPU, *devices][index] for index in order)
    logits = leaf(6, 50, device=here)
    target = torch.randint(50, (6,)).to(target_device)
    weight = torch.rand(50).to(weight_device)
    count = torch.tensor(9).to(count_device)
    reference = exact(logits)
    loss = pydevsync.cross_entropy(logits, target, weight, normalizer=count)
    expected = exact_loss(reference, target, weight, normalizer=count)
    backward_both(loss, expected)
    assert loss.device == logits.grad.device == here
    assert_near(loss, expected)
    assert_near(logits.grad, reference.grad)


def test_output_device_and_a_soft_targets_gradient_go_where_they_belong(devices):
    logits, target = leaf(6, 50, device=devices[1]), leaf(6, 50, device=devices[0])
    references = exact(logits), exact(target)
    loss = pydevsync.cross_entropy(logits, target, output_device=devices[2].index)
    backward_both(loss, F.cross_entropy(*references))
    assert (loss.device, target.grad.device) == (devices[2], devices[0])
    assert_near(logits.grad, references[0].grad)
    assert_near(target.grad, references[1].grad)


@pytest.mark.virtual
@pytest.mark.parametrize("labels_at", ["cpu", "virt:0"])
@pytest.mark.parametrize("backend", ["emulated", "reference"], indirect=True)
def test_only_the_small_operands_move_and_the_host_does_not_wait(backend, labels_at, monkeypatch):
    here = torch.device("virt:7")
    monkeypatch.setitem(
        pydevsync._backends._chosen, here, pydevsync._backends.backend_for(backend.device)
    )
    logits, target = leaf(2, 32, 999, device=here), torch.randint(999, (2, 32)).to(labels_at)
    weight, count = torch.rand(999).to("virt:1"), torch.tensor(9).to("virt:2")

    def step():
        pydevsync.cross_entropy(
            logits, target, weight, class_dim=-1, shift=True, normalizer=count, label_smoothing=0.1
        ).backward()

    step()
    with traffic() as moved:
        step()
    assert moved.bytes == target.nbytes + weight.nbytes + count.nbytes
    assert moved.host_waits == 0


@pytest.mark.virtual
@pytest.mark.parametrize("inplace", [False, True, "forward"])
def test_memory_beyond_the_logits_and_gradient_is_a_few_floats_a_row(emulated, inplace):
    logits = leaf(64, 5000, device="virt:3") * 1
    target = torch.randint(5000, (64,))
    torch.accelerator.reset_peak_memory_stats(3)
    before = torch.accelerator.memory_allocated(3)
    torch.autograd.grad(pydevsync.cross_entropy(logits, target, inplace=inplace), logits)
    gradient_bytes = 0 if inplace else logits.nbytes
    extra = torch.accelerator.max_memory_allocated(3) - before - gradient_bytes
    assert 0 < extra <= 64 * 64


def test_cpu_labels_may_change_right_after_the_call(devices):
    logits, target = leaf(6, 50, device=devices[0]), torch.randint(50, (6,)).pin_memory()
    expected = F.cross_entropy(exact(logits), target)
    loss = pydevsync.cross_entropy(logits, target)
    target.zero_()
    assert_near(loss, expected)


@pytest.mark.virtual
def test_kernels_run_on_the_callers_stream(emulated, devices):
    with check_streams(), torch.Stream(devices[1]):
        torch.accelerator.set_device_index(0)
        logits = leaf(3, 9000, device=devices[1])
        loss = pydevsync.cross_entropy(logits * 2, torch.arange(3))
        loss.backward()
        assert_near(loss, F.cross_entropy(exact(logits) * 2, torch.arange(3)))


@pytest.mark.virtual
def test_a_new_thread_touches_no_other_device(emulated, devices):
    logits, seen = leaf(3, 50, device=devices[2]), []

    def work():
        pydevsync.cross_entropy(logits, torch.arange(3))
        seen.append(emulated.pds_current_context())

    emulated.pds_take_devices_used()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [-1]
    assert emulated.pds_take_devices_used() == 1 << 2


@pytest.mark.virtual
def test_a_failed_launch_raises_and_leaves_no_trace(emulated, devices):
    logits, context = leaf(3, 50, device=devices[2]), emulated.pds_current_context()
    emulated.pds_fail_after(1, 700)
    with pytest.raises(RuntimeError, match="CUDA error 700 while launching"):
        pydevsync.cross_entropy(logits, torch.arange(3))
    assert (emulated.pds_last_error(), emulated.pds_current_context()) == (0, context)


@pytest.mark.gpu
def test_a_side_stream_on_a_gpu_that_is_not_current(devices):
    logits, target = leaf(64, 50_257, device=devices[1]), torch.randint(50_257, (64,))
    torch.cuda.synchronize(devices[1])
    with torch.cuda.stream(torch.cuda.Stream(devices[1])):
        torch.cuda._sleep(100_000_000)
        doubled = logits * 2
        with torch.cuda.device(0):
            loss = pydevsync.cross_entropy(doubled, target)
            assert torch.cuda.current_device() == 0
        assert_near(loss, F.cross_entropy(exact(logits) * 2, target))


@pytest.mark.gpu
def test_no_host_wait_and_graph_replay(devices):
    logits = leaf(64, 50_257, device=devices[0], dtype=torch.bfloat16)
    target = torch.randint(50_257, (64,), device=devices[0])

    def step():
        loss = pydevsync.cross_entropy(logits, target)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph, stream=stream):
        loss, gradient = step()
    target.random_(50_257)[::2] = -100
    graph.replay()
    reference = exact(logits)
    expected = F.cross_entropy(reference, target.cpu())
    expected.backward()
    assert_near(loss, expected)
    assert_near(gradient, reference.grad)
