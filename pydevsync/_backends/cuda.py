"""The CUDA back end: pydevsync._cuda, on the calling thread's current stream of each device."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.interface import OPS, Tensors
from pydevsync._backends.native import NativeBackend
from pydevsync._backends.native_bulk import Arguments

Place = tuple[int, int]  # a device's index, and the handle of a stream on it


def _scratch(device: torch.device, size: int) -> tuple[Tensor | None, int]:
    """Working memory and its address. The allocator reuses it only in stream order."""
    if not size:
        return None, 0
    scratch = torch.empty(size, dtype=torch.uint8, device=device)
    return scratch, memory.new_address(scratch)


class CudaBackend(NativeBackend):
    name = "cuda"

    def __init__(self, module: ModuleType, current_stream: Callable[[int], int]) -> None:
        self._module = module
        self._current_stream = current_stream
        self.max_arrays = module.max_arrays
        self._contiguous_scratch_bytes = functools.lru_cache(module.contiguous_scratch_bytes)

    def place(self, device: torch.device) -> Place:
        return device.index, self._current_stream(device.index)

    def _run_stats(self, device: torch.device, loss: Arguments, stats: int) -> None:
        _held, scratch = _scratch(device, self._module.stats_scratch_bytes(loss))
        self._module.row_stats(self.place(device), loss, stats, scratch)

    def _run_finish(self, device: torch.device, rows: int, finish: Arguments) -> None:
        _held, scratch = _scratch(device, self._module.finish_scratch_bytes(rows))
        self._module.finish_rows(self.place(device), finish, scratch)

    def _run_gradient(self, device: torch.device, loss: Arguments, gradient: Arguments) -> None:
        self._module.row_gradient(self.place(device), loss, gradient)

    def _reads_once(self, loss: Arguments) -> bool:
        return self._module.reads_once(loss)

    def _run_stats_and_gradient(
        self, device: torch.device, loss: Arguments, gradient: Arguments, stats: int
    ) -> None:
        self._module.stats_and_gradient(self.place(device), loss, gradient, stats)

    def _run_scale(self, device: torch.device, scale: Arguments) -> None:
        self._module.scale(self.place(device), scale)

    def _run_contiguous_loss(self, logits: Tensor, problem: Arguments, loss: int) -> bool:
        device = logits.device
        classes = logits.shape[-1]
        dtype_code = memory.DTYPE_CODES[logits.dtype]
        size = self._contiguous_scratch_bytes(dtype_code, logits.numel() // classes, classes)
        _held, scratch = _scratch(device, size)
        self._module.contiguous_loss(self.place(device), problem, loss, scratch)
        return True

    def _run_contiguous_gradient(
        self, device: torch.device, problem: Arguments, grad_output: int, out: int
    ) -> None:
        self._module.contiguous_gradient(self.place(device), problem, grad_output, out)

    def _run_token_stats(self, kernels: str, device: torch.device, problem: Arguments) -> None:
        size = getattr(self._module, f"{kernels}_scratch_bytes")(problem)
        _held, scratch = _scratch(device, size)
        getattr(self._module, f"{kernels}_stats")(self.place(device), problem, scratch)

    def _run_token_gradient(self, kernels: str, device: torch.device, problem: Arguments) -> None:
        getattr(self._module, f"{kernels}_gradient")(self.place(device), problem)

    def _run_copy(self, device: torch.device, copy: Arguments) -> None:
        self._module.copy_many(self.place(device), *copy)

    def _run_reduce(self, devices: list[torch.device], table: Arguments) -> None:
        self._module.reduce_many(list(map(self.place, devices)), table)

    def _run_fingerprint(self, device: torch.device, arrays: Arguments) -> None:
        self._module.fingerprint_many(self.place(device), arrays)

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        """One pair of barriers serves all the copies."""
        if not all(map(memory.lie_alike, targets, sources)):
            return super().copy_between(targets, sources)
        places = self.place(targets[0].device), self.place(sources[0].device)
        sides: list[memory.Side] = [
            (memory.addresses(ts), memory.codes(ts), []) for ts in (targets, sources)
        ]
        self._module.copy_between(*places, *sides, memory.counts(sources))

    def run_schedule(
        self,
        instructions: Sequence[object],
        *,
        current: Sequence[Place],
        sending: Sequence[Place],
        buffers: Tensors,
        dtypes: Sequence[torch.dtype],
        op: str,
    ) -> None:
        """Queue what pydevsync._transport.schedules has made, on each device's two streams."""
        addresses = memory.addresses(buffers)
        codes = memory.codes_of(dtypes)
        self._module.run_schedule(instructions, current, sending, addresses, codes, OPS.index(op))

    def can_map_peers(self) -> bool:
        """Whether torch's copy between two devices leaves all their memory open to kernels."""
        return torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")

    def has_nccl(self) -> bool:
        return torch.distributed.is_nccl_available()
