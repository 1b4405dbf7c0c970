"""The CUDA back end: the kernels of pydevsync._cuda, or of the emulator's copy of that module."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pydevsync._backends import memory
from pydevsync._backends.arguments import (
    Address,
    ContiguousArgs,
    FingerprintArgs,
    FinishArgs,
    GradientArgs,
    InstructionArgs,
    LossArgs,
    ReduceArgs,
    ScaleArgs,
    SideArgs,
    Sizes,
    StreamArgs,
    TokenArgs,
)
from pydevsync._backends.interface import OPS, Tensors
from pydevsync._backends.native import NativeBackend


def _allocate_scratch(device: torch.device, size: int) -> tuple[Tensor | None, Address]:
    """Return working memory for a kernel, and its address.

    The caller must hold the tensor until the kernel has been queued. After that it may be freed,
    since the allocator reuses memory only in stream order.
    """
    if not size:
        return None, 0
    scratch = torch.empty(size, dtype=torch.uint8, device=device)
    return scratch, memory.new_address(scratch)


class CudaBackend(NativeBackend):
    """Queues each kernel on the calling thread's current stream. One object serves all GPUs.

    Args:
        module: The native module.
        current_stream: Returns the raw handle of the current stream, for a device's index.
    """

    name = "cuda"

    def __init__(self, module: ModuleType, current_stream: Callable[[int], int]) -> None:
        if TYPE_CHECKING:
            from pydevsync._backends.native_modules import _cuda

            self._module = _cuda  # so calls of it are checked against _cuda.pyi
        else:
            self._module = module
        self._current_stream = current_stream
        self.max_arrays = self._module.max_arrays
        self._contiguous_scratch_bytes = functools.lru_cache(self._module.contiguous_scratch_bytes)

    def why_unusable(self, device: torch.device) -> str:
        """Return why the kernels cannot run on a device, or "" if they can."""
        return self._module.why_unusable(device.index)

    def stream_on(self, device: torch.device) -> StreamArgs:
        """Return a device's current stream, in the form that the native module takes."""
        return device.index, self._current_stream(device.index)

    def _run_stats(self, device: torch.device, loss: LossArgs, stats: Address) -> None:
        _held, scratch = _allocate_scratch(device, self._module.stats_scratch_bytes(loss))
        self._module.row_stats(self.stream_on(device), loss, stats, scratch)

    def _run_finish(self, device: torch.device, rows: int, finish: FinishArgs) -> None:
        _held, scratch = _allocate_scratch(device, self._module.finish_scratch_bytes(rows))
        self._module.finish_rows(self.stream_on(device), finish, scratch)

    def _run_gradient(self, device: torch.device, loss: LossArgs, gradient: GradientArgs) -> None:
        self._module.row_gradient(self.stream_on(device), loss, gradient)

    def _can_read_once(self, loss: LossArgs) -> bool:
        return self._module.reads_once(loss)

    def _run_stats_and_gradient(
        self, device: torch.device, loss: LossArgs, gradient: GradientArgs, stats: Address
    ) -> None:
        self._module.stats_and_gradient(self.stream_on(device), loss, gradient, stats)

    def _run_scale(self, device: torch.device, scale: ScaleArgs) -> None:
        self._module.scale(self.stream_on(device), scale)

    def _run_contiguous_loss(self, logits: Tensor, problem: ContiguousArgs, loss: Address) -> bool:
        device = logits.device
        classes = logits.shape[-1]
        dtype_code = memory.DTYPE_CODES[logits.dtype]
        size = self._contiguous_scratch_bytes(dtype_code, logits.numel() // classes, classes)
        _held, scratch = _allocate_scratch(device, size)
        self._module.contiguous_loss(self.stream_on(device), problem, loss, scratch)
        return True

    def _run_contiguous_gradient(
        self, device: torch.device, problem: ContiguousArgs, grad_output: Address, out: Address
    ) -> None:
        self._module.contiguous_gradient(self.stream_on(device), problem, grad_output, out)

    def _run_token_stats(self, device: torch.device, problem: TokenArgs) -> None:
        _held, scratch = _allocate_scratch(device, self._module.token_scratch_bytes(problem))
        self._module.token_stats(self.stream_on(device), problem, scratch)

    def _run_token_gradient(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.token_gradient(self.stream_on(device), problem)

    def _run_divergence_stats(self, device: torch.device, problem: TokenArgs) -> None:
        _held, scratch = _allocate_scratch(device, self._module.divergence_scratch_bytes(problem))
        self._module.divergence_stats(self.stream_on(device), problem, scratch)

    def _run_divergence_gradient(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.divergence_gradient(self.stream_on(device), problem)

    def _run_copy(
        self, device: torch.device, targets: SideArgs, sources: SideArgs, counts: Sizes
    ) -> None:
        self._module.copy_many(self.stream_on(device), targets, sources, counts)

    def _run_reduce(self, devices: list[torch.device], table: ReduceArgs) -> None:
        self._module.reduce_many(list(map(self.stream_on, devices)), table)

    def _run_fingerprint(self, device: torch.device, arrays: FingerprintArgs) -> None:
        self._module.fingerprint_many(self.stream_on(device), arrays)

    def copy_between(self, targets: Tensors, sources: Tensors) -> None:
        """Copy to another GPU, with one pair of barriers between the streams for the whole list."""
        if not all(map(memory.have_same_order, targets, sources)):
            super().copy_between(targets, sources)
            return
        self._module.copy_between(
            self.stream_on(targets[0].device),
            self.stream_on(sources[0].device),
            (memory.addresses(targets), memory.dtype_codes(targets), []),
            (memory.addresses(sources), memory.dtype_codes(sources), []),
            memory.counts(sources),
        )

    def run_schedule(
        self,
        instructions: Sequence[InstructionArgs],
        *,
        current_streams: Sequence[StreamArgs],
        sending_streams: Sequence[StreamArgs],
        buffers: Tensors,
        dtypes: Sequence[torch.dtype],
        op: str,
    ) -> None:
        """Queue a schedule of pydevsync._transport.schedules, on two streams of each device."""
        self._module.run_schedule(
            instructions,
            current_streams,
            sending_streams,
            memory.addresses(buffers),
            memory.encode_dtypes(dtypes),
            OPS.index(op),
        )

    def can_map_peers(self) -> bool:
        """Return whether torch's copy between two GPUs leaves all their memory open to kernels."""
        return torch.cuda.get_allocator_backend() in ("native", "cudaMallocAsync")

    def has_nccl(self) -> bool:
        return torch.distributed.is_nccl_available()
