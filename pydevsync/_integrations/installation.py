"""The public functions ``install`` and ``uninstall``, which turn the repairs on and off."""

import threading

from pydevsync._align import patches as align_patches
from pydevsync._align.context import MAX_BYTES, check_max_bytes
from pydevsync._align.missing import log
from pydevsync._align.moves import MoveLog
from pydevsync._align.policy import Policy
from pydevsync._integrations import auto_pipeline, missing, parallel_names, threads
from pydevsync._integrations import ddp as ddp_repair
from pydevsync._integrations.transformers import every_model
from pydevsync._parallel import batching
from pydevsync._patches import applied, lasting_stack, replaced
from pydevsync._pipeline.options import check_micro_batches

_lock = threading.RLock()
# Closing this stack undoes all that install() has done.
_installed = lasting_stack()
# One log serves every install() of this process. `pydevsync run` prints it at exit.
move_log = MoveLog()


def install(
    *,
    align: bool = True,
    data_parallel: bool = True,
    ddp: bool = True,
    fast_loss: bool = False,
    missing_devices: bool = True,
    check: bool = True,
    max_bytes: int = MAX_BYTES,
    pipeline: bool = False,
    micro_batches: int | None = None,
    fuse_head: bool = False,
) -> None:
    """Repair this process, until :func:`uninstall`. A second call replaces the first.

    Args:
        align: :func:`auto_align` on this thread, and on every thread that starts later.
        data_parallel: Put our ``DataParallel``, ``replicate`` and ``parallel_apply`` behind torch's
            names. A name that was imported from torch earlier is still torch's.
        ddp: Start a process group if DDP has none, drop ``device_ids`` that cannot apply to a
            model, use gloo if NCCL is missing, run ``SyncBatchNorm`` on the CPU, and synchronize
            the gradients of a DDP wrapper that is freed before its backward pass.
        fast_loss: Send torch's cross-entropy to our kernels.
        missing_devices: With no CUDA, use the CPU wherever a CUDA device is named, and wrap an
            index past the last device round. Let numpy, CPU generators, random states and
            DataLoaders take tensors that are on an accelerator. The first repair of each kind
            prints a line to stderr.
        check: Let ``DataParallel`` and pipelines check a first call against the uncut one.
            ``False`` turns that off for every model.
        max_bytes: Raise ``DeviceMismatch`` rather than move a larger tensor.
        pipeline: Call :func:`enable_pipeline` on every model that accelerate or transformers
            spreads over several accelerators from now on.
        micro_batches: Their count in those pipelines.
        fuse_head: Fuse the head of every transformers language model with its loss. The logits of
            a training step are then built when they are read, which must be before the optimizer
            has changed the head.
    """
    check_max_bytes("install", max_bytes)
    check_micro_batches("install", micro_batches)
    if micro_batches is not None and not pipeline:
        raise ValueError("install: micro_batches has no effect without pipeline=True.")
    with _lock:
        uninstall()
        log.forget_announcements()
        if not check:
            _installed.enter_context(replaced(batching, "checks_allowed", False))
        if data_parallel:
            _installed.enter_context(applied(parallel_names.PATCHES))
        if pipeline:
            _installed.enter_context(auto_pipeline.pipelined(micro_batches))
        if fuse_head:
            _installed.enter_context(every_model.fused())
        if ddp:
            _installed.enter_context(ddp_repair.patched())
        if missing_devices:
            _installed.enter_context(missing.patched())
        if align or fast_loss or missing_devices:
            policy = Policy(
                strict=False,
                max_bytes=max_bytes,
                fast_loss=fast_loss,
                align=align,
                move_log=move_log,
            )
            _installed.enter_context(align_patches.patched())
            _installed.enter_context(threads.aligned(policy))


def uninstall() -> None:
    """Restore all that :func:`install` changed, if anything."""
    with _lock:
        _installed.close()
