"""What a process says at exit about its virtual GPUs."""

import atexit
import ctypes
import itertools
import os
import sys

from pydevsync.testing import _library, _machine


def _format_size(size: float) -> str:
    if size < 1024:
        return f"{size:,.0f} bytes"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:,.1f} {unit}"
    return f"{size / 1024:,.1f} TiB"


def _traffic_lines(library: ctypes.CDLL, device_count: int) -> list[str]:
    """Return a line for each pair of devices with a copy between them. The host is one too."""
    lines = []
    counters = (ctypes.c_int64 * 2)()
    indices = [_machine.HOST, *range(device_count)]
    for source_index, target_index in itertools.permutations(indices, 2):
        library.pds_pair_traffic(source_index, target_index, counters)
        copies, size = counters
        if copies:
            source = _machine.device_at("cuda", source_index)
            target = _machine.device_at("cuda", target_index)
            noun = "copy" if copies == 1 else "copies"
            lines.append(f"  {source} to {target}: {copies:,} {noun}, {_format_size(size)}")
    return lines


def _report(device_count: int) -> None:
    library = _library.load("cuda")
    if library.pds_forked():
        return
    peaks = [library.pds_highest_memory(index) for index in range(device_count)]
    if not any(peaks):
        return
    lines = [f"pydevsync: process {os.getpid()} ran on virtual GPUs:"]
    for index, peak in enumerate(peaks):
        lines.append(f"  cuda:{index}: peak memory {_format_size(peak)}")
    lines += _traffic_lines(library, device_count)
    # One write keeps the reports of several ranks apart.
    sys.stderr.write("\n".join(lines) + "\n")


def report_at_exit(device_count: int) -> None:
    """Print each device's peak memory and the copies between them, if any was used."""
    atexit.register(_report, device_count)
