# The types of the module that csrc/cuda/module.cpp defines.
# A kernel's first argument is the device and the stream on which it is queued.

from collections.abc import Sequence

from pydevsync._backends.arguments import (
    Address,
    ContiguousArgs,
    DtypeCode,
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

build_id: str
max_arrays: int

def why_unusable(device_index: int, /) -> str: ...

# Cross-entropy.
def stats_scratch_bytes(loss: LossArgs, /) -> int: ...
def row_stats(stream: StreamArgs, loss: LossArgs, stats: Address, scratch: Address, /) -> None: ...
def finish_scratch_bytes(rows: int, /) -> int: ...
def finish_rows(stream: StreamArgs, finish: FinishArgs, scratch: Address, /) -> None: ...
def row_gradient(stream: StreamArgs, loss: LossArgs, gradient: GradientArgs, /) -> None: ...
def reads_once(loss: LossArgs, /) -> bool: ...
def stats_and_gradient(
    stream: StreamArgs, loss: LossArgs, gradient: GradientArgs, stats: Address, /
) -> None: ...
def scale(stream: StreamArgs, scale: ScaleArgs, /) -> None: ...
def contiguous_scratch_bytes(dtype: DtypeCode, rows: int, classes: int, /) -> int: ...
def contiguous_loss(
    stream: StreamArgs, problem: ContiguousArgs, loss: Address, scratch: Address, /
) -> None: ...
def contiguous_gradient(
    stream: StreamArgs, problem: ContiguousArgs, grad_output: Address, out: Address, /
) -> None: ...

# The token statistics and the divergences.
def token_scratch_bytes(problem: TokenArgs, /) -> int: ...
def token_stats(stream: StreamArgs, problem: TokenArgs, scratch: Address, /) -> None: ...
def token_gradient(stream: StreamArgs, problem: TokenArgs, /) -> None: ...
def divergence_scratch_bytes(problem: TokenArgs, /) -> int: ...
def divergence_stats(stream: StreamArgs, problem: TokenArgs, scratch: Address, /) -> None: ...
def divergence_gradient(stream: StreamArgs, problem: TokenArgs, /) -> None: ...

# Lists of tensors.
def copy_many(
    stream: StreamArgs, targets: SideArgs, sources: SideArgs, counts: Sizes, /
) -> None: ...
def copy_between(
    target_stream: StreamArgs,
    source_stream: StreamArgs,
    targets: SideArgs,
    sources: SideArgs,
    counts: Sizes,
    /,
) -> None: ...
def fingerprint_many(stream: StreamArgs, arrays: FingerprintArgs, /) -> None: ...
def reduce_many(streams: Sequence[StreamArgs], table: ReduceArgs, /) -> None: ...
def run_schedule(
    instructions: Sequence[InstructionArgs],
    current_streams: Sequence[StreamArgs],
    sending_streams: Sequence[StreamArgs],
    buffers: Sequence[Address],
    dtypes: Sequence[DtypeCode],
    op: int,
    /,
) -> None: ...
