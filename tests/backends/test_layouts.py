"""The native reading and allocation of lists of tensors agree with torch's own."""

import io
import random

import pytest
import torch

import pydevsync
from pydevsync._backends import backend_for, layouts, memory
from support.numerics import STRIDES, strided

CPU = torch.device("cpu")
DTYPES = [
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.int64, torch.int16, torch.uint16, torch.int8, torch.uint8, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


@pytest.fixture(autouse=True)
def _cpu_module_is_loaded():
    backend_for(CPU)


@pytest.mark.parametrize("seed", range(20))
def test_the_native_metadata_equals_torchs(devices, seed):
    rng = random.Random(seed)
    # The first of STRIDES is contiguous, so that some lists are contiguous throughout.
    strides = STRIDES if seed % 2 else STRIDES[:1]
    tensors = []
    for _ in range(rng.randint(1, 6)):
        shape = rng.choices([0, 1, 1, 2, 5], k=rng.randint(2, 4))
        tensor = strided(torch.zeros(shape), rng.choice(strides))
        tensor = tensor.to(rng.choice([CPU, *devices[:2]]), rng.choice(DTYPES))
        tensors.append(rng.choice([tensor, tensor[1:], tensor.mT, tensor.new_empty(())]))
    metadata = layouts.read(tensors)
    assert "devices" in metadata
    for name in set(metadata) - {"shape_key"}:
        assert metadata[name] == getattr(memory, name)(tensors), name


def test_shapes_with_the_same_numbers_have_different_keys():
    lists = [[(2, 3), (4,)], [(2,), (3, 4)], [(2, 3, 4), ()], [(3, 2), (4,)]]
    keys = {layouts.read(list(map(torch.zeros, shapes)))["shape_key"] for shapes in lists}
    assert len(keys) == len(lists)


def test_a_short_integer_is_not_taken_for_a_byte():
    tensors = memory.TensorList(torch.empty(2, dtype=dtype) for dtype in (torch.uint8, torch.uint4))
    assert memory.dtypes(tensors) == [torch.uint8, torch.uint4]


class Subclass(torch.Tensor):
    pass


UNREADABLE = {
    "number": lambda: 3,
    "subclass": lambda: torch.ones(2).as_subclass(Subclass),
    "sparse": lambda: torch.ones(2, 2).to_sparse(),
    "empty sparse": lambda: torch.ones(0, 2).to_sparse(),
    "compressed": lambda: torch.ones(2, 2).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint8),
    "zero": lambda: torch._efficientzerotensor(3),
    "negated": lambda: torch.ones(2, dtype=torch.complex64).conj().imag,
    "conjugate": lambda: torch.ones(2, dtype=torch.complex64).conj(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_a_kernel_cannot_read_is_not_materialized(kind):
    assert memory.are_materialized(
        memory.TensorList([torch.ones(2), torch.nn.Parameter(torch.ones(2))])
    )
    assert not memory.are_materialized(memory.TensorList([torch.ones(2), UNREADABLE[kind]()]))


def test_many_results_are_allocated_without_a_call_for_each(devices, monkeypatch):
    tensors = [torch.randn(4, 1, 1, 3).permute(0, 3, 1, 2) for _ in range(9)]
    monkeypatch.delattr(torch, "empty_like")
    for device in (CPU, devices[1]):
        results = pydevsync.migrate(tensors, device, dtype=torch.float16)
        for result, tensor in zip(results, tensors, strict=True):
            assert (result.device, result.stride()) == (device, tensor.stride())
            assert torch.equal(result.cpu(), tensor.half())


def test_each_result_stands_alone():
    results = pydevsync.reduce([[torch.ones(3) for _ in range(500)]] * 2)
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * results[1]).sum()
    results[0].resize_(64).zero_()
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]
    saved = io.BytesIO()
    torch.save(results[2], saved)
    assert saved.tell() < 2000
    with torch.inference_mode():
        assert pydevsync.reduce([results, results])[5].is_inference()
