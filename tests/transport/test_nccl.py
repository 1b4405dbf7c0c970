"""What is handed to NCCL, against a stand-in with the rules of torch.cuda.nccl."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pydevsync
from pydevsync.testing import faulty_pair
from support import emulator
from support.collectives import call, meaning
from support.numerics import assert_same

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("unprobed", "small_pieces")]


class StandIn:
    """Has the functions of torch.cuda.nccl, and records each call with its devices' indices."""

    def __init__(self):
        self.calls = []
        self._busy = threading.Lock()

    def _begin(self, name, inputs, outputs=()):
        """Check a call against NCCL's rules, record it, and return its inputs on the CPU."""
        assert self._busy.acquire(blocking=False), "two calls at once can hang"
        time.sleep(0.001)
        self._busy.release()
        indices = [tensor.device.index for tensor in inputs]
        assert len(set(indices)) == len(indices)
        assert len({(tensor.dtype, tensor.numel()) for tensor in inputs}) == 1
        assert all(tensor.is_contiguous() for tensor in (*inputs, *outputs))
        assert not outputs or [tensor.device.index for tensor in outputs] == indices
        self.calls.append((name, indices))
        return [tensor.cpu().flatten() for tensor in inputs]

    def all_reduce(self, inputs, outputs):
        total = sum(self._begin("all_reduce", inputs, outputs))
        for output in outputs:
            output.copy_(total)

    def reduce(self, inputs, output, root):
        assert inputs[root].device == output.device
        first, *others = self._begin("reduce", inputs)
        output.copy_(sum(others, first))

    def broadcast(self, inputs, root=0):
        """As torch's does, it ignores the root."""
        first = self._begin("broadcast", inputs)[0]
        for tensor in inputs[1:]:
            tensor.copy_(first)

    def all_gather(self, inputs, outputs):
        whole = torch.cat(self._begin("all_gather", inputs, outputs))
        for output in outputs:
            output.copy_(whole)


@pytest.fixture
def nccl(emulated, monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(emulator.backend(), "has_nccl", lambda: True)
    for name in ("all_reduce", "reduce", "broadcast", "all_gather"):
        monkeypatch.setattr(torch.cuda.nccl, name, getattr(stand_in, name))
    return stand_in


def whole_numbers(devices, dtype, shape=(2, 24, 5, 6)):
    return [torch.randint(2, shape).to(device, dtype) for device in devices]


@pytest.mark.parametrize("name", ["all_reduce", "reduce"])
@pytest.mark.parametrize(
    ("dtype", "op", "is_taken"),
    [
        (torch.float32, "mean", True),
        (torch.float64, "sum", True),
        (torch.bfloat16, "sum", False),
        (torch.float32, "max", False),
    ],
)
def test_sums_in_32_or_64_bits_use_one_communicator_for_any_order(
    nccl, devices, name, dtype, op, is_taken
):
    inputs = whole_numbers([devices[index] for index in (2, 0, 3, 1)], dtype)
    inputs[1] = inputs[1].contiguous(memory_format=torch.channels_last)
    assert_same(
        call(name, inputs, None, op=op), meaning(name, [tensor.cpu() for tensor in inputs], op=op)
    )
    assert nccl.calls == ([(name, [0, 1, 2, 3])] if is_taken else [])


def test_an_output_without_an_input_joins_the_sum(nccl, devices):
    inputs = [torch.tensor([-0.0, 3.0] * 500).to(device) for device in devices[1:3]]
    mean = pydevsync.reduce(inputs, devices[0], op="mean")
    assert nccl.calls == [("reduce", [0, 1, 2])]
    assert_same(mean.view(torch.int32), inputs[0].view(torch.int32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.int16])
def test_a_broadcast_of_any_dtype_starts_at_its_source(nccl, devices, dtype):
    (source,) = whole_numbers(devices[2:3], dtype)
    results = pydevsync.broadcast(source.transpose(1, 2), [devices[i] for i in (3, 2, 0, 3)])
    assert_same(results, [source.transpose(1, 2)] * 4)
    assert nccl.calls == [("broadcast", [2, 0, 3])]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_all_gather_in_any_order_and_layout(nccl, devices, order, dim, layout):
    pieces = [torch.randn(2, 24, 5, 6).to(devices[index], torch.float16) for index in order]
    pieces[0] = pieces[0].contiguous(memory_format=layout)
    expected = torch.cat([piece.cpu() for piece in pieces], dim)
    assert_same(pydevsync.all_gather(pieces, dim=dim), [expected] * 3)
    assert nccl.calls == [("all_gather", [0, 1, 2])]


@pytest.mark.filterwarnings("ignore:pydevsync")
@pytest.mark.parametrize("name", ["all_reduce", "reduce", "broadcast", "all_gather"])
def test_small_tensors_and_bad_pairs_stay_with_us(nccl, devices, name):
    devices = devices[:3]
    with faulty_pair(devices[2], devices[1], "zeros"):
        inputs = whole_numbers(devices, torch.float32)
        assert_same(call(name, inputs, devices), meaning(name, [tensor.cpu() for tensor in inputs]))
    call(name, whole_numbers(devices[:2], torch.float32, (200,)), devices[:2])
    assert not nccl.calls


def test_data_parallel_sends_weights_and_gradients_by_nccl(nccl, devices):
    layer = nn.Linear(40, 40, bias=False).to(devices[0])
    wrapped = pydevsync.DataParallel(layer, devices[:4], check=False)
    batch = torch.randn(4, 40)
    wrapped(batch).sum().backward()
    assert nccl.calls == [("broadcast", [0, 1, 2, 3]), ("reduce", [0, 1, 2, 3])]
    torch.testing.assert_close(layer.weight.grad.cpu(), batch.sum(0).expand(40, 40))


def test_threads_take_turns(nccl, devices):
    inputs = whole_numbers(devices[:3], torch.float32)
    names = ["all_reduce", "broadcast", "all_gather", "reduce"] * 6
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: call(name, inputs, devices[:3]), names))
    assert sorted(name for name, _ in nccl.calls) == sorted(names)
