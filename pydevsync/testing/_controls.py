"""The instruments that read and steer the model behind the virtual devices (csrc/machine.h)."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Literal

from pydevsync._devices import DeviceLike, resolve_device
from pydevsync.testing import _machine

Fault = Literal["zeros", "garbage", "first time", "no peer access"]
# The numbers of the faults, and the order of the counters, are those of csrc/machine.cpp.
_FAULT_CODES = {"zeros": 1, "garbage": 2, "first time": 3, "no peer access": 4}
_COUNTERS = ("copies", "bytes", "direct_copies", "host_waits", "waits")


class Traffic(ctypes.Structure):
    """The result of :func:`traffic`.

    Attributes:
        copies: The copies from one device to another, where the host counts as a device.
        bytes: Their size in all.
        direct_copies: Those of them that did not involve the host.
        host_waits: The times that the host waited for a device, as it does for ``item()``.
        waits: The waits that the program asked for, by the host or by a stream.
    """

    _fields_ = [(name, ctypes.c_int64) for name in _COUNTERS]

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={getattr(self, name)}" for name in _COUNTERS)
        return f"Traffic({counts})"


@contextlib.contextmanager
def traffic() -> Iterator[Traffic]:
    """Count the copies and waits of all threads inside the block. They are there when it ends.

    Raises:
        RuntimeError: There are no virtual devices.
    """
    library = _machine.library("traffic")
    before = Traffic()
    result = Traffic()
    library.pds_counters(ctypes.byref(before))
    try:
        yield result
    finally:
        after = Traffic()
        library.pds_counters(ctypes.byref(after))
        for name in _COUNTERS:
            setattr(result, name, getattr(after, name) - getattr(before, name))


@contextlib.contextmanager
def check_streams(*, drop_wait: int = -1) -> Iterator[None]:
    """Raise AssertionError at the end of the block if work inside it would race on a real GPU.

    That is a read or write which no wait orders after another stream's, memory that is freed while
    another stream may use it, or pinned memory that changes before its upload has ended. A download
    to pinned memory reads as NaN until the host has waited for it.

    Args:
        drop_wait: Ignore the wait with this number, counted from 0, to show that it is needed.

    Raises:
        RuntimeError: There are no virtual devices, or they are being checked already.
    """
    library = _machine.library("check_streams")
    if not library.pds_start_checking(ctypes.c_int64(drop_wait)):
        raise RuntimeError("check_streams: the streams are being checked, and checks cannot nest.")
    try:
        yield
    finally:
        violations = library.pds_stop_checking().decode()
    if violations:
        raise AssertionError(f"check_streams: {violations}")


@contextlib.contextmanager
def faulty_pair(source: DeviceLike, target: DeviceLike, fault: Fault) -> Iterator[None]:
    """Make direct transfers from ``source`` to ``target`` go wrong inside the block.

    Args:
        source: A virtual device.
        target: Another one.
        fault: ``"zeros"`` or ``"garbage"`` is what arrives, as on some PCIe machines. With
            ``"first time"`` only the next copy arrives as zeros. With ``"no peer access"`` copies
            are right, but the devices say that they cannot reach each other.

    Raises:
        ValueError: The devices are not two different virtual ones, or the fault is unknown.
        RuntimeError: There are no virtual devices.
    """
    device_type = _machine.current_device_type("faulty_pair")
    source = resolve_device(source, "faulty_pair", "source")
    target = resolve_device(target, "faulty_pair", "target")
    if source == target or {source.type, target.type} != {device_type}:
        raise ValueError(
            f"faulty_pair: source is {source} and target is {target}, but they must be two "
            "different virtual devices."
        )
    if fault not in _FAULT_CODES:
        raise ValueError(
            f"faulty_pair: fault is {fault!r}, but must be one of {list(_FAULT_CODES)}."
        )
    library = _machine.library()
    previous = library.pds_set_fault(source.index, target.index, _FAULT_CODES[fault])
    try:
        yield
    finally:
        library.pds_set_fault(source.index, target.index, previous)
