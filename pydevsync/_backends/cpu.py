"""The CPU back end: pydevsync._cpu, in one of its instruction sets."""

import ctypes
from types import ModuleType

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._backends import memory
from pydevsync._backends.native import NativeBackend
from pydevsync._backends.native_bulk import Arguments

# Below this, an output holds at most one whole huge page.
_HUGE_PAGE_BYTES = 4 << 20


def use_torch_threads(module: ModuleType) -> None:
    """Hand the module torch's thread pool, which torch exports through its stable C interface."""
    exports = ctypes.CDLL(_torch_private.library_path())
    functions = exports.torch_parallel_for, exports.torch_get_num_threads
    module.use_thread_pool(
        *(ctypes.cast(function, ctypes.c_void_p).value for function in functions)
    )


class CpuBackend(NativeBackend):
    def __init__(self, module: ModuleType, instruction_set: str) -> None:
        self.name = instruction_set
        self._module = module
        self._set = module.instruction_sets().index(instruction_set)

    def fresh(self, output: Tensor) -> Tensor:
        if output.nbytes >= _HUGE_PAGE_BYTES:
            self._module.advise_huge_pages(memory.address(output, output.device), output.nbytes)
        return output

    def first_bad_label(self, labels: Tensor, classes: int, ignore_index: int) -> int:
        """The flat index of the first label that is neither a class nor ignored, or -1."""
        count = labels.numel()
        address = memory.array(labels, labels.device, torch.int64, count)
        return self._module.first_bad_label(address, count, classes, ignore_index)

    def _run_stats(self, device: torch.device, loss: Arguments, stats: int) -> None:
        self._module.row_stats(self._set, loss, stats)

    def _run_finish(self, device: torch.device, rows: int, finish: Arguments) -> None:
        self._module.finish_rows(finish)

    def _run_gradient(self, device: torch.device, loss: Arguments, gradient: Arguments) -> None:
        self._module.row_gradient(self._set, loss, gradient)

    def _reads_once(self, loss: Arguments) -> bool:
        return self._module.reads_once(self._set, loss)

    def _run_stats_and_gradient(
        self, device: torch.device, loss: Arguments, gradient: Arguments, stats: int
    ) -> None:
        self._module.stats_and_gradient(self._set, loss, gradient, stats)

    def _run_scale(self, device: torch.device, scale: Arguments) -> None:
        self._module.scale(self._set, scale)

    def _run_contiguous_loss(self, logits: Tensor, problem: Arguments, loss: int) -> bool:
        return self._module.contiguous_loss(self._set, problem, loss, logits.is_cpu)

    def _run_contiguous_gradient(
        self, device: torch.device, problem: Arguments, grad_output: int, out: int
    ) -> None:
        self._module.contiguous_gradient(self._set, problem, grad_output, out)

    def _run_token_stats(self, kernels: str, device: torch.device, problem: Arguments) -> None:
        getattr(self._module, f"{kernels}_stats")(self._set, problem)

    def _run_token_gradient(self, kernels: str, device: torch.device, problem: Arguments) -> None:
        getattr(self._module, f"{kernels}_gradient")(self._set, problem)

    def _run_copy(self, device: torch.device, copy: Arguments) -> None:
        self._module.copy_many(self._set, *copy)

    def _run_reduce(self, devices: list[torch.device], table: Arguments) -> None:
        self._module.reduce_many(self._set, table)

    def _run_fingerprint(self, device: torch.device, arrays: Arguments) -> None:
        self._module.fingerprint_many(self._set, arrays)
