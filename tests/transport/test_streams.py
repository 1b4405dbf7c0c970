"""The streams, contexts and captures that our code shares with torch's threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pydevsync
from pydevsync._transport import links
from pydevsync._transport.streams import backward_on, on_streams
from pydevsync.testing import check_streams
from support.numerics import assert_same, leaf


@pytest.fixture
def capturing(monkeypatch):
    """torch says that the current stream is being captured."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("source", "target"), [("cpu", "virt:0"), ("virt:0", "cpu"), ("virt:0", "virt:1")]
)
def test_a_move_is_refused_during_a_capture(capturing, source, target):
    tensor = torch.ones(3, device=source)
    assert links.move(tensor, tensor.device) is tensor
    with pytest.raises(RuntimeError, match="cannot be captured"):
        links.move(tensor, torch.device(target))


@pytest.mark.virtual
def test_a_capture_cannot_freeze_labels_that_are_on_the_cpu(capturing, devices):
    logits = torch.zeros(3, 5, device=devices[0])
    with pytest.raises(RuntimeError, match="cannot be captured"):
        pydevsync.cross_entropy(logits, torch.arange(3))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_real_capture_refuses_labels_that_are_on_the_cpu(devices):
    logits = torch.zeros(3, 5, device=devices[0])
    pydevsync.cross_entropy(logits, torch.arange(3))
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="cannot be captured"),
    ):
        pydevsync.cross_entropy(logits, torch.arange(3))


def test_a_move_compiles_in_one_graph(devices):
    torch.compiler.reset()
    compiled = torch.compile(links.move, fullgraph=True, backend="eager")
    assert compiled(torch.ones(3), devices[0]).device == devices[0]


def test_threads_that_share_a_stream_each_get_their_own_back(devices):
    """The first thread leaves while the second is still inside."""
    shared = torch.Stream(devices[0])
    first_inside, second_inside, first_left = (threading.Event() for _ in range(3))

    def visit(may_enter, entered, may_leave, left):
        own = torch.Stream(devices[0])
        torch.accelerator.set_stream(own)
        try:
            assert may_enter is None or may_enter.wait(30)
            with on_streams([shared]):
                entered.set()
                assert torch.accelerator.current_stream(devices[0].index) == shared
                assert may_leave.wait(30)
        finally:
            left.set()
        assert torch.accelerator.current_stream(devices[0].index) == own

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(visit, None, first_inside, second_inside, first_left)
        second = pool.submit(visit, first_inside, second_inside, first_left, threading.Event())
    first.result()
    second.result()


def test_streams_are_restored_after_an_error_and_the_device_never_changes(devices):
    device_index = torch.accelerator.current_device_index()
    before = torch.accelerator.current_stream(devices[1].index)
    with pytest.raises(KeyError), on_streams([torch.Stream(devices[1]), torch.Stream(devices[1])]):
        assert torch.accelerator.current_device_index() == device_index
        raise KeyError
    assert torch.accelerator.current_stream(devices[1].index) == before
    assert torch.accelerator.current_device_index() == device_index


@pytest.mark.virtual
def test_a_backward_pass_orders_all_its_streams_with_the_one_that_autograd_knows(devices):
    """Here the first stream makes the incoming gradient, and then reads the outgoing one."""
    first, second = torch.Stream(devices[0]), torch.Stream(devices[0])
    with check_streams(), on_streams([first]):
        grad_output = torch.ones(3, device=devices[0])
        with backward_on([first, second]):
            assert torch.accelerator.current_stream(devices[0].index) == second
            grad_input = grad_output * 2
        assert grad_input.tolist() == [2, 2, 2]


COPIES = {
    "replicate": lambda layer, devices: pydevsync.replicate(layer, devices)[1].weight,
    "broadcast": lambda layer, devices: pydevsync.broadcast(layer.weight, devices[1:])[0],
    "scatter": lambda layer, devices: pydevsync.scatter(layer.weight, devices[1:])[0],
    "migrate": lambda layer, devices: pydevsync.migrate(layer.weight, devices[1]),
}


@pytest.mark.virtual
@pytest.mark.parametrize("name", COPIES)
def test_the_gradient_of_a_copy_comes_from_the_parameters_own_stream(emulated, devices, name):
    """torch 2.11 warns if a parameter's gradient comes from a node with another stream."""

    def step():
        layer = nn.Linear(2, 4).to(devices[0])
        copy = COPIES[name](layer, devices[:3])
        streams = []
        copy.grad_fn.register_prehook(lambda _: streams.append(torch.accelerator.current_stream()))
        (copy * 3).sum().backward()
        assert streams == [torch.accelerator.current_stream(devices[0].index)]
        assert_same(layer.weight.grad[:2].cpu(), torch.full((2, 2), 3.0))

    step()
    with on_streams([torch.Stream(device) for device in devices[:3]]), check_streams():
        step()


@pytest.mark.virtual
@pytest.mark.parametrize(("index", "context"), [(0, 0), (1, -1)])
def test_a_new_thread_keeps_a_context_only_on_the_first_device(emulated, devices, index, context):
    """torch takes a thread without a context to be on GPU 0, and cuBLAS then warns of it."""
    logits = leaf(3, 50, device=devices[index])

    def work():
        pydevsync.cross_entropy(logits, torch.arange(3))
        return emulated.pds_current_context()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == context
