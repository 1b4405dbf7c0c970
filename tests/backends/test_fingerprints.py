"""The fingerprint kernel of each back end, against its definition in Python's integers."""

import pytest
import torch

from pydevsync._backends import backend_for, reference_bulk
from support.numerics import STRIDES, strided

MASK = 2**64 - 1


def definition(tensor):
    """Return the fingerprint that csrc/common/fingerprint.h defines, as an unsigned number."""
    values = tensor.cpu().flatten().clone(memory_format=torch.contiguous_format)
    data = values.view(torch.uint8).numpy().tobytes()
    total = 0
    for index, start in enumerate(range(0, len(data), 8), start=1):
        word = int.from_bytes(data[start : start + 8], "little")
        word = (word + index * 0x9E3779B97F4A7C15) & MASK
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
        word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
        total += word ^ word >> 31
    return total & MASK


def fingerprints(tensors):
    sums = backend_for(tensors[0].device).fingerprint_many(tensors)
    assert sums.device == tensors[0].device
    return [value & MASK for value in sums.tolist()]


# Around a word, and around the 16 KiB of a round and the 64 KiB of a block on CUDA.
@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 16_383, 16_384, 16_386, 65_536, 65_540])
def test_every_length_and_alignment(backend, size):
    tensors = []
    for offset in (0, 1, 2, 4, 8):
        data = torch.randint(256, (offset + size,), dtype=torch.uint8)
        tensors.append(data.to(backend.device)[offset:])
    assert fingerprints(tensors) == [definition(tensor) for tensor in tensors]


def test_any_dtype_and_strides(backend):
    tensors = [torch.tensor(2.5, device=backend.device, requires_grad=True)]
    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.float64, torch.complex64):
        values = torch.randint(-2, 9, (5, 7)).to(dtype).to(backend.device)
        tensors += [strided(values, strides) for strides in STRIDES]
    last = tensors[-1]
    tensors.append(last[:1].expand(3, 7))
    tensors.append(last[:1, 2])
    assert fingerprints(tensors) == [definition(tensor.detach()) for tensor in tensors]


def test_more_tensors_than_one_launch_takes(backend):
    tensors = [torch.randn(index % 4).to(backend.device) for index in range(83)]
    assert fingerprints(tensors) == [definition(tensor) for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_changes_that_keep_a_sum_or_a_norm_are_seen(backend, dtype):
    weight = torch.randn(16, 16).to(dtype)
    two_signs = weight.clone()
    two_signs[0, 3] *= -1
    two_signs[5, 3] *= -1
    one_bit = weight.clone()
    one_bit.view(torch.uint8)[-1, -dtype.itemsize] ^= 1
    swapped_rows = weight[[1, 0, *range(2, 16)]]
    variants = [weight, -weight, weight * 2, weight.T, weight.roll(4), weight.flip(1)]
    variants += [two_signs, one_bit, swapped_rows, weight * 0, weight.abs() * 0]
    sums = fingerprints([variant.to(backend.device) for variant in variants])
    assert len(set(sums)) == len(variants)


@pytest.mark.parametrize(
    "backend", ["reference", "portable", "avx2", "avx512", "neon"], indirect=True
)
def test_work_that_is_shared_among_threads_or_slices(backend, monkeypatch):
    monkeypatch.setattr(reference_bulk, "_SLICE_BYTES", 4096)
    tensors = [torch.randint(256, (size,), dtype=torch.uint8) for size in (300_001, 5, 270_000)]
    assert fingerprints(tensors) == [definition(tensor) for tensor in tensors]


@pytest.mark.huge
@pytest.mark.parametrize(
    "backend", ["portable", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_change_beyond_four_billion_bytes(backend):
    tensor = torch.zeros(2**32 + 21, dtype=torch.uint8, device=backend.device)
    before = fingerprints([tensor])
    tensor[-9] = 1
    assert fingerprints([tensor]) != before
