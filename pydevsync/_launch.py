"""``launch``: one function in several processes, with their process group ready."""

import atexit
import contextlib
import io
import multiprocessing
import multiprocessing.connection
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
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from pydevsync._devices import accelerators, current_device

MAX_PROCESSES = 1024
_DEFAULT_CPU_WORKERS = 4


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


def _end_with_parent(folder: Path) -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _worker(rank: int, size: int, folder: Path, threads: int) -> None:
    threading.Thread(target=_end_with_parent, args=(folder,), daemon=True).start()
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent answers Ctrl-C, and ends us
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
        # Written before the connections close, so the first file is the cause of the others.
        (folder / f"{rank}.error").write_text(f"{time.monotonic_ns()}\n{traceback.format_exc()}")
        sys.stdout.flush()
        os._exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()


def _failure(processes: Sequence[Any], folder: Path) -> str | None:
    """A worker that died without a word comes first: the others' errors follow from that."""
    errors = []
    for rank, process in enumerate(processes):
        status, path = process.exitcode, folder / f"{rank}.error"
        if path.exists():
            stamp, _, text = path.read_text().partition("\n")
            errors += [(int(stamp), f"rank {rank} raised:\n\n{text}")] if text else []
        elif status is not None and not (folder / f"{rank}.result").exists():
            if status < 0:
                name = signal.Signals(-status).name
                return f"rank {rank} was killed by {name} (exit status {status})."
            return f"rank {rank} ended with exit status {status}, and returned nothing."
    return min(errors)[1] if errors else None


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
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pydevsync-")))
        _save_call(function, args, folder / "call")
        threads, context = (
            max(1, torch.get_num_threads() // size),
            torch.multiprocessing.get_context("spawn"),
        )
        processes = [
            context.Process(target=_worker, args=(rank, size, folder, threads))
            for rank in range(size)
        ]
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        waiting: dict[Any, Any] = {process.sentinel: process for process in processes}
        while waiting:
            for sentinel in multiprocessing.connection.wait(list(waiting)):
                waiting.pop(sentinel).join()
            if failure := _failure(processes, folder):
                raise RuntimeError(f"launch: {failure}")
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
        RuntimeError: A worker raised, exited or was killed. The others have been ended.
    """
    if not callable(function) or not isinstance(args, (tuple, list)):
        raise TypeError("launch: function must be callable, and args a tuple of its arguments.")
    if nprocs is not None and not (type(nprocs) is int and 1 <= nprocs <= MAX_PROCESSES):
        raise ValueError(f"launch: nprocs is {nprocs!r}, but must be from 1 to {MAX_PROCESSES}.")
    if dist.is_torchelastic_launched():
        return _join_torchrun(function, args)
    size = nprocs or len(accelerators()) or min(torch.get_num_threads(), _DEFAULT_CPU_WORKERS)
    return _run_here(function, size, args)
