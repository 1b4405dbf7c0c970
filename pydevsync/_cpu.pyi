# The types of the module that csrc/cpu/module.cpp and csrc/cpu/tensors.cpp define.
# A kernel's first argument is an index into instruction_sets().

from collections.abc import Sequence

import torch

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

build_id: str

class Tensors:
    def __init__(
        self,
        dlpack_exchange_api: object,
        tensor_type: type,
        parameter_type: type,
        allocate: Address,
        release: Address,
        /,
    ) -> None: ...
    def read(
        self, tensors: list[torch.Tensor], /
    ) -> (
        tuple[
            list[torch.device],
            list[torch.dtype],
            list[int],  # element counts
            list[int],  # sizes in bytes
            list[Address],
            bytes,  # a key of all the shapes
            bool,  # whether all are contiguous
        ]
        | None
    ): ...
    def allocate_like(
        self,
        templates: list[torch.Tensor],
        dtypes: Sequence[int],
        device_type: int,
        device_index: int,
        /,
    ) -> list[object] | None: ...

# The host.
def instruction_sets() -> list[str]: ...
def use_thread_pool(parallel_for: Address, thread_count: Address, /) -> None: ...
def advise_huge_pages(data: Address, size: int, /) -> None: ...
def sample_math(
    instruction_set: int, function: int, dtype: int, values: Address, size: int, /
) -> None: ...

# Cross-entropy.
def first_bad_label(labels: Address, count: int, classes: int, ignore_index: int, /) -> int: ...
def row_stats(instruction_set: int, loss: LossArgs, stats: Address, /) -> None: ...
def finish_rows(finish: FinishArgs, /) -> None: ...
def row_gradient(instruction_set: int, loss: LossArgs, gradient: GradientArgs, /) -> None: ...
def reads_once(instruction_set: int, loss: LossArgs, /) -> bool: ...
def stats_and_gradient(
    instruction_set: int, loss: LossArgs, gradient: GradientArgs, stats: Address, /
) -> None: ...
def scale(instruction_set: int, scale: ScaleArgs, /) -> None: ...
def contiguous_loss(
    instruction_set: int, problem: ContiguousArgs, loss: Address, check_labels: bool, /
) -> bool: ...
def contiguous_gradient(
    instruction_set: int, problem: ContiguousArgs, grad_output: Address, out: Address, /
) -> None: ...

# The token statistics and the divergences.
def token_stats(instruction_set: int, problem: TokenArgs, /) -> None: ...
def token_gradient(instruction_set: int, problem: TokenArgs, /) -> None: ...
def divergence_stats(instruction_set: int, problem: TokenArgs, /) -> None: ...
def divergence_gradient(instruction_set: int, problem: TokenArgs, /) -> None: ...

# Lists of tensors.
def copy_many(
    instruction_set: int, targets: SideArgs, sources: SideArgs, counts: Sizes, /
) -> None: ...
def reduce_many(instruction_set: int, table: ReduceArgs, /) -> None: ...
def fingerprint_many(instruction_set: int, arrays: FingerprintArgs, /) -> None: ...
