"""The copy and reduce kernels of each back end, through collectives on one device."""

import itertools

import pytest
import torch

import pydevsync
from support.collectives import EXACT
from support.numerics import FLOATS, STRIDES, assert_near, assert_same, strided

# Below, at and above the widths of vectors and of unrolled loops.
LENGTHS = [0, 1, 7, 8, 9, 63, 64, 65, 1025, 9001]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_cast_rounds_as_torch_does(backend, source, target):
    # 65,520 is the first value that float16 rounds to inf. The last two are subnormal in 16 bits.
    special = torch.tensor(
        [0.0, -0.0, torch.inf, -torch.inf, torch.nan, 65519.9, 65520, 1e-7, 1e-40]
    )
    values = [
        special,
        *(torch.randn(n, dtype=torch.float64) * 99 for n in LENGTHS),
        torch.randn(5, 12),
    ]
    leaves = [
        strided(value.to(source).to(backend.device), strides)
        for value in values
        for strides in STRIDES
    ]
    moved = pydevsync.migrate(leaves, backend.device, dtype=target)
    assert_same(moved, [tensor.cpu().to(target) for tensor in leaves])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.float32, torch.int64, torch.complex128], ids=str
)
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_split_and_concatenate(backend, dtype, dim):
    for shape, strides in itertools.product([(7, 9, 13), (8, 8, 48), (3, 3, 2001)], STRIDES):
        whole = strided(torch.randint(-2, 99, shape).to(dtype).to(backend.device), strides)
        pieces = pydevsync.scatter(whole, [backend.device] * 4, dim=dim)
        assert_same(pieces, whole.cpu().tensor_split(4, dim))
        assert_same(pydevsync.gather(pieces, dim=dim), whole)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("op", EXACT)
def test_reduce(backend, dtype, op):
    trees = [
        [strided((torch.rand(n, 1) + 0.5).to(dtype).to(backend.device), strides) for n in LENGTHS]
        for strides in STRIDES
    ]
    # A NaN in the first, a middle and the last tree, within a vector and after it.
    of_nine = LENGTHS.index(9)
    trees[0][of_nine][0] = torch.nan
    trees[2][of_nine][1] = torch.nan
    trees[4][of_nine][8] = torch.nan
    first, *others = pydevsync.all_reduce(trees, op=op)
    for result, inputs in zip(first, zip(*trees, strict=True), strict=True):
        assert_near(result, EXACT[op](torch.stack(inputs).cpu().double(), 0))
    assert_same(others, [first] * 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_accumulate_in_float32_in_order(backend, dtype):
    inputs = [torch.randn(999).to(dtype) * 1000 for _ in range(16)]
    expected = sum(tensor.float() for tensor in inputs).to(dtype)
    assert_same(pydevsync.reduce([tensor.to(backend.device) for tensor in inputs]), expected)


@pytest.mark.parametrize("count", [59, 60, 61, 121])
def test_lists_around_the_size_of_a_launch(backend, count):
    leaves = [torch.randn(i % 5 + 1).to(backend.device) for i in range(count)]
    leaves.append(torch.empty(0, device=backend.device))
    assert_same(pydevsync.broadcast(leaves, [backend.device])[0], leaves)
    assert_same(pydevsync.reduce([leaves, leaves]), [2 * tensor for tensor in leaves])


@pytest.mark.parametrize("count", [199, 399, 400])
def test_numbers_of_inputs_around_the_size_of_a_launch(backend, count):
    ones = [torch.ones(3, device=backend.device)] * 3
    assert_same(pydevsync.reduce([ones] * count), [torch.full((3,), float(count))] * 3)


@pytest.mark.parametrize("backend", ["portable", "avx2", "avx512", "neon"], indirect=True)
def test_work_that_is_shared_among_threads(backend):
    trees = [[torch.randn(n, 33) for n in (40_001, 2, 9000)] for _ in range(3)]
    assert_same(pydevsync.reduce(trees), [a + b + c for a, b, c in zip(*trees, strict=True)])
    expected = [torch.cat(pieces, 1) for pieces in zip(*trees, strict=True)]
    assert_same(pydevsync.gather(trees, dim=1), expected)


@pytest.mark.huge
@pytest.mark.parametrize(
    "backend", ["portable", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_more_than_two_billion_elements(backend):
    tensor = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device=backend.device)
    tensor[-3:] = 3
    assert pydevsync.reduce([tensor, tensor])[-4:].tolist() == [0, 6, 6, 6]
    assert pydevsync.broadcast(tensor, [backend.device])[0][-4:].tolist() == [0, 3, 3, 3]
