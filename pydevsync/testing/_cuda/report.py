"""What a process says at exit about its virtual GPUs."""

import atexit
import ctypes
import itertools
import os
import sys

from pydevsync.testing import _library, _machine


def _size(count: float) -> str:
    if count < 1024:
        return f"{count:,.0f} bytes"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        count /= 1024
        if count < 1024 or unit == "TiB":
            break
    return f"{count:,.1f} {unit}"


def _lines(device_count: int) -> list[str]:
    library = _library.load("cuda")
    peaks = [library.pds_highest_memory(index) for index in range(device_count)]
    if not any(peaks):
        return []
    lines = [f"pydevsync: process {os.getpid()} ran on virtual GPUs:"]
    for index, peak in enumerate(peaks):
        lines.append(f"  cuda:{index}: peak memory {_size(peak)}")
    traffic = (ctypes.c_int64 * 2)()
    for pair in itertools.permutations(range(_machine.HOST, device_count), 2):
        library.pds_pair_traffic(*pair, traffic)
        copies, total = traffic
        if copies:
            source, target = (_machine.device_at("cuda", index) for index in pair)
            noun = "copy" if copies == 1 else "copies"
            lines.append(f"  {source} to {target}: {copies:,} {noun}, {_size(total)}")
    return lines


def report_at_exit(device_count: int) -> None:
    @atexit.register
    def report() -> None:
        if not _library.load("cuda").pds_forked():
            # One write keeps the reports of several ranks apart.
            sys.stderr.write("".join(f"{line}\n" for line in _lines(device_count)))
