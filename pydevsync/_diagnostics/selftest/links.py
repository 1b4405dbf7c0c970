"""The table of links: the route and the bandwidth from one device to another."""

import time

import torch

from pydevsync._backends import CPU
from pydevsync._migration import migrate
from pydevsync._transport import health

HEADING = "from     to         GB/s  route"


def _route(source: torch.device, target: torch.device) -> str:
    if CPU in (source, target):
        return "direct"
    if fault := health.fault_of(source, target):
        return f"through the host: {fault}"
    if health.kernels_reach(source, [target]):
        return "direct, with peer kernels"
    return "direct"


def measure(source: torch.device, target: torch.device) -> str:
    """Time a copy of 32 MB, and return the link's row of the table."""
    data = torch.ones(8 << 20, device=source)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        migrate(data, target)[-1].item()
        seconds.append(time.perf_counter() - start)
    bandwidth = data.nbytes / min(seconds) / 1e9
    return f"{source!s:8} {target!s:8} {bandwidth:6.1f}  {_route(source, target)}"
