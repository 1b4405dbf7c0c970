"""The table of links: the route and the bandwidth from one device to another."""

import itertools
import time
from collections.abc import Sequence

import torch

from pydevsync._backends import CPU
from pydevsync._migration import migrate
from pydevsync._transport import health

HEADING = "from     to         GB/s  route"

_ELEMENTS = 8 << 20  # of float32
_ROUNDS = 3


def are_all_direct(devices: Sequence[torch.device]) -> bool:
    """Return whether each of these accelerators copies straight to each other one."""
    pairs = itertools.permutations(devices, 2)
    return all(health.is_direct(source, target) for source, target in pairs)


def _route(source: torch.device, target: torch.device) -> str:
    if CPU in (source, target):
        return "direct"
    fault = health.fault_of(source, target)
    if fault:
        return f"through the host: {fault}"
    if health.kernels_reach(source, [target]):
        return "direct, with peer kernels"
    return "direct"


def measure(source: torch.device, target: torch.device) -> str:
    """Time a copy of 32 MB, and return the link's row of the table."""
    data = torch.ones(_ELEMENTS, device=source)
    seconds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        migrate(data, target)[-1].item()  # reading a value waits for the copy
        seconds.append(time.perf_counter() - start)
    bandwidth = data.nbytes / min(seconds) / 1e9
    return f"{source!s:8} {target!s:8} {bandwidth:6.1f}  {_route(source, target)}"
