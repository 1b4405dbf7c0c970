"""``launch``: runs one function in several processes, with their process group ready.

The parent and its workers talk through the files of one temporary folder, and not through pipes. So
no result is too large, and a process that a worker has forked cannot keep anyone waiting.

``torch.multiprocessing.start_processes`` cannot take over the workers, for three reasons:

- It returns no handles if it is interrupted while it starts them, so the first ones would be left.
- It waits for their sentinels, which each of their forks holds open, so it would miss a death.
- It ends only the workers, and not what they have started. It gives each 30 s to heed SIGTERM.
"""

import atexit
import io
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil
import torch
import torch.distributed as dist

from pydevsync import _settings
from pydevsync._devices import accelerators, current_device
from pydevsync._processes import descendants
from pydevsync._processes.job import flush_output
from pydevsync._processes.status import signal_name

Result = TypeVar("Result")

MAX_PROCESSES = 1024
_DEFAULT_CPU_WORKERS = 4
_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 0.25


class _Files:
    """Names the files of one launch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.call = folder / "call"  # the function and its arguments
        self.store = folder / "store"  # where the ranks meet to make their process group

    def result(self, rank: int) -> Path:
        return self.folder / f"{rank}.result"

    def error(self, rank: int) -> Path:
        """Return the file with the time of a rank's exception in one line, and its traceback."""
        return self.folder / f"{rank}.error"

    def unfinished(self, rank: int) -> Path:
        """Return where a result or error is written first, so that nobody reads half of it."""
        return self.folder / f"{rank}.part"

    def mark(self, rank: int) -> str:
        """Return the mark by which ``descendants`` finds the processes that a rank has started."""
        return str(self.folder / f"{rank}.mark")


def _choose_device_and_backend(local_rank: int, local_size: int) -> str:
    """Make this rank's accelerator current, and return the back end for the process group."""
    devices = accelerators()
    if not devices or devices[0].type == "mps":
        return "gloo"
    device = devices[local_rank % len(devices)]
    torch.accelerator.set_device_index(device.index)
    backend = dist.Backend.default_device_backend_map.get(device.type)
    has_device_for_each_rank = local_size <= len(devices)  # NCCL takes no device twice.
    if backend and dist.is_backend_available(backend) and has_device_for_each_rank:
        return f"cpu:gloo,{device.type}:{backend}"
    return "gloo"


def _load_result(source: Path | io.BytesIO) -> Any:
    return torch.load(source, map_location="cpu", weights_only=False)


# In a worker.


def _map_to_own_device() -> dict[Any, str]:
    """Return a ``map_location`` that sends what was on any accelerator to the current one.

    torch looks a storage up by its device's name, and a wrapper subclass by the device itself.
    """
    devices = accelerators()
    return dict.fromkeys([*devices, *map(str, devices)], str(current_device()))


def _set_environment(rank: int, size: int) -> None:
    """Set the variables that torchrun would, and keep the group's sockets on this machine."""
    # The interface is "lo" on Linux, and "lo0" on macOS.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
    )


def _end_with_parent(files: _Files, rank: int) -> None:
    """Wait for the parent's death, and then end this worker and all that it has started."""
    # The parent's sentinel would not do, since each process that it has forked holds that open.
    parent = multiprocessing.parent_process()
    assert parent is not None
    while os.getppid() == parent.pid:
        time.sleep(_POLL_SECONDS)
    try:
        descendants.end([os.getpid()], [files.mark(rank)])
        shutil.rmtree(files.folder, ignore_errors=True)
    finally:
        os._exit(1)


def _report_exception_and_wait(files: _Files, rank: int) -> NoReturn:
    """Hand the current exception to the parent, and wait to be ended.

    While this process lives, its children can be found, and the other ranks get no errors about
    closed connections that would hide the cause.
    """
    try:
        text = f"{time.monotonic_ns()}\n{traceback.format_exc()}"
        flush_output()
        files.unfinished(rank).write_bytes(text.encode(errors="backslashreplace"))
        files.unfinished(rank).rename(files.error(rank))
        threading.Event().wait()
    finally:
        os._exit(1)


