"""The CUDA back end: pydevsync._cuda, on the calling thread's current stream of each device."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.native import Arguments, NativeBackend


def _scratch(device: torch.device, size: int) -> tuple[Tensor | None, int]:
    """Working memory and its address. The allocator reuses it only in stream order."""
    if not size:
        return None, 0
    scratch = torch.empty(size, dtype=torch.uint8, device=device)
    return scratch, memory.address(scratch, device)


class CudaBackend(NativeBackend):
    name = "cuda"

    def __init__(self, module: ModuleType, current_stream: Callable[[int], int]) -> None:
        self._module = module
        self._current_stream = current_stream

    def _place(self, device: torch.device) -> tuple[int, int]:
        return device.index, self._current_stream(device.index)

    def _run_stats(self, device: torch.device, loss: Arguments, stats: int) -> None:
        _held, scratch = _scratch(device, self._module.stats_scratch_bytes(loss))
        self._module.row_stats(self._place(device), loss, stats, scratch)

    def _run_finish(self, device: torch.device, rows: int, finish: Arguments) -> None:
        _held, scratch = _scratch(device, self._module.finish_scratch_bytes(rows))
        self._module.finish_rows(self._place(device), finish, scratch)

    def _run_gradient(self, device: torch.device, loss: Arguments, gradient: Arguments) -> None:
        self._module.row_gradient(self._place(device), loss, gradient)
