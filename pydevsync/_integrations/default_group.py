"""Starts the process group that a program forgot, or started only where it found a GPU."""

import atexit
import multiprocessing
import os
import re
import weakref
from collections.abc import Collection

import psutil
import torch.distributed as dist

from pydevsync._align.missing import log

_RENDEZVOUS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# These two lists hold what torchrun, Slurm, Open MPI, MPICH and MVAPICH tell their workers.
_SIZE_VARIABLES = (
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
)
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "PMI_RANK", "PMIX_RANK")


def _read_number(variable: str) -> int:
    """Return a variable's value, or 0 if it is unset or no whole number."""
    value = os.environ.get(variable, "").strip()
    return int(value) if re.fullmatch("[0-9]{1,9}", value) else 0


def _may_be_worker(process: psutil.Process) -> bool:
    """Return whether a child of our parent may be a worker, and not multiprocessing's helper."""
    try:
        return not any("resource_tracker" in word for word in process.cmdline())
    except (psutil.ZombieProcess, psutil.AccessDenied):
        return True
    except psutil.NoSuchProcess:  # It has ended meanwhile.
        return False


def _has_sibling_processes() -> bool:
    """Return whether this process's parent has, or may have, another worker."""
    try:
        children = psutil.Process(os.getppid()).children()
    except (psutil.Error, OSError):
        return True
    return any(_may_be_worker(child) for child in children if child.pid != os.getpid())


def _is_one_of_several_children() -> bool:
    """Return whether ``multiprocessing`` has started this process, and others beside it."""
    if multiprocessing.parent_process() is None:
        return False
    # A later child knows its number even when the earlier ones have ended, so of several workers
    # at least one always notices.
    child_numbers = getattr(multiprocessing.current_process(), "_identity", ())
    return any(number > 1 for number in child_numbers) or _has_sibling_processes()


def _is_one_of_several_workers() -> bool:
    if _read_number("WORLD_SIZE") == 1:
        return _read_number("RANK") > 0
    has_peers = any(_read_number(name) > 1 for name in _SIZE_VARIABLES)
    is_later_rank = any(_read_number(name) > 0 for name in _RANK_VARIABLES)
    return has_peers or is_later_rank or _is_one_of_several_children()


def _backend_for(device_types: Collection[str]) -> str:
    """Return gloo, together with an accelerator's own back end if this build of torch has it."""
    for device_type in device_types:
        backend = dist.Backend.default_device_backend_map.get(device_type, "gloo")
        if backend != "gloo" and dist.is_backend_available(backend):
            return f"cpu:gloo,{device_type}:{backend}"
    return "gloo"


def _destroy_group(group: weakref.ref[dist.ProcessGroup], creator_pid: int) -> None:
    """End the group at exit, since the program does not know that it has one."""
    if creator_pid == os.getpid() and dist.is_initialized() and dist.group.WORLD is group():
        dist.destroy_process_group()


def start(device_types: Collection[str]) -> None:
    """Start the default group for a model on these types of device, if that is safe.

    One of several workers that cannot find the others gets none. Each would train alone on its
    share of the data, and no error would show it.
    """
    can_rendezvous = all(os.environ.get(name) for name in _RENDEZVOUS_VARIABLES)
    if _read_number("WORLD_SIZE") > 1 and can_rendezvous:
        log.announce("DDP has no process group; starting one from the environment")
        dist.init_process_group(_backend_for(device_types), init_method="env://")
    elif _is_one_of_several_workers():
        return
    else:
        log.announce("DDP has no process group; starting a group of one rank")
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(_backend_for(device_types), store=store, rank=0, world_size=1)
    assert dist.group.WORLD is not None
    atexit.register(_destroy_group, weakref.ref(dist.group.WORLD), os.getpid())
