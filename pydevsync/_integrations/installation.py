"""``install`` and ``uninstall``."""

import threading

from pydevsync._align import patches as align_patches
from pydevsync._align.context import MAX_BYTES, check_max_bytes
from pydevsync._align.missing import log
from pydevsync._align.moves import Ledger
from pydevsync._align.repair import Policy
from pydevsync._integrations import ddp as ddp_repair
from pydevsync._integrations import missing, parallel_names, threads
from pydevsync._parallel import batching
from pydevsync._patches import applied, lasting_stack

_lock = threading.RLock()
_installed = lasting_stack()
ledger = Ledger()  # of the whole process


def _forbid_checks() -> None:
    batching.checks_allowed = False
    _installed.callback(setattr, batching, "checks_allowed", True)


def install(
    *,
    align: bool = True,
    data_parallel: bool = True,
    ddp: bool = True,
    fast_loss: bool = False,
    missing_devices: bool = True,
    check: bool = True,
    max_bytes: int = MAX_BYTES,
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
        check: Let ``DataParallel`` check its first call against one device. ``False`` turns that
            off for every wrapper.
        max_bytes: Raise ``DeviceMismatch`` rather than move a larger tensor.
    """
    check_max_bytes("install", max_bytes)
    with _lock:
        uninstall()
        log.announce_anew()
        if not check:
            _forbid_checks()
        if data_parallel:
            _installed.enter_context(applied(parallel_names.PATCHES))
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
                ledger=ledger,
            )
            _installed.enter_context(align_patches.patched())
            _installed.enter_context(threads.aligned(policy))


def uninstall() -> None:
    """Restore all that :func:`install` changed, if anything."""
    with _lock:
        _installed.close()
