"""The CPU back end: the kernels of pydevsync._cpu, in one of its instruction sets."""

from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pydevsync._backends import memory, torch_c_api
from pydevsync._backends.arguments import (
    Address,
    ContiguousArgs,
    FingerprintArgs,
    FinishArgs,
    GradientArgs,
    LossArgs,
    ReduceArgs,
    ScaleArgs,
    SideArgs,
    Sizes,
    TokenArgs,
)
from pydevsync._backends.native import NativeBackend

# Below this, an output holds at most one whole huge page.
_HUGE_PAGE_BYTES = 4 << 20


def use_torch_threads() -> None:
    """Make the kernels run on torch's thread pool. The CPU module must be known to load."""
    from pydevsync._cpu import use_thread_pool

    use_thread_pool(
        torch_c_api.address_of("torch_parallel_for"),
        torch_c_api.address_of("torch_get_num_threads"),
    )


class CpuBackend(NativeBackend):
    """Runs each kernel at once, on tensors whose memory the host can reach."""

    def __init__(self, module: ModuleType, instruction_set: str) -> None:
        if TYPE_CHECKING:
            from pydevsync._backends.native_modules import _cpu

            self._module = _cpu  # so calls of it are checked against _cpu.pyi
        else:
            self._module = module
        self.name = instruction_set
        self._set_index = self._module.instruction_sets().index(instruction_set)

    def advise_huge_pages(self, output: Tensor) -> Tensor:
        """Ask for huge pages behind a large tensor, so that its first write takes fewer faults."""
        if output.nbytes >= _HUGE_PAGE_BYTES:
            self._module.advise_huge_pages(memory.address(output, output.device), output.nbytes)
        return output

    def first_bad_label(self, labels: Tensor, classes: int, ignore_index: int) -> int:
        """Return the flat index of the first label that is neither a class nor ignored, or -1."""
        count = labels.numel()
        address = memory.array_address(labels, labels.device, torch.int64, count)
        return self._module.first_bad_label(address, count, classes, ignore_index)

    def _run_stats(self, device: torch.device, loss: LossArgs, stats: Address) -> None:
        self._module.row_stats(self._set_index, loss, stats)

    def _run_finish(self, device: torch.device, rows: int, finish: FinishArgs) -> None:
        self._module.finish_rows(finish)

    def _run_gradient(self, device: torch.device, loss: LossArgs, gradient: GradientArgs) -> None:
        self._module.row_gradient(self._set_index, loss, gradient)

    def _can_read_once(self, loss: LossArgs) -> bool:
        return self._module.reads_once(self._set_index, loss)

    def _run_stats_and_gradient(
        self, device: torch.device, loss: LossArgs, gradient: GradientArgs, stats: Address
    ) -> None:
        self._module.stats_and_gradient(self._set_index, loss, gradient, stats)

    def _run_scale(self, device: torch.device, scale: ScaleArgs) -> None:
        self._module.scale(self._set_index, scale)

    def _run_contiguous_loss(self, logits: Tensor, problem: ContiguousArgs, loss: Address) -> bool:
        # These kernels also serve the virtual devices, which leave labels unchecked as a GPU does.
        check_labels = logits.is_cpu
        return self._module.contiguous_loss(self._set_index, problem, loss, check_labels)

    def _run_contiguous_gradient(
        self, device: torch.device, problem: ContiguousArgs, grad_output: Address, out: Address
    ) -> None:
        self._module.contiguous_gradient(self._set_index, problem, grad_output, out)

    def _run_token_stats(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.token_stats(self._set_index, problem)

    def _run_token_gradient(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.token_gradient(self._set_index, problem)

    def _run_divergence_stats(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.divergence_stats(self._set_index, problem)

    def _run_divergence_gradient(self, device: torch.device, problem: TokenArgs) -> None:
        self._module.divergence_gradient(self._set_index, problem)

    def _run_copy(
        self, device: torch.device, targets: SideArgs, sources: SideArgs, counts: Sizes
    ) -> None:
        self._module.copy_many(self._set_index, targets, sources, counts)

    def _run_reduce(self, devices: list[torch.device], table: ReduceArgs) -> None:
        self._module.reduce_many(self._set_index, table)

    def _run_fingerprint(self, device: torch.device, arrays: FingerprintArgs) -> None:
        self._module.fingerprint_many(self._set_index, arrays)