def _worker(rank: int, size: int, files: _Files, thread_count: int) -> None:
    """Join the process group, run the function, and leave its result or exception in a file."""
    pid = os.getpid()
    threading.Thread(target=_end_with_parent, args=(files, rank), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent answers Ctrl-C, and ends us.
    descendants.mark_this_process(_settings.RANK_MARK, files.mark(rank))
    _set_environment(rank, size)
    torch.set_num_threads(thread_count)
    try:
        backend = _choose_device_and_backend(rank, size)
        dist.init_process_group(
            backend, init_method=f"file://{files.store}", rank=rank, world_size=size
        )
        function, args = torch.load(
            files.call, map_location=_map_to_own_device(), weights_only=False
        )
        torch.save(function(*args), files.unfinished(rank))
        files.unfinished(rank).rename(files.result(rank))
    except BaseException:
        if os.getpid() != pid:
            raise  # This is a process that the function has forked, and not the rank.
        _report_exception_and_wait(files, rank)
    _destroy_process_group()


def _destroy_process_group() -> None:
    if dist.is_initialized():  # The function may have destroyed it.
        dist.destroy_process_group()


# In the parent.


def _has_ended(process: BaseProcess) -> bool:
    # A program that ignores SIGCHLD is never told an exit code.
    return process.exitcode is not None or not psutil.pid_exists(process.pid)


def _describe_death(exit_code: int | None) -> str:
    if exit_code is None:
        return "ended, and returned nothing."
    if exit_code < 0:
        return f"was killed by {signal_name(-exit_code)} (exit status {exit_code})."
    return f"ended with exit status {exit_code}, and returned nothing."


def _describe_first_failure(processes: Sequence[BaseProcess], files: _Files) -> str | None:
    """Describe the failure that came first, if there is one.

    A worker that died without a word comes first, since the others' errors follow from that.
    """
    errors = []
    for rank, process in enumerate(processes):
        has_ended = _has_ended(process)  # asked first, since it writes its files before it ends
        if files.error(rank).exists():
            time_ns, _, text = files.error(rank).read_bytes().decode().partition("\n")
            errors.append((int(time_ns), f"rank {rank} raised:\n\n{text}"))
        elif has_ended and not files.result(rank).exists():
            return f"rank {rank} {_describe_death(process.exitcode)}"
    if not errors:
        return None
    _earliest_time, description = min(errors)
    return description


def _wait_for_workers(processes: Sequence[BaseProcess], files: _Files) -> None:
    """Return when every worker has ended well, or raise as soon as one has failed.

    Their sentinels would not do, since each process that a worker has forked holds that open.
    """
    while True:
        have_all_ended = all(_has_ended(process) for process in processes)
        if _describe_first_failure(processes, files) is not None:
            # A killed worker's connections close a moment before its death can be seen.
            time.sleep(_SETTLING_SECONDS)
            raise RuntimeError(f"launch: {_describe_first_failure(processes, files)}")
        if have_all_ended:
            return
        time.sleep(_POLL_SECONDS)


def _end_workers(processes: Sequence[BaseProcess], files: _Files) -> None:
    """Kill the workers, and every process that they have started."""
    living = {
        process.pid: process
        for process in processes
        if process.pid is not None and not _has_ended(process)
    }
    try:
        descendants.end(living.keys(), marks=[files.mark(rank) for rank in range(len(processes))])
    finally:
        for process in living.values():
            process.kill()  # in case a second Ctrl-C has cut that short
            process.join()


def _save_call(function: Callable[..., object], args: Sequence[object], path: Path) -> None:
    """Pickle the call for the workers, or raise a TypeError if they could not load it."""
    fix = "Define the function at the top level of a file, and pass it plain data."
    is_in_main = getattr(function, "__module__", None) == "__main__"
    main_path = getattr(sys.modules["__main__"], "__file__", "")
    if is_in_main and not os.path.exists(main_path):
        raise TypeError(f"launch: a worker cannot import a function of a notebook or prompt. {fix}")
    try:
        torch.save((function, tuple(args)), path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"launch: the function or its arguments cannot be pickled: {error}. {fix}"
        ) from error


def _run_in_workers(
    function: Callable[..., Result], size: int, args: Sequence[object]
) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="pydevsync-") as folder:
        files = _Files(Path(folder))
        _save_call(function, args, files.call)
        thread_count = max(1, torch.get_num_threads() // size)
        context = torch.multiprocessing.get_context("spawn")
        processes = [
            context.Process(target=_worker, args=(rank, size, files, thread_count))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for_workers(processes, files)
        except BaseException:
            _end_workers(processes, files)
            raise
        return [_load_result(files.result(rank)) for rank in range(size)]


def _run_under_torchrun(function: Callable[..., Result], args: Sequence[object]) -> list[Result]:
    """Run the function in this process, which is one of torchrun's ranks, and share its result."""
    if not dist.is_initialized():
        local_rank = int(os.environ["LOCAL_RANK"])
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group(_choose_device_and_backend(local_rank, local_size))
        atexit.register(_destroy_process_group)
    saved_results = [b""] * dist.get_world_size()
    own_result = io.BytesIO()
    torch.save(function(*args), own_result)
    dist.all_gather_object(saved_results, own_result.getvalue())
    return [_load_result(io.BytesIO(saved)) for saved in saved_results]


def _default_size() -> int:
    accelerator_count = len(accelerators())
    if accelerator_count:
        return accelerator_count
    return min(torch.get_num_threads(), _DEFAULT_CPU_WORKERS)


def launch(
    function: Callable[..., Result], nprocs: int | None = None, *, args: Sequence[object] = ()
) -> list[Result]:
    """Run ``function(*args)`` in several processes, and return the results by rank, on the CPU.

    Each process has its device current and its process group ready, and gets the arguments that
    were on an accelerator on its own. Under torchrun this process joins that job instead,
    ``nprocs`` is not used, the arguments stay where they are, and every rank gets the list.

    Args:
        nprocs: By default one for each accelerator, or up to four that share the CPU's cores.

    Raises:
        TypeError: The function or its arguments cannot be pickled. Nothing was started.
        RuntimeError: A worker raised, exited or was killed. The others have been ended, and so
            has every process that a worker started.
    """
    if not callable(function) or not isinstance(args, (tuple, list)):
        raise TypeError("launch: function must be callable, and args a tuple of its arguments.")
    if nprocs is not None and not (type(nprocs) is int and 1 <= nprocs <= MAX_PROCESSES):
        raise ValueError(f"launch: nprocs is {nprocs!r}, but must be from 1 to {MAX_PROCESSES}.")
    if dist.is_torchelastic_launched():
        return _run_under_torchrun(function, args)
    size = _default_size() if nprocs is None else nprocs
    return _run_in_workers(function, size, args)
