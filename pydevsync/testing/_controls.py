"""Reads and steers the model behind the virtual devices (csrc/machine.h)."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Literal
from unittest import mock

import torch

from pydevsync.testing._library import library

Fault = Literal["zeros", "garbage", "first time", "no peer access"]
_FAULT_CODES = {"zeros": 1, "garbage": 2, "first time": 3, "no peer access": 4}
_COUNTERS = ("copies", "bytes", "direct_copies", "host_waits", "waits")


class Traffic(ctypes.Structure):
    """Copies between devices and their bytes, those not through the host, and waits."""

    _fields_ = [(name, ctypes.c_int64) for name in _COUNTERS]


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Count what happens inside the block. The counts are there when it ends."""
    before, during = Traffic(), Traffic()
    library().pds_counters(ctypes.byref(before))
    yield during
    library().pds_counters(ctypes.byref(during))
    for name in _COUNTERS:
        setattr(during, name, getattr(during, name) - getattr(before, name))


@contextlib.contextmanager
def check_streams(*, drop_wait: int = -1) -> Iterator[None]:
    """Raise AssertionError if work inside the block would race on a real GPU.

    Args:
        drop_wait: Ignore the wait with this number, to show that it is needed.
    """
    library().pds_start_checking(drop_wait)
    try:
        yield
    finally:
        violations = library().pds_stop_checking().decode()
    if violations:
        raise AssertionError(f"check_streams: {violations}")


@contextlib.contextmanager
def faulty_pair(source: torch.device, target: torch.device, fault: Fault) -> Iterator[None]:
    """Make direct transfers from ``source`` to ``target`` go wrong inside the block."""
    library().pds_set_fault(source.index, target.index, _FAULT_CODES[fault])
    try:
        yield
    finally:
        library().pds_set_fault(source.index, target.index, 0)


def stock_data_parallel() -> contextlib.AbstractContextManager[object]:
    """Supply the three primitives of ``nn.DataParallel`` that only a CUDA build of torch has."""

    def place(index: int) -> torch.device:
        return torch.device("cpu" if index == -1 else index)

    def scatter(
        tensor: torch.Tensor, indices: list[int], sizes: None, dim: int, _: object
    ) -> object:
        return list(map(torch.Tensor.to, tensor.chunk(len(indices), dim), map(place, indices)))

    def gather(tensors: list[torch.Tensor], dim: int, index: int) -> object:
        return torch.cat([tensor.to(place(index)) for tensor in tensors], dim)

    def broadcast(tensors: list[torch.Tensor], indices: list[int], _: int) -> object:
        return [[tensor.to(device) for tensor in tensors] for device in map(place, indices)]

    return mock.patch.multiple(
        torch._C, create=True, _scatter=scatter, _gather=gather, _broadcast_coalesced=broadcast
    )
