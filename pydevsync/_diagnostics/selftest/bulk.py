"""Checks of the kernels that copy, cast, reduce and fingerprint, on one device."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from pydevsync._backends import backend_for
from pydevsync._backends.interface import OPS
from pydevsync._backends.reference import REFERENCE
from pydevsync._collectives import functions
from pydevsync._diagnostics.selftest.checks import Check
from pydevsync._diagnostics.selftest.values import (
    compare,
    dtypes_on,
    exact,
    exact_reduction,
    near_one,
)
from pydevsync._errors import dtype_name
from pydevsync._migration import migrate


def _odd_tensors(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Return short and long tensors of odd sizes, both aligned and not."""
    tensors = []
    for size in (3, 95, 9001):
        for offset in (0, 1):
            tensors.append(near_one((offset + size,), dtype, device)[offset:])
    return tensors


def _check_copy(device: torch.device, dtype: torch.dtype) -> None:
    tensors = _odd_tensors(dtype, device)
    compare(functions.gather(tensors), torch.cat([exact(tensor) for tensor in tensors]))


def _check_cast(device: torch.device, source: torch.dtype, target: torch.dtype) -> None:
    tensors = _odd_tensors(source, device)
    for result, tensor in zip(migrate(tensors, device, dtype=target), tensors, strict=True):
        if result.dtype != target:
            raise AssertionError(f"the result is {dtype_name(result.dtype)}")
        compare(result, exact(tensor))


def _check_reduce(device: torch.device, dtype: torch.dtype, op: str) -> None:
    trees = [_odd_tensors(dtype, device) for _ in range(3)]
    for index, result in enumerate(functions.reduce(trees, op=op)):
        compare(result, exact_reduction([tree[index] for tree in trees], op))


def _check_fingerprint(device: torch.device) -> None:
    """Check arrays of every alignment, the longest of which take several blocks."""
    data = torch.randint(256, (70_016,), dtype=torch.uint8)
    parts = []
    for size in (3, 96, 70_000):
        for offset in (0, 1, 2, 4):
            parts.append(slice(offset, offset + size))
    on_device = data.to(device)
    results = backend_for(device).fingerprint_many([on_device[part] for part in parts]).tolist()
    expected = REFERENCE.fingerprint_many([data[part] for part in parts]).tolist()
    for part, result, expected_result in zip(parts, results, expected, strict=True):
        if result != expected_result:
            raise AssertionError(
                f"bytes {part.start} to {part.stop} give {result}, not {expected_result}"
            )


def checks(device: torch.device) -> Iterator[Check]:
    yield Check(f"fingerprint, {device}", functools.partial(_check_fingerprint, device))
    dtypes = dtypes_on(device)
    for dtype in dtypes:
        setting = f"{dtype_name(dtype)}, {device}"
        yield Check(f"copy, {setting}", functools.partial(_check_copy, device, dtype))
        for target in dtypes:
            if target != dtype:
                run = functools.partial(_check_cast, device, dtype, target)
                yield Check(f"cast to {dtype_name(target)}, {setting}", run)
        for op in OPS:
            yield Check(f"{op}, {setting}", functools.partial(_check_reduce, device, dtype, op))
