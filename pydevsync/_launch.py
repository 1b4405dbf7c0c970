"""``launch``: one function in several processes, with their process group ready."""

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
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from pydevsync import _settings
from pydevsync._devices import accelerators, current_device
from pydevsync._processes import descendants
from pydevsync._processes.job import flush_output
from pydevsync._processes.status import signal_name

MAX_PROCESSES = 1024
_DEFAULT_CPU_WORKERS = 4
_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 0.25


def _join_group(local_rank: int, local_size: int, **rendezvous: Any) -> None:
    devices, backend = accelerators(), "gloo"
    if devices and devices[0].type != "mps":
        device = devices[local_rank % len(devices)]
        torch.accelerator.set_device_index(device.index)
        own = dist.Backend.default_device_backend_map.get(device.type)
        # NCCL takes no device twice.
        if own and dist.is_backend_available(own) and local_size <= len(devices):
            backend = f"cpu:gloo,{device.type}:{own}"
    dist.init_process_group(backend, **rendezvous)


def _load(source: Any, **options: Any) -> Any:
    return torch.load(source, weights_only=False, **options)


def _to_own_device() -> dict[str | torch.device, str]:
    """Return a ``map_location`` that sends what was on any accelerator to the current one.

    torch looks a storage up by its device's name, and a wrapper subclass by the device itself.
    """
    devices = accelerators()
    return dict.fromkeys([*devices, *map(str, devices)], str(current_device()))


def _mark(folder: Path, rank: int) -> str:
    """Return the mark by which the descendants of a rank are found."""
    return str(folder / f"{rank}.mark")


def _end_with_parent(folder: Path, rank: int) -> None:
    # The parent's sentinel would not do, since each process that it has forked holds that open.
    parent = multiprocessing.parent_process()
    assert parent is not None
    while os.getppid() == parent.pid:
        time.sleep(_POLL_SECONDS)
    try:
        descendants.end([os.getpid()], [_mark(folder, rank)])
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os._exit(1)


def _fail(folder: Path, rank: int) -> NoReturn:
    """Hand the current exception to the parent, and wait to be ended.

    While this process lives, its children can be found, and the other ranks get no errors about
    closed connections that would hide the cause.
    """
    try:
        text = f"{time.monotonic_ns()}\n{traceback.format_exc()}"
        flush_output()
        part = folder / f"{rank}.part"
        part.write_bytes(text.encode(errors="backslashreplace"))
        part.rename(folder / f"{rank}.error")
        threading.Event().wait()
    finally:
        os._exit(1)


def _worker(rank: int, size: int, folder: Path, threads: int) -> None:
    pid = os.getpid()
    threading.Thread(target=_end_with_parent, args=(folder, rank), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent answers Ctrl-C, and ends us
    descendants.mark_this_process(_settings.RANK_MARK, _mark(folder, rank))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
    torch.set_num_threads(threads)
    try:
        _join_group(
            rank,
            size,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=size,
        )
        function, args = _load(folder / "call", map_location=_to_own_device())
        torch.save(function(*args), folder / f"{rank}.part")
        (folder / f"{rank}.part").rename(folder / f"{rank}.result")
    except BaseException:
        if os.getpid() != pid:
            raise  # this is a process that the function has forked, and not the rank
        _fail(folder, rank)
    if dist.is_initialized():
        dist.destroy_process_group()


def _has_ended(process: BaseProcess) -> bool:
    # A program that ignores SIGCHLD is never told an exit code.
    return process.exitcode is not None or not psutil.pid_exists(process.pid)


def _describe_death(code: int | None) -> str:
    if code is None:
        return "ended, and returned nothing."
    if code < 0:
        return f"was killed by {signal_name(-code)} (exit status {code})."
    return f"ended with exit status {code}, and returned nothing."


def _failure(processes: Sequence[BaseProcess], folder: Path) -> str | None:
    """Describe the failure that came first, if there is one.

    A worker that died without a word comes first, since the others' errors follow from that.
    """
    errors = []
    for rank, process in enumerate(processes):
        has_ended = _has_ended(process)  # asked first, since it writes its files before it ends
        error_path = folder / f"{rank}.error"
        if error_path.exists():
            stamp, _, text = error_path.read_bytes().decode().partition("\n")
            errors.append((int(stamp), f"rank {rank} raised:\n\n{text}"))
        elif has_ended and not (folder / f"{rank}.result").exists():
            return f"rank {rank} {_describe_death(process.exitcode)}"
    return min(errors)[1] if errors else None


def _wait_for(processes: Sequence[BaseProcess], folder: Path) -> None:
    """Return when every worker has ended well, or raise as soon as one has failed.

    Their sentinels would not do, since each process that a worker has forked holds that open.
    """
    while True:
        have_all_ended = all(_has_ended(process) for process in processes)
        if _failure(processes, folder):
            # A killed worker's connections close a moment before its death can be seen.
            time.sleep(_SETTLING_SECONDS)
            raise RuntimeError(f"launch: {_failure(processes, folder)}")
        if have_all_ended:
            return
        time.sleep(_POLL_SECONDS)


def _end_workers(processes: Sequence[BaseProcess], folder: Path) -> None:
    """Kill the workers, and every process that they have started."""
    living = [process for process in processes if process.pid and not _has_ended(process)]
    try:
        descendants.end(
            pids=[process.pid for process in living if process.pid],
            marks=[_mark(folder, rank) for rank in range(len(processes))],
        )
    finally:
        for process in living:
            process.kill()  # in case a second Ctrl-C has cut that short
            process.join()


def _save_call(function: Callable[..., Any], args: Sequence[Any], path: Path) -> None:
    fix = "Define the function at the top level of a file, and pass it plain data."
    main = sys.modules["__main__"]
    if getattr(function, "__module__", None) == "__main__" and not os.path.exists(
        getattr(main, "__file__", "")
    ):
        raise TypeError(f"launch: a worker cannot import a function of a notebook or prompt. {fix}")
    try:
        torch.save((function, tuple(args)), path)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"launch: the function or its arguments cannot be pickled: {error}. {fix}"
        ) from error


def _run_here(function: Callable[..., Any], size: int, args: Sequence[Any]) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="pydevsync-") as folder_name:
        folder = Path(folder_name)
        _save_call(function, args, folder / "call")
        threads = max(1, torch.get_num_threads() // size)
        context = torch.multiprocessing.get_context("spawn")
        processes = [
            context.Process(target=_worker, args=(rank, size, folder, threads))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            _wait_for(processes, folder)
        except BaseException:
            _end_workers(processes, folder)
            raise
        return [_load(folder / f"{rank}.result", map_location="cpu") for rank in range(size)]


def _join_torchrun(function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    if not dist.is_initialized():
        _join_group(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    result, saved = io.BytesIO(), [b""] * dist.get_world_size()
    torch.save(function(*args), result)
    dist.all_gather_object(saved, result.getvalue())
    return [_load(io.BytesIO(data), map_location="cpu") for data in saved]


def launch(
    function: Callable[..., Any], nprocs: int | None = None, *, args: Sequence[Any] = ()
) -> list[Any]:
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
        return _join_torchrun(function, args)
    size = nprocs or len(accelerators()) or min(torch.get_num_threads(), _DEFAULT_CPU_WORKERS)
    return _run_here(function, size, args)
